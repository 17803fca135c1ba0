//! An engine's settings, and its start.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

use pleach_dispatch::{Cache, CacheStorage, DeviceSource, Dispatcher, Settings};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};
use pleach_telemetry::recording::Recorder;

use crate::capabilities::{BUILD, Matrix};
use crate::{DeviceError, Engine, Feed, Fusion, Placement, Tuning, telemetry};

#[cfg(feature = "wgpu")]
mod gpus;

const DEFAULT_CACHE_BYTES: u64 = 64 << 20;

/// An engine could not be started.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The CPU's threads could not be started.
    #[error(transparent)]
    Cpu(DeviceError),
    /// A GPU that was asked for could not be opened, or a setting for it is malformed.
    #[cfg(feature = "wgpu")]
    #[error(transparent)]
    Gpu(#[from] crate::gpu::GpuError),
    /// [`Placement::Wgpu`] was asked for in a build without the feature `wgpu`.
    #[error("this build has no GPU support: it lacks the feature `wgpu`")]
    NoGpuSupport,
    /// In a browser, the page itself asked for a GPU to be opened.
    #[error("a page cannot wait for a GPU to open: use `build_async`")]
    WouldBlock,
    /// The telemetry feed could not be opened.
    #[error(transparent)]
    Telemetry(#[from] telemetry::Error),
}

pleach_graph::debug_as_display!(BuildError);

/// The settings of an [`Engine`].
///
/// ```
/// use pleach::{Engine, Placement, TuningMode};
///
/// let builder = Engine::builder().placement(Placement::Cpu).threads(2);
/// let engine = builder.tuning(TuningMode::Background).build()?;
/// # Ok::<(), pleach::BuildError>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    settings: Settings,
    cpu: CpuOptions,
    cache_dir: Option<PathBuf>,
    cache_bytes: Option<u64>,
    cache_storage: Option<Cache>,
    feed: Option<Feed>,
    #[cfg(feature = "wgpu")]
    gpus: gpus::Gpus,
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
}

impl EngineBuilder {
    /// Where programs run; by default each node where it is fastest.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.settings.placement = placement;
        self
    }

    /// Which kernels are offered beside the primitives; by default all.
    pub fn fusion(mut self, fusion: Fusion) -> Self {
        self.settings.fusion = fusion;
        self
    }

    /// When and how candidates are measured: a [`TuningMode`](crate::TuningMode) or a [`Tuning`].
    pub fn tuning(mut self, tuning: impl Into<Tuning>) -> Self {
        self.settings.tuning = tuning.into();
        self
    }

    /// How many CPU threads a run uses, the caller's among them; by default one for each core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.cpu.threads = Some(threads);
        self
    }

    /// Runs CPU kernels on the application's threads instead of the engine's own.
    pub fn thread_pool(mut self, pool: Arc<rayon::ThreadPool>) -> Self {
        self.cpu.pool = Some(pool);
        self
    }

    /// Whether machine code may be generated; by default it may. Without it, a portable evaluator
    /// runs the same kernels.
    pub fn jit(mut self, jit: bool) -> Self {
        self.cpu.jit = jit;
        self
    }

    /// Whether the CPU's products of `f32`s may round their operands to `bf16`, on processors that
    /// multiply those; by default they may not. GPUs have an option of their own.
    pub fn reduced_precision(mut self, on: bool) -> Self {
        self.cpu.reduced_precision = on;
        self
    }

    /// A folder in which tuning results outlive the process. Without one they last as long as the
    /// engine. Any number of engines and processes may share it.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache_dir = Some(folder.into());
        self
    }

    /// The size that the tuning results in that folder are kept within; 64 MiB by default.
    pub fn cache_bytes(mut self, bytes: u64) -> Self {
        self.cache_bytes = Some(bytes);
        self
    }

    /// Keeps tuning results in the application's `storage`, and not in a folder.
    pub fn cache_storage(mut self, storage: impl CacheStorage + 'static) -> Self {
        self.cache_storage = Some(Cache::in_storage(storage));
        self
    }

    /// Where dispatch and miss records go; by default nowhere.
    pub fn telemetry(mut self, feed: Feed) -> Self {
        self.feed = Some(feed);
        self
    }

    /// For tests: makes a faulty generated kernel an error, as the variable `PLEACH_STRICT` does.
    #[doc(hidden)]
    pub fn strict(mut self, strict: bool) -> Self {
        self.settings.strict = strict;
        self
    }

    /// For tests: puts each CPU buffer between pages that fault, or fills it with NaNs.
    #[doc(hidden)]
    pub fn memory_checks(mut self, guard_pages: bool, poison: bool) -> Self {
        (self.cpu.guard_pages, self.cpu.poison) = (guard_pages, poison);
        self
    }

    /// Starts the engine. A GPU that was asked for is opened now; under [`Placement::Auto`] the
    /// best one is otherwise opened when a graph is large enough to gain from it.
    pub fn build(mut self) -> Result<Engine, BuildError> {
        let matrix = Arc::new(self.cache_dir.as_deref().map(Matrix::load).unwrap_or_default());
        #[cfg(feature = "wgpu")]
        let gpus = self.open_gpus(&matrix)?;
        #[cfg(not(feature = "wgpu"))]
        let gpus: [DeviceSource; 0] = match self.settings.placement {
            Placement::Wgpu => return Err(BuildError::NoGpuSupport),
            _ => [],
        };
        self.settings.strict |= std::env::var_os("PLEACH_STRICT").is_some_and(|set| set == "1");
        let pooled = self.cpu.pool.as_ref().map(|pool| pool.current_num_threads());
        let threads = self.cpu.threads.or(pooled).and_then(NonZero::new);
        let cpu = CpuRuntime::new(self.cpu).map_err(BuildError::Cpu)?;
        let sources = [DeviceSource::opened(Arc::new(cpu))].into_iter().chain(gpus);
        let rates = Arc::new(move |device: &_| matrix.rates(device));
        let sources = sources.map(|source| source.measured_by(rates.clone())).collect();
        let cache_bytes = self.cache_bytes.unwrap_or(DEFAULT_CACHE_BYTES);
        let folder = self.cache_dir.map(|folder| Cache::in_folder(folder, cache_bytes));
        let cache = self.cache_storage.or(folder);
        let recorder = self.feed.map(Recorder::start).transpose()?.unwrap_or_default();
        let dispatcher =
            Dispatcher::new(sources, cache.unwrap_or_default().for_build(BUILD), threads);
        Ok(Engine::from_parts(dispatcher, self.settings, recorder))
    }

    /// Like [`build`](Self::build), for async code.
    pub async fn build_async(self) -> Result<Engine, BuildError> {
        crate::unblock(|| self.build()).await
    }
}
