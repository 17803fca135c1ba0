//! A folder of rotating files that many processes share.
//!
//! A *segment* is one file, `KIND-ENGINE-NUMBER.jsonl`, that one engine appends to. While it does,
//! it holds a lock on an empty file beside it, the segment's *lease*; the system releases that
//! lock if the process dies. (A lock on the segment itself would keep readers out on Windows.)
//! After each flush and each rotation an engine *trims* the folder: it deletes the oldest segments
//! without a held lease until the rest fit the bound.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::Lines;
use crate::{Error, Kind, Record, Sink};

/// Left in a folder that was trimmed. Sequence numbers cannot show that all of an engine's records
/// are gone.
pub(crate) const TRIMMED_MARKER: &str = ".trimmed";
/// Trimming loses about one part in this many, and 16 engines' open segments fit the bound.
const SEGMENTS_PER_BOUND: u64 = 32;
/// Room for a few records.
const LEAST_BOUND: u64 = 4096;

pub(crate) struct Folder {
    path: PathBuf,
    engine: String,
    max_bytes: u64,
    next_segment: u64,
    open: [Option<Segment>; Kind::ALL.len()],
}

impl Folder {
    pub fn open(path: &Path, engine: &str, max_bytes: u64) -> Result<Self, Error> {
        if max_bytes < LEAST_BOUND {
            return Err(Error::BoundTooSmall { given: max_bytes, least: LEAST_BOUND });
        }
        if path.is_file() {
            return Err(Error::file(path)(io::ErrorKind::NotADirectory.into()));
        }
        fs::create_dir_all(path).map_err(Error::file(path))?;
        let (path, engine) = (path.into(), engine.into());
        Ok(Self { path, engine, max_bytes, next_segment: 0, open: [None, None] })
    }

    fn create_segment(&mut self, kind: Kind) -> io::Result<Segment> {
        fs::create_dir_all(&self.path)?;
        let name = format!("{}-{}-{:08}.jsonl", kind.plural(), self.engine, self.next_segment);
        self.next_segment += 1;
        let path = self.path.join(name);
        // The lease comes first, so no other engine ever sees the segment without it.
        let _lease = Lease::take(&path)?;
        let file = File::options().append(true).create_new(true).open(&path)?;
        Ok(Segment { lines: Lines::new(file), path, _lease })
    }

    /// Returns whether the folder now fits its bound. A segment that cannot be deleted, as on Windows
    /// while a viewer has it open, is passed over; that is an error only if the folder stays too large.
    fn trim(&self) -> io::Result<bool> {
        let mut segments = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            // On Windows, the listing has an old length for a file that is being written. Another
            // engine may delete a file before this look at it.
            if entry.file_name().to_str().is_some_and(is_segment_name)
                && let Ok(metadata) = fs::metadata(entry.path())
            {
                segments.push((metadata.modified()?, entry.path(), metadata.len()));
            }
        }
        segments.sort();
        let mut total: u64 = segments.iter().map(|(_, _, length)| length).sum();
        let mut refusal = None;
        for (_, segment, length) in segments {
            if total <= self.max_bytes {
                break;
            }
            if Lease::is_held(&segment) {
                continue;
            }
            if let Err(error) = remove_if_present(&segment) {
                refusal = Some(error);
                continue;
            }
            // It is empty, and another engine may be deleting it too.
            fs::remove_file(Lease::path(&segment)).ok();
            total -= length;
            File::create(self.path.join(TRIMMED_MARKER))?;
        }
        let fits = total <= self.max_bytes;
        refusal.filter(|_| !fits).map_or(Ok(fits), Err)
    }
}

impl Sink for Folder {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        let slot = record.kind as usize;
        if let Some(segment) = &mut self.open[slot] {
            // Appending to a file that the user has deleted would lose the record silently.
            let has_room = segment.lines.length() < self.max_bytes / SEGMENTS_PER_BOUND;
            if has_room && segment.path.exists() {
                return segment.lines.write(record);
            }
            segment.lines.flush()?;
            self.open[slot] = None;
        }
        let segment = self.create_segment(record.kind)?;
        let segment = self.open[slot].insert(segment);
        segment.lines.write(record)?;
        // The record is taken, so a failure here must wait for `flush`, which trims again.
        self.trim().ok();
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let fits = self.trim()?;
        self.open.iter_mut().flatten().try_for_each(|segment| segment.lines.flush())?;
        if !fits {
            // Open segments alone pass the bound, so this engine gives its own up.
            self.open = [None, None];
            self.trim()?;
        }
        Ok(())
    }
}

/// Only files named as an engine names them are ever deleted.
fn is_segment_name(name: &str) -> bool {
    let parts = name.strip_suffix(".jsonl").map(|stem| stem.split('-').collect::<Vec<_>>());
    matches!(parts.as_deref(), Some(&[kind, engine, number])
        if Kind::ALL.iter().any(|known| known.plural() == kind)
            && engine.len() == 16
            && u64::from_str_radix(engine, 16).is_ok()
            && number.parse::<u64>().is_ok())
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

struct Segment {
    lines: Lines<File>,
    path: PathBuf,
    _lease: Lease,
}

struct Lease {
    path: PathBuf,
    lock: File,
}

impl Lease {
    fn path(segment: &Path) -> PathBuf {
        let name = segment.file_stem().unwrap_or_default();
        segment.with_file_name(format!(".{}.lock", name.display()))
    }

    fn take(segment: &Path) -> io::Result<Self> {
        let path = Self::path(segment);
        let lease = Self { lock: File::create(&path)?, path };
        lease.lock.lock()?;
        Ok(lease)
    }

    fn is_held(segment: &Path) -> bool {
        match File::open(Self::path(segment)) {
            Ok(lease) => matches!(lease.try_lock_shared(), Err(TryLockError::WouldBlock)),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A lease that stays behind is unlocked, and goes when its segment does.
        fs::remove_file(&self.path).ok();
    }
}
