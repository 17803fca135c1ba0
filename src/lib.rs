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
mod cancel;
mod capabilities;
mod device;
mod diagnosis;
mod engine;
mod error;
pub mod explain;
mod feed;
#[cfg(feature = "wgpu")]
pub mod gpu;
mod input;
mod interface;
mod job_queue;
mod kernel;
#[cfg(feature = "ndarray")]
pub mod ndarray;
mod options;
mod outline;
mod outputs;
mod pinned_plans;
mod planner;
mod program;
mod ranges;
mod session;
mod shared;
pub mod survey;
mod traffic;
mod unblock;

pub use builder::{BuildError, EngineBuilder};
pub use cancel::Cancellation;
pub use device::{Device, DeviceTensor};
pub use engine::Engine;
pub use error::Error;
pub use input::{Destination, Input, NO_INPUTS};
pub use kernel::Kernel;
#[cfg(feature = "wgpu")]
pub use kernel::{FolderChanges, KernelFolder, ManifestError, Scaffold};
pub use options::{Observation, Observer, ProgramOptions};
pub use outputs::Outputs;
pub use pinned_plans::PinnedPlans;
pub use pleach_dispatch::{
    AdoptError, AdoptedKernel, CacheStorage, KernelFault, Placement, Progress, Records, Statistics,
    Tuning, TuningMode,
};
pub use pleach_fusion::{Fusion, Pattern, PatternError};
pub use pleach_graph::{
    BlockFormat, Condition, DType, DeviceKind, Dim, Element, FileError, Gate, Graph, GraphError,
    KernelId, Layer, Narrow, Opaque, Operand, Operation, Origin, ParseError, Random, ReduceOp,
    Results, Scalar, Shape, Sliding, Storage, Tensor, TensorError, Type, Unique, Value, Values,
    bf16, f16, load_tensors, save_tensors, shape,
};
#[doc(hidden)]
pub use pleach_graph::{read_text, rename_over};
pub use pleach_kernel::{Clock, DeviceError, MemoryUse, Timing};
pub use pleach_runtime_cpu::CpuCall;
#[cfg(feature = "wgpu")]
pub use pleach_runtime_wgpu::Wgsl;
pub use pleach_telemetry::{self as telemetry, Feed};
pub use program::{PendingOutputs, Program};
pub use session::{PendingSteps, Session};
pub use unblock::unblock;

/// Importing ONNX models as graphs.
#[cfg(feature = "onnx")]
pub mod onnx {
    pub use pleach_onnx::*;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
