//! Pleach runs tensor dataflow graphs as fast as the machine allows.
//!
//! It offers fused kernels for regions of a [`Graph`], checks each against a reference, measures
//! them, and runs the winners on the CPU or on any GPU that wgpu reaches.
//!
//! ```
//! use pleach::{DType, Engine, Graph, Tensor, shape};
//!
//! let g = Graph::new();
//! let x = g.input("x", DType::F32, shape!["batch", 3]);
//! let bias = g.constant(vec![0.5_f32, -1.0, 2.0]);
//! g.output("y", (x + bias).relu());
//!
//! let program = Engine::new()?.compile(&g)?;
//! let outputs = program.run([("x", Tensor::new(&[1, 3], vec![1.0_f32, 0.0, 1.0])?)])?;
//! assert_eq!(outputs["y"].as_slice::<f32>()?, [1.5, 0.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The features `wgpu` and `onnx` are on by default. Without them the crate runs on the CPU alone.

#![forbid(unsafe_code)]

mod builder;
mod engine;
#[cfg(feature = "wgpu")]
pub mod gpu;
mod kernel;
#[cfg(feature = "ndarray")]
pub mod ndarray;
pub mod survey;

pub use builder::{BuildError, EngineBuilder};
pub use engine::Engine;
pub use kernel::Kernel;
#[cfg(feature = "wgpu")]
pub use kernel::{FolderChanges, KernelFolder, ManifestError, Scaffold};
pub use pleach_dispatch::{
    AdoptError, AdoptedKernel, Cancellation, Destination, Device, DeviceTensor, Error, Input,
    KernelFault, NO_INPUTS, Observation, Observer, Outputs, PendingOutputs, PinnedPlans, Placement,
    Program, ProgramOptions, Progress, Records, Session, Statistics, Tuning, TuningMode,
};
pub use pleach_fusion::{Fusion, Pattern, PatternError};
pub use pleach_graph::{
    Condition, DType, DeviceKind, Dim, Element, Gate, Graph, GraphError, KernelId, Opaque, Operand,
    Origin, ParseError, ReduceOp, Scalar, Shape, Sliding, Tensor, TensorError, Type, Value, bf16,
    f16, shape,
};
pub use pleach_kernel::{Clock, DeviceError, MemoryUse, Timing};
pub use pleach_runtime_cpu::CpuCall;
#[cfg(feature = "wgpu")]
pub use pleach_runtime_wgpu::Wgsl;
pub use pleach_telemetry::{self as telemetry, Feed};

/// What [`Program::explain`] gives.
pub mod explain {
    pub use pleach_dispatch::{
        ArmReport, CandidateRecord, ChoiceReport, Explanation, KernelReport, MemoryRecord, Outcome,
        PlanReport, RegionReport, StandingReport, Stop, TuningRecord, UnmatchedReport,
    };
}

/// Importing ONNX models as graphs.
#[cfg(feature = "onnx")]
pub mod onnx {
    pub use pleach_onnx::*;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
