//! Waiting for a turn, and being told to stop.

use std::sync::Mutex;
use std::time::Duration;

use pleach_platform::{Instant, Signal, can_wait, lock, pause, process_id};

use crate::PlanningError;

/// How often a thread that waits for a lock asks whether it should stop.
const POLL: Duration = Duration::from_millis(5);

/// When work is to stop.
#[derive(Clone, Copy)]
pub struct Interrupt<'a> {
    /// Whether it is to stop now, for the deadline or for any other reason.
    pub is_due: &'a (dyn Fn() -> bool + Sync),
    /// When it will have to, if that is known.
    pub deadline: Option<Instant>,
    /// What holds its tuning back.
    pub pace: Option<&'a dyn Pace>,
}

/// What holds tuning back, for the sake of runs.
pub trait Pace: Sync {
    /// Whether to tune a kernel that is expected to take this long, or leave it open.
    fn takes_up(&self, expected_ns: f64) -> bool;

    /// Whether the kernel that is being tuned must be left open after all.
    fn is_spent(&self) -> bool;

    /// Whether runs go on meanwhile, so that it keeps to one thread and does not keep a GPU busy.
    fn is_in_background(&self) -> bool;

    /// Calls `timing` once, when no run disturbs it.
    fn undisturbed(&self, timing: &mut dyn FnMut());
}

impl Interrupt<'_> {
    /// One that never comes.
    pub const NEVER: Self = Self { is_due: &|| false, deadline: None, pace: None };

    pub(crate) fn is_in_background(self) -> bool {
        self.pace.is_some_and(Pace::is_in_background)
    }

    /// Whether a run waits for the tuning, which it will do only for a moment.
    pub(crate) fn holds_a_run(self) -> bool {
        self.pace.is_some_and(|pace| !pace.is_in_background())
    }

    /// What `timing` gives, when its pace allows.
    pub(crate) fn undisturbed<T>(self, mut timing: impl FnMut() -> T) -> T {
        let mut outcome = None;
        self.pace.into_iter().for_each(|pace| pace.undisturbed(&mut || outcome = Some(timing())));
        outcome.unwrap_or_else(timing)
    }

    /// An error if a trial is to end: because it is due, or because its pace has no more time.
    pub(crate) fn check_pace(self) -> Result<(), PlanningError> {
        if self.pace.is_some_and(Pace::is_spent) {
            Err(PlanningError::Interrupted)
        } else {
            self.check()
        }
    }

    /// An error if it is due. A page may have its turn first.
    pub fn check(self) -> Result<(), PlanningError> {
        pause();
        if (self.is_due)() { Err(PlanningError::Interrupted) } else { Ok(()) }
    }
}

/// A lock for long work. In a forked child it is free, even if a thread of the parent held it.
#[derive(Default)]
pub struct ForkSafeLock {
    /// The process of the thread that holds it.
    holder: Mutex<Option<u32>>,
    released: Signal,
}

/// The holding of a [`ForkSafeLock`], until it is dropped.
pub struct Held<'a>(&'a ForkSafeLock);

impl ForkSafeLock {
    /// Whether some thread holds it.
    pub fn is_held(&self) -> bool {
        *lock(&self.holder) == Some(process_id())
    }

    /// Takes it if it is free.
    pub fn try_lock(&self) -> Option<Held<'_>> {
        let own = Some(process_id());
        (std::mem::replace(&mut *lock(&self.holder), own) != own).then(|| Held(self))
    }

    /// Waits for it, except on a page or a rayon thread. While such a thread waits for a kernel it
    /// takes up other jobs, so the holder may be this very thread, or be waiting for it.
    pub fn lock(&self, interrupt: Interrupt<'_>) -> Result<Option<Held<'_>>, PlanningError> {
        loop {
            let held = self.try_lock();
            if held.is_some() || !can_wait() || rayon::current_thread_index().is_some() {
                return Ok(held);
            }
            interrupt.check_pace()?;
            drop(self.released.wait_while(&self.holder, Some(POLL), |own| own.is_some()));
        }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
        self.0.released.notify_all();
    }
}
