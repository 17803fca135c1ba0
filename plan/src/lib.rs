//! Plans, their buffers and their executor.
//!
//! A [`Plan`] is a small program over devices: transfers, launches and calls on the host, with a
//! buffer for every operand. It is laid out from [`Tasks`], which are compiled kernels in order, and
//! an [`Executor`] runs it. Nothing here knows why those kernels were chosen. A graph with control
//! flow has an [`Outline`], and a plan for each block of that.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod composed;
mod data;
mod device;
mod error;
mod executor;
mod faults;
mod journal;
mod layout;
mod order;
mod outline;
mod plan;
mod recompute;
mod rules;
mod spares;
mod tasks;
mod text;
mod trust;
mod weights;

pub use composed::Composed;
pub use data::{Data, DeviceData, Extents};
pub use device::Device;
pub use error::{BadIndex, RunError, contain};
pub use executor::{Budget, Executor, Issue, Relay, Run, Seen, Watcher, Workspace};
pub use faults::Diagnosis;
pub use journal::{Journal, journal_kernel};
pub use layout::{CompileJournal, Overwriting, lay_out};
pub use outline::{Block, Control, Outline};
pub use plan::Plan;
pub use rules::{SizeRules, check_indexable};
pub use spares::Spares;
pub use tasks::{Guard, Launchable, Tasks};
pub use trust::{runs_per_wait, runs_to_trust};
pub use weights::{Weight, Weights};
