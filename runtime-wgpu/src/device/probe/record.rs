//! What the probe found, kept for later processes.

use std::path::Path;

use pleach_kernel::{DeviceInfo, replace_file};
use xxhash_rust::xxh3::xxh3_64;

use crate::codegen::{Capabilities, Flaw};

/// A file with a line for each flaw, and then one that says what was probed.
pub(crate) struct Record<'a> {
    folder: &'a Path,
    name: String,
    subject: String,
}

impl<'a> Record<'a> {
    /// That of `device`. There is none if its driver has no version, so that an update would go unseen.
    pub fn new(folder: &'a Path, device: &DeviceInfo) -> Option<Self> {
        let DeviceInfo { backend, name, driver, configuration, revision, .. } = device;
        let release = env!("CARGO_PKG_VERSION");
        let subject =
            format!("{backend} | {name} | {driver} | {configuration} | {release} r{revision}\n");
        let name = format!("probe-{:016x}.txt", xxh3_64(subject.as_bytes()));
        driver.contains(char::is_numeric).then_some(Self { folder, name, subject })
    }

    /// `caps` less what the driver was found to get wrong, if the record is there and whole.
    pub fn recall(&self, mut caps: Capabilities) -> Option<Capabilities> {
        let text = std::fs::read_to_string(self.folder.join(&self.name)).ok()?;
        for line in text.strip_suffix(&self.subject)?.lines() {
            caps.avoid(Flaw::ALL.into_iter().find(|flaw| format!("{flaw:?}") == line)?);
        }
        Some(caps)
    }

    /// A failure costs only a warning.
    pub fn keep(&self, caps: &Capabilities) {
        let lines = caps.flaws.iter().map(|flaw| format!("{flaw:?}\n"));
        let text: String = lines.chain([self.subject.clone()]).collect();
        if let Err(error) = replace_file(self.folder, &self.name, text.as_bytes()) {
            tracing::warn!("the probe's result is not saved in {}: {error}", self.folder.display());
        }
    }
}
