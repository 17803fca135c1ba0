//! A folder as the cache's storage.
//!
//! Each record is a file of its own, written under another name and then renamed. So processes that
//! share the folder never wait for one another, and one that is killed leaves no half-written record.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pleach_kernel::replace_file;

use super::{CacheStorage, PREFIX};

/// A record takes a few kilobytes, or with its code a few megabytes; a longer file is not one.
const MAX_FILE_BYTES: u64 = 32 << 20;

pub(super) struct Folder {
    path: PathBuf,
    max_bytes: u64,
    /// How much more may be written before the folder is measured again.
    allowance: AtomicU64,
}

impl CacheStorage for Folder {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match File::open(self.path.join(name)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            file => file?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| Some(bytes)),
        }
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.path)?;
        let spend = |left: u64| left.checked_sub(bytes.len() as u64);
        if self.allowance.fetch_update(Relaxed, Relaxed, spend).is_err() {
            self.make_room(bytes.len() as u64)?;
        }
        replace_file(&self.path, name, bytes)
    }
}

impl Folder {
    pub(super) fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, max_bytes, allowance: 0.into() }
    }

    /// Deletes the oldest files, until `needed` bytes and an eighth of the bound are free.
    fn make_room(&self, needed: u64) -> io::Result<()> {
        let ours = std::fs::read_dir(&self.path)?.filter_map(|entry| {
            let entry = entry
                .ok()
                .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))?;
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        });
        let mut newest_first: Vec<_> = ours.collect();
        newest_first.sort_by(|a, b| b.cmp(a));
        let allowance = self.max_bytes / 8;
        let mut taken = allowance + needed;
        for (_, bytes, path) in newest_first {
            taken += bytes;
            if taken > self.max_bytes {
                // Another process may have been quicker.
                _ = std::fs::remove_file(path);
            }
        }
        self.allowance.store(allowance, Relaxed);
        Ok(())
    }
}
