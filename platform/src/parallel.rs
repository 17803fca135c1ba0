//! Sharing jobs among threads that end with them, so that a process that forks leaves none behind.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

use crate::{lock, pause};

/// What `work` makes of each of `jobs`, in their order. It runs on this thread, and on as many as start
/// of `threads - 1` more.
pub fn in_parallel<T, R: Send>(
    threads: usize,
    jobs: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let (helpers, jobs) = (threads.min(jobs.len()).saturating_sub(1), Mutex::new(jobs.enumerate()));
    let drain = || {
        let taken = std::iter::from_fn(|| lock(&jobs).next()).inspect(|_| pause());
        Vec::from_iter(taken.map(|(position, job)| (position, work(job))))
    };
    let mut results = thread::scope(|scope| {
        let start =
            |_| thread::Builder::new().name("pleach-share".into()).spawn_scoped(scope, drain);
        let (helpers, mut results) = (Vec::from_iter((0..helpers).flat_map(start)), drain());
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}
