//! Where records go.

mod folder;
mod lines;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, TrySendError};

pub(crate) use folder::{Folder, TRIMMED_MARKER};
pub(crate) use lines::Lines;

use pleach_platform::Mutex;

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

/// The user's sink, which a forked process goes on using. Dropping any clone drops the sink.
#[derive(Clone)]
pub(crate) struct SharedSink(Arc<Mutex<Option<Box<dyn Sink>>>>);

impl SharedSink {
    pub fn new(sink: impl Sink) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(sink)))))
    }

    /// One thread in each process uses it, so only a fork can leave it locked.
    fn with(&self, call: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> io::Result<()> {
        let outcome = self.0.try_lock().and_then(|mut sink| sink.as_deref_mut().map(call));
        outcome.unwrap_or_else(|| Err(io::Error::other("it was in use when this process forked")))
    }
}

impl Sink for SharedSink {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.with(|sink| sink.write(record))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with(Sink::flush)
    }
}

impl Drop for SharedSink {
    fn drop(&mut self) {
        drop(self.0.try_lock().and_then(|mut sink| sink.take()));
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
