//! The tuning cache: choices and times, in memory and in a storage.
//!
//! Each record is JSON, named by a hash of the format version, the device and the key.

mod folder;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt, io};

use pleach_kernel::DeviceInfo;
use pleach_platform::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use self::folder::Folder;
use crate::TuningRecord;

const VERSION: u32 = 1;

/// The name of every record starts with this, and no other file is ever deleted.
const PREFIX: &str = "tuning-";

/// Past this many records, memory is emptied and the storage is read again as needed.
const MAX_REMEMBERED: usize = 1 << 16;

/// Where tuning records are kept. The default one keeps them in memory alone.
#[derive(Default)]
pub struct Cache {
    stored: Option<Records>,
    /// What sets this build's times apart from a release build's.
    build: &'static str,
    remembered: Mutex<FxHashMap<u128, Arc<TuningRecord>>>,
}

/// Where an application keeps tuning results between engines, such as a browser's `localStorage`.
///
/// A record is a few kilobytes of JSON, or more if it is of an adopted kernel. The storage may drop any
/// record at any time, and must bound its own size. An error costs only a warning, and more tuning.
pub trait CacheStorage: Send + Sync {
    /// What was last written under `name`, if it is still there.
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>>;

    /// Keeps `bytes` under `name`, which has only letters, digits, `-` and `.`.
    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()>;
}

struct Records {
    storage: Box<dyn CacheStorage>,
    /// What warnings call the storage.
    place: String,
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
        Self::kept_in(path.display().to_string(), Folder::new(path, max_bytes))
    }

    /// A cache in the application's `storage`.
    pub fn in_storage(storage: impl CacheStorage + 'static) -> Self {
        Self::kept_in("the application's storage".to_owned(), storage)
    }

    fn kept_in(place: String, storage: impl CacheStorage + 'static) -> Self {
        let stored = Records { storage: Box::new(storage), place, has_warned: false.into() };
        Self { stored: Some(stored), ..Self::default() }
    }

    /// The same for a build whose times must not be taken for a release build's.
    pub fn for_build(self, build: &'static str) -> Self {
        Self { build, ..self }
    }

    pub(crate) fn load(&self, device: &DeviceInfo, key: &str) -> Option<Arc<TuningRecord>> {
        let heading = Heading::new(device, self.build, key);
        let remembered = self.remembered.lock().get(&heading.hash()).cloned();
        remembered.or_else(|| Some(self.remember(&heading, self.stored.as_ref()?.read(&heading)?)))
    }

    pub(crate) fn store(
        &self,
        device: &DeviceInfo,
        key: &str,
        record: TuningRecord,
    ) -> Arc<TuningRecord> {
        let heading = Heading::new(device, self.build, key);
        // Another process may have measured what this one had no time for.
        let stored = self.stored.as_ref().filter(|_| record.winner().is_none());
        let stored = stored.and_then(|records| records.read(&heading));
        if let Some(measured) =
            stored.filter(|stored| stored.winner().is_some() && record.is_open_to(None))
        {
            return self.remember(&heading, measured);
        }
        let record = self.remember(&heading, record);
        if let Some(records) = &self.stored {
            records.write(File { heading, record: &*record });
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

impl Records {
    fn read(&self, heading: &Heading) -> Option<TuningRecord> {
        let (name, place) = (heading.file_name(), &self.place);
        let parse = |bytes: Vec<u8>| -> io::Result<File<TuningRecord>> {
            Ok(serde_json::from_str(&pleach_graph::decode_text(&bytes)?)?)
        };
        match self.storage.read(&name).transpose()?.and_then(parse) {
            Ok(file) if !file.record.is_telling() => {
                tracing::warn!("{name} in {place} has lost its winner; tuning again")
            }
            Ok(file) if file.heading == *heading => return Some(file.record),
            Ok(_) => tracing::warn!("{name} in {place} is another kernel's record; tuning again"),
            Err(error) => tracing::warn!("{name} in {place} is unreadable ({error}); tuning again"),
        }
        None
    }

    fn write(&self, file: File<&TuningRecord>) {
        let text = serde_json::to_vec(&file).map_err(io::Error::from);
        if let Err(error) =
            text.and_then(|text| self.storage.write(&file.heading.file_name(), &text))
            && !self.has_warned.swap(true, Relaxed)
        {
            tracing::warn!("tuning results are not saved in {}: {error}", self.place);
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.stored.as_ref().map(|own| &own.place)).finish()
    }
}
