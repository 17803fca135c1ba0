//! `pleach explain`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pleach::DeviceKind;
use pleach::explain::Explanation;
use pleach::telemetry::Escaped;

use crate::model::ModelOptions;
use crate::options::{EngineOptions, unlisted};
use crate::{console, html, save};

#[derive(Args)]
#[command(mut_args = unlisted(&["telemetry"]))]
pub struct Explain {
    #[command(flatten)]
    model: ModelOptions,
    /// Print everything as JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print the regions as a graph for Graphviz
    #[arg(long, group = "form")]
    dot: bool,
    /// Write one self-contained page to FILE
    #[arg(long, group = "form", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the rewritten graph in the text form
    #[arg(long, group = "form")]
    graph: bool,
    /// Print the WGSL or assembly that runs for this region
    #[arg(long, group = "form", value_name = "REGION")]
    code: Option<usize>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Explain {
    pub fn execute(self) -> Result<()> {
        if let Some(path) = &self.html {
            self.model.files(&self.engine)?.ensure_spared(path, None)?;
        }
        let (model, engine) = (self.model.load()?, self.engine.start()?);
        let program = model.compile(&engine)?;
        program.prepare(&model.sizes(&program)?)?;
        program.wait_for_tuning();
        let explanation = program.explain()?;
        if let Some(path) = &self.html {
            return save::text(path, &html::page(&model.name, &explanation)?);
        }
        let text = match self {
            Self { json: true, .. } => serde_json::to_string_pretty(&explanation)?,
            Self { dot: true, .. } => dot(&explanation),
            Self { graph: true, .. } => explanation.graph,
            Self { code: Some(region), .. } => {
                let count = explanation.regions.len();
                anyhow::ensure!(region < count, "there is no region {region}; there are {count}");
                let kernels = explanation.regions[region].kernels();
                kernels.filter_map(|kernel| kernel.code()).collect::<Vec<_>>().join("\n")
            }
            _ => explanation.to_string(),
        };
        console::print(text.trim_end())
    }
}

fn dot(explanation: &Explanation) -> String {
    let mut dot = String::from("digraph {\n  node [shape=box, style=filled];\n");
    for (position, region) in explanation.regions.iter().enumerate() {
        let kernels: Vec<&str> = region.kernels().map(|kernel| &*kernel.name).collect();
        let lines =
            [format!("{position}: {}", region.ops), region.outputs.join(", "), kernels.join(", ")];
        let label = lines.map(|line| {
            Escaped(line)
                .to_string()
                .replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('&', "&amp;")
        });
        let on_gpu = region.choice.as_ref().is_some_and(|choice| choice.device != DeviceKind::Cpu);
        let colour = if on_gpu { "palegreen" } else { "lightblue" };
        dot += &format!("  r{position} [label=\"{}\", fillcolor={colour}];\n", label.join("\\n"));
        dot.extend(region.reads.iter().map(|earlier| format!("  r{earlier} -> r{position};\n")));
    }
    dot + "}"
}
