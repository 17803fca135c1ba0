//! `pleach tune`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use clap::Args;
use pleach::telemetry::{Counted, Demand, Escaped, Filter};
use pleach::{Engine, Placement, ProgramOptions, Tuning};

use crate::model::{ModelOptions, named_file, named_size};
use crate::options::{DeviceChoice, EngineOptions, UNLIMITED_BUDGET, unlisted};
use crate::{console, demand};

#[derive(Args)]
#[command(mut_args = unlisted(&["tune", "telemetry"]))]
#[command(mut_arg("tune_budget", |option| option.help(UNLIMITED_BUDGET)))]
pub struct Tune {
    /// An .onnx file, or a graph in the text form
    #[arg(required_unless_present = "feeds", conflicts_with = "feeds")]
    model: Option<PathBuf>,
    /// An input's value; repeatable
    #[arg(long = "input", value_name = "NAME=FILE.npy", value_parser = named_file, conflicts_with = "feeds")]
    inputs: Vec<(String, PathBuf)>,
    /// A named dimension's value; repeatable [default: 1]
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size, conflicts_with = "feeds")]
    dims: Vec<(String, usize)>,
    /// In place of a model, tune the kernels that this telemetry feed asks for; repeatable
    #[arg(long = "demand", value_name = "FEED")]
    feeds: Vec<PathBuf>,
    /// How many of the feed's rows to tune
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "model")]
    top: usize,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Tune {
    pub fn execute(self) -> Result<()> {
        let start = Instant::now();
        let engine = self.engine.start_with(Tuning::default().budget(None).search(true))?;
        if let Some(model) = self.model {
            let model =
                ModelOptions { seed: None, model, inputs: self.inputs, dims: self.dims }.load()?;
            let program = model.compile(&engine)?;
            program.prepare(&model.sizes(&program)?)?;
        } else {
            self.tune_demand(&engine)?;
        }
        let (measured, seconds) = (engine.statistics().measured, start.elapsed().as_secs_f64());
        console::print(format!("measured {} in {seconds:.1} s", Counted(measured, "candidate")))
    }

    fn tune_demand(&self, engine: &Engine) -> Result<()> {
        let filter = match self.engine.device {
            DeviceChoice::Auto => Filter::new(),
            DeviceChoice::Cpu => Filter::new().device("cpu"),
            DeviceChoice::Wgpu => Filter::new().device("wgpu"),
        };
        let (mut rows, mut seen) = (demand::rank(&self.feeds, filter)?.rows(), HashSet::new());
        rows.retain(|row| {
            seen.insert((row.structure_key.clone(), placement(row) == Placement::Cpu))
        });
        rows.truncate(self.top);
        let mut failed = 0;
        for row in &rows {
            let ops = Escaped(row.ops.as_deref().unwrap_or(&row.structure_key));
            match tune_row(engine, row) {
                Ok(()) => console::print(format!("tuned {ops}"))?,
                Err(why) => {
                    console::tell(format!("passed over {ops}: {}", Escaped(format!("{why:#}"))));
                    failed += 1;
                }
            }
        }
        ensure!(rows.is_empty() || failed < rows.len(), "none of the top rows could be tuned");
        Ok(())
    }
}

fn placement(row: &Demand) -> Placement {
    if row.fallback.backend == "Cpu" { Placement::Cpu } else { Placement::Wgpu }
}

fn tune_row(engine: &Engine, row: &Demand) -> Result<()> {
    let (graph, seen) = engine.example_of(row).map_err(Error::msg)?;
    // A kernel that is bound by reading weights is tuned apart for models that outgrow the caches.
    for is_large in [false, true] {
        let options = ProgramOptions::new().placement(placement(row));
        let program = engine.compile_with(&graph, options.part_of_a_large_model(is_large))?;
        for sizes in &seen {
            let sizes = Vec::from_iter(sizes.iter().map(|(name, size)| (&**name, size as usize)));
            program.prepare(&sizes)?;
        }
    }
    Ok(())
}
