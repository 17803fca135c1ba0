//! The limit on a program's runs in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Error;

/// The default limit. It bounds the queue of a caller that submits faster than runs end.
const MAX_RUNS: usize = 4096;

pub(crate) struct Permits {
    limit: usize,
    count: Arc<AtomicUsize>,
}

/// One run's place, until it is dropped.
pub(crate) struct Permit(Arc<AtomicUsize>);

impl Permits {
    pub(crate) fn new(limit: Option<usize>) -> Self {
        Self { limit: limit.unwrap_or(MAX_RUNS), count: Arc::default() }
    }

    pub(crate) fn take(&self) -> Result<Permit, Error> {
        let raised = |count| (count < self.limit).then(|| count + 1);
        match self.count.fetch_update(Relaxed, Relaxed, raised) {
            Ok(_) => Ok(Permit(Arc::clone(&self.count))),
            Err(_) => Err(Error::TooManyRuns { limit: self.limit }),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
