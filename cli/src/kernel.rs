//! `pleach kernel`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pleach::explain::{ArmReport, StandingReport};
use pleach::telemetry::Escaped;
use pleach::{AdoptedKernel, DeviceKind, Engine, KernelFolder, Placement, ProgramOptions, Tuning};

use crate::console;
use crate::model::named_size;
use crate::options::{DeviceChoice, EngineOptions, no_manifest};

#[derive(Args)]
pub struct Kernels {
    /// A folder of manifests
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The value at which to time a pattern's dimension; repeatable
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size)]
    dims: Vec<(String, usize)>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Kernels {
    pub fn execute(mut self) -> Result<()> {
        self.engine.measures_anew = true;
        let engine = self.engine.start_with(Tuning::default().budget(None))?;
        let changes = KernelFolder::new(&engine, &self.folder).sync()?;
        let (count, mut failed) =
            (changes.adopted.len() + changes.errors.len(), changes.errors.len());
        ensure!(count > 0, no_manifest(&self.folder));
        changes.errors.iter().for_each(console::tell);
        let mut kernels = engine.kernels();
        kernels.retain(|kernel| changes.adopted.iter().any(|(_, id)| *id == kernel.id));
        for (name, _) in &self.dims {
            let is_known =
                kernels.iter().any(|kernel| kernel.pattern.dimensions().any(|own| own == name));
            ensure!(is_known || failed > 0, "no pattern has a dimension {name:?}");
        }
        for kernel in &kernels {
            match self.race(&engine, kernel) {
                Ok(lines) => console::print(format!("{}: passed\n{lines}", Escaped(&kernel.name)))?,
                Err(error) => {
                    console::tell(format!("{}: {error:#}", Escaped(&kernel.name)));
                    failed += 1;
                }
            }
        }
        console::print(format!("{} passed, {failed} failed", count - failed))?;
        ensure!(failed == 0, "{failed} of {count} kernels failed");
        Ok(())
    }

    /// Tunes a program that is the kernel's own pattern, and tells how each side did.
    fn race(&self, engine: &Engine, kernel: &AdoptedKernel) -> Result<String> {
        let graph = engine.example_for(kernel.id, &self.dims)?;
        let mut options = ProgramOptions::new();
        if kernel.device == DeviceKind::Wgpu {
            ensure!(self.engine.device != DeviceChoice::Cpu, "it does not run on the CPU");
            options = options.placement(Placement::Wgpu);
        }
        let program = engine.compile_with(&graph, options)?;
        program.prepare(&[])?;
        let explanation = program.explain()?;
        let is_own = |arm: &ArmReport| arm.adopted == [&*kernel.name];
        let region = explanation.regions.iter().find(|region| region.arms.iter().any(is_own));
        let region = region
            .context("it was not offered for its own pattern; is fusion off, or a size 0?")?;
        let standings = |chosen: &dyn Fn(&ArmReport) -> bool| -> Vec<&StandingReport> {
            region.arms.iter().filter(|arm| chosen(arm)).flat_map(|arm| &arm.standings).collect()
        };
        let own = standings(&is_own);
        let Some((own, own_ns)) = fastest(&own) else {
            bail!(
                "{}",
                own.iter().find_map(|it| it.dismissal.as_deref()).unwrap_or("it was not timed")
            );
        };
        let time = |ns: f64| format!("{:>10.1?}", Duration::from_nanos(ns as u64));
        let mut lines =
            format!("  on {}, for {}\n", own.device_name, Escaped(region.inputs.join(", ")));
        let records =
            own.kernels.iter().filter(|it| it.name == kernel.name).flat_map(|it| &it.record);
        for candidate in records.flat_map(|record| &record.candidates) {
            let outcome = candidate.time.map_or(candidate.outcome.to_string(), |it| time(it.ns));
            lines += &format!("  {outcome}  {}\n", Escaped(&candidate.name));
        }
        let Some((today, ns)) = fastest(&standings(&|arm| arm.adopted.is_empty())) else {
            return Ok(lines + "  nothing else was timed");
        };
        let names: Vec<_> = today.kernels.iter().map(|kernel| &*kernel.name).collect();
        let (ratio, verdict) =
            if own_ns < ns { (ns / own_ns, "faster") } else { (own_ns / ns, "slower") };
        Ok(lines
            + &format!(
                "  {}  today: {}\n  {ratio:.2} times {verdict}",
                time(ns),
                names.join(" + ")
            ))
    }
}

fn fastest<'a>(standings: &[&'a StandingReport]) -> Option<(&'a StandingReport, f64)> {
    let timed = standings.iter().filter_map(|&standing| Some((standing, standing.time_ns?)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1))
}
