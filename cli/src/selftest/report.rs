//! The verdicts on one device, as text.

use std::fmt;

use anyhow::Result;
use pleach::telemetry::Escaped;

use super::task::{Task, Verdict};
use crate::console;

#[derive(Default)]
pub struct Tally {
    passed: usize,
    pub failed: usize,
    skipped: usize,
    matched: usize,
    ill_conditioned: usize,
}

impl Tally {
    fn count(&mut self, verdict: &Verdict) {
        match verdict {
            Verdict::Passed { matched, ill_conditioned } => {
                self.passed += 1;
                self.matched += matched;
                self.ill_conditioned += ill_conditioned;
            }
            Verdict::Skipped => self.skipped += 1,
            Verdict::Failed(_) => self.failed += 1,
        }
    }

    /// What the counts leave unsaid.
    fn remarks(&self) -> String {
        let Self { matched, ill_conditioned, .. } = self;
        let mut text = String::from(if self.skipped > 0 { " for want of f64" } else { "" });
        if matched + ill_conditioned > 0 {
            text +=
                &format!("; {matched} elements match, and {ill_conditioned} are ill-conditioned");
        }
        text
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed", self.passed, self.failed)?;
        if self.skipped > 0 { write!(f, ", {} skipped", self.skipped) } else { Ok(()) }
    }
}

/// Prints the counts and then each failure, and adds the counts to `total`.
pub fn print(tasks: &[Task], verdicts: &[Option<Verdict>], total: &mut Tally) -> Result<()> {
    let done = || tasks.iter().zip(verdicts).filter_map(|(task, own)| Some((task, own.as_ref()?)));
    for (title, of_graphs) in [("ONNX cases", false), ("random graphs", true)] {
        let mut tally = Tally::default();
        for (_, verdict) in done().filter(|(task, _)| matches!(task, Task::Graph(_)) == of_graphs) {
            tally.count(verdict);
            total.count(verdict);
        }
        if tally.passed + tally.failed + tally.skipped > 0 {
            console::print(format!("  {title}: {tally}{}", tally.remarks()))?;
        }
    }
    if let left @ 1.. = tasks.len() - done().count() {
        console::print(format!("  {left} more were not begun, as so many had failed"))?;
    }
    for (task, verdict) in done() {
        let Verdict::Failed(fault) = verdict else { continue };
        console::print(Escaped(format!("  {task} failed:")))?;
        fault.lines().try_for_each(|line| console::print(Escaped(format!("    {line}"))))?;
    }
    Ok(())
}
