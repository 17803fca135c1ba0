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
mod probe;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub use child::{answer_in, answer_probe, output_within};

use crate::capabilities::{CPU, Matrix};
pub use crate::capabilities::{Capability, Figures};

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
