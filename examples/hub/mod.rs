//! What the examples that run published models share: their options, and the models' files.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Args;
use pleach::{Engine, EngineBuilder, Placement};
use tokenizers::Tokenizer;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Args)]
pub struct Options {
    /// A folder with the model's files [default: a download, kept in the user's cache folder]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Where to run
    #[arg(long, default_value = "auto", value_parser = ["auto", "cpu", "wgpu"])]
    device: String,
}

impl Options {
    pub fn engine(&self) -> Result<Engine> {
        Ok(self.builder()?.build()?)
    }

    pub fn builder(&self) -> Result<EngineBuilder> {
        let placement = match self.device.as_str() {
            "cpu" => Placement::Cpu,
            "wgpu" => Placement::Wgpu,
            _ => Placement::Auto,
        };
        Ok(Engine::builder().placement(placement).cache_dir(cache()?))
    }

    /// The file `name` of the model that huggingface.co calls `repository`.
    pub fn file(&self, repository: &str, name: &str) -> Result<PathBuf> {
        if let Some(path) = self.model.as_ref().map(|folder| folder.join(name)) {
            return if path.exists() {
                Ok(path)
            } else {
                Err(format!("{path:?} is missing").into())
            };
        }
        let path = cache()?.join("models").join(repository).join(name);
        if !path.exists() {
            let url = format!("https://huggingface.co/{repository}/resolve/main/{name}");
            eprintln!("downloading {url}");
            let partial = path.with_extension("partial");
            let mut curl = Command::new("curl");
            curl.args(["-#fL", "--create-dirs", &url, "--output"]).arg(&partial);
            if !curl.status().map_err(|cause| format!("cannot run curl: {cause}"))?.success() {
                return Err(format!("{url} could not be downloaded; --model takes a folder").into());
            }
            fs::rename(partial, &path)?;
        }
        Ok(path)
    }

    pub fn tokenizer(&self, repository: &str) -> Result<Tokenizer> {
        Tokenizer::from_file(self.file(repository, "tokenizer.json")?)
    }
}

fn cache() -> Result<PathBuf> {
    Ok(dirs::cache_dir().ok_or("there is no cache folder")?.join("pleach"))
}

/// Prints the error, if there is one, as a sentence.
pub fn exit_with(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}
