//! Parallel loops that start in a fraction of a microsecond.
//!
//! Waking a pool's threads costs more than a small kernel. So the calling thread *leads* each loop
//! itself, and *helpers* borrowed from the pool join in once they are awake. They then watch for
//! more loops, and go back to the pool when none has come for a while. The leader never waits for a
//! helper that has not joined, so a busy pool only makes a loop slower.

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::ThreadPool;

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
    /// None for a team of one.
    pool: Option<Arc<ThreadPool>>,
    leader: Mutex<()>,
    board: Arc<Board>,
}

/// What the leader shares with the helpers.
struct Board {
    door: AtomicU64,
    body: UnsafeCell<Option<&'static Body<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// One for each thread, the leader first.
    seats: Box<[Seat]>,
}

// SAFETY: `body` is written only while the door is shut and no helper is inside.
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
    /// The caller and `threads - 1` threads of `pool`.
    pub(crate) fn new(threads: usize, pool: Option<Arc<ThreadPool>>) -> Self {
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let board = Board { door: 0.into(), body: None.into(), panic: Mutex::default(), seats };
        Self { pool: pool.filter(|_| threads > 1), leader: Mutex::default(), board: board.into() }
    }

    /// Calls `body(task, thread)` for each task below `tasks`. No two calls at one time have the
    /// same `thread`. While the team is busy with another caller's loop, this one runs alone.
    pub(crate) fn parallel(&self, tasks: usize, body: &Body<'_>) {
        let pool = self.pool.as_ref().filter(|_| tasks > 1);
        let Some((pool, _lead)) = pool.and_then(|pool| Some((pool, self.leader.try_lock()?)))
        else {
            return (0..tasks).for_each(|task| body(task, 0));
        };
        let board = &*self.board;
        let threads = board.seats.len().min(tasks);
        for (thread, seat) in board.seats.iter().enumerate() {
            seat.next.store(tasks * thread.min(threads) / threads, Relaxed);
            seat.end.store(tasks * (thread + 1).min(threads) / threads, Relaxed);
        }
        // SAFETY: no helper is inside, and all have left again before this function returns or
        // unwinds, so none uses `body` beyond its life.
        unsafe { *board.body.get() = Some(std::mem::transmute::<&Body<'_>, &Body<'static>>(body)) };
        board.door.fetch_add(NEXT_LOOP + OPEN, Release);
        for (thread, seat) in board.seats.iter().enumerate().take(threads).skip(1) {
            if !seat.has_helper.load(Relaxed) && !seat.has_helper.swap(true, Acquire) {
                let board = self.board.clone();
                pool.spawn(move || board.help(thread));
            }
        }
        board.work(0, body);
        board.door.fetch_and(!OPEN, AcqRel);
        while !poll(|| board.door.load(Acquire) & INSIDE == 0) {}
        if let Some(panic) = board.panic.lock().take() {
            resume_unwind(panic);
        }
    }
}

impl Board {
    /// Does the thread's own tasks, and then any that others have not started.
    fn work(&self, thread: usize, body: &Body<'_>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for seat in self.seats[thread..].iter().chain(&self.seats[..thread]) {
                let end = seat.end.load(Relaxed);
                let claim = |next| (next < end).then_some(next + 1);
                while let Ok(task) = seat.next.fetch_update(Relaxed, Relaxed, claim) {
                    body(task, thread);
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock() = Some(panic);
        }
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
            // SAFETY: the leader set `body` before opening, and keeps it alive while anyone is in.
            if let Some(body) = unsafe { *self.body.get() } {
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
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        Team::new(threads, Some(pool.into()))
    }

    #[test]
    fn every_task_runs_once_whoever_else_is_calling() {
        let team = team(4);
        let caller = || {
            for tasks in (0..600).map(|round| round % 23) {
                let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                team.parallel(tasks, &|task, _| _ = counts[task].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| drop([scope.spawn(caller), scope.spawn(caller)]));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_team() {
        let team = team(3);
        let failing = || team.parallel(9, &|task, _| assert_ne!(task, 7));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let sum = AtomicUsize::new(0);
        team.parallel(9, &|task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 36);
    }
}
