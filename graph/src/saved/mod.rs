//! A graph in files: its text, and beside that its weights as safetensors.
//!
//! Two files cannot be replaced at once. So the text names its weights by a hash, and a save takes
//! three steps: the weights go to a *pending* file that is named after the hash, the text takes its
//! place, and then the weights take theirs. Loading looks for the pending file first, so a save that
//! stops anywhere leaves the old graph or the new.

mod rename;
mod tensors;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use self::rename::rename_over;
pub use self::tensors::{FileError, TensorFile, load_tensors, save_tensors};
use self::tensors::{folder_of, put_in_place};
use crate::text::{parse_saved, weights_named_by};
use crate::{Graph, read_text};

impl Graph {
    /// Saves its text at `path`, and its weights beside that, with `.safetensors` added to the name.
    ///
    /// If it fails, or the machine stops, what was saved there before still loads, or else this does.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), FileError> {
        let path = path.as_ref();
        self.check().map_err(FileError::at(path))?;
        std::fs::metadata(folder_of(path)).map_err(FileError::at(path))?;
        let (statements, tensors) = self.clone().into_dag().with_weights_apart();
        let mut weights = TensorFile { tensors, ..TensorFile::default() };
        let hash = weights.seal();
        let (pending, text) = (weights_path(path, Some(&hash)), statements.naming(&hash));
        let is_left_over = pending.exists();
        weights.save(&pending)?;
        let write_text = || {
            let mut file = tempfile::NamedTempFile::new_in(folder_of(path))?;
            file.write_all(text.as_bytes())?;
            put_in_place(file.into_temp_path(), path)
        };
        if let Err(error) = write_text() {
            // The text of a save that stopped may depend on it.
            _ = (!is_left_over).then(|| std::fs::remove_file(&pending));
            return Err(FileError::at(path)(error));
        }
        let weights = weights_path(path, None);
        rename_over(&pending, &weights).map_err(FileError::at(&weights))
    }

    /// Reads a graph that was [saved](Self::save), or any other in the text form. It does not depend
    /// on its files afterwards.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let text = read_text(path).map_err(FileError::at(path))?;
        let mut tensors = BTreeMap::new();
        if let Some(hash) = weights_named_by(&text).map_err(FileError::at(path))? {
            let weights = weights_path(path, None);
            let file = match TensorFile::load(&weights_path(path, Some(&hash))) {
                Err(error) if error.io_kind() == Some(io::ErrorKind::NotFound) => {
                    TensorFile::load(&weights)
                }
                pending => pending,
            }?;
            if file.verified_hash().map_err(FileError::at(&weights))?.is_some_and(|own| own != hash)
            {
                let problem = format!("it was saved with another graph than {}", path.display());
                return Err(FileError::at(&weights)(problem));
            }
            tensors = file.tensors;
        }
        parse_saved(&text, &tensors).map(Self::from).map_err(FileError::at(path))
    }
}

/// The weights of the text at `path`; with a hash, while they are pending.
fn weights_path(path: &Path, hash: Option<&str>) -> PathBuf {
    let pending = hash.map_or(path.into(), |hash| path.with_added_extension(hash));
    pending.with_added_extension("safetensors")
}
