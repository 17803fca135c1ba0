//! Probing in a child process.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::probe::{Probed, probe};

/// Tells a child which device to probe.
const VARIABLE: &str = "PLEACH_PROBE";

pub(super) struct Isolation {
    pub(super) deadline: Duration,
    pub(super) command: Box<dyn Fn() -> io::Result<Command> + Send + Sync>,
}

impl std::fmt::Debug for Isolation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Isolation").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}

impl Isolation {
    pub(super) fn probe(&self, selector: &str) -> Result<Probed, String> {
        // Without this, a program that forgot the call would start itself over and over.
        if std::env::var_os(VARIABLE).is_some() {
            return Err(
                "this process is a probe itself; `main` must start with `answer_probe`".into()
            );
        }
        let mut command = (self.command)().map_err(|error| error.to_string())?;
        let output = output_within(command.env(VARIABLE, selector), self.deadline)?;
        answer_in(&output)
            .ok_or("the probe gave no answer; its `main` must start with `answer_probe`")?
    }
}

/// If this process is the child of an [isolated](super::Survey::isolated) survey, probes the device
/// that it was asked to and exits. Otherwise it does nothing.
pub fn answer_probe() {
    if let Ok(selector) = std::env::var(VARIABLE) {
        println!("\n{}", serde_json::json!(probe(&selector)));
        std::process::exit(0);
    }
}

/// The standard output of `command`, or why it failed or was killed at `deadline`.
#[doc(hidden)]
pub fn output_within(command: &mut Command, deadline: Duration) -> Result<String, String> {
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child =
        command.spawn().map_err(|error| format!("no child process could be started: {error}"))?;
    let (output, complaints) = (read_aside(child.stdout.take()), read_aside(child.stderr.take()));
    let Ok(output) = output.recv_timeout(deadline) else {
        _ = child.kill();
        // A process stuck in a driver may outlive even that.
        std::thread::spawn(move || child.wait());
        return Err(format!("no answer in {deadline:?}"));
    };
    match child.wait().map_err(|error| error.to_string())? {
        status if status.success() => Ok(output),
        status => {
            let complaints = complaints.recv_timeout(deadline).unwrap_or_default();
            let last = complaints.lines().last().map_or(String::new(), |line| format!(": {line}"));
            Err(format!("the process ended with {status}{last}"))
        }
    }
}

/// The last line of a child's `output` that is the JSON of a `T`. Drivers print things too.
#[doc(hidden)]
pub fn answer_in<T: DeserializeOwned>(output: &str) -> Option<T> {
    output.lines().rev().find_map(|line| serde_json::from_str(line).ok())
}

fn read_aside(pipe: Option<impl Read + Send + 'static>) -> mpsc::Receiver<String> {
    let (sender, text) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    text
}
