//! Checks one manifest's kernel, and races it in a program that is its own pattern.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pleach::explain::{ArmReport, StandingReport};
use pleach::{
    DeviceKind, Engine, Kernel, KernelFault, KernelId, Placement, ProgramOptions, Tuning,
};

use super::report::{Report, Variant, Verdict};
use crate::options::{DeviceChoice, EngineOptions};

pub fn run(manifest: &Path, options: &EngineOptions, dims: &[(String, usize)]) -> Report {
    let mut report = Report::new(manifest);
    let kernel = match Kernel::from_manifest(manifest) {
        Ok(kernel) => kernel,
        Err(error) => return report.failed(Verdict::Invalid, error),
    };
    report.name = Some(kernel.name().into());
    let engine = match options.start_with(Tuning::default().budget(None)) {
        Ok(engine) => engine,
        Err(error) => return report.failed(Verdict::Failed, error),
    };
    match engine.adopt(kernel).map(|id| race(&engine, id, options, dims, &mut report)) {
        Ok(Ok(())) => report,
        Ok(Err(error)) => report.failed(Verdict::Failed, error),
        Err(refusal) => {
            if let KernelFault::Trial { inputs, .. } = &refusal.fault {
                report.failing_input = Some(inputs.clone());
            }
            report.failed(Verdict::Refused, refusal)
        }
    }
}

fn race(
    engine: &Engine,
    id: KernelId,
    options: &EngineOptions,
    dims: &[(String, usize)],
    report: &mut Report,
) -> Result<()> {
    let kernel = engine.kernels().into_iter().find(|own| own.id == id).context("it is gone")?;
    let mut placed = ProgramOptions::new();
    if kernel.device == DeviceKind::Wgpu {
        ensure!(options.device != DeviceChoice::Cpu, "WGSL kernels do not run on the CPU");
        placed = placed.placement(Placement::Wgpu);
    }
    let program = engine.compile_with(&engine.example_for(id, dims)?, placed)?;
    program.prepare(&[])?;
    let explanation = program.explain_with_measured_floors()?;
    let is_own = |arm: &ArmReport| arm.adopted == [&*kernel.name];
    let region = explanation.regions.iter().find(|region| region.arms.iter().any(is_own));
    let region =
        region.context("it was not offered for its own pattern; is fusion off, or a size 0?")?;
    let standings = |chosen: &dyn Fn(&ArmReport) -> bool| -> Vec<&StandingReport> {
        region.arms.iter().filter(|arm| chosen(arm)).flat_map(|arm| &arm.standings).collect()
    };
    let own = standings(&is_own);
    let dismissal = own.iter().find_map(|standing| standing.dismissal.clone());
    let own = fastest(&own).context(dismissal.unwrap_or("it was not timed".into()))?;
    let records = own.kernels.iter().filter(|it| it.name == kernel.name).flat_map(|it| &it.record);
    let variants = records.flat_map(|record| &record.candidates).map(|candidate| Variant {
        name: candidate.name.to_string(),
        outcome: candidate.outcome.to_string(),
        time_ns: candidate.time.map(|time| time.ns),
    });
    report.variants = variants.collect();
    (report.device, report.time_ns) = (Some(own.device_name.clone()), own.time_ns);
    report.inputs.clone_from(&region.inputs);
    report.floor_ns = region.choice.as_ref().map(|choice| choice.floor_ns);
    if let Some(best) = fastest(&standings(&|arm| arm.adopted.is_empty())) {
        let names: Vec<_> = best.kernels.iter().map(|kernel| &*kernel.name).collect();
        (report.best, report.best_ns) = (Some(names.join(" + ")), best.time_ns);
    }
    Ok(())
}

fn fastest<'a>(standings: &[&'a StandingReport]) -> Option<&'a StandingReport> {
    let timed = standings.iter().filter_map(|&standing| Some((standing, standing.time_ns?)));
    timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(standing, _)| standing)
}
