//! `pleach run` and `pleach tune`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::Args;
use pleach::telemetry::Escaped;
use pleach::{Outputs, Tensor, Tuning};

use crate::model::ModelOptions;
use crate::options::EngineOptions;
use crate::{console, npy};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelOptions,
    /// Write each output to DIR/NAME.npy, and each state's next value to DIR/NAME.next.npy
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let (model, engine) = (self.model.load()?, self.engine.start()?);
        let program = model.compile(&engine)?;
        model.stated_sizes(&program)?;
        let outputs = program.run(model.given)?;
        if let Some(folder) = &self.output_dir {
            return save(&outputs, folder);
        }
        for (name, tensor) in results(&outputs) {
            console::print(format!("{}: {tensor:?}", Escaped(name)))?;
        }
        Ok(())
    }
}

/// Each output by its name, and then the next value of each state as `NAME.next`.
fn results(outputs: &Outputs) -> impl Iterator<Item = (String, &Tensor)> {
    let states = outputs.next_state().map(|(name, tensor)| (format!("{name}.next"), tensor));
    outputs.iter().map(|(name, tensor)| (name.into(), tensor)).chain(states)
}

/// Writes each of the [`results`] to `folder`.
pub fn save(outputs: &Outputs, folder: &Path) -> Result<()> {
    let mut files = HashMap::new();
    for (name, tensor) in results(outputs) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let file = name.chars().map(plain).collect::<String>() + ".npy";
        let ignores_case = cfg!(any(windows, target_os = "macos"));
        let key = if ignores_case { file.to_ascii_lowercase() } else { file.clone() };
        if let Some((other, file, _)) = files.insert(key, (name.clone(), file, tensor)) {
            bail!("the outputs {other:?} and {name:?} would both be written to {file}");
        }
    }
    make_folder(folder)?;
    files.values().try_for_each(|(_, file, tensor)| npy::write(&folder.join(file), tensor))
}

pub fn make_folder(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path)
        .with_context(|| format!("cannot make the folder {}", path.display()))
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
        let program = model.compile(&engine)?;
        program.prepare(&model.sizes(&program)?)?;
        let (measured, seconds) = (engine.statistics().measured, start.elapsed().as_secs_f64());
        console::print(format!("measured {measured} candidates in {seconds:.1} s"))
    }
}
