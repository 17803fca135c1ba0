//! Writes and reads the dispatch and miss telemetry of Pleach.
//!
//! A *feed* is a stream of [`Record`]s. A *dispatch* says which kernel ran for a region and how
//! often; a *miss* says that a better kernel is wanted there, and why. A [`Feed`] tells an engine
//! where to write them.

mod error;
mod feed;
mod histogram;
mod record;
#[doc(hidden)]
pub mod recording;
mod sink;

pub use error::Error;
pub use feed::{Feed, Mode};
pub use record::{
    Candidate, Details, Hardware, Implementation, Kind, LineError, Reason, Record, ShapeCount,
};
pub use sink::Sink;
