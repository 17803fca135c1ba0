//! `pleach run`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pleach::telemetry::Escaped;

use crate::model::ModelOptions;
use crate::options::EngineOptions;
use crate::state::StateOptions;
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
    #[command(flatten)]
    state: StateOptions,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let mut model = self.model.load_with(self.state.importer())?;
        let (engine, mut read) = (self.engine.start()?, self.model.files(&self.engine)?);
        let program = model.compile(&engine)?;
        self.state.fill(&mut model, &program, &mut read)?;
        let outputs = program.run(model.given)?;
        if let Some(folder) = &self.output_dir {
            return outputs::save(&outputs, folder, &read);
        }
        for (name, tensor, _) in outputs::results(&outputs) {
            console::print(format!("{}: {tensor:?}", Escaped(name)))?;
        }
        Ok(())
    }
}
