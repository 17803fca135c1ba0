//! `pleach run`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pleach::telemetry::Escaped;

use crate::model::ModelOptions;
use crate::options::EngineOptions;
use crate::{console, outputs};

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
            return outputs::save(&outputs, folder, &self.model.files(&self.engine)?);
        }
        for (name, tensor, _) in outputs::results(&outputs) {
            console::print(format!("{}: {tensor:?}", Escaped(name)))?;
        }
        Ok(())
    }
}
