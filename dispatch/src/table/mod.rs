//! The binding table: the kernels that users have adopted.
//!
//! A table never changes. Adopting or revoking copies it, edits the copy and swaps that in, with
//! the next generation number, so a run needs no lock to learn that its plan is out of date.

mod recipe;
mod sizes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use indexmap::IndexMap;
use pleach_fusion::Catalog;
use pleach_graph::{Backing, KernelId};
use pleach_platform::OnceLock;

pub use self::recipe::{Body, Build, Recipe, UserKernel};

/// One adoption.
pub struct Entry {
    /// What its adoption gave.
    pub id: KernelId,
    /// The kernel.
    pub kernel: UserKernel,
    /// Whether it wins wherever it is right, even if it is slower.
    pub(crate) pinned: AtomicBool,
    /// Why it may no longer run, if it failed after it was adopted.
    pub(crate) quarantine: OnceLock<String>,
}

impl Entry {
    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned.load(SeqCst)
    }
}

/// One state of the binding table.
#[derive(Default)]
pub struct Table {
    /// How many edits came before it.
    pub generation: u64,
    /// The oldest is first.
    pub entries: IndexMap<KernelId, Arc<Entry>>,
    /// Made on demand, so that a row of adoptions does not make it again and again.
    catalog: OnceLock<Catalog>,
}

impl Table {
    pub(crate) fn new(generation: u64, entries: IndexMap<KernelId, Arc<Entry>>) -> Self {
        Self { generation, entries, catalog: OnceLock::new() }
    }

    /// Its kernels, as the rewrite needs them.
    pub(crate) fn catalog(&self) -> &Catalog {
        self.catalog
            .get_or_init(|| self.entries.values().map(|entry| entry.kernel.offer()).collect())
    }

    /// The adoption behind `backing`.
    pub(crate) fn entry(&self, backing: &Backing) -> Option<&Arc<Entry>> {
        match backing {
            Backing::Generated => None,
            Backing::Adopted { id, .. } => self.entries.get(id),
        }
    }

    /// Whether `entry` may run.
    pub fn serves(&self, entry: &Entry) -> bool {
        self.entries.contains_key(&entry.id) && entry.quarantine.get().is_none()
    }
}
