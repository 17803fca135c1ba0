use std::io;
use std::path::PathBuf;

/// Why a feed could not be opened, written or read.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A feed's folder or one of its files could not be used.
    #[error("telemetry feed {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// The folder or file.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// The folder's size bound leaves no room for records.
    #[error("a telemetry folder needs a bound of at least {least} bytes, not {given}")]
    #[non_exhaustive]
    BoundTooSmall {
        /// The bound asked for.
        given: u64,
        /// The smallest bound allowed.
        least: u64,
    },
    /// The sink refused a record. Its counts are kept for the next flush.
    #[error("the telemetry sink failed: {0}")]
    Sink(io::Error),
    /// The thread that flushes could not be started.
    #[error("cannot start the telemetry thread: {0}")]
    Thread(io::Error),
    /// The sink panicked, and nothing more is recorded.
    #[error("telemetry has stopped because its sink panicked")]
    Stopped,
    /// In a browser, the page itself asked for a flush. It goes ahead, but cannot be waited for.
    #[error("a page cannot wait for a flush: make this call inside `pleach::unblock`")]
    WouldBlock,
}

/// The message, since this is what `main` and `unwrap` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn file(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::File { path: path.into(), cause }
    }
}
