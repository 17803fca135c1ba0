//! An explanation as text for a terminal: a summary, and then each kind of region once.

use std::fmt::{self, Display, Formatter};

use indexmap::IndexMap;
use pleach_telemetry::{Counted, Escaped};

use super::{
    ArmReport, Explanation, KernelReport, MemoryRecord, RegionReport, StandingReport, Stop,
    UnmatchedReport,
};

/// The most rows of a list. JSON and the HTML page have them all.
const SHOWN: usize = 10;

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
        self.write_summary(f)?;
        for UnmatchedReport { kernel, why } in &self.unmatched {
            write!(f, "\nthe kernel {kernel:?} matches nowhere: {}", Escaped(why))?;
        }
        for MemoryRecord { label, device, in_use, pooled } in &self.memory {
            let (label, device) = (Escaped(label), Escaped(device));
            write!(f, "\nmemory at {label} on {device}: {in_use} bytes in use, {pooled} pooled")?;
        }
        let groups = Alike::among(&self.regions);
        write_costliest(f, &groups)?;
        groups.iter().try_for_each(|group| write!(f, "\n\n{}", group.to_string().trim_end()))?;
        if !self.refusals.is_empty() {
            write!(f, "\n\nrefused fusions:")?;
            let mut shown = self.refusals.iter().take(SHOWN);
            shown.try_for_each(|refusal| write!(f, "\n  {}", Escaped(refusal)))?;
            if self.refusals.len() > SHOWN {
                write!(f, "\n  and {} more", self.refusals.len() - SHOWN)?;
            }
        }
        Ok(())
    }
}

impl Explanation {
    fn write_summary(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (regions, branches) = (self.regions.len(), self.branches().count());
        write!(f, "{}, {}", Counted(regions, "region"), Counted(branches, "Branch"))?;
        let Some(plan) = &self.plan else { return write!(f, "; no plan yet") };
        let mebibytes = plan.peak_bytes as f64 / f64::from(1 << 20);
        write!(f, "; {} and {mebibytes:.1} MiB a run", Counted(plan.launches, "launch"))?;
        plan.sizes.iter().try_for_each(|(name, size)| write!(f, ", {} = {size}", Escaped(name)))
    }
}

/// Regions with the same ops, for which the same was decided. Their sizes may differ.
struct Alike<'a>(Vec<(usize, &'a RegionReport)>);

impl<'a> Alike<'a> {
    /// In the order in which the first of each runs.
    fn among(regions: &'a [RegionReport]) -> Vec<Self> {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for (position, region) in regions.iter().enumerate() {
            let choice = region.choice.as_ref().map(|choice| (choice.arm, &choice.device_name));
            // What became of an adopted kernel in each of its regions is never folded away.
            let is_contested = region.arms.iter().any(|arm| !arm.adopted.is_empty());
            let pattern = is_contested.then_some(&region.pattern);
            groups.entry((&region.ops, choice, pattern)).or_default().push((position, region));
        }
        groups.into_values().map(Self).collect()
    }

    /// The one that stands for them all.
    fn costliest(&self) -> (usize, &'a RegionReport) {
        let cost = |region: &RegionReport| {
            region.choice.as_ref().map_or(0.0, |choice| choice.time_ns.unwrap_or(choice.floor_ns))
        };
        let costlier = |a: (_, &'a _), b: (_, &'a _)| if cost(b.1) > cost(a.1) { b } else { a };
        self.0.iter().copied().fold(self.0[0], costlier)
    }

    /// The time of those that were measured.
    fn time_ns(&self) -> f64 {
        self.0.iter().filter_map(|(_, region)| region.choice.as_ref()?.time_ns).sum()
    }
}

impl Display for Alike<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (position, region) = self.costliest();
        write!(f, "region {position}")?;
        if self.0.len() > 1 {
            write!(f, ", the costliest of {} alike", self.0.len())?;
        }
        write!(f, ": {region}")
    }
}

/// A table of where the measured time goes, if there is more than one place.
fn write_costliest(f: &mut Formatter<'_>, groups: &[Alike<'_>]) -> fmt::Result {
    let mut timed = Vec::from_iter(groups.iter().filter(|group| group.time_ns() > 0.0));
    if timed.len() < 2 {
        return Ok(());
    }
    timed.sort_by(|a, b| b.time_ns().total_cmp(&a.time_ns()));
    let total: f64 = timed.iter().map(|group| group.time_ns()).sum();
    write!(f, "\n\n{:>10} in measured kernels\n      time  share  count  region", Time(total))?;
    timed.iter().take(SHOWN).try_for_each(|group| {
        let ((position, region), ns) = (group.costliest(), group.time_ns());
        let (share, count, ops) = (100.0 * ns / total, group.0.len(), Escaped(&region.ops));
        write!(f, "\n{:>10} {share:>5.1}% {count:>6}  {position}: {ops}", Time(ns))
    })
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
    let kind = if position == 0 { "primitive" } else { "kernel" };
    let mut text = Counted(arm.kernel_count, kind).to_string();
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
        writeln!(
            f,
            "        {:<36} {time:>9}  {}",
            Escaped(&candidate.name).to_string(),
            Escaped(&candidate.outcome.to_string())
        )?;
    }
    let took = Time(record.duration.as_nanos() as f64);
    match record.stop {
        Stop::Finished => writeln!(f, "        tuned in {took}"),
        _ => writeln!(f, "        tuned in {took}; {}", record.stop),
    }
}
