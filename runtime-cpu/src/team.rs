//! Parallel loops that start in a fraction of a microsecond.
//!
//! Waking a pool's threads costs more than a small kernel. So the calling thread *leads* each loop
//! itself, and *helpers* borrowed from the pool join in once they are awake. They then watch for
//! more loops, and go back to the pool when none has come for a while. The leader never waits for a
//! helper that has not joined, so a busy pool only makes a loop slower.
//!
//! A forked process has none of its parent's threads, so the team starts a pool of its own there.

use std::any::Any;
use std::cell::{LazyCell, UnsafeCell};
use std::mem::{forget, transmute};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use pleach_kernel::DeviceError;
use pleach_platform::{IS_BROWSER, Instant, Mutex, pause, process_id};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::float_mode::FloatMode;

/// How long a helper waits for another loop: a few times what waking it again would cost.
const LINGER: Duration = Duration::from_micros(300);
/// Polls between two offers of the core to another thread.
const SPINS: usize = 256;

// The door is one word: the number of the loop, whether helpers may join it, and how many are in.
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;
const NEXT_LOOP: u64 = 1 << 32;

/// The body of a loop, given a task and the number of the thread that runs it.
type Body<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The threads of one runtime.
pub(crate) struct Team {
    /// Whoever holds the lock leads. A team of one has no helpers.
    helpers: Mutex<Option<Helpers>>,
}

struct Helpers {
    pool: Arc<ThreadPool>,
    board: Arc<Board>,
    /// The process that has the pool's threads.
    process: u32,
    /// Whether any did a task of the last loop.
    have_worked: bool,
}

/// What the leader shares with the helpers.
struct Board {
    door: AtomicU64,
    /// The loop's body, and the mode to run it in.
    job: UnsafeCell<Option<(&'static Body<'static>, Option<FloatMode>)>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// One for each thread, the leader first.
    seats: Box<[Seat]>,
}

// SAFETY: `job` is written only while the door is shut and no helper is inside.
unsafe impl Sync for Board {}

/// A thread's share of the tasks. Equal loops share out alike, which keeps data in its core's cache.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    next: AtomicUsize,
    end: AtomicUsize,
    has_helper: AtomicBool,
}

impl Team {
    /// The caller and `threads - 1` threads of `pool`, or else of a new one.
    pub(crate) fn new(threads: usize, pool: Option<Arc<ThreadPool>>) -> Result<Self, DeviceError> {
        // The constant keeps the pool's code out of a page's download.
        let has_helpers = threads > 1 && !IS_BROWSER;
        let helpers = has_helpers.then(|| Helpers::new(threads, pool)).transpose()?;
        Ok(Self { helpers: helpers.into() })
    }

    /// Calls `body(task, thread)` for each task below `tasks`. No two calls at one time have the
    /// same `thread`. While the team is busy with another caller's loop, this one runs alone.
    ///
    /// Helpers work in `mode`, if one is given. The caller's own is left as it is.
    pub(crate) fn parallel(&self, tasks: usize, mode: Option<FloatMode>, body: &Body<'_>) {
        let mut lead = (tasks > 1 && !IS_BROWSER).then(|| self.helpers.try_lock()).flatten();
        match lead.as_deref_mut().and_then(Helpers::of_this_process) {
            Some(helpers) => helpers.lead(tasks, mode, body),
            None => (0..tasks).for_each(|task| {
                pause();
                body(task, 0);
            }),
        }
    }
}

impl Helpers {
    fn new(threads: usize, pool: Option<Arc<ThreadPool>>) -> Result<Self, DeviceError> {
        let start = || {
            let builder = ThreadPoolBuilder::new().num_threads(threads - 1);
            builder.thread_name(|n| format!("pleach-{n}")).build().map(Arc::new)
        };
        let failed = |error| DeviceError::Unsupported(format!("threads did not start: {error}"));
        let pool = pool.map_or_else(start, Ok).map_err(failed)?;
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let board = Board { door: 0.into(), job: None.into(), panic: Mutex::default(), seats };
        Ok(Self { pool, board: board.into(), process: process_id(), have_worked: false })
    }

