//! `pleach devices`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use pleach::survey::{self, Capability, Survey};
use pleach::telemetry::Escaped;
use pleach::{Engine, Placement};
use serde_json::{Map, Value, json};

use crate::console;
use crate::model::{ModelOptions, named_file, named_size};
use crate::options::{cache_folder, seconds};

#[derive(Args)]
pub struct Devices {
    /// Print the devices as a JSON array
    #[arg(long)]
    json: bool,
    /// Only list the devices and their selectors; open and measure nothing
    #[arg(long, conflicts_with = "model")]
    list: bool,
    /// Rank by this model's time instead
    #[arg(long)]
    model: Option<PathBuf>,
    /// An input of the model; repeatable
    #[arg(long = "input", value_name = "NAME=FILE.npy", value_parser = named_file, requires = "model")]
    inputs: Vec<(String, PathBuf)>,
    /// A named dimension of the model; repeatable
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size, requires = "model")]
    dims: Vec<(String, usize)>,
    /// How long to wait for each device
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "120")]
    deadline: Duration,
    /// Where the matrix is kept, for later runs to use [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

struct Row {
    device: Capability,
    model_ms: Option<f64>,
}

impl Devices {
    pub fn execute(self) -> Result<()> {
        let cache = cache_folder(self.cache_dir.as_deref());
        self.check_model()?;
        let devices = if self.list {
            survey::devices()
        } else {
            console::remark("measuring each device...");
            cache.iter().fold(Survey::new().isolated(self.deadline), Survey::cache_dir).run()
        };
        let mut rows: Vec<Row> =
            devices.into_iter().map(|device| Row { device, model_ms: None }).collect();
        if self.model.is_some() {
            self.rank_by_model(&mut rows, cache)?;
        }
        let text = if self.json {
            Value::from_iter(rows.iter().map(Row::to_json)).to_string()
        } else {
            table(&rows)
        };
        console::print(text)?;
        let has_run = rows.iter().any(|row| row.model_ms.is_some());
        ensure!(has_run || self.model.is_none(), "no device ran the model");
        Ok(())
    }

    /// Finds mistakes in the model and its options before any time is spent on measuring.
    fn check_model(&self) -> Result<()> {
        let Some(model) = self.model.clone() else { return Ok(()) };
        let model = ModelOptions {
            seed: None,
            model,
            inputs: self.inputs.clone(),
            dims: self.dims.clone(),
        }
        .load()?;
        let engine = Engine::builder().placement(Placement::Cpu).build()?;
        model.sizes(&model.compile(&engine)?).map(drop)
    }

    fn rank_by_model(&self, rows: &mut [Row], cache: Option<PathBuf>) -> Result<()> {
        for row in rows.iter_mut().filter(|row| row.device.problem.is_none()) {
            let mut bench = Command::new(std::env::current_exe()?);
            match &*row.device.selector {
                "cpu" => bench.args(["bench", "--json", "--device", "cpu"]),
                selector => {
                    bench.args(["bench", "--json", "--device", "wgpu", "--adapter", selector])
                }
            };
            for (name, path) in &self.inputs {
                bench.arg(OsString::from_iter([
                    format!("--input={name}=").as_ref(),
                    path.as_os_str(),
                ]));
            }
            bench.args(self.dims.iter().map(|(name, size)| format!("--dim={name}={size}")));
            bench
                .args(cache.iter().flat_map(|folder| ["--cache-dir".as_ref(), folder.as_os_str()]));
            match survey::output_within(bench.arg("--").args(&self.model), self.deadline) {
                Ok(output) => {
                    let figures = survey::answer_in::<Map<String, Value>>(&output);
                    row.model_ms = figures.and_then(|own| own.get("median_ms")?.as_f64());
                }
                Err(problem) => row.device.problem = Some(problem),
            }
        }
        let best = rows.iter().filter_map(|row| row.model_ms).fold(f64::INFINITY, f64::min);
        rows.iter_mut().for_each(|row| row.device.score = row.model_ms.map(|ms| best / ms));
        rows.sort_by(|a, b| {
            b.device.score.unwrap_or(0.0).total_cmp(&a.device.score.unwrap_or(0.0))
        });
        Ok(())
    }
}

impl Row {
    fn to_json(&self) -> Value {
        let Capability { name, kind, selector, driver, figures, problem, score, .. } = &self.device;
        let mut row = json!({
            "name": name, "kind": kind, "selector": selector, "driver": driver, "problem": problem,
            "score": score, "model_ms": self.model_ms, "gflops": null, "memory_gbps": null,
        });
        if let Value::Object(figures) = json!(figures) {
            figures.into_iter().for_each(|(key, figure)| row[key] = figure);
        }
        row
    }
}

fn table(rows: &[Row]) -> String {
    const HEADINGS: [&str; 9] =
        ["score", "model", "matmul", "f16", "mat-vec", "memory", "upload", "read-back", "launch"];
    const UNITS: [&str; 9] =
        ["", "ms", "GFLOP/s", "GFLOP/s", "GFLOP/s", "GB/s", "GB/s", "GB/s", "µs"];
    let cells: Vec<[Option<f64>; 9]> = rows
        .iter()
        .map(|Row { device, model_ms }| {
            let figures = device.figures.as_ref();
            let of = |figure: fn(&survey::Figures) -> Option<f64>| figures.and_then(figure);
            [
                device.score,
                *model_ms,
                of(|f| Some(f.gflops)),
                of(|f| Some(f.half_gflops)),
                of(|f| Some(f.matvec_gflops)),
                of(|f| Some(f.memory_gbps)),
                of(|f| f.upload_gbps),
                of(|f| f.download_gbps),
                of(|f| Some(f.launch_us)),
            ]
        })
        .collect();
    let shown: Vec<usize> = (0..HEADINGS.len())
        .filter(|&column| cells.iter().any(|row| row[column].is_some()))
        .collect();
    let line = |first: &str, cell: &dyn Fn(usize) -> String, last: &str| {
        let cells: String = shown.iter().map(|&column| format!("{:>10}", cell(column))).collect();
        format!("{first:<20}{cells}  {last}").trim_end().to_owned() + "\n"
    };
    let mut text = line("selector", &|column| HEADINGS[column].into(), "name");
    if !shown.is_empty() {
        text += &line("", &|column| UNITS[column].into(), "");
    }
    for (Row { device, .. }, cells) in rows.iter().zip(&cells) {
        let mark = if device.kind == "software" { " (software)" } else { "" };
        let problem =
            device.problem.as_ref().map_or(String::new(), |problem| format!(": failed: {problem}"));
        let cell = |column: usize| match cells[column] {
            Some(figure @ ..0.1) => format!("{figure:.4}"),
            Some(figure @ ..100.0) => format!("{figure:.2}"),
            Some(figure) => format!("{figure:.0}"),
            None => "-".into(),
        };
        text += &line(
            &device.selector,
            &cell,
            &Escaped(format!("{}{mark}{problem}", device.name)).to_string(),
        );
    }
    text + "NPUs are not measured."
}
