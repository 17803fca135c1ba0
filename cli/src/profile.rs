//! Where a run's time goes: each launch timed by itself, in its place in the run.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::mpsc;

use anyhow::Result;
use pleach::explain::Explanation;
use pleach::telemetry::Escaped;
use pleach::{Engine, Graph, Observer, ProgramOptions};
use serde_json::{Value, json};

use crate::model::Placed;

const RUNS: usize = 7;

pub struct Profile {
    launches: Vec<Launch>,
    explanation: Explanation,
}

#[derive(Clone)]
struct Launch {
    region: usize,
    ops: String,
    kernel: String,
    device: String,
    ns: f64,
}

impl Profile {
    pub fn take(engine: &Engine, graph: &Graph, inputs: &Placed) -> Result<Self> {
        let (sender, seen) = mpsc::channel();
        let observer = Observer::new(move |launch| {
            _ = sender.send(Launch {
                region: launch.region,
                ops: launch.ops.into(),
                kernel: launch.kernel.into(),
                device: launch.device.into(),
                ns: launch.time.map_or(0.0, |time| time.ns),
            });
        });
        let program =
            engine.compile_with(graph, ProgramOptions::new().observer(observer.timed()))?;
        let mut runs: Vec<Vec<Launch>> = Vec::new();
        for _ in 0..RUNS {
            program.run_on_device(inputs.iter().map(|(name, input)| (name, input)))?.wait()?;
            program.wait_for_tuning();
            runs.push(seen.try_iter().collect());
        }
        let mut launches = runs[RUNS - 1].clone();
        for (position, launch) in launches.iter_mut().enumerate() {
            let mut times: Vec<f64> =
                runs.iter().filter_map(|run| Some(run.get(position)?.ns)).collect();
            times.sort_by(f64::total_cmp);
            launch.ns = times[times.len() / 2];
        }
        Ok(Self { launches, explanation: program.explain_with_measured_floors()? })
    }

    /// The launches end to end, as Chrome's trace events, with a track for each device.
    pub fn trace(&self) -> Value {
        let (mut events, mut tracks, mut now) = (Vec::new(), Vec::new(), 0.0);
        for Launch { region, ops, kernel, device, ns } in &self.launches {
            let track = tracks.iter().position(|&known| known == device).unwrap_or_else(|| {
                tracks.push(device);
                events.push(json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": tracks.len(), "args": {"name": device}}));
                tracks.len() - 1
            });
            let report = &self.explanation.regions[*region];
            let args = json!({"kernel": kernel, "region": region, "origin": report.origin, "inputs": report.inputs});
            events.push(json!({"ph": "X", "name": ops, "pid": 1, "tid": track + 1, "ts": now / 1e3, "dur": ns.round() / 1e3, "args": args}));
            // A reader that rounds to nanoseconds must not find the next one starting within this.
            now += ns.round() + 2.0;
        }
        json!({ "traceEvents": events })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut alike = BTreeMap::<_, (f64, usize, &Launch)>::new();
        for launch in &self.launches {
            let pattern = &self.explanation.regions[launch.region].pattern;
            let (ns, count, _) =
                alike.entry((pattern, &launch.ops, &launch.kernel)).or_insert((0.0, 0, launch));
            (*ns, *count) = (*ns + launch.ns, *count + 1);
        }
        let mut rows: Vec<_> = alike.into_values().collect();
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        let total: f64 = rows.iter().map(|row| row.0).sum();
        writeln!(f, "\nshare  launches   µs each  µs floor  region  kernel")?;
        for (ns, count, launch) in rows {
            let region = &self.explanation.regions[launch.region];
            let floor = region.choice.as_ref().map_or(0.0, |choice| choice.floor_ns / 1e3);
            let (share, each) = (100.0 * ns / total, ns / 1e3 / count as f64);
            let what = format!(
                "{}: {} -> {}",
                launch.ops,
                region.inputs.join(" "),
                region.outputs.join(" ")
            );
            writeln!(
                f,
                "{share:4.1}% {count:9} {each:9.1} {floor:9.1} {:7}  {}  {}",
                launch.region,
                Escaped(&launch.kernel),
                Escaped(what)
            )?;
        }
        Ok(())
    }
}
