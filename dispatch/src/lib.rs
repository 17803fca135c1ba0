//! The decisions of Pleach: which kernels run, and where.
//!
//! A [`Dispatcher`] holds what an engine's programs share: devices, the binding table and the tuning
//! cache. A [`Compiler`] holds what one program's plans share, and a [`Context`] is the making of one
//! plan. There [`select()`], [`force`] or [`PinnedFile::replay`] gives [`Choices`], and [`assemble()`]
//! turns those into a plan. Nothing runs here but trials, and devices are known only as
//! [`Runtime`](pleach_kernel::Runtime)s.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod adopt;
mod assemble;
mod cache;
mod candidates;
mod check;
mod choices;
mod context;
mod decision;
mod devices;
mod dictate;
mod dispatcher;
mod error;
mod example;
mod floors;
mod guard;
mod pinned;
mod record;
mod replacement;
mod rewrite;
mod select;
mod settings;
mod subprogram;
mod table;
mod threads;
mod tune;

pub use adopt::AdoptedKernel;
pub use assemble::{Plans, assemble};
pub use cache::{Cache, CacheStorage};
pub use candidates::Candidates;
pub use check::Auditor;
pub use choices::{Choice, Choices, KernelChoice, Selection};
pub use context::{Compiler, Context, Identity, identity};
pub use decision::{Decision, Standing};
pub use devices::{DeviceSource, Residence};
pub use dictate::{Forced, force};
pub use dispatcher::{Dispatcher, Statistics};
pub use error::{AdoptError, KernelFault, PlanningError};
pub use example::sizes_for;
pub use floors::{Floors, Needs, Quieten};
pub use pinned::{PinnedFile, PinnedPlan, Pinning};
pub use record::{CandidateRecord, Outcome, Stop, TuningRecord};
pub use rewrite::{Implementation, Rewrite};
pub use select::{Brief, Effort, select};
pub use settings::{Placement, Progress, Records, Settings, Tuning, TuningMode};
pub use subprogram::Subprogram;
pub use table::{Body, Build, Entry, Recipe, Table, UserKernel};
pub use threads::{ForkSafeLock, Interrupt, Pace};
