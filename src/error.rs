//! What can go wrong in compiling and running a program.

use pleach_dispatch::{AdoptError, PlanningError};
use pleach_fusion::PatternError;
use pleach_graph::{FileError, GraphError, ParseError, TensorError, Type};
use pleach_kernel::{DeviceError, MAX_INDEX};
use pleach_plan::{BadIndex, RunError};

/// A graph could not be compiled or run. The errors of graphs, tensors, patterns and adoptions convert
/// to it, so that `?` works on them all.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph is malformed, or does not fit the sizes of its inputs.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// The text of a graph could not be read.
    #[error(transparent)]
    Parse(#[from] ParseError),
    /// A graph, tensors or a session could not be saved or loaded.
    #[error(transparent)]
    File(#[from] FileError),
    /// A graph cannot serve as a pattern.
    #[error(transparent)]
    Pattern(#[from] PatternError),
    /// A kernel was refused.
    #[error(transparent)]
    Adopt(#[from] AdoptError),
    /// A tensor could not be made.
    #[error(transparent)]
    Tensor(#[from] TensorError),
    /// A device could not do what was asked.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// An input was not given.
    #[error("{}", missing(name, ty, others))]
    #[non_exhaustive]
    MissingInput {
        /// Its name.
        name: String,
        /// The type that it must have.
        ty: Box<Type>,
        /// The names and types of the later inputs that were not given either.
        others: Vec<(String, Type)>,
    },
    /// The graph has no input of this name.
    #[error("there is no input {name:?}; the inputs are {inputs:?}")]
    #[non_exhaustive]
    UnknownInput {
        /// The name given.
        name: String,
        /// The names that there are.
        inputs: Vec<String>,
    },
    /// The graph has no output of this name.
    #[error("there is no output {name:?}; the outputs are {outputs:?}")]
    #[non_exhaustive]
    UnknownOutput {
        /// The name given.
        name: String,
        /// The names that there are.
        outputs: Vec<String>,
    },
    /// The caller's memory for an output does not suit it.
    #[error("the destination for {name:?} {problem}")]
    #[non_exhaustive]
    Destination {
        /// The output's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The program already has as many runs in flight as it may.
    #[error("the limit of {limit} runs in flight is reached")]
    #[non_exhaustive]
    TooManyRuns {
        /// The limit.
        limit: usize,
    },
    /// A run would take the program past its limit on working memory.
    #[error("the run needs {needed} bytes and others have {in_use}, but the limit is {limit}")]
    #[non_exhaustive]
    MemoryLimit {
        /// The bytes that it works in.
        needed: u64,
        /// The bytes of the other runs in flight. With 0, the run can never fit.
        in_use: u64,
        /// The limit.
        limit: u64,
    },
    /// Pinned plans are malformed, or do not fit the program, its devices or a run.
    #[error("the pinned plans cannot be used: {0}")]
    PinnedPlans(String),
    /// A session's output was asked for before a step had made it.
    #[error("the output {0:?} has no value: the session has not stepped, or its device failed")]
    NoOutputYet(String),
    /// This output is not of `bool`s, so a session cannot run until it holds.
    #[error("run_until needs an output of bool, and {0:?} is not one")]
    NotACondition(String),
    /// A device failed while a step was writing this state.
    #[error("the state {0:?} was lost in a step that failed; set it, or reset the session")]
    StateLost(String),
    /// In a browser, submitted steps were dropped while one was under way.
    #[error("the session is still with steps that were dropped; its next steps take it back")]
    SessionAway,
    /// The work's [`Cancellation`](crate::Cancellation) was cancelled.
    #[error("the work was cancelled")]
    Cancelled,
    /// The deadline of the work's [`Cancellation`](crate::Cancellation) passed.
    #[error("the deadline passed")]
    DeadlinePassed,
    /// An input was given twice.
    #[error("the input {0:?} is given twice")]
    RepeatedInput(String),
    /// An input has the wrong dtype or shape.
    #[error("the input {name:?} must be {expected}, not {found}")]
    #[non_exhaustive]
    InputType {
        /// Its name.
        name: String,
        /// The type that it must have, with the values that other inputs gave to its names.
        expected: String,
        /// The type that it has.
        found: String,
    },
    /// A named dimension has no value, an impossible one, or is not the graph's.
    #[error("the dimension {name:?} {problem}")]
    #[non_exhaustive]
    Dimension {
        /// Its name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A gather, scatter or slice update was given a bad index.
    #[error("{description}")]
    #[non_exhaustive]
    IndexOutOfRange {
        /// How many valid indices there were, not counting negative ones.
        positions: usize,
        /// The index, unless the run's inputs had changed by the time that it was looked for.
        index: Option<i64>,
        /// The op, where it was written, the index and the limit.
        description: String,
    },
    /// A value is past what kernels can index.
    #[error("{0} is too large: a value in memory, or an axis, has at most {MAX_INDEX} elements")]
    TooLarge(String),
    /// No device that the program may use is there.
    #[error("no device is available: {0}")]
    NoDevice(String),
    /// A device tensor is on a device that the program does not use, or is another engine's.
    #[error("the input {name:?} is on {device}, which is not one of this program's devices")]
    #[non_exhaustive]
    WrongDevice {
        /// The input's name.
        name: String,
        /// The name of the device that it is on.
        device: String,
    },
    /// A generated kernel did not compile or was wrong, and the engine is strict.
    #[doc(hidden)]
    #[error("a generated kernel is faulty: {0}")]
    FaultyKernel(String),
}

pleach_graph::debug_as_display!(Error);

fn missing(name: &str, ty: &Type, others: &[(String, Type)]) -> String {
    let (first, others) = ([(name, ty)].into_iter(), others.iter().map(|(name, ty)| (&**name, ty)));
    let mut all: Vec<_> =
        first.chain(others).map(|(name, ty)| format!("{name:?} ({ty})")).collect();
    match all.pop().unwrap_or_default() {
        only if all.is_empty() => format!("the input {only} is missing"),
        last => format!("the inputs {} and {last} are missing", all.join(", ")),
    }
}

#[doc(hidden)]
impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        match error {
            RunError::Graph(error) => error.into(),
            RunError::Tensor(error) => error.into(),
            RunError::Device(error) => error.into(),
            RunError::Kernel { launch, cause, .. } => {
                DeviceError::Launch { launch, message: cause }.into()
            }
            RunError::BadIndex(BadIndex { positions, index, description }) => {
                Self::IndexOutOfRange { positions, index, description }
            }
            declined @ RunError::Declined => DeviceError::Unsupported(declined.to_string()).into(),
            RunError::TooLarge(ty) => Self::TooLarge(ty),
            RunError::MemoryLimit { needed, in_use, limit } => {
                Self::MemoryLimit { needed, in_use, limit }
            }
        }
    }
}

#[doc(hidden)]
impl From<PlanningError> for Error {
    fn from(error: PlanningError) -> Self {
        match error {
            PlanningError::Run(error) => error.into(),
            PlanningError::NoDevice(why) => Self::NoDevice(why),
            PlanningError::PinnedPlans(why) => Self::PinnedPlans(why),
            PlanningError::FaultyKernel(fault) => Self::FaultyKernel(fault),
            PlanningError::Interrupted => Self::Cancelled,
        }
    }
}
