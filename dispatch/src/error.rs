//! What can go wrong in making a plan, and in adopting a kernel.

use pleach_kernel::DeviceError;
use pleach_plan::RunError;

/// No plan could be made. `pleach::Error` has the words for users.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PlanningError {
    /// What a run could have met too.
    #[error(transparent)]
    Run(RunError),
    /// No device that the program may use is there.
    #[error("no device is available: {0}")]
    NoDevice(String),
    /// Pinned plans are malformed, or do not fit.
    #[error("{0}")]
    PinnedPlans(String),
    /// A generated kernel did not compile or was wrong, and the engine is strict.
    #[error("{0}")]
    FaultyKernel(String),
    /// Its [`Interrupt`](crate::Interrupt) came.
    #[error("it was interrupted")]
    Interrupted,
}

impl<E: Into<RunError>> From<E> for PlanningError {
    fn from(error: E) -> Self {
        Self::Run(error.into())
    }
}

impl PlanningError {
    /// Whether it tells of the moment, and nothing of the kernel that met it.
    pub(crate) fn is_passing(&self) -> bool {
        matches!(
            self,
            Self::Interrupted | Self::Run(RunError::Device(DeviceError::OutOfMemory { .. }))
        )
    }
}

/// A kernel was not adopted.
#[derive(Clone, PartialEq, thiserror::Error)]
#[error("the kernel {kernel:?} is refused: {fault}")]
#[non_exhaustive]
pub struct AdoptError {
    /// Its name, with the setting of its tunable constants if the fault is in one of those.
    pub kernel: String,
    /// Why.
    pub fault: KernelFault,
}

pleach_graph::debug_as_display!(AdoptError);

/// What is wrong with a kernel.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum KernelFault {
    /// Its pattern, gate and options do not fit together.
    #[error("{0}")]
    Declaration(String),
    /// The engine has no device that it could run on.
    #[error("{0}")]
    NoDevice(String),
    /// Its code is invalid, or the device cannot run it.
    #[error("it does not compile: {0}")]
    Compile(String),
    /// It was wrong, or failed, on made-up inputs.
    #[error("on {inputs}: {problem}")]
    #[non_exhaustive]
    Trial {
        /// Their dtypes and shapes.
        inputs: String,
        /// The element and the values expected and got, or the failure.
        problem: String,
    },
    /// At most sizes, no trial could tell right from wrong.
    #[error(
        "it cannot be checked: on made-up inputs its pattern is mostly NaN, undefined or too \
         ill-conditioned; declare the domains of its inputs, or lower its tolerance"
    )]
    Inconclusive,
}
