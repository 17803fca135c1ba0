//! Holds kernels against the reference.
//!
//! One [`InputMaker`] and one [`Rig`] serve three policies: a quick check for generated kernels, a
//! wary one for adopted kernels, and audits of those in live runs.

mod adopted;
mod auditor;
mod digest;
mod generated;
mod inputs;
mod pages;
mod rig;

pub(crate) use adopted::{AdoptedCheck, Refused};
pub use auditor::Auditor;
use digest::Digest;
pub(crate) use generated::{GeneratedCheck, Uncheckable, poison};
pub(crate) use inputs::{InputMaker, Values};
pub(crate) use rig::Rig;
