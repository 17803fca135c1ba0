//! The capability matrix: what the CPU and each adapter can do, measured.
//!
//! An engine whose cache folder holds a matrix takes its floors from it, and its choice of adapter.
//! NPUs are not measured: wgpu does not reach them.
//!
//! ```no_run
//! use pleach::survey::{self, Survey};
//! use std::time::Duration;
//!
//! survey::answer_probe(); // first in `main`, for `isolated` to work
//! for device in Survey::new().isolated(Duration::from_secs(60)).cache_dir("cache").run() {
//!     println!("{}: {:.2}", device.name, device.score.unwrap_or(0.0));
//! }
//! ```

mod child;
mod matrix;
mod probe;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub use child::{answer_probe, output_within};
pub(crate) use matrix::Matrix;
use serde::{Deserialize, Serialize};

/// The selector that stands for the processor.
const CPU: &str = "cpu";

/// One device, as one graphics API reaches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capability {
    /// The processor's or adapter's name.
    pub name: String,
    /// `cpu`, or the kind of adapter: `discrete`, `integrated`, `virtual`, `other` or `software`.
    pub kind: String,
    /// `cpu`, or what selects this adapter, such as `discrete:0@vulkan`.
    pub selector: String,
    /// The driver and its version.
    pub driver: String,
    /// What was measured, unless the probe failed.
    pub figures: Option<Figures>,
    /// Why the probe failed, if it did.
    pub problem: Option<String>,
    /// The geometric mean of its matrix rate and memory bandwidth, over that of the fastest device.
    pub score: Option<f64>,
}

/// What a probe measured, with Pleach's own kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figures {
    /// The `f32` matrix product, in billions of operations a second.
    pub gflops: f64,
    /// The same for `f16`.
    pub half_gflops: f64,
    /// The same for an `f32` vector times a large matrix.
    pub matvec_gflops: f64,
    /// Reads and writes of main memory together, in GB/s.
    pub memory_gbps: f64,
    /// Host to device, in GB/s. The CPU copies nothing, and has none.
    pub upload_gbps: Option<f64>,
    /// Device to host, in GB/s.
    pub download_gbps: Option<f64>,
    /// What one more small launch adds to a run, in microseconds.
    pub launch_us: f64,
    /// Starting a run and waiting for it, in microseconds.
    pub round_trip_us: f64,
    /// The features, limits and threads that the device was opened with.
    pub configuration: String,
}

/// How to measure the devices.
#[derive(Debug, Default)]
#[must_use]
pub struct Survey {
    isolation: Option<child::Isolation>,
    cache_dir: Option<PathBuf>,
}

impl Survey {
    /// A survey that probes each device in this process, and stores nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Probes each device in a child process that is killed at `deadline`, so that a driver that
    /// hangs or crashes costs one row. The child is this program, whose `main` must start by calling
    /// [`answer_probe`].
    pub fn isolated(self, deadline: Duration) -> Self {
        self.isolated_in(deadline, || Ok(Command::new(std::env::current_exe()?)))
    }

    /// Like [`isolated`](Self::isolated), in a child of your choosing that calls [`answer_probe`].
    pub fn isolated_in(
        self,
        deadline: Duration,
        command: impl Fn() -> std::io::Result<Command> + Send + Sync + 'static,
    ) -> Self {
        Self { isolation: Some(child::Isolation { deadline, command: Box::new(command) }), ..self }
    }

    /// Stores the matrix in `folder`, for engines that have it as their cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// Measures the CPU, and every adapter on every graphics API. The fastest comes first.
    pub fn run(&self) -> Vec<Capability> {
        let mut devices = devices();
        let default = devices.get(1).map(|adapter| adapter.selector.clone());
        for device in &mut devices {
            let probed = match &self.isolation {
                Some(isolation) => isolation.probe(&device.selector),
                None => probe::probe(&device.selector),
            };
            match probed {
                Ok(probed) => {
                    (device.name, device.driver) = (probed.name, probed.driver);
                    device.figures = Some(probed.figures);
                }
                Err(problem) => device.problem = Some(problem),
            }
        }
        rank(&mut devices);
        if let Some(folder) = &self.cache_dir {
            Matrix::new(&devices, default).store(folder);
        }
        devices
    }
}

/// The CPU and then every adapter, the preferred first, with nothing measured and none opened.
pub fn devices() -> Vec<Capability> {
    let unmeasured = |name, kind, selector, driver| Capability {
        name,
        kind,
        selector,
        driver,
        figures: None,
        problem: None,
        score: None,
    };
    let engine = crate::Engine::builder().threads(1).build().ok();
    let cpu = engine.and_then(|engine| engine.device(crate::DeviceKind::Cpu).ok());
    let name = cpu.as_ref().map_or(CPU, crate::Device::name);
    let devices = [unmeasured(name.into(), CPU.into(), CPU.into(), "n/a".into())].into_iter();
    #[cfg(feature = "wgpu")]
    let devices = devices.chain(crate::gpu::adapters().into_iter().map(|adapter| {
        unmeasured(
            adapter.name.clone(),
            adapter.kind.to_string(),
            adapter.selector(),
            adapter.driver,
        )
    }));
    devices.collect()
}

fn rank(devices: &mut [Capability]) {
    let speed = |device: &Capability| {
        device.figures.as_ref().map(|figures| (figures.gflops * figures.memory_gbps).sqrt())
    };
    let best = devices.iter().filter_map(speed).fold(0.0, f64::max);
    devices.iter_mut().for_each(|device| device.score = speed(device).map(|speed| speed / best));
    devices.sort_by(|a, b| b.score.unwrap_or(0.0).total_cmp(&a.score.unwrap_or(0.0)));
}
