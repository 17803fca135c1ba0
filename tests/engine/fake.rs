//! A made-up device. It computes with the CPU runtime, but its candidates, its clock and its
//! faults are as a test says.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pleach::{DType, DeviceKind, Engine, Graph, Program, Tensor, Tuning, TuningMode};
use pleach_dispatch::{Cache, DeviceSource, Dispatcher, Settings};
use pleach_graph::Sizes;
use pleach_kernel::{
    Buffer, Clock, Compiled, DeviceError, DeviceInfo, Kernel, Launch, MemoryUse, Rates, Runtime,
    Schedule, Sequence, Timing, Variation,
};
use pleach_runtime_cpu::{CpuOptions, CpuRuntime};

pub struct Fake {
    pub info: DeviceInfo,
    /// Those that start with `idle`, `short`, `panics` or `refuses` misbehave in that way. Those that
    /// end in `dawdles` take long in a run, whatever the clock says.
    pub candidates: Vec<&'static str>,
    /// What a search finds beside the first of them.
    pub variations: Vec<&'static str>,
    pub ns: fn(&Kernel, &str) -> f64,
    pub switches: Arc<Switches>,
    cpu: CpuRuntime,
}

#[derive(Default)]
pub struct Switches {
    pub flushes: AtomicUsize,
    pub unplugged: AtomicBool,
    /// Whether a call has found it unplugged.
    lost: AtomicBool,
    /// Whether its allocations fail.
    pub is_full: AtomicBool,
    /// How many times a launch was timed, and how many milliseconds of the host that takes.
    pub timings: AtomicUsize,
    pub timing_ms: AtomicUsize,
    pub refuses_timing: AtomicBool,
    /// While this is held, nothing can be timed.
    pub stopwatch: std::sync::Mutex<()>,
}

impl Switches {
    fn check(&self) -> Result<(), DeviceError> {
        if self.unplugged.load(SeqCst) {
            self.lost.store(true, SeqCst);
            return Err(DeviceError::DeviceLost("unplugged".into()));
        }
        Ok(())
    }
}

impl Fake {
    pub fn new(
        kind: DeviceKind,
        candidates: &[&'static str],
        ns: fn(&Kernel, &str) -> f64,
    ) -> Self {
        let cpu =
            CpuRuntime::new(CpuOptions { threads: Some(1), ..CpuOptions::default() }).unwrap();
        let rates = Rates {
            gflops: 100.0,
            half_gflops: 100.0,
            memory_gbps: 100.0,
            upload_gbps: 1.0,
            download_gbps: 1.0,
            launch_ns: 10.0,
            round_trip_ns: 0.0,
        };
        let info = DeviceInfo {
            kind,
            backend: "Cpu".into(),
            name: format!("fake {kind}"),
            driver: "n/a".into(),
            software: false,
            reduced_precision: false,
            configuration: "plain".into(),
            revision: 1,
            rates,
            cache_bytes: 1 << 20,
            max_buffer_bytes: 1 << 30,
        };
        let (candidates, variations) = (candidates.to_vec(), Vec::new());
        Self { info, candidates, variations, ns, switches: Arc::default(), cpu }
    }

    pub fn source(self) -> DeviceSource {
        DeviceSource::opened(Arc::new(self))
    }

    pub fn engine(self, tuning: Tuning) -> Engine {
        engine(vec![self.source()], tuning, Cache::default())
    }
}

/// Tuning whose outcome does not depend on how long it takes.
pub fn blocking() -> Tuning {
    Tuning::new(TuningMode::Blocking)
}

pub fn engine(sources: Vec<DeviceSource>, tuning: Tuning, cache: Cache) -> Engine {
    let settings = Settings { tuning, ..Settings::default() };
    Engine::from_parts(Dispatcher::new(sources, cache, None), settings, Default::default())
}

pub fn prepared(engine: &Engine, graph: &Graph) -> Program {
    let program = engine.compile(graph).unwrap();
    program.prepare(&[]).unwrap();
    program
}

/// The schedules that `program` runs.
pub fn winners(program: &Program) -> Vec<String> {
    program.explain().unwrap().kernels().map(|kernel| kernel.name.clone()).collect()
}

/// A lone primitive for each of `lengths`.
pub fn negations(lengths: &[usize]) -> Graph {
    let g = Graph::new();
    for (i, &length) in lengths.iter().enumerate() {
        g.output(&format!("y{i}"), -g.input(&format!("x{i}"), DType::F32, [length]));
    }
    g
}

struct FakeKernel {
    real: Option<Arc<dyn Compiled>>,
    dawdles: bool,
    ns: f64,
}

impl Compiled for FakeKernel {
    fn code(&self) -> String {
        format!("takes {} ns", self.ns)
    }

