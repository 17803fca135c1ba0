//! How work on a device fails.

use std::any::Any;

use pleach_graph::GraphError;

/// A device could not do what was asked.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// It lacks a feature, or the work is past one of its limits.
    #[error("{0}")]
    Unsupported(String),
    /// A kernel did not build.
    #[error("a kernel did not compile: {0}")]
    Compile(String),
    /// An allocation failed.
    #[error("out of memory: {bytes} bytes could not be allocated")]
    OutOfMemory {
        /// The size asked for.
        bytes: u64,
    },
    /// A launch failed or panicked.
    #[error("a kernel failed: {message}")]
    Launch {
        /// Its position in the sequence.
        launch: usize,
        /// The cause.
        message: String,
    },
    /// The driver refused a command, or a buffer is another device's.
    #[error("the device refused a command: {0}")]
    Validation(String),
    /// The device is gone.
    #[error("the device was lost: {0}")]
    DeviceLost(String),
    /// In a browser, the page itself made a call that may have to wait.
    #[error(
        "a page cannot wait for a GPU: use `submit`, or make this call inside `pleach::unblock`"
    )]
    WouldBlock,
}

impl DeviceError {
    /// Refuses a caller that cannot wait.
    #[doc(hidden)]
    #[inline]
    pub fn unless_caller_can_wait() -> Result<(), Self> {
        if pleach_platform::can_wait() { Ok(()) } else { Err(Self::WouldBlock) }
    }
}

pleach_graph::debug_as_display!(DeviceError);

/// A launch at sizes that do not fit its kernel is a command that no device takes.
impl From<GraphError> for DeviceError {
    fn from(error: GraphError) -> Self {
        Self::Validation(error.to_string())
    }
}

/// What a caught panic said.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