    /// `helpers`, which are replaced first if they stayed behind in a fork.
    fn of_this_process(helpers: &mut Option<Self>) -> Option<&mut Self> {
        let Self { board, process, have_worked, .. } = helpers.as_ref()?;
        // Asking the system takes time, which is spent only where it may save a loop from running alone.
        if !have_worked && *process != process_id() {
            // A thread starts in the mode of the one that made it.
            let _mode = FloatMode::Standard.enter();
            *helpers = Self::new(board.seats.len(), None).ok();
        }
        helpers.as_mut()
    }

    fn lead(&mut self, tasks: usize, mode: Option<FloatMode>, body: &Body<'_>) {
        let board = &*self.board;
        let threads = board.seats.len().min(tasks);
        for (thread, seat) in board.seats.iter().enumerate() {
            seat.next.store(tasks * thread.min(threads) / threads, Relaxed);
            seat.end.store(tasks * (thread + 1).min(threads) / threads, Relaxed);
        }
        // SAFETY: no helper is inside, and all have left again before this function returns or
        // unwinds, so none uses `body` beyond its life.
        unsafe { *board.job.get() = Some((transmute::<&Body<'_>, &Body<'static>>(body), mode)) };
        board.door.fetch_add(NEXT_LOOP + OPEN, Release);
        let has_pool = LazyCell::new(|| self.process == process_id());
        for (thread, seat) in board.seats.iter().enumerate().take(threads).skip(1) {
            if !seat.has_helper.load(Relaxed) && *has_pool && !seat.has_helper.swap(true, Acquire) {
                let board = self.board.clone();
                self.pool.spawn(move || board.help(thread));
            }
        }
        self.have_worked = board.work(0, body) < tasks;
        board.door.fetch_and(!OPEN, AcqRel);
        while !poll(|| board.door.load(Acquire) & INSIDE == 0) {}
        if let Some(panic) = board.panic.lock().take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Helpers {
    /// Ending a pool wakes its threads, through locks that a fork may have left held for good.
    fn drop(&mut self) {
        if self.process != process_id() {
            forget(self.pool.clone());
        }
    }
}

impl Board {
    /// Does the thread's own tasks, and then any that others have not started. It gives how many.
    fn work(&self, thread: usize, body: &Body<'_>) -> usize {
        let mut done = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for seat in self.seats[thread..].iter().chain(&self.seats[..thread]) {
                let end = seat.end.load(Relaxed);
                let claim = |next| (next < end).then_some(next + 1);
                while let Ok(task) = seat.next.fetch_update(Relaxed, Relaxed, claim) {
                    body(task, thread);
                    done += 1;
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock() = Some(panic);
        }
        done
    }

    fn help(&self, thread: usize) {
        let (mut finished, mut idle) = (0, Duration::ZERO);
        while idle < LINGER {
            let enter =
                |door: u64| (door & OPEN != 0 && door / NEXT_LOOP != finished).then_some(door + 1);
            let (mut entered, start) = (None, Instant::now());
            poll(|| {
                entered = self.door.fetch_update(Acquire, Relaxed, enter).ok();
                entered.is_some()
            });
            // Time off the core does not count. A helper that was woken on the leader's core must stay
            // runnable, or the system never finds a reason to move it to another.
            idle += start.elapsed().min(LINGER / 16);
            let Some(door) = entered else { continue };
            // SAFETY: the leader set `job` before opening, and keeps it alive while anyone is in.
            if let Some((body, mode)) = unsafe { *self.job.get() } {
                let _mode = mode.map(FloatMode::enter);
                self.work(thread, body);
            }
            self.door.fetch_sub(1, Release);
            (finished, idle) = (door / NEXT_LOOP, Duration::ZERO);
        }
        self.seats[thread].has_helper.store(false, Release);
    }
}

/// Whether `is_ready` came true within a short spin. If not, other threads get a turn on the core.
fn poll(mut is_ready: impl FnMut() -> bool) -> bool {
    for _ in 0..SPINS {
        if is_ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    std::thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn team(threads: usize) -> Team {
        Team::new(threads, None).unwrap()
    }

    #[test]
    fn every_task_runs_once_whoever_else_is_calling() {
        let team = team(4);
        let caller = || {
            for tasks in (0..600).map(|round| round % 23) {
                let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                team.parallel(tasks, None, &|task, _| _ = counts[task].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| drop([scope.spawn(caller), scope.spawn(caller)]));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_team() {
        let team = team(3);
        let failing = || team.parallel(9, None, &|task, _| assert_ne!(task, 7));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let sum = AtomicUsize::new(0);
        team.parallel(9, None, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 36);
    }
}
