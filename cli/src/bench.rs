//! `pleach bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use pleach::telemetry::Counted;
use pleach::{Device, DeviceKind, Engine, Program};

use crate::model::{Inputs, ModelOptions, Placed};
use crate::options::{DeviceChoice, EngineOptions};
use crate::profile::Profile;
use crate::{console, outputs, save};

const BURST: Duration = Duration::from_millis(30);
/// Long enough for a GPU to raise its clock.
const WARM_UP: Duration = Duration::from_millis(500);
const BURSTS: usize = 15;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    model: ModelOptions,
    /// Print the figures as one JSON object
    #[arg(long)]
    json: bool,
    /// Time runs that take their inputs from host memory and read their outputs back
    #[arg(long)]
    host_io: bool,
    /// Also time each launch by itself, and list where the time goes
    #[arg(long, conflicts_with = "json")]
    profile: bool,
    /// Write the launches of one run to FILE, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write each output to DIR/NAME.npy
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Bench {
    pub fn execute(self, start: Instant) -> Result<()> {
        if let Some(path) = &self.trace {
            self.model.files(&self.engine)?.ensure_spared(path, None)?;
        }
        let (model, engine) = (self.model.load()?, self.engine.start()?);
        let program = model.compile(&engine)?;
        let inputs = model.all_inputs(&program)?;
        let outputs = program.run(inputs.iter().map(|(name, tensor)| (name, tensor)))?;
        let first_result_ms = start.elapsed().as_secs_f64() * 1e3;
        if let Some(folder) = &self.output_dir {
            outputs::save(&outputs, folder, &self.model.files(&self.engine)?)?;
        }
        drop(outputs);

        if self.engine.device == DeviceChoice::Auto {
            // Tuning may move the first region, where the inputs are to lie.
            program.wait_for_tuning();
        }
        let inputs = self.place(inputs, &engine, &program)?;
        let median_ms = median_time(&program, &inputs, self.host_io)?.as_secs_f64() * 1e3;
        let plan = program.explain()?.plan.context("the program has no plan")?;
        let (kernels, tuned, peak_bytes) =
            (plan.launches, engine.statistics().measured, plan.peak_bytes);
        if self.json {
            let figures = serde_json::json!({
                "median_ms": median_ms, "first_result_ms": first_result_ms, "kernels": kernels,
                "tuned": tuned, "peak_bytes": peak_bytes,
            });
            console::print(figures)?;
        } else {
            let (launches, tuned) = (Counted(kernels, "launch"), Counted(tuned, "candidate"));
            let mebibytes = peak_bytes as f64 / f64::from(1 << 20);
            console::print(format!(
                "{median_ms:.4} ms a run, in {launches} and {mebibytes:.1} MiB\n\
                 first result after {first_result_ms:.0} ms; {tuned} measured"
            ))?;
        }
        if self.profile || self.trace.is_some() {
            let profile = Profile::take(&engine, &model.graph, &inputs)?;
            if self.profile {
                console::print(profile.to_string().trim_end())?;
            }
            if let Some(path) = &self.trace {
                save::text(path, &profile.trace().to_string())?;
            }
        }
        Ok(())
    }

    /// `inputs` where the timed runs are to find them.
    fn place(&self, inputs: Inputs, engine: &Engine, program: &Program) -> Result<Placed> {
        if self.host_io {
            return Ok(inputs.into_iter().map(|(name, tensor)| (name, tensor.into())).collect());
        }
        let device: Device = engine.device(match self.engine.device {
            DeviceChoice::Cpu => DeviceKind::Cpu,
            DeviceChoice::Wgpu => DeviceKind::Wgpu,
            DeviceChoice::Auto => {
                let mut choices =
                    program.explain()?.regions.into_iter().filter_map(|region| region.choice);
                choices
                    .find(|choice| choice.device != DeviceKind::Cpu)
                    .map_or(DeviceKind::Cpu, |choice| choice.device)
            }
        })?;
        inputs
            .into_iter()
            .map(|(name, tensor)| Ok((name, device.upload(&tensor)?.into())))
            .collect()
    }
}

/// The median, over bursts of runs with one wait each, of the time for a run.
fn median_time(program: &Program, inputs: &Placed, host_io: bool) -> Result<Duration> {
    let inputs = || inputs.iter().map(|(name, input)| (name, input));
    let burst = |runs: u32| -> Result<Duration> {
        let start = Instant::now();
        for run in 1..=runs {
            if host_io {
                program.run(inputs())?;
            } else if let outputs = program.run_on_device(inputs())?
                && run == runs
            {
                outputs.wait()?;
            }
        }
        Ok(start.elapsed() / runs)
    };
    burst(1)?;
    program.wait_for_tuning();
    let (start, mut runs) = (Instant::now(), 1);
    while start.elapsed() < WARM_UP {
        runs = (BURST.div_duration_f64(burst(runs)?).round() as u32).clamp(1, 100_000);
    }
    let mut times = (0..BURSTS).map(|_| burst(runs)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[BURSTS / 2])
}
