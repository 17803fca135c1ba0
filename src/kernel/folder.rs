//! Keeps an engine in step with a folder of manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use pleach_graph::KernelId;

use super::manifest::{ManifestError, Revision};
use crate::Engine;

/// A folder whose `.toml` files, at any depth, are manifests of kernels for one engine.
///
/// ```no_run
/// # let engine = pleach::Engine::builder().build()?;
/// let mut folder = pleach::KernelFolder::new(&engine, "kernels");
/// for error in folder.sync()?.errors {
///     eprintln!("{error}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct KernelFolder {
    engine: Engine,
    path: PathBuf,
    serving: BTreeMap<PathBuf, (Revision, KernelId)>,
}

/// What one [`KernelFolder::sync`] did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FolderChanges {
    /// The manifests that were new or changed, and their kernels.
    pub adopted: Vec<(PathBuf, KernelId)>,
    /// The manifests that are gone, whose kernels were revoked.
    pub removed: Vec<PathBuf>,
    /// Why other manifests gave no kernel. An earlier revision of each is still serving.
    pub errors: Vec<ManifestError>,
}

impl KernelFolder {
    /// The folder at `path`, of which `engine` has adopted nothing yet.
    pub fn new(engine: &Engine, path: impl Into<PathBuf>) -> Self {
        Self { engine: engine.clone(), path: path.into(), serving: BTreeMap::new() }
    }

    /// Adopts new manifests, replaces changed ones and revokes removed ones. It fails, and changes
    /// nothing, if the folder cannot be listed.
    pub fn sync(&mut self) -> Result<FolderChanges, ManifestError> {
        let manifests = Self::manifests_in(&self.path)?;
        let adopted: BTreeSet<_> = self.engine.kernels().iter().map(|kernel| kernel.id).collect();
        self.serving.retain(|_, (_, id)| adopted.contains(id));
        let mut changes = FolderChanges::default();
        for path in &manifests {
            match self.load(path) {
                Ok(id) => changes.adopted.extend(id.map(|id| (path.clone(), id))),
                Err(error) => changes.errors.push(error),
            }
        }
        for (path, (_, id)) in self.serving.extract_if(.., |path, _| !manifests.contains(path)) {
            self.engine.revoke(id);
            changes.removed.push(path);
        }
        Ok(changes)
    }

    /// The kernel of the manifest at `path`, unless that revision is serving already.
    fn load(&mut self, path: &Path) -> Result<Option<KernelId>, ManifestError> {
        let revision = Revision::read(path)?;
        let adopted = match self.serving.get(path) {
            Some((serving, _)) if *serving == revision => return Ok(None),
            Some(&(_, old)) => self.engine.replace(old, revision.kernel()?),
            None => self.engine.adopt(revision.kernel()?),
        };
        let id = adopted.map_err(|cause| ManifestError::Refused { path: path.into(), cause })?;
        self.serving.insert(path.into(), (revision, id));
        Ok(Some(id))
    }

    /// Hidden files, which editors leave about, and links to folders are passed over.
    #[doc(hidden)]
    pub fn manifests_in(folder: &Path) -> Result<BTreeSet<PathBuf>, ManifestError> {
        let (mut manifests, mut folders) = (BTreeSet::new(), vec![folder.to_owned()]);
        while let Some(path) = folders.pop() {
            let entries = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
            for entry in entries.map_err(|cause| ManifestError::Read { path, cause })? {
                if entry.file_name().as_encoded_bytes().starts_with(b".") {
                    continue;
                } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(entry.path());
                } else if entry
                    .path()
                    .extension()
                    .is_some_and(|end| end.eq_ignore_ascii_case("toml"))
                {
                    manifests.insert(entry.path());
                }
            }
        }
        Ok(manifests)
    }
}
