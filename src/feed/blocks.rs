//! How a program's time is shared among its blocks, which run as often as its loops and branches say.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One block's part in the time of its program's kernels.
#[derive(Clone)]
pub(crate) struct BlockShare {
    /// By block: the nanoseconds so far.
    totals: Arc<[AtomicU64]>,
    block: usize,
}

impl BlockShare {
    /// Those of a program with so many `blocks`.
    pub(crate) fn each(blocks: usize) -> impl Iterator<Item = Self> {
        let totals: Arc<[_]> = (0..blocks).map(|_| AtomicU64::new(0)).collect();
        (0..blocks).map(move |block| Self { totals: Arc::clone(&totals), block })
    }

    pub(super) fn add(&self, ns: u64) {
        if self.totals.len() > 1 {
            self.totals[self.block].fetch_add(ns, Relaxed);
        }
    }

    pub(super) fn get(&self) -> f64 {
        let all: f64 = self.totals.iter().map(|ns| ns.load(Relaxed) as f64).sum();
        if all > 0.0 { self.totals[self.block].load(Relaxed) as f64 / all } else { 1.0 }
    }
}
