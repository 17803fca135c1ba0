//! Stopping work from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pleach_platform::Instant;

use crate::Error;

/// A signal to stop, which any clone can give, and an optional deadline.
///
/// ```
/// # use pleach::{Cancellation, Error};
/// # use std::time::Duration;
/// let cancellation = Cancellation::new().timeout(Duration::from_secs(60));
/// assert_eq!(cancellation.check(), Ok(()));
/// cancellation.clone().cancel();
/// assert_eq!(cancellation.check(), Err(Error::Cancelled));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Cancellation {
    cancelled: Arc<AtomicBool>,
    /// Another signal that stops the work too.
    parent: Option<Arc<AtomicBool>>,
    pub(crate) deadline: Option<Instant>,
}

impl Cancellation {
    /// One that is not cancelled, and has no deadline.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also stops the work at `deadline`. Of several deadlines, the earliest holds.
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(self.deadline.unwrap_or(deadline).min(deadline)), ..self }
    }

    /// Also stops the work once `time` has passed from now.
    pub fn timeout(self, time: Duration) -> Self {
        match Instant::now().checked_add(time) {
            Some(deadline) => self.deadline(deadline),
            None => self,
        }
    }

    /// One that stops with this one, and can be cancelled without it.
    pub(crate) fn child(&self) -> Self {
        Self { cancelled: Arc::default(), parent: Some(Arc::clone(&self.cancelled)), ..*self }
    }

    /// Stops the work that this or any clone was given to, for good.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// [`Error::Cancelled`] or [`Error::DeadlinePassed`], if the work is to stop.
    pub fn check(&self) -> Result<(), Error> {
        match self.deadline {
            _ if self.parent.iter().chain([&self.cancelled]).any(|signal| signal.load(Relaxed)) => {
                Err(Error::Cancelled)
            }
            Some(deadline) if Instant::now() >= deadline => Err(Error::DeadlinePassed),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_deadline_does_not_lift_an_earlier_one() {
        for later in [Duration::from_secs(60), Duration::MAX] {
            let cancellation = Cancellation::new().deadline(Instant::now()).timeout(later);
            assert_eq!(cancellation.check(), Err(Error::DeadlinePassed));
        }
    }
}
