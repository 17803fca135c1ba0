use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use crate::sink::{Channel, Folder, Lines, SharedSink};
use crate::{Error, Record, Sink};

/// How much an engine records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Nothing: no thread is started and no folder is made.
    Off,
    /// Winners, misses and counts.
    Coarse,
    /// The losers too, with their times.
    #[default]
    Detailed,
}

/// Where an engine's telemetry goes, and how often.
///
/// ```
/// use pleach_telemetry::{Feed, Mode};
/// use std::time::Duration;
///
/// let feed = Feed::directory("feed")
///     .mode(Mode::Coarse)
///     .interval(Duration::from_secs(60))
///     .max_bytes(16 << 20);
/// ```
#[derive(Debug)]
#[must_use]
pub struct Feed {
    destination: Destination,
    pub(crate) mode: Mode,
    pub(crate) interval: Duration,
    max_bytes: u64,
}

enum Destination {
    Folder(PathBuf),
    Sink(SharedSink),
}

impl fmt::Debug for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.fmt(formatter),
            Self::Sink(_) => formatter.write_str("Sink"),
        }
    }
}

impl Feed {
    /// A folder of rotating files, which many engines and processes may share.
    pub fn directory(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        // The process may change its working directory later.
        Self::to(Destination::Folder(std::path::absolute(&path).unwrap_or(path)))
    }

    /// JSON Lines on any writer, dispatches and misses mixed.
    pub fn writer(writer: impl Write + Send + 'static) -> Self {
        Self::sink(Lines::new(writer))
    }

    /// A channel that holds up to `capacity` records (at least one) for a consumer in this process.
    /// While it is full, the engine keeps the counts for a later flush.
    pub fn channel(capacity: usize) -> (Self, Receiver<Record>) {
        let (sender, receiver) = mpsc::sync_channel(capacity.max(1));
        (Self::sink(Channel(sender)), receiver)
    }

    /// A sink of your own.
    pub fn sink(sink: impl Sink) -> Self {
        Self::to(Destination::Sink(SharedSink::new(sink)))
    }

    fn to(destination: Destination) -> Self {
        let interval = Duration::from_secs(10);
        Self { destination, mode: Mode::default(), interval, max_bytes: 256 << 20 }
    }

    /// How much to record. The default is [`Mode::Detailed`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The time between flushes: 10 s by default, and at least 1 ms.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval: interval.max(Duration::from_millis(1)), ..self }
    }

    /// The size that a [directory](Self::directory) is trimmed to by deleting its oldest files:
    /// 256 MiB by default. An engine refuses less than 4 KiB. Other destinations ignore it.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// The sink for one engine in one process.
    pub(crate) fn open(&self, engine: &str) -> Result<Box<dyn Sink>, Error> {
        Ok(match &self.destination {
            Destination::Folder(path) => Box::new(Folder::open(path, engine, self.max_bytes)?),
            Destination::Sink(sink) => Box::new(sink.clone()),
        })
    }
}
