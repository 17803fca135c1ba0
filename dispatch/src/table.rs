//! The binding table: the kernels that users have adopted.
//!
//! A table never changes. Adopting or revoking copies it, edits the copy and swaps that in, with
//! the next generation number, so a run needs no lock to learn that its plan is out of date.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use pleach_graph::{Backing, KernelId, Sizes, Tensor};
use pleach_kernel::{Compiled, RuntimeError};

use crate::Device;
use crate::structure::Outline;

/// A user's kernel, whatever its runtime. A `site` is the outline of a Fused node that it backs.
pub(crate) trait UserKernel: Send + Sync {
    /// The name that the user gave it.
    fn name(&self) -> &str;

    /// A hash of its code, if there can be one. Without it, times last only as long as the adoption.
    fn revision(&self) -> Option<u64>;

    /// The names of its variants, each a candidate of its own; at least one.
    fn variants(&self) -> Vec<String>;

    /// For each input of a launch, the input of `site`.
    fn operands(&self, site: &Outline) -> Vec<usize>;

    /// The condition of its gate that does not hold at these sizes, if any.
    fn refusal(&self, site: &Outline, sizes: &Sizes) -> Option<String>;

    /// Builds a variant for `site`.
    fn compile(
        &self,
        device: &Device,
        site: &Outline,
        variant: &str,
    ) -> Result<Arc<dyn Compiled>, RuntimeError>;

    /// Holds `compiled` against `site` throughout the bucket of `sizes`. `constants` has an entry
    /// for each input of the site.
    fn check(
        &self,
        device: &Device,
        site: &Outline,
        constants: &[Option<Tensor>],
        compiled: &Arc<dyn Compiled>,
        sizes: &Sizes,
    ) -> Result<(), String>;
}

/// One adoption.
pub(crate) struct Entry {
    pub(crate) id: KernelId,
    pub(crate) kernel: Box<dyn UserKernel>,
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

#[derive(Clone, Default)]
pub(crate) struct Table {
    pub(crate) generation: u64,
    pub(crate) entries: IndexMap<KernelId, Arc<Entry>>,
}

impl Table {
    /// The adoption behind `backing`.
    pub(crate) fn entry(&self, backing: &Backing) -> Option<&Arc<Entry>> {
        match backing {
            Backing::Generated => None,
            Backing::Adopted { id, .. } => self.entries.get(id),
        }
    }

    /// Whether `entry` may run.
    pub(crate) fn serves(&self, entry: &Entry) -> bool {
        self.entries.contains_key(&entry.id) && entry.quarantine.get().is_none()
    }
}
