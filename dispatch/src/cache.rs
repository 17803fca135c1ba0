//! The tuning cache: choices and times, in memory and in a folder.
//!
//! Each record is a JSON file of its own, named by a hash of the format version, the device and the
//! key, and written under another name and then renamed. So processes that share the folder never
//! wait for one another, and one that is killed leaves no half-written record.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pleach_kernel::{DeviceInfo, replace_file};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::TuningRecord;

const VERSION: u32 = 1;

/// Every file of ours starts with this, and no other file is ever deleted.
const PREFIX: &str = "tuning-";

/// A record takes a few kilobytes, or with its code a few megabytes; a longer file is not one.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Past this many records, memory is emptied and the folder is read again as needed.
const MAX_REMEMBERED: usize = 1 << 16;

/// Where tuning records are kept. The default one keeps them in memory alone.
#[derive(Default)]
pub struct Cache {
    folder: Option<Folder>,
    /// What sets this build's times apart from a release build's.
    build: &'static str,
    remembered: Mutex<FxHashMap<u128, Arc<TuningRecord>>>,
}

struct Folder {
    path: PathBuf,
    max_bytes: u64,
    /// How much more may be written before the folder is measured again.
    allowance: AtomicU64,
    has_warned: AtomicBool,
}

#[derive(Serialize, Deserialize, PartialEq)]
struct Heading {
    version: u32,
    device: String,
    key: String,
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    #[serde(flatten)]
    heading: Heading,
    record: T,
}

impl Cache {
    /// A cache in the folder `path`, whose oldest records are deleted to keep it within `max_bytes`.
    pub fn in_folder(path: PathBuf, max_bytes: u64) -> Self {
        let folder = Folder { path, max_bytes, allowance: 0.into(), has_warned: false.into() };
        Self { folder: Some(folder), ..Self::default() }
    }

    /// The same for a build whose times must not be taken for a release build's.
    pub fn for_build(self, build: &'static str) -> Self {
        Self { build, ..self }
    }

    pub(crate) fn load(&self, device: &DeviceInfo, key: &str) -> Option<Arc<TuningRecord>> {
        let heading = Heading::new(device, self.build, key);
        let remembered = self.remembered.lock().get(&heading.hash()).cloned();
        remembered.or_else(|| Some(self.remember(&heading, self.folder.as_ref()?.read(&heading)?)))
    }

    pub(crate) fn store(
        &self,
        device: &DeviceInfo,
        key: &str,
        record: TuningRecord,
    ) -> Arc<TuningRecord> {
        let heading = Heading::new(device, self.build, key);
        // Another process may have measured what this one had no time for.
        let stored = self.folder.as_ref().filter(|_| record.winner().is_none());
        let stored = stored.and_then(|folder| folder.read(&heading));
        if let Some(measured) =
            stored.filter(|stored| stored.winner().is_some() && record.is_open_to(None))
        {
            return self.remember(&heading, measured);
        }
        let record = self.remember(&heading, record);
        if let Some(folder) = &self.folder {
            folder.write(File { heading, record: &*record });
        }
        record
    }

    /// Keeps `record` for this process alone.
    pub(crate) fn note(
        &self,
        device: &DeviceInfo,
        key: &str,
        record: TuningRecord,
    ) -> Arc<TuningRecord> {
        self.remember(&Heading::new(device, self.build, key), record)
    }

    fn remember(&self, heading: &Heading, record: TuningRecord) -> Arc<TuningRecord> {
        let (record, mut remembered) = (Arc::new(record), self.remembered.lock());
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(heading.hash(), Arc::clone(&record));
        record
    }
}

impl Heading {
    fn new(device: &DeviceInfo, build: &str, key: &str) -> Self {
        let DeviceInfo { backend, name, driver, configuration, revision, .. } = device;
        let device =
            format!("{backend} | {name} | {driver} | {configuration} | r{revision}{build}");
        Self { version: VERSION, device, key: key.to_owned() }
    }

    fn file_name(&self) -> String {
        format!("{PREFIX}{:032x}.json", self.hash())
    }

    fn hash(&self) -> u128 {
        xxh3_128(format!("{}\n{}\n{}", self.version, self.device, self.key).as_bytes())
    }
}

impl Folder {
    fn read(&self, heading: &Heading) -> Option<TuningRecord> {
        let path = self.path.join(heading.file_name());
        match read_file(&path) {
            Ok(file) if file.heading == *heading => return Some(file.record),
            Ok(_) => tracing::warn!("{} is another kernel's record; tuning again", path.display()),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) => {}
            Err(error) => {
                tracing::warn!("{} is unreadable ({error}); tuning again", path.display())
            }
        }
        None
    }

    fn write(&self, file: File<&TuningRecord>) {
        if let Err(error) = self.try_write(&file)
            && !self.has_warned.swap(true, Relaxed)
        {
            tracing::warn!("tuning results are not saved in {}: {error}", self.path.display());
        }
    }

    fn try_write(&self, file: &File<&TuningRecord>) -> io::Result<()> {
        let text = serde_json::to_vec(file)?;
        std::fs::create_dir_all(&self.path)?;
        let spend = |left: u64| left.checked_sub(text.len() as u64);
        if self.allowance.fetch_update(Relaxed, Relaxed, spend).is_err() {
            self.make_room(text.len() as u64)?;
        }
        replace_file(&self.path, &file.heading.file_name(), &text)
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

fn read_file(path: &Path) -> io::Result<File<TuningRecord>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(serde_json::from_str(&pleach_graph::decode_text(&bytes)?)?)
}
