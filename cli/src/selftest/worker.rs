//! Starting workers, and sharing tasks among them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::ProgressBar;
use serde::de::DeserializeOwned;

use super::task::{Task, Verdict};

/// After this many, no more tasks are begun: a report of more would tell no more.
const MAX_FAILURES: usize = 20;

/// How many of its last lines of standard error are quoted for a worker that died.
const LAST_WORDS: usize = 3;

/// The time that a worker has to end once it is killed.
const GRACE: Duration = Duration::from_secs(1);

/// The workers for one device.
pub struct Workers {
    /// Those that make this program such a worker.
    pub arguments: Vec<String>,
    /// For each answer.
    pub deadline: Duration,
}

impl Workers {
    pub fn describe_device(&self) -> Result<String> {
        Ok(self.start()?.1)
    }

    /// The verdict on each task that was begun.
    pub fn run(&self, tasks: &[Task], jobs: usize) -> Vec<Option<Verdict>> {
        let verdicts = Vec::from_iter(tasks.iter().map(|_| OnceLock::new()));
        let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let progress = ProgressBar::new(tasks.len() as u64);
        let work = || {
            let mut worker = None;
            while failures.load(Relaxed) < MAX_FAILURES
                && let position = next.fetch_add(1, Relaxed)
                && let Some(task) = tasks.get(position)
            {
                let verdict = self.ask(&mut worker, task);
                let verdict = verdict.unwrap_or_else(|error| Verdict::Failed(format!("{error:#}")));
                if let Verdict::Failed(_) = verdict {
                    failures.fetch_add(1, Relaxed);
                    // Its device may be lost.
                    worker = None;
                }
                _ = verdicts[position].set(verdict);
                progress.inc(1);
            }
        };
        std::thread::scope(|scope| {
            (0..jobs.min(tasks.len())).for_each(|_| drop(scope.spawn(work)))
        });
        progress.finish_and_clear();
        verdicts.into_iter().map(OnceLock::into_inner).collect()
    }

    fn ask(&self, worker: &mut Option<Worker>, task: &Task) -> Result<Verdict> {
        let worker = match worker {
            Some(worker) => worker,
            None => worker.insert(self.start()?.0),
        };
        let line = serde_json::to_string(task)?;
        // If it has died, the lack of an answer says how.
        _ = worker.child.stdin.as_mut().map(|input| writeln!(input, "{line}"));
        worker.answer(self.deadline)
    }

    /// A worker, and the description of its device.
    fn start(&self) -> Result<(Worker, String)> {
        let mut worker = Worker::spawn(&self.arguments).context("no worker could be started")?;
        let greeting: Result<String, String> = worker.answer(self.deadline)?;
        Ok((worker, greeting.map_err(|problem| anyhow!(problem))?))
    }
}

struct Worker {
    child: Child,
    lines: mpsc::Receiver<Vec<u8>>,
    /// Its standard error.
    complaints: File,
}

impl Worker {
    fn spawn(arguments: &[String]) -> io::Result<Self> {
        let (mut command, complaints) =
            (Command::new(std::env::current_exe()?), tempfile::tempfile()?);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(complaints.try_clone()?).spawn()?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            output.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, complaints })
    }

    fn answer<T: DeserializeOwned>(&mut self, deadline: Duration) -> Result<T> {
        let start = Instant::now();
        loop {
            match self.lines.recv_timeout(deadline.saturating_sub(start.elapsed())) {
                Ok(line) if let Ok(answer) = serde_json::from_slice(&line) => return Ok(answer),
                Ok(_) => {}
                Err(mpsc::RecvTimeoutError::Timeout) => bail!("no answer in {deadline:?}"),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
        let (status, mut complaints) = (self.child.wait()?, Vec::new());
        self.complaints.rewind()?;
        self.complaints.read_to_end(&mut complaints)?;
        let complaints = String::from_utf8_lossy(&complaints);
        let lines = Vec::from_iter(complaints.lines());
        let last_words = lines[lines.len().saturating_sub(LAST_WORDS)..].join("\n");
        bail!("the process ended with {status}\n{last_words}")
    }
}

impl Drop for Worker {
    /// Its output closes as it ends. One that is stuck in a driver may never, and is left.
    fn drop(&mut self) {
        _ = self.child.kill();
        if self.lines.recv_timeout(GRACE) == Err(mpsc::RecvTimeoutError::Disconnected) {
            _ = self.child.wait();
        }
    }
}