    fn packing(&self, input: usize) -> Option<String> {
        self.real.as_ref()?.packing(input)
    }

    fn pack(&self, input: usize, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        self.real.as_ref().unwrap().pack(input, tensor)
    }
}

struct FakeSequence {
    real: Box<dyn Sequence>,
    dawdles: bool,
    ns: f64,
    switches: Arc<Switches>,
}

impl Sequence for FakeSequence {
    fn resize(&mut self, sizes: &Sizes) -> Result<(), DeviceError> {
        self.real.resize(sizes)
    }

    fn run(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.switches.check()?;
        std::thread::sleep(Duration::from_millis(if self.dawdles { 20 } else { 0 }));
        self.real.run(buffers)
    }

    fn time(&mut self, _: &[Buffer], repeats: usize) -> Result<Timing, DeviceError> {
        drop(self.switches.stopwatch.lock());
        self.switches.timings.fetch_add(1, SeqCst);
        std::thread::sleep(Duration::from_millis(self.switches.timing_ms.load(SeqCst) as u64));
        if self.switches.refuses_timing.load(SeqCst) {
            return Err(DeviceError::Unsupported("no clock".into()));
        }
        Ok(Timing { ns: self.ns * repeats as f64, clock: Clock::Timestamps })
    }

    fn launches(&self) -> usize {
        self.real.launches()
    }
}

impl Runtime for Fake {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn schedules(&self, _: &Kernel, _: &Sizes) -> Result<Vec<Schedule>, DeviceError> {
        Ok(self.candidates.iter().copied().map(Schedule::named).collect())
    }

    fn variations(&self, _: &Kernel, _: &Sizes, offered: &Schedule) -> Vec<Variation> {
        let names = self.candidates.iter().take(1).chain(&self.variations);
        let variation = |(number, &name)| Variation {
            schedule: Schedule::new(name, &offered.group, ()),
            numbers: vec![number],
        };
        (1..).zip(names).map(variation).filter(|_| offered.name == self.candidates[0]).collect()
    }

    fn compile(
        &self,
        kernel: &Kernel,
        schedule: &Schedule,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let (ns, mut kernel) = ((self.ns)(kernel, &schedule.name), kernel.clone());
        match &*schedule.name {
            "idle" => return Ok(Arc::new(FakeKernel { real: None, dawdles: false, ns })),
            "short" => kernel.axes[0].size = &kernel.axes[0].size - 1,
            "panics" => panic!("on purpose"),
            "refuses" => return Err(DeviceError::Unsupported("too many registers".into())),
            _ => {}
        }
        let sizes =
            kernel.arguments().iter().flat_map(|dim| dim.names()).map(|name| (name, 8)).collect();
        let real = self.cpu.compile(&kernel, &self.cpu.schedules(&kernel, &sizes)?[0])?;
        Ok(Arc::new(FakeKernel {
            real: Some(real),
            dawdles: schedule.name.ends_with("dawdles"),
            ns,
        }))
    }

    fn sequence(&self, launches: &[Launch]) -> Result<Box<dyn Sequence>, DeviceError> {
        fn fake(launch: &Launch) -> &FakeKernel {
            (&*launch.compiled as &dyn Any).downcast_ref().unwrap()
        }
        let real = launches.iter().filter_map(|launch| {
            Some(Launch { compiled: fake(launch).real.clone()?, ..launch.clone() })
        });
        Ok(Box::new(FakeSequence {
            real: self.cpu.sequence(&real.collect::<Vec<_>>())?,
            dawdles: launches.iter().any(|launch| fake(launch).dawdles),
            ns: launches.iter().map(|launch| fake(launch).ns).sum(),
            switches: Arc::clone(&self.switches),
        }))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, DeviceError> {
        if self.switches.is_full.load(SeqCst) || bytes as u64 > self.info.max_buffer_bytes {
            return Err(DeviceError::OutOfMemory { bytes: bytes as u64 });
        }
        self.cpu.allocate(bytes)
    }

    fn fill(&self, buffer: &Buffer, byte: u8) -> Result<(), DeviceError> {
        self.cpu.fill(buffer, byte)
    }

    fn upload(&self, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        self.switches.check()?;
        self.cpu.upload(tensor)
    }

    fn download(
        &self,
        buffer: &Buffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, DeviceError> {
        self.cpu.download(buffer, dtype, shape)
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        self.cpu.is_exclusive(buffer)
    }

    fn wait(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn is_lost(&self) -> bool {
        self.switches.lost.load(SeqCst)
    }

    fn flush_caches(&self, _: &[Buffer]) {
        self.switches.flushes.fetch_add(1, SeqCst);
    }

    fn memory(&self) -> MemoryUse {
        self.cpu.memory()
    }

    fn trim(&self) {}
}
