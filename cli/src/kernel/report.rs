//! What the trial of one manifest found. `docs/kernels.md` describes the fields.

use std::fmt::{self, Display};
use std::path::Path;
use std::time::Duration;

use pleach::telemetry::Escaped;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub manifest: String,
    pub name: Option<String>,
    pub verdict: Verdict,
    pub problem: Option<String>,
    pub failing_input: Option<String>,
    pub device: Option<String>,
    pub inputs: Vec<String>,
    pub time_ns: Option<f64>,
    pub variants: Vec<Variant>,
    pub best: Option<String>,
    pub best_ns: Option<f64>,
    pub floor_ns: Option<f64>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    Passed,
    Invalid,
    Refused,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Variant {
    pub name: String,
    pub outcome: String,
    pub time_ns: Option<f64>,
}

impl Report {
    pub fn new(manifest: &Path) -> Self {
        Self { manifest: manifest.display().to_string(), ..Self::default() }
    }

    pub fn failed(self, verdict: Verdict, problem: impl Display) -> Self {
        Self { verdict, problem: Some(format!("{problem:#}")), ..self }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.problem, self.verdict) {
            (Some(problem), Verdict::Invalid) => return f.write_str(problem),
            (Some(problem), _) => return write!(f, "{}: {problem}", Escaped(&self.manifest)),
            (None, _) => {}
        }
        let [name, device] =
            [&self.name, &self.device].map(|own| own.as_deref().unwrap_or_default());
        writeln!(f, "{}: passed", Escaped(name))?;
        writeln!(f, "  on {device}, for {}", Escaped(self.inputs.join(", ")))?;
        let time = |ns: f64| format!("{:>10.1?}", Duration::from_nanos(ns as u64));
        for Variant { name, outcome, time_ns } in &self.variants {
            writeln!(f, "  {}  {}", time_ns.map_or(outcome.clone(), time), Escaped(name))?;
        }
        if let Some(floor) = self.floor_ns {
            writeln!(f, "  {}  the floor", time(floor))?;
        }
        let (Some(own), Some(best), Some(kernels)) = (self.time_ns, self.best_ns, &self.best)
        else {
            return write!(f, "  nothing else was timed");
        };
        let (ratio, side) =
            if own < best { (best / own, "faster") } else { (own / best, "slower") };
        write!(f, "  {}  today: {kernels}\n  {ratio:.2} times {side}", time(best))
    }
}
