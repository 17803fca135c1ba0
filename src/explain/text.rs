//! An explanation as text for a terminal.

use std::fmt::{self, Display, Formatter};

use indexmap::IndexMap;
use pleach_telemetry::Escaped;

use super::{
    ArmReport, Explanation, KernelReport, MemoryRecord, RegionReport, StandingReport, Stop,
    UnmatchedReport,
};

/// Nanoseconds, in a unit that suits them.
pub(super) struct Time(pub(super) f64);

impl Display for Time {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            ns if ns < 1e3 => format!("{ns:.0} ns"),
            ns if ns < 1e6 => format!("{:.1} µs", ns / 1e3),
            ns => format!("{:.2} ms", ns / 1e6),
        })
    }
}

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut alike = IndexMap::<_, Vec<usize>>::new();
        for (position, region) in self.regions.iter().enumerate() {
            let choice = region.choice.as_ref().map(|choice| (choice.arm, &choice.device_name));
            alike.entry((&region.pattern, choice)).or_default().push(position);
        }
        for positions in alike.values() {
            write!(f, "region {}", positions[0])?;
            if positions.len() > 1 {
                write!(f, " and {} alike", positions.len() - 1)?;
            }
            writeln!(f, ": {}", self.regions[positions[0]])?;
        }
        if !self.refusals.is_empty() {
            const SHOWN: usize = 10;
            writeln!(f, "refused fusions:")?;
            self.refusals
                .iter()
                .take(SHOWN)
                .try_for_each(|refusal| writeln!(f, "  {}", Escaped(refusal)))?;
            if self.refusals.len() > SHOWN {
                writeln!(f, "  and {} more", self.refusals.len() - SHOWN)?;
            }
        }
        for UnmatchedReport { kernel, why } in &self.unmatched {
            writeln!(f, "the kernel {kernel:?} matches nowhere: {}", Escaped(why))?;
        }
        for MemoryRecord { label, device, in_use, pooled } in &self.memory {
            let (label, device) = (Escaped(label), Escaped(device));
            writeln!(f, "memory at {label} on {device}: {in_use} bytes in use, {pooled} pooled")?;
        }
        write!(f, "{} regions, {} of them Branches", self.regions.len(), self.branches().count())?;
        let Some(plan) = &self.plan else { return write!(f, "; no plan yet") };
        write!(
            f,
            "; {} launches and {:.1} MiB a run",
            plan.launches,
            plan.peak_bytes as f64 / f64::from(1 << 20)
        )?;
        plan.sizes.iter().try_for_each(|(name, size)| write!(f, ", {} = {size}", Escaped(name)))
    }
}

impl Display for RegionReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} at {}", Escaped(&self.ops), Escaped(&self.origin))?;
        writeln!(
            f,
            "  {} -> {}",
            Escaped(&self.inputs.join(", ")),
            Escaped(&self.outputs.join(", "))
        )?;
        if let Some(choice) = &self.choice {
            writeln!(f, "  floor {} on {}", Time(choice.floor_ns), Escaped(&choice.device_name))?;
        }
        for (position, arm) in self.arms.iter().enumerate() {
            let heading = format!("arm {position}: {}", describe(position, arm));
            if arm.standings.is_empty() {
                writeln!(f, "    {}", Escaped(&heading))?;
            }
            arm.standings.iter().try_for_each(|standing| write_standing(f, &heading, standing))?;
        }
        Ok(())
    }
}

fn describe(position: usize, arm: &ArmReport) -> String {
    let plural = if arm.kernel_count == 1 { "" } else { "s" };
    let kind = if position == 0 { "primitive" } else { "kernel" };
    let mut text = format!("{} {kind}{plural}", arm.kernel_count);
    if !arm.adopted.is_empty() {
        let names: indexmap::IndexSet<&str> = arm.adopted.iter().map(String::as_str).collect();
        text += &format!(" with {}", Vec::from_iter(names).join(", "));
    }
    if !arm.gate.conditions().is_empty() {
        text += &format!(" if {}", arm.gate);
    }
    text
}

fn write_standing(f: &mut Formatter<'_>, heading: &str, standing: &StandingReport) -> fmt::Result {
    let verdict = match (&standing.dismissal, standing.time_ns) {
        (Some(dismissal), _) => dismissal.clone(),
        (None, Some(ns)) => Time(ns).to_string(),
        (None, None) => "not measured".into(),
    };
    let mark = if standing.chosen { '*' } else { ' ' };
    writeln!(f, "  {mark} {}, on {}: {}", Escaped(heading), standing.device, Escaped(&verdict))?;
    for kernel in standing.kernels.iter().filter(|_| standing.chosen) {
        if standing.kernels.len() > 1 {
            writeln!(f, "      {}", Escaped(&kernel.ops))?;
        }
        write_candidates(f, kernel)?;
    }
    Ok(())
}

fn write_candidates(f: &mut Formatter<'_>, kernel: &KernelReport) -> fmt::Result {
    let Some(record) = kernel.record.as_ref().filter(|record| !record.candidates.is_empty()) else {
        let why = kernel.record.as_ref().map_or("untuned".into(), |record| record.stop.to_string());
        return writeln!(f, "        {}: {}", Escaped(&kernel.name), Escaped(&why));
    };
    for candidate in &record.candidates {
        let time = candidate.time.map_or(String::new(), |time| Time(time.ns).to_string());
        let name = if candidate.name.is_empty() { &kernel.name } else { &candidate.name };
        writeln!(
            f,
            "        {:<36} {time:>9}  {}",
            Escaped(name).to_string(),
            Escaped(&candidate.outcome.to_string())
        )?;
    }
    let took = Time(record.duration.as_nanos() as f64);
    match record.stop {
        Stop::Finished => writeln!(f, "        tuned in {took}"),
        _ => writeln!(f, "        tuned in {took}; {}", record.stop),
    }
}
