//! `pleach kernel`. Each kernel is tried in a child process, since it may hang or crash a driver.

mod report;
mod trial;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use pleach::{Kernel, KernelFolder, survey};

use self::report::{Report, Verdict};
use crate::console;
use crate::model::named_size;
use crate::options::{EngineOptions, UNLIMITED_BUDGET, no_manifest, seconds, unlisted};

/// Tells a child which manifest to try.
const VARIABLE: &str = "PLEACH_KERNEL_TRIAL";

#[derive(Args)]
#[command(mut_args = unlisted(&["tune", "telemetry", "cache_dir"]))]
#[command(mut_arg("tune_budget", |option| option.help(UNLIMITED_BUDGET)))]
pub struct Kernels {
    /// A folder of manifests
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The value at which to time a pattern's dimension; repeatable
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_size)]
    dims: Vec<(String, usize)>,
    /// Print a JSON array, with an object for each manifest
    #[arg(long)]
    json: bool,
    /// How long each kernel's check and timing may take
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "120")]
    deadline: Duration,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Kernels {
    pub fn execute(mut self) -> Result<()> {
        if let Some(manifest) = std::env::var_os(VARIABLE) {
            self.engine.measures_anew = true;
            let report = trial::run(manifest.as_ref(), &self.engine, &self.dims);
            return console::print(format!("\n{}", serde_json::to_string(&report)?));
        }
        let manifests = KernelFolder::manifests_in(&self.folder)?;
        ensure!(!manifests.is_empty(), no_manifest(&self.folder));
        let kernels: Result<Vec<_>, _> = manifests.iter().map(Kernel::from_manifest).collect();
        for (name, _) in &self.dims {
            let has_it = |kernel: &Kernel| kernel.pattern().dimensions().any(|own| own == name);
            let is_known = kernels.as_ref().map_or(true, |all| all.iter().any(has_it));
            ensure!(is_known, "no pattern has a dimension {name:?}");
        }
        let (count, mut reports) = (manifests.len(), Vec::new());
        for (number, manifest) in (1..).zip(&manifests) {
            console::remark(format!("trying {} ({number} of {count})", manifest.display()));
            let report = self.try_in_child(manifest)?;
            match report.verdict {
                _ if self.json => {}
                Verdict::Passed => console::print(&report)?,
                _ => console::tell(&report),
            }
            reports.push(report);
        }
        let failed = reports.iter().filter(|report| report.verdict != Verdict::Passed).count();
        console::print(match self.json {
            true => serde_json::to_string_pretty(&reports)?,
            false => format!("{} passed, {failed} failed", count - failed),
        })?;
        ensure!(failed == 0, "{failed} of {count} kernels failed");
        Ok(())
    }

    fn try_in_child(&self, manifest: &Path) -> Result<Report> {
        let mut child = Command::new(std::env::current_exe()?);
        child.args(std::env::args_os().skip(1)).env(VARIABLE, manifest);
        let answer = survey::output_within(&mut child, self.deadline).and_then(|output| {
            survey::answer_in(&output).ok_or_else(|| "its trial gave no answer".into())
        });
        Ok(answer.unwrap_or_else(|why| Report::new(manifest).failed(Verdict::Failed, why)))
    }
}
