//! The bound on the memory that a program's workspaces hold.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use pleach_platform::Mutex;

use crate::RunError;

/// Without a limit, a program's workspaces hold at most this much beyond what is running.
const KEPT_BYTES: u64 = 1 << 30;

/// Past this many workspaces, a new one takes the place of an idle one. Each has scratch memory that
/// is not counted in bytes.
const KEPT_WORKSPACES: u64 = 512;

/// Where workspaces wait between runs.
pub(super) trait Pool: Send + Sync {
    /// Gives whether there was one.
    fn drop_an_idle_workspace(&self) -> bool;
}

/// The working memory of one program.
pub struct Budget {
    limit: Option<u64>,
    held: AtomicU64,
    workspaces: AtomicU64,
    /// The one that was made or last searched longest ago is first.
    pools: Mutex<VecDeque<Weak<dyn Pool>>>,
}

impl Budget {
    /// One that refuses the runs that would pass `limit`.
    pub fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self { limit, held: 0.into(), workspaces: 0.into(), pools: Mutex::default() })
    }

    /// Checks that a run that works in `needed` bytes would fit if it were the only one.
    pub fn admit(&self, needed: u64) -> Result<(), RunError> {
        match self.limit {
            Some(limit) if needed > limit => {
                Err(RunError::MemoryLimit { needed, in_use: 0, limit })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_pool(&self, pool: Weak<dyn Pool>) {
        let mut pools = self.pools.lock();
        // Only before the list grows, since a graph may have thousands of blocks.
        if pools.len() == pools.capacity() {
            pools.retain(|pool| pool.strong_count() > 0);
            let alive = pools.len();
            pools.reserve(alive);
        }
        pools.push_back(pool);
    }

    /// Takes `bytes`, dropping idle workspaces if that keeps the total within the bound. If it
    /// cannot be kept there, nothing is taken.
    fn take_within_bound(&self, bytes: u64) -> bool {
        let bound = self.limit.unwrap_or(KEPT_BYTES);
        let raised = |held: u64| held.checked_add(bytes).filter(|&total| total <= bound);
        let take = || self.held.fetch_update(Relaxed, Relaxed, raised).is_ok();
        while !take() {
            if !self.drop_an_idle_workspace() {
                return take();
            }
        }
        true
    }

    /// Gives whether there was one.
    fn drop_an_idle_workspace(&self) -> bool {
        let mut pools = self.pools.lock();
        let drops =
            |pool: &Weak<dyn Pool>| pool.upgrade().is_some_and(|own| own.drop_an_idle_workspace());
        pools.iter().position(drops).map(|searched| pools.rotate_left(searched)).is_some()
    }
}

/// One workspace's part of a budget.
pub(super) struct Share {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Share {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        if budget.workspaces.fetch_add(1, Relaxed) >= KEPT_WORKSPACES {
            budget.drop_an_idle_workspace();
        }
        Self { budget: Arc::clone(budget), bytes: 0 }
    }

    pub(super) fn resize(&mut self, needed: u64) -> Result<(), RunError> {
        let Budget { limit, held, .. } = &*self.budget;
        self.budget.admit(needed)?;
        if needed <= self.bytes {
            held.fetch_sub(self.bytes - needed, Relaxed);
        } else if !self.budget.take_within_bound(needed - self.bytes) {
            if let Some(limit) = *limit {
                let in_use = held.load(Relaxed) - self.bytes;
                return Err(RunError::MemoryLimit { needed, in_use, limit });
            }
            held.fetch_add(needed - self.bytes, Relaxed);
        }
        self.bytes = needed;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Relaxed);
        self.budget.workspaces.fetch_sub(1, Relaxed);
    }
}
