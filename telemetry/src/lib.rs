//! Writes and reads the dispatch and miss telemetry of Pleach.
//!
//! A *feed* is a stream of [`Record`]s. A *dispatch* says which kernel ran for a region and how
//! often; a *miss* says that a better kernel is wanted there, and why. A [`Feed`] tells an engine
//! where to write them, a [`Reader`] reads them back, and a [`Ranking`] orders the misses by the
//! time that a better kernel could win.
//!
//! ```no_run
//! use pleach_telemetry::{Filter, Ranking, Reader};
//!
//! let mut reader = Reader::open(["feed"])?;
//! let mut ranking = Ranking::new(Filter::new().device("H100"));
//! ranking.read(&mut reader)?;
//! eprint!("{}", reader.report());
//! for demand in ranking.rows().iter().take(5) {
//!     println!("{demand}");
//! }
//! # Ok::<(), pleach_telemetry::Error>(())
//! ```

mod counted;
mod demand;
mod error;
mod escape;
mod feed;
mod histogram;
mod reader;
mod record;
#[doc(hidden)]
pub mod recording;
mod sink;

#[doc(hidden)]
pub use counted::Counted;
pub use demand::{Demand, Filter, Ranking};
pub use error::Error;
pub use escape::Escaped;
pub use feed::{Feed, Mode};
pub use reader::{Gap, Reader, Report, SkippedLine};
pub use record::{
    Candidate, Details, Hardware, Implementation, Kind, LineError, Reason, Record, ShapeCount,
};
pub use sink::Sink;
