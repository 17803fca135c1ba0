//! The options that say what engine to start.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use pleach::gpu::GpuOptions;
use pleach::{
    Engine, EngineBuilder, Feed, Fusion, KernelFolder, Placement, Progress, Tuning, TuningMode,
};

use crate::console;

#[derive(Args, Clone)]
#[command(next_help_heading = "Engine")]
pub struct EngineOptions {
    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// Which GPU, such as `discrete:1`, `software` or part of a name; see `pleach devices`
    #[arg(long, value_name = "SELECTOR")]
    adapter: Option<String>,
    /// Open the GPU with WebGPU's default limits and no optional features
    #[arg(long, value_parser = ["webgpu"])]
    limits: Option<String>,
    /// Let f32 matrix products round their operands to 16 bits
    #[arg(long)]
    reduced_precision: bool,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// Generate no machine code; run the portable evaluator instead
    #[arg(long)]
    no_jit: bool,
    /// When to measure candidates
    #[arg(long, value_enum, default_value_t)]
    tune: TuneChoice,
    /// How long to tune each plan for [default: 15]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    tune_budget: Option<Duration>,
    /// Time every candidate of every arm equally often
    #[arg(long)]
    exhaustive: bool,
    /// Which kernels to offer beside the primitives
    #[arg(long, value_enum, default_value_t)]
    fusion: FusionChoice,
    /// Where tuning results are kept [default: the user's cache folder]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Adopt the kernels whose manifests are in this folder
    #[arg(long, value_name = "DIR")]
    kernels: Option<PathBuf>,
    /// Write a detailed telemetry feed to this folder
    #[arg(long, value_name = "DIR")]
    telemetry: Option<PathBuf>,
    /// Whether to leave the cache alone, so that all times are of the same moment.
    #[arg(skip)]
    pub measures_anew: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum DeviceChoice {
    /// Each node where it is fastest, leaving software adapters out
    #[default]
    Auto,
    /// The CPU
    Cpu,
    /// The best adapter, a software one too; never the CPU
    Wgpu,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum TuneChoice {
    /// Briefly at the first run, and the rest behind later ones or before a report
    #[default]
    Adaptive,
    /// Before the first run
    Blocking,
    /// While the first runs go on
    Background,
    /// Never: use the cache, and then the cost model
    Off,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum FusionChoice {
    /// Generated and adopted kernels
    #[default]
    On,
    /// Adopted kernels only
    Adopted,
    /// None; each region that would have been fused is a miss
    Off,
}

/// `given`, or else the user's cache folder.
pub fn cache_folder(given: Option<&Path>) -> Option<PathBuf> {
    given.map(Path::to_owned).or_else(|| Some(dirs::cache_dir()?.join("pleach")))
}

/// Leaves the options with these `ids` out of the help of a command on which they have no effect. They
/// are still accepted, so that a script can give every command the same engine.
pub fn unlisted(ids: &[&str]) -> impl Fn(Arg) -> Arg {
    |option| if ids.contains(&option.get_id().as_str()) { option.hide(true) } else { option }
}

/// The help for `--tune-budget`, in a command that tunes to the end.
pub const UNLIMITED_BUDGET: &str = "How long to tune each plan for [default: no limit]";

pub fn no_manifest(folder: &Path) -> String {
    format!("{} holds no manifest: no file's name ends in .toml", folder.display())
}

pub fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl EngineOptions {
    pub fn start(&self) -> Result<Engine> {
        self.start_with(Tuning::new(match self.tune {
            TuneChoice::Adaptive => TuningMode::Adaptive,
            TuneChoice::Blocking => TuningMode::Blocking,
            TuneChoice::Background => TuningMode::Background,
            TuneChoice::Off => TuningMode::Off,
        }))
    }

    /// An engine that tunes as `tuning` says, except where the options say otherwise.
    pub fn start_with(&self, mut tuning: Tuning) -> Result<Engine> {
        if let Some(budget) = self.tune_budget {
            tuning = tuning.budget(budget);
        }
        let tuning = tuning.exhaustive(self.exhaustive).progress(progress_bar());
        let engine = self.builder().tuning(tuning).build()?;
        if let Some(folder) = &self.kernels {
            let changes = KernelFolder::new(&engine, folder).sync()?;
            let errors = Vec::from_iter(changes.errors.iter().map(ToString::to_string));
            ensure!(errors.is_empty(), errors.join("\n"));
            if changes.adopted.is_empty() {
                console::tell(format!("warning: {}", no_manifest(folder)));
            }
        }
        Ok(engine)
    }

    /// The files in the folder of kernels that may be manifests or shaders.
    pub fn kernel_files(&self) -> impl Iterator<Item = PathBuf> {
        let entries = self.kernels.iter().flat_map(walkdir::WalkDir::new).flatten();
        entries.map(walkdir::DirEntry::into_path).filter(|path| {
            let end = path.extension().unwrap_or_default();
            end.eq_ignore_ascii_case("toml") || end.eq_ignore_ascii_case("wgsl")
        })
    }

    pub fn gpu_options(&self) -> GpuOptions {
        let mut options = GpuOptions::default().reduced_precision(self.reduced_precision);
        if let Some(selector) = &self.adapter {
            options = options.adapter(selector);
        }
        if self.limits.is_some() { options.webgpu_limits(true) } else { options }
    }

    fn builder(&self) -> EngineBuilder {
        let placement = match self.device {
            DeviceChoice::Auto => Placement::Auto,
            DeviceChoice::Cpu => Placement::Cpu,
            DeviceChoice::Wgpu => Placement::Wgpu,
        };
        let mut builder = Engine::builder()
            .placement(placement)
            .jit(!self.no_jit)
            .reduced_precision(self.reduced_precision);
        builder = builder.fusion(match self.fusion {
            FusionChoice::On => Fusion::On,
            FusionChoice::Adopted => Fusion::Adopted,
            FusionChoice::Off => Fusion::Off,
        });
        builder = match self.adapter {
            Some(_) if placement == Placement::Auto => builder.add_gpu(self.gpu_options()),
            _ => builder.gpu_options(self.gpu_options()),
        };
        if let Some(threads) = self.threads {
            builder = builder.threads(threads.get());
        }
        if let Some(folder) =
            cache_folder(self.cache_dir.as_deref()).filter(|_| !self.measures_anew)
        {
            builder = builder.cache_dir(folder);
        }
        match &self.telemetry {
            Some(folder) => builder.telemetry(Feed::directory(folder)),
            None => builder,
        }
    }
}

/// Draws a bar on standard error, if that is a terminal.
fn progress_bar() -> impl Fn(Progress) + Send + Sync {
    let shown = Mutex::new(None);
    move |Progress { done, total, .. }| {
        let Ok(mut shown) = shown.lock() else { return };
        let bar = shown.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("tuning {bar:40} {pos}/{len} regions");
            ProgressBar::new(total as u64).with_style(style.expect("the template is well formed"))
        });
        bar.set_position(done as u64);
        if done == total {
            bar.finish_and_clear();
            *shown = None;
        }
    }
}
