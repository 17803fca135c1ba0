//! The engine.

use std::fmt;
use std::sync::Arc;

use pleach_dispatch::Dispatcher;

use crate::explain::MemoryRecord;
use crate::{
    BuildError, Device, DeviceKind, EngineBuilder, Error, Graph, Program, ProgramOptions,
    Statistics, telemetry,
};

/// Compiles graphs, and owns what its programs share: devices, adopted kernels, the tuning cache
/// and the telemetry feed. Clones are the same engine; two engines never see each other.
#[derive(Clone)]
pub struct Engine {
    pub(crate) dispatcher: Arc<Dispatcher>,
}

impl Engine {
    /// An engine with the default settings of [`EngineBuilder`].
    pub fn new() -> Result<Self, BuildError> {
        Self::builder().build()
    }

    /// The way to an engine with other settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Verifies and rewrites `graph`. Kernels are made and tuned at the first run, or by
    /// [`Program::prepare`].
    ///
    /// ```
    /// use pleach::{DType, Engine, Graph, Tensor};
    ///
    /// let g = Graph::new();
    /// let total = g.state("total", DType::F32, [2]);
    /// g.update(total, total + g.input("x", DType::F32, [2]));
    /// let program = Engine::new()?.compile(&g)?;
    ///
    /// let mut session = program.session([("x", Tensor::from(vec![1.0_f32, 0.5]))])?;
    /// session.step(10)?;
    /// assert_eq!(session.state("total")?.to_host()?.as_slice::<f32>()?, [10.0, 5.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn compile(&self, graph: &Graph) -> Result<Program, Error> {
        self.compile_with(graph, ProgramOptions::new())
    }

    /// Like [`compile`](Self::compile), with settings for this program alone.
    pub fn compile_with(&self, graph: &Graph, options: ProgramOptions) -> Result<Program, Error> {
        self.dispatcher.compile(graph, options)
    }

    /// Its first device of this kind, which is opened if it is not yet.
    pub fn device(&self, kind: DeviceKind) -> Result<Device, Error> {
        self.dispatcher.device(kind)
    }

    /// All its devices, the CPU first. Those not yet open are opened, or left out if they cannot be.
    pub fn devices(&self) -> Vec<Device> {
        self.dispatcher.devices()
    }

    /// How much it has measured, compiled and planned.
    pub fn statistics(&self) -> Statistics {
        self.dispatcher.statistics()
    }

    /// What each open device holds now. It is also recorded under `label`, for
    /// [`Program::explain`] to show; the latest 1,024 records are kept.
    pub fn record_memory(&self, label: &str) -> Vec<MemoryRecord> {
        self.dispatcher.record_memory(label)
    }

    /// Writes out the telemetry counted so far. That also happens on the feed's interval, and when
    /// the engine and all its programs are dropped.
    pub fn flush_telemetry(&self) -> Result<(), telemetry::Error> {
        self.dispatcher.flush_telemetry()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("statistics", &self.statistics()).finish_non_exhaustive()
    }
}
