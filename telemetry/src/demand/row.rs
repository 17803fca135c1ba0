use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::{Counted, Escaped, Hardware, Implementation, Reason, ShapeCount};

/// One row of a [`Ranking`](super::Ranking): a kernel worth writing.
///
/// It serializes as `pleach demand --json` prints it, and displays as a paragraph that is safe for
/// a terminal. Its fields hold a feed's text as it came, so escape them before any other use.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Demand {
    /// The region's structure key.
    pub structure_key: String,
    /// Executions.
    pub count: u64,
    /// The time above the floor, over all measured executions. Absent if there were none.
    pub lost_ms: Option<f64>,
    /// The executions whose time and floor are both known.
    pub measured_count: u64,
    /// Their mean time.
    pub measured_ns: Option<u64>,
    /// Their mean floor.
    pub floor_ns: Option<u64>,
    /// The most live runs that any of those times rests on. Absent if all are the tuner's.
    pub sampled_runs: Option<u64>,
    /// The part of its programs' time that it takes, from 0 to 1, if live runs were timed.
    pub share: Option<f64>,
    /// Why a better kernel is wanted. Other writers do not say.
    pub reason: Option<Reason>,
    /// The reason in words.
    pub explanation: Option<String>,
    /// What the region computes, in brief, such as `add, layer norm`.
    pub ops: Option<String>,
    /// The region as a pattern in the text form. Other writers give none.
    pub pattern: Option<String>,
    /// The most common shapes, the most common first.
    pub shapes: Vec<ShapeCount>,
    /// The positions of the pattern's inputs that are constants.
    pub constant_operands: Vec<usize>,
    /// What ran instead, in the first record. It gives the back end and the operands' types.
    pub fallback: Implementation,
    /// Where it ran.
    pub hardware: Option<Hardware>,
    /// The one engine that the row covers, when its device or driver is unknown.
    pub engine: Option<String>,
    /// Up to 8 labels of the programs that ran it.
    pub labels: Vec<String>,
}

impl Demand {
    /// A name for this row's kernel that is safe as a file's stem and as an identifier in Rust or
    /// WGSL: `kernel_`, then at most 48 of `a-z`, `0-9` and `_` from the first three words of
    /// the structure key. Different rows can get the same one.
    pub fn identifier(&self) -> String {
        let words = self.structure_key.split(|c: char| !c.is_ascii_alphanumeric());
        let mut name = words.filter(|word| !word.is_empty()).take(3).collect::<Vec<_>>().join("_");
        name.truncate(48);
        format!("kernel_{}", name.to_ascii_lowercase())
    }

    fn write_times(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(lost), Some(time), Some(floor)) = (self.lost_ms, self.measured_ns, self.floor_ns)
        else {
            return write!(out, "unmeasured, {}", Counted(self.count, "execution"));
        };
        let (time, floor) = (Duration::from_nanos(time), Duration::from_nanos(floor));
        write!(out, "{lost:.3} ms to win: {}", Counted(self.measured_count, "execution"))?;
        write!(out, " of {time:.1?}, floor {floor:.1?}")?;
        match self.count.saturating_sub(self.measured_count) {
            0 => Ok(()),
            unmeasured => write!(out, ", and {unmeasured} unmeasured"),
        }
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_times(out)?;
        let mut field = |name: &str, lines: Vec<String>| {
            lines.iter().enumerate().try_for_each(|(index, line)| {
                write!(out, "\n  {:<10}{}", if index == 0 { name } else { "" }, Escaped(line))
            })
        };
        let reason = self.reason.map_or("not given".into(), |reason| reason.to_string());
        let reason = Vec::from_iter([Some(reason), self.explanation.clone()].into_iter().flatten());
        let hardware = self.hardware.as_ref().map_or("unknown".into(), |hardware| {
            format!("{}, driver {}", hardware.hardware_sku, hardware.driver_version)
        });
        let shapes = self.shapes.iter().map(|ShapeCount { operands, count }| {
            let operands: Vec<_> = operands.iter().map(|shape| format!("{shape:?}")).collect();
            format!("{} in {}", operands.join(" "), Counted(*count, "execution"))
        });
        let constants = self.constant_operands.iter().map(|position| format!("input {position}"));
        let pattern = self.pattern.as_deref().unwrap_or_default();

        let live = self.share.zip(self.sampled_runs).map(|(share, runs)| {
            format!("{:.1}% of its programs' time, by {runs} timed runs", share * 100.0)
        });

        field("share", Vec::from_iter(live))?;
        field("ops", self.ops.iter().cloned().collect())?;
        field("key", vec![self.structure_key.clone()])?;
        field("reason", vec![reason.join(": ")])?;
        field("ran", vec![self.fallback.kernel_source.clone()])?;
        field("hardware", vec![format!("{hardware} ({})", self.fallback.backend)])?;
        field("engine", self.engine.iter().cloned().collect())?;
        field("programs", self.labels.clone())?;
        field("shapes", shapes.collect())?;
        field("constant", constants.collect())?;
        field("pattern", pattern.lines().map(String::from).collect())
    }
}
