//! `pleach demand`.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::Args;
use pleach::telemetry::{self, Escaped, Filter, LineError, Ranking, Reader};
use pleach::{DeviceKind, Engine, Scaffold};

use crate::console;
use crate::save::{Staged, make_folder};

#[derive(Args)]
pub struct Demand {
    /// Folders that engines wrote with --telemetry, or single files from them
    #[arg(required = true, value_name = "FEED")]
    feeds: Vec<PathBuf>,
    /// Print every row, as a JSON array
    #[arg(long)]
    json: bool,
    /// How many rows to print or to scaffold
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    /// Write a starting point for each of the top kernels to this folder
    #[arg(long, value_name = "DIR")]
    scaffold: Option<PathBuf>,
    /// Only records from this time on: UTC like 2026-03-01T12:00:00Z, or an age like 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<SystemTime>,
    /// Only records from before this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<SystemTime>,
    /// Only the programs with this label; the command line labels each with its file's stem
    #[arg(long)]
    label: Option<String>,
    /// Only `cpu`, `wgpu`, a back end such as `vulkan`, or hardware with this in its name
    #[arg(long)]
    device: Option<String>,
}

fn time(text: &str) -> Result<SystemTime> {
    let ago = |age: Duration| SystemTime::now().checked_sub(age);
    let time = humantime::parse_duration(text).ok().and_then(ago);
    let time = time.or_else(|| humantime::parse_rfc3339_weak(text).ok());
    time.context("expected a time like 2026-03-01T12:00:00Z, or an age like 2h")
}

/// The misses of `feeds`. The user is told what could not be read.
pub fn rank(feeds: &[PathBuf], filter: Filter) -> Result<Ranking> {
    let (mut reader, mut ranking) = (Reader::open(feeds)?, Ranking::new(filter));
    ranking.read(&mut reader)?;
    let report = reader.report();
    report.to_string().lines().for_each(console::tell);
    // An engine that was killed may have left nothing but a torn line.
    let has_bad_lines = report.skipped_lines.iter().any(|line| line.error != LineError::Torn);
    ensure!(report.records > 0 || !has_bad_lines, "no line of these feeds is a record");
    Ok(ranking)
}

impl Demand {
    pub fn execute(self) -> Result<()> {
        let ranking = rank(&self.feeds, self.filter())?;
        let rows = ranking.rows();
        if let Some(folder) = &self.scaffold {
            scaffold(&rows, self.top, folder)?;
        }
        if self.json {
            return console::print(ranking.to_json());
        }
        for (rank, row) in (1..).zip(rows.iter().take(self.top)) {
            console::print(format!("{rank}. {row}\n"))?;
        }
        match rows.len() {
            0 => console::print("no misses"),
            all if all > self.top => {
                console::print(format!("and {} more; see --top", all - self.top))
            }
            _ => Ok(()),
        }
    }

    fn filter(&self) -> Filter {
        let filter = self.since.into_iter().fold(Filter::new(), Filter::since);
        let filter = self.until.into_iter().fold(filter, Filter::until);
        let filter = self.label.iter().fold(filter, Filter::label);
        self.device.iter().fold(filter, Filter::device)
    }
}

/// Writes files for the first `count` kernels that `rows` ask for. A region may have several rows.
fn scaffold(rows: &[telemetry::Demand], count: usize, folder: &Path) -> Result<()> {
    make_folder(folder)?;
    let (mut kernels, mut names) = (HashSet::new(), HashSet::new());
    let is_new = |row: &&telemetry::Demand| {
        kernels.insert((row.pattern.clone(), row.fallback.backend == "Cpu"))
    };
    let (engine, mut wanted, mut made) = (Engine::new()?, 0, 0);
    for row in rows.iter().filter(is_new).take(count) {
        let numbered = (2..).map(|number| format!("{}_{number}", row.identifier()));
        let mut candidates = [row.identifier()].into_iter().chain(numbered);
        let name =
            candidates.find(|name| names.insert(name.clone())).expect("there is no last one");
        wanted += 1;
        let gpu = (row.fallback.backend != "Cpu").then(|| engine.device(DeviceKind::Wgpu).ok());
        match Scaffold::new(row, &name, gpu.flatten().as_ref()) {
            Ok(scaffold) => {
                write(&scaffold, folder)?;
                made += 1;
            }
            Err(why) => {
                console::tell(Escaped(format!("no scaffold for {}: {why}", row.structure_key)))
            }
        }
    }
    ensure!(made > 0 || wanted == 0, "none of the top rows could be scaffolded");
    Ok(())
}

fn write(scaffold: &Scaffold, folder: &Path) -> Result<()> {
    let paths = scaffold.files.iter().map(|(name, _)| folder.join(name));
    if let Some(path) = paths.clone().find(|path| path.symlink_metadata().is_ok()) {
        console::tell(format!("kept {}, which is there already", path.display()));
        return Ok(());
    }
    let mut staged = Staged::default();
    for (path, (_, text)) in paths.clone().zip(&scaffold.files) {
        staged.add(&path, |mut file| Ok(file.write_all(text.as_bytes())?))?;
    }
    staged.commit()?;
    paths.for_each(|path| console::tell(format!("wrote {}", path.display())));
    Ok(())
}
