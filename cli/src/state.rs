//! The options by which one run after another are the steps of a session.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use pleach::onnx::Importer;
use pleach::{Dim, Program, Random, Tensor};

use crate::model::{Model, shape_at};
use crate::save::ReadFiles;
use crate::{npy, outputs};

#[derive(Args)]
#[command(next_help_heading = "State")]
pub struct StateOptions {
    /// Make state of an ONNX model's inputs PAST*, whose next values are its outputs PRESENT*; repeatable
    #[arg(long = "state", value_name = "PAST=PRESENT", value_parser = pair::<String>)]
    pairings: Vec<(String, String)>,
    /// How many positions a state that grows has room for
    #[arg(long, value_name = "N", default_value_t = 2048, requires = "pairings")]
    capacity: usize,
    /// What a dimension of an ONNX model stands for, as in total=past+length; repeatable
    #[arg(long = "tie", value_name = "NAME=SIZE", value_parser = pair::<Dim>)]
    ties: Vec<(String, Dim)>,
    /// Take each state that is not given from DIR/NAME.next.npy, as an earlier run wrote it
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
}

fn pair<T: std::str::FromStr<Err: Into<anyhow::Error>>>(text: &str) -> Result<(String, T)> {
    let (name, value) = text.rsplit_once('=').context("expected two parts around a `=`")?;
    Ok((name.into(), value.parse().map_err(Into::into)?))
}

impl StateOptions {
    pub fn importer(&self) -> Importer {
        let ties = self.ties.iter();
        let importer = ties.fold(Importer::new(), |it, (name, size)| it.dim(name, size));
        self.pairings.iter().fold(importer, |it, (past, now)| it.state(past, now, self.capacity))
    }

    /// Gives `model` a value for each state that has none: an earlier run's, or zeros for one that
    /// these options have made. Adds the files that it reads to `read`.
    pub fn fill(&self, model: &mut Model, program: &Program, read: &mut ReadFiles) -> Result<()> {
        let sizes = Vec::from_iter(model.stated_sizes(program)?);
        for (name, ty) in program.states() {
            if model.given.iter().any(|(own, _)| own == name) {
                continue;
            }
            let value = match &self.resume {
                Some(folder) => {
                    let path = folder.join(outputs::file_name(&format!("{name}.next")));
                    read.add(&path, Some(name));
                    let tensor = npy::read(&path)?;
                    npy::as_bf16(&tensor).filter(|own| own.dtype() == ty.dtype).unwrap_or(tensor)
                }
                None if self.pairings.is_empty() || name == Random::STATE => continue,
                None => {
                    let shape =
                        shape_at(ty, &sizes).with_context(|| format!("the state {name:?}"))?;
                    Tensor::zeros(ty.dtype, &shape)
                }
            };
            model.given.push((name.into(), value));
        }
        Ok(())
    }
}
