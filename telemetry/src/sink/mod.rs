//! Where records go.

mod folder;
mod lines;

use std::io;
use std::sync::mpsc::{SyncSender, TrySendError};

pub(crate) use folder::{Folder, TRIMMED_MARKER};
pub(crate) use lines::Lines;

use crate::Record;

/// Takes an engine's records. It is called on the engine's telemetry thread, so a slow sink never
/// delays a run.
pub trait Sink: Send + 'static {
    /// Takes one record. An error must mean that it was not taken: the engine keeps its counts, and
    /// those of the records behind it, for the next flush.
    fn write(&mut self, record: &Record) -> io::Result<()>;

    /// Called at the end of a flush. After an error it is called again at the next one.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Channel(pub SyncSender<Record>);

impl Sink for Channel {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.0.try_send(record.clone()).map_err(|error| match error {
            TrySendError::Full(_) => io::Error::new(io::ErrorKind::WouldBlock, "channel is full"),
            TrySendError::Disconnected(_) => {
                io::Error::new(io::ErrorKind::BrokenPipe, "channel has no receiver")
            }
        })
    }
}
