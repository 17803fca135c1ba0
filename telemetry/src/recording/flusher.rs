//! The telemetry thread. It alone touches the sink, and no run waits while it does.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use pleach_platform::mpsc::{Receiver, RecvTimeoutError, Sender};
use pleach_platform::{Instant, Mutex, SystemTime};

use super::backlog::Backlog;
use super::counter::{Runs, Taken};
use super::entry::{LiveTime, Template};
use crate::{Kind, ShapeCount, Sink};

/// Asks for a flush, and takes its outcome.
pub(super) type Request = Sender<io::Result<()>>;

type ShapesOfEntry = dyn Fn(usize, &[u64]) -> Vec<Vec<u64>> + Send + Sync;

pub(super) struct CountedPlan {
    pub runs: Arc<Mutex<Runs>>,
    pub records: Arc<PlanRecords>,
}

/// What one run of a plan amounts to.
pub(super) struct PlanRecords {
    pub entries: Vec<Template>,
    pub shapes: Box<ShapesOfEntry>,
    pub times: Box<dyn Fn() -> Vec<Option<LiveTime>> + Send + Sync>,
}

impl CountedPlan {
    /// Moves the plan's runs to `taken`, and returns whether there can be more.
    fn collect(&mut self, taken: &mut Vec<(Arc<PlanRecords>, Taken)>) -> bool {
        // Asked first: once the handle is gone, no counter can appear behind our back.
        let has_handle = Arc::get_mut(&mut self.runs).is_none();
        let mut runs = self.runs.lock();
        taken.push((Arc::clone(&self.records), runs.take()));
        has_handle || runs.has_counters()
    }
}

impl PlanRecords {
    fn add_to(&self, backlog: &mut Backlog, taken: &Taken) {
        let times = (self.times)();
        for (index, template) in self.entries.iter().enumerate() {
            let live = times.get(index).copied().flatten();
            if template.is_provisional && live.is_none() {
                continue;
            }
            let shapes = taken.by_sizes.iter().map(|(sizes, count)| ShapeCount {
                operands: (self.shapes)(index, sizes),
                count: *count,
            });
            backlog.add(&template.record, taken.total, shapes, live);
        }
    }
}

pub(super) struct Flusher {
    sink: Box<dyn Sink>,
    engine: String,
    plans: Arc<Mutex<Vec<CountedPlan>>>,
    backlog: Backlog,
    next_sequence: [u64; Kind::ALL.len()],
    /// The sink has taken records since it last flushed without an error.
    unflushed: bool,
    failing: bool,
}

impl Flusher {
    pub fn new(sink: Box<dyn Sink>, engine: String, plans: Arc<Mutex<Vec<CountedPlan>>>) -> Self {
        Self {
            sink,
            engine,
            plans,
            backlog: Backlog::default(),
            next_sequence: Default::default(),
            unflushed: false,
            failing: false,
        }
    }

    /// Runs until the recorder is dropped.
    pub fn serve(mut self, inbox: &Receiver<Request>, interval: Duration) {
        let mut last_tick = Instant::now();
        loop {
            match inbox.recv_timeout(interval.saturating_sub(last_tick.elapsed())) {
                Ok(reply) => drop(reply.send(self.flush())),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if last_tick.elapsed() >= interval {
                self.flush().ok();
                last_tick = Instant::now();
            }
        }
        if let Err(error) = self.flush() {
            let executions = self.backlog.executions();
            tracing::warn!(%error, executions, "telemetry ends with counts that its sink refused");
        }
    }

    /// Logs a failure once per outage.
    fn flush(&mut self) -> io::Result<()> {
        let mut taken = Vec::new();
        self.plans.lock().retain_mut(|plan| plan.collect(&mut taken));
        taken.retain(|(_, runs)| runs.total > 0);
        taken.iter().for_each(|(records, runs)| records.add_to(&mut self.backlog, runs));
        let outcome = self.write_backlog().and(self.flush_sink());
        if let (Err(error), false) = (&outcome, self.failing) {
            tracing::warn!(%error, "the telemetry sink failed; counts are kept for the next flush");
        }
        self.failing = outcome.is_err();
        outcome
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        while let Some(mut record) = self.backlog.oldest() {
            let sequence = &mut self.next_sequence[record.kind as usize];
            if let Some(details) = &mut record.details {
                details.engine.clone_from(&self.engine);
                details.sequence = *sequence;
                details.time_ms = now.as_millis() as u64;
            }
            self.sink.write(&record)?;
            *sequence += 1;
            self.unflushed = true;
            self.backlog.remove_oldest();
        }
        Ok(())
    }

    fn flush_sink(&mut self) -> io::Result<()> {
        if self.unflushed {
            self.sink.flush()?;
            self.unflushed = false;
        }
        Ok(())
    }
}
