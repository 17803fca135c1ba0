//! `pleach run` and `pleach tune`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::Args;
use pleach::telemetry::Escaped;
use pleach::{Outputs, ProgramOptions, Tuning};

use crate::model::ModelOptions;
use crate::npy;
use crate::options::EngineOptions;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelOptions,
    /// Write each output to DIR/NAME.npy
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let (model, engine) = (self.model.load()?, self.engine.start()?);
        let program =
            engine.compile_with(&model.graph, ProgramOptions::new().label(self.model.name()))?;
        let outputs = program.run(model.given)?;
        if let Some(folder) = &self.output_dir {
            return save(&outputs, folder);
        }
        for (name, tensor) in outputs.iter().chain(outputs.next_state()) {
            writeln!(io::stdout(), "{}: {tensor:?}", Escaped(name))?;
        }
        Ok(())
    }
}

/// Writes each output, and the next value of each state, to `folder`.
pub fn save(outputs: &Outputs, folder: &Path) -> Result<()> {
    let mut files = HashMap::new();
    for (name, tensor) in outputs.iter().chain(outputs.next_state()) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let file = name.chars().map(plain).collect::<String>() + ".npy";
        if let Some((other, _)) = files.insert(file.clone(), (name, tensor)) {
            bail!("the outputs {other:?} and {name:?} would both be written to {file}");
        }
    }
    std::fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
    files.iter().try_for_each(|(file, (_, tensor))| npy::write(&folder.join(file), tensor))
}

#[derive(Args)]
pub struct Tune {
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Tune {
    pub fn execute(self) -> Result<()> {
        let start = Instant::now();
        let (model, engine) =
            (self.model.load()?, self.engine.start_with(Tuning::default().budget(None))?);
        let program = engine.compile(&model.graph)?;
        program.prepare(&model.sizes(&program)?)?;
        let (measured, seconds) = (engine.statistics().measured, start.elapsed().as_secs_f64());
        Ok(writeln!(io::stdout(), "measured {measured} candidates in {seconds:.1} s")?)
    }
}
