//! The binding table, tuner, planner and executor of Pleach.
//!
//! A [`Dispatcher`] compiles a graph to a [`Program`]. For each size bucket the program selects an
//! arm, kernels and a device at every site, tuning where it may, and lays the winners out as a plan.
//! It knows devices only as [`Runtime`](pleach_kernel::Runtime)s.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod adopt;
mod cancel;
mod device;
mod dispatcher;
mod error;
mod explain;
mod faults;
mod feed;
mod flow;
mod input;
mod key;
mod lane;
mod pinned;
mod plan;
mod program;
mod select;
mod session;
mod settings;
mod site;
mod structure;
mod table;
mod tensor;
mod tune;
mod weights;

pub use adopt::{AdoptError, AdoptedKernel, Build, KernelFault, Recipe};
pub use cancel::Cancellation;
pub use device::{Device, DeviceSource};
pub use dispatcher::{Dispatcher, MemoryRecord, Statistics};
pub use error::Error;
pub use explain::{
    ArmReport, ChoiceReport, Explanation, KernelReport, PlanReport, RegionReport, StandingReport,
    UnmatchedReport,
};
pub use input::{Destination, Input, NO_INPUTS};
pub use pinned::PinnedPlans;
pub use program::{Outputs, PendingOutputs, Program};
pub use session::Session;
pub use settings::{
    Observation, Observer, Placement, ProgramOptions, Progress, Records, Settings, Tuning,
    TuningMode,
};
pub use tensor::DeviceTensor;
pub use tune::{Cache, CandidateRecord, Outcome, Stop, TuningRecord, replace_file};
