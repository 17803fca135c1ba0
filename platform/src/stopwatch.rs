//! Timing work that may pause.

use std::time::Duration;

use crate::{Instant, time_paused};

/// The time that this thread's work takes, without its [pauses](crate::pause).
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    start: Instant,
    paused_before: Duration,
}

impl Stopwatch {
    /// One that counts from now.
    #[inline]
    pub fn start() -> Self {
        Self { start: Instant::now(), paused_before: time_paused() }
    }

    /// What it has counted.
    #[inline]
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed().saturating_sub(time_paused().saturating_sub(self.paused_before))
    }
}
