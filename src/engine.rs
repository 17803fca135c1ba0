//! The engine.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use pleach_dispatch::{Dispatcher, Settings};
use pleach_platform::Mutex;
use pleach_telemetry::recording::Recorder;

use crate::job_queue::JobQueue;
use crate::planner::Planner;
use crate::shared::{MemoryRecord, Shared};
use crate::{Device, DeviceKind, Error, Graph, Program, ProgramOptions, Statistics, telemetry};

/// Compiles graphs, and owns what its programs share: devices, adopted kernels, the tuning cache
/// and the telemetry feed. Clones are the same engine; two engines never see each other.
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    programs: Arc<Mutex<Vec<Weak<Planner>>>>,
}

impl Engine {
    /// An engine from its parts. Tests give it made-up devices.
    #[doc(hidden)]
    pub fn from_parts(dispatcher: Dispatcher, settings: Settings, recorder: Recorder) -> Self {
        let running = JobQueue::new("pleach-run", dispatcher.threads);
        let (dispatcher, (traffic, adopting, memory_records)) =
            (Arc::new(dispatcher), Default::default());
        let shared = Arc::new(Shared {
            dispatcher,
            settings,
            recorder,
            running,
            traffic,
            adopting,
            memory_records,
        });
        Self { shared, programs: Arc::default() }
    }

    pub(crate) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.shared.dispatcher
    }

    /// Has `edit` change the binding table, and then brings every program's plans in step with it, so
    /// that no run has to.
    pub(crate) fn edit_kernels<T>(&self, edit: impl FnOnce(&Arc<Dispatcher>) -> T) -> T {
        struct Adopting<'a>(&'a Shared);
        impl Drop for Adopting<'_> {
            fn drop(&mut self) {
                self.0.adopting.fetch_sub(1, SeqCst);
            }
        }
        self.shared.adopting.fetch_add(1, SeqCst);
        let (_adopting, outcome) = (Adopting(&self.shared), edit(self.dispatcher()));
        let programs: Vec<_> = self.programs.lock().iter().filter_map(Weak::upgrade).collect();
        programs.iter().for_each(|program| program.catch_up());
        outcome
    }

    /// Verifies and rewrites `graph`. Kernels are made at the first run, or made and tuned by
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
        let program = Program::new(&self.shared, graph.finish()?, &options)?;
        let mut programs = self.programs.lock();
        programs.retain(|program| program.strong_count() > 0);
        programs.extend(program.planners().iter().map(Arc::downgrade));
        Ok(program)
    }

    /// Its first device of this kind, which is opened if it is not yet.
    pub fn device(&self, kind: DeviceKind) -> Result<Device, Error> {
        Ok(Device(self.dispatcher().devices.first_of(kind)?))
    }

    /// All its devices, the CPU first. Those not yet open are opened, or left out if they cannot be.
    pub fn devices(&self) -> Vec<Device> {
        self.dispatcher().devices.all().map(Device).collect()
    }

    /// How much it has measured, compiled and planned.
    pub fn statistics(&self) -> Statistics {
        self.dispatcher().statistics()
    }

    /// What each open device holds now. It is also recorded under `label`, for
    /// [`Program::explain`] to show; the latest 1,024 records are kept.
    pub fn record_memory(&self, label: &str) -> Vec<MemoryRecord> {
        self.shared.record_memory(label)
    }

    /// Writes out the telemetry counted so far. That also happens on the feed's interval, and when
    /// the engine and all its programs are dropped.
    pub fn flush_telemetry(&self) -> Result<(), telemetry::Error> {
        self.shared.recorder.flush()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("statistics", &self.statistics()).finish_non_exhaustive()
    }
}
