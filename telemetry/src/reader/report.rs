use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::cursor::Position;
use crate::{Escaped, Kind, LineError};

/// A wrong file can have millions of bad lines; the first few show what is wrong with it.
const LISTED: usize = 20;

/// What a [`Reader`](super::Reader) has read, and why that may not be everything.
///
/// It displays as one warning per line, safe for a terminal, and as nothing if all is well.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Files in the feeds.
    pub files: usize,
    /// Records yielded.
    pub records: u64,
    /// Records left out because they had been read already.
    pub duplicates: u64,
    /// Lines that were not records.
    pub skipped: u64,
    /// The first 20 of those lines.
    pub skipped_lines: Vec<SkippedLine>,
    /// Records that were written but not found.
    pub gaps: Vec<Gap>,
    /// Executions that engines dropped while their sinks were failing.
    pub dropped: u64,
    /// Folders whose oldest files had been deleted to keep them within their size bound.
    pub trimmed: Vec<PathBuf>,
}

/// A line that is not a record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SkippedLine {
    /// Its file.
    pub path: PathBuf,
    /// Its number, from 1.
    pub line: u64,
    /// What is wrong with it.
    pub error: LineError,
}

/// Consecutive records that an engine wrote and that are in none of the feeds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// The engine's id.
    pub engine: String,
    /// Their kind.
    pub kind: Kind,
    /// Their sequence numbers.
    pub sequences: Range<u64>,
}

impl Report {
    /// Whether there is no sign of a lost count.
    pub fn is_complete(&self) -> bool {
        self.skipped == 0 && self.gaps.is_empty() && self.dropped == 0 && self.trimmed.is_empty()
    }

    pub(super) fn skip(&mut self, path: &Path, line: u64, error: LineError) {
        self.skipped += 1;
        if self.skipped_lines.len() < LISTED {
            self.skipped_lines.push(SkippedLine { path: path.to_owned(), line, error });
        }
    }

    pub(super) fn skip_torn_line(&mut self, path: &Path, position: Position) {
        if position.torn {
            self.skip(path, position.lines + 1, LineError::Torn);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.files == 0 {
            writeln!(out, "no .jsonl files were found")?;
        }
        for SkippedLine { path, line, error } in &self.skipped_lines {
            writeln!(out, "{}:{line}: {}", Escaped(path.display()), Escaped(error))?;
        }
        if self.skipped > 0 {
            writeln!(out, "lines skipped: {}", self.skipped)?;
        }
        for Gap { engine, kind, sequences } in self.gaps.iter().take(LISTED) {
            let (first, last) = (sequences.start, sequences.end - 1);
            let (kind, engine) = (kind.plural(), Escaped(engine));
            writeln!(out, "gap: {kind} {first} to {last} of engine {engine} are missing")?;
        }
        if self.gaps.len() > LISTED {
            writeln!(out, "gaps in all: {}", self.gaps.len())?;
        }
        for folder in &self.trimmed {
            let folder = Escaped(folder.display());
            writeln!(out, "gap: the oldest files of {folder} were deleted to keep its size bound")?;
        }
        if self.dropped > 0 {
            writeln!(out, "executions dropped while a sink was failing: {}", self.dropped)?;
        }
        Ok(())
    }
}
