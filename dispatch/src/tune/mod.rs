//! The tuner: checks and times the candidates for one piece on one device.

mod cache;
mod check;
mod inputs;
mod race;
mod record;
mod trial;

pub use cache::{Cache, replace_file};
pub(crate) use inputs::{Domain, made_up};
pub(crate) use race::{Course, race};
pub use record::{CandidateRecord, Outcome, Stop, TuningRecord};
pub(crate) use trial::{Grounds, Trial};
