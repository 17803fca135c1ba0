//! `pleach selftest`: runs ONNX's cases and random graphs on this machine, and prints a report.
//!
//! The *tasks* run in *workers*, which are child processes. So a driver that crashes or hangs costs
//! one task, and one that compiles on a single thread still uses every core.

mod child;
mod report;
mod task;
mod worker;

use std::env::consts::{ARCH, OS};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use pleach::gpu::{GpuOptions, adapters};
use pleach::{DeviceKind, Engine, Placement, TuningMode, survey};

use self::report::Tally;
use self::task::Task;
use self::worker::Workers;
use crate::options::seconds;
use crate::{check, console};

const USUAL_PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

/// The time that Python has to write ONNX's cases.
const EXPORT_DEADLINE: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Selftest {
    /// Test only this device [default: both]
    #[arg(long, value_enum)]
    device: Option<Device>,
    /// Which GPU, such as `discrete:1`, `software` or part of a name; see `pleach devices`
    #[arg(long, value_name = "SELECTOR")]
    adapter: Option<String>,
    /// How many random graphs to run
    #[arg(long, value_name = "N", default_value_t = 500)]
    graphs: u32,
    /// The number of the first random graph
    #[arg(long, value_name = "N", default_value_t = 0)]
    first: u32,
    /// The Python whose package `onnx` makes ONNX's cases [default: the usual one, if it can]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
    /// Run the cases in this folder instead of making ONNX's
    #[arg(long, value_name = "DIR", conflicts_with = "python")]
    cases: Option<PathBuf>,
    /// Run only random graphs
    #[arg(long, conflicts_with_all = ["python", "cases"])]
    no_cases: bool,
    /// How many processes to run at once [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// How long to wait for each case or graph
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "300")]
    deadline: Duration,
    /// Do the tasks on standard input
    #[arg(long, hide = true, requires = "device")]
    as_worker: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    /// The CPU
    Cpu,
    /// The best adapter, a software one too
    Wgpu,
}

impl Device {
    fn kind(self) -> DeviceKind {
        if self == Self::Cpu { DeviceKind::Cpu } else { DeviceKind::Wgpu }
    }
}

impl Selftest {
    pub fn execute(self) -> Result<()> {
        self.gpu_options().check()?;
        if self.as_worker {
            return child::serve(self.engine(), self.device.map_or(DeviceKind::Cpu, Device::kind));
        }
        let scratch = tempfile::tempdir().context("a temporary folder")?;
        let given = self.cases.as_deref().map(check::cases).transpose()?;
        console::print(format!("pleach {} on {OS}, {ARCH}", env!("CARGO_PKG_VERSION")))?;
        let cases = match given {
            Some(cases) => cases,
            None if self.no_cases => Vec::new(),
            None => self.onnx_cases(scratch.path())?,
        };
        let numbers = (u64::from(self.first)..).take(self.graphs as usize);
        let tasks =
            Vec::from_iter(cases.into_iter().map(Task::Case).chain(numbers.map(Task::Graph)));

        let mut total = Tally::default();
        for device in self.device.map_or(vec![Device::Cpu, Device::Wgpu], |only| vec![only]) {
            self.test(device, &tasks, &mut total)?;
        }
        console::print(format!("\n{total}"))?;
        ensure!(total.failed == 0, "the self-test failed; please report all that it printed");
        Ok(())
    }

    /// Writes ONNX's cases to `folder`. If the usual Python cannot, the report says so and goes on.
    fn onnx_cases(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        console::remark("making ONNX's cases...");
        let python = self.python.as_deref().unwrap_or(USUAL_PYTHON.as_ref());
        let mut export = Command::new(python);
        export.args(["-c", include_str!("conformance.py"), "--export"]).arg(folder);
        // So that no file of the user's is taken for a module.
        export.env("PYTHONSAFEPATH", "1");
        let Err(problem) = survey::output_within(&mut export, EXPORT_DEADLINE) else {
            return check::cases(folder);
        };
        let need = format!("need `{} -m pip install onnx==1.24.0`: {problem}", python.display());
        ensure!(self.python.is_none(), "ONNX's cases {need}");
        console::print(format!("ONNX's cases are left out, as they {need}"))?;
        Ok(Vec::new())
    }

    /// Prints the part of the report that is about `device`.
    fn test(&self, device: Device, tasks: &[Task], total: &mut Tally) -> Result<()> {
        let name = device.kind().to_string();
        let mut arguments =
            Vec::from(["selftest", "--as-worker", "--device", &name].map(String::from));
        arguments.extend(self.adapter.iter().map(|selector| format!("--adapter={selector}")));
        let workers = Workers { arguments, deadline: self.deadline };
        match workers.describe_device() {
            Ok(description) => console::print(format!("\n{name}: {description}"))?,
            Err(problem) => {
                let is_wanted =
                    device == Device::Cpu || self.device.is_some() || self.adapter.is_some();
                total.failed += usize::from(is_wanted || !adapters().is_empty());
                return console::print(format!("\n{name}: {problem:#}"));
            }
        }
        let jobs = self.jobs.map_or_else(std::thread::available_parallelism, Ok)?;
        report::print(tasks, &workers.run(tasks, jobs.get()), total)
    }

    fn gpu_options(&self) -> GpuOptions {
        self.adapter.iter().fold(GpuOptions::default(), GpuOptions::adapter)
    }

    /// It has no cache, so the driver is probed anew.
    fn engine(&self) -> Result<Engine> {
        let placement =
            if self.device == Some(Device::Cpu) { Placement::Cpu } else { Placement::Wgpu };
        let builder = Engine::builder().placement(placement).gpu_options(self.gpu_options());
        Ok(builder.tuning(TuningMode::Off).threads(2).build()?)
    }
}
