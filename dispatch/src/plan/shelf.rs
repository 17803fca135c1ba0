//! Where workspaces wait between runs, and the bound on the memory that they hold.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Plan, Workspace};
use crate::Error;

/// How many workspaces a shelf keeps. More runs than this at once make and drop their own.
const KEPT_WORKSPACES: usize = 64;

/// Without a limit, a program's workspaces hold at most this much beyond what is running.
const KEPT_BYTES: u64 = 1 << 30;

/// Workspaces of one plan.
pub(crate) struct Shelf(Box<[Mutex<Option<Box<Workspace>>>]>);

impl Shelf {
    /// Lends `work` a workspace for `plan`, without waiting for one.
    pub(super) fn lend<T, E: From<Error>>(
        &self,
        plan: &Plan,
        work: impl FnOnce(&mut Workspace) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut place = self.0.iter().find_map(Mutex::try_lock);
        // Taken out, so that one that a panic left halfway through a run is not used again.
        let kept = place.as_deref_mut().and_then(Option::take);
        let mut workspace = kept.map_or_else(|| Workspace::new(plan).map(Box::new), Ok)?;
        let outcome = work(&mut workspace);
        if let Some(place) = place.as_deref_mut().filter(|_| workspace.is_sized()) {
            *place = Some(workspace);
        }
        outcome
    }
}

/// The working memory of one program.
pub(crate) struct Budget {
    limit: Option<u64>,
    held: AtomicU64,
    /// The oldest is first.
    shelves: Mutex<Vec<Weak<Shelf>>>,
}

impl Budget {
    pub(crate) fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicU64::new(0), shelves: Mutex::default() })
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    /// Checks that a run that works in `needed` bytes would fit if it were the only one.
    pub(crate) fn admit(&self, needed: u64) -> Result<(), Error> {
        match self.limit {
            Some(limit) if needed > limit => Err(Error::MemoryLimit { needed, in_use: 0, limit }),
            _ => Ok(()),
        }
    }

    pub(super) fn new_shelf(&self) -> Arc<Shelf> {
        let shelf = Arc::new(Shelf((0..KEPT_WORKSPACES).map(|_| Mutex::default()).collect()));
        let mut shelves = self.shelves.lock();
        shelves.retain(|shelf| shelf.strong_count() > 0);
        shelves.push(Arc::downgrade(&shelf));
        shelf
    }

    /// Takes `bytes`, dropping idle workspaces if that keeps the total within the bound. If it
    /// cannot be kept there, nothing is taken.
    fn take_within_bound(&self, bytes: u64) -> bool {
        let bound = self.limit.unwrap_or(KEPT_BYTES);
        let raised = |held: u64| held.checked_add(bytes).filter(|&total| total <= bound);
        let take = || self.held.fetch_update(Relaxed, Relaxed, raised).is_ok();
        take() || {
            let shelves = self.shelves.lock();
            shelves.iter().filter_map(Weak::upgrade).any(|shelf| {
                let mut idle = shelf.0.iter().filter_map(|place| place.try_lock()?.take());
                idle.any(|workspace| {
                    drop(workspace);
                    take()
                })
            }) || take()
        }
    }
}

/// One workspace's part of a budget.
pub(super) struct Share {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Share {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), bytes: 0 }
    }

    pub(super) fn resize(&mut self, needed: u64) -> Result<(), Error> {
        let Budget { limit, held, .. } = &*self.budget;
        self.budget.admit(needed)?;
        if needed <= self.bytes {
            held.fetch_sub(self.bytes - needed, Relaxed);
        } else if !self.budget.take_within_bound(needed - self.bytes) {
            if let Some(limit) = *limit {
                let in_use = held.load(Relaxed) - self.bytes;
                return Err(Error::MemoryLimit { needed, in_use, limit });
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
    }
}
