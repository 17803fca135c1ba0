//! What can go wrong in laying out and running a plan.

use pleach_graph::{Backing, GraphError, TensorError};
use pleach_kernel::{DeviceError, panic_message};

/// Why a run stopped. `pleach::Error` has the words for users.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum RunError {
    /// The graph does not allow the sizes, or an opaque op failed.
    #[error(transparent)]
    Graph(#[from] GraphError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The kernel with this `backing`, which is that `launch` of its step, failed or was found wrong.
    #[error("a kernel failed: {cause}")]
    Kernel { backing: Box<Backing>, launch: usize, cause: String },
    /// A kernel raised its fault flag.
    #[error("{}", .0.description)]
    BadIndex(BadIndex),
    /// A kernel's guard did not admit its inputs.
    #[error("a kernel may not be given these inputs")]
    Declined,
    /// A value of this type is past what kernels can index.
    #[error("{0} is too large")]
    TooLarge(String),
    /// The run works in `needed` bytes, which with those `in_use` pass the `limit`.
    #[error("the memory limit is reached")]
    MemoryLimit { needed: u64, in_use: u64, limit: u64 },
}

/// An index that was out of range.
#[derive(Clone, Debug)]
pub struct BadIndex {
    /// How many valid indices there were, not counting negative ones.
    pub positions: usize,
    /// The index, if it is known. A kernel reports only the positions.
    pub index: Option<i64>,
    /// All that is known of it, in words.
    pub description: String,
}

/// Runs `work`, and gives the message of its panic if it panics.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .map_err(|panic| format!("it panicked: {}", panic_message(&*panic)))
}
