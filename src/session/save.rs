//! A session's values in a safetensors file.

use std::collections::BTreeMap;
use std::path::Path;

use pleach_graph::{FileError, TensorFile};
use serde::{Deserialize, Serialize};

use super::{Session, Value};
use crate::{Error, Tensor};

/// The version that is written, and the newest that is read.
const VERSION: u32 = 1;

/// The key of the [`Header`] among the file's metadata.
const HEADER_KEY: &str = "pleach.session";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Header {
    version: u32,
    steps: u64,
    dimensions: BTreeMap<String, usize>,
}

impl Session {
    /// Saves its state and inputs by name as a safetensors file, with its count of steps and the
    /// dimensions that were set. If that fails, the file stays as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let mut file = TensorFile::default();
        for ((name, _), value) in self.program.inputs().zip(&self.values) {
            match value {
                Value::Held(data) => _ = file.tensors.insert(name.into(), data.to_host()?),
                Value::Lost => return Err(Error::StateLost(name.into())),
                Value::Unset => {}
            }
        }
        let dimensions = self.dimensions.iter().map(|(name, n)| (name.to_string(), n as usize));
        let header =
            Header { version: VERSION, steps: self.steps, dimensions: dimensions.collect() };
        let header = serde_json::to_string(&header).map_err(FileError::at(path.as_ref()))?;
        file.metadata.insert(HEADER_KEY.into(), header);
        file.seal();
        Ok(file.save(path.as_ref())?)
    }

    /// Goes on from where a session of the same graph was [saved](Self::save), on any device. It
    /// has no outputs until its next step. If the file does not fit, it stays as it was.
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.take_back()?;
        let (path, file) = (path.as_ref(), TensorFile::load(path.as_ref())?);
        let header = file.metadata.get(HEADER_KEY).ok_or("it is not a saved session");
        let header = header.map_err(FileError::at(path))?;
        let Header { version, steps, dimensions } =
            serde_json::from_str(header).map_err(FileError::at(path))?;
        if version > VERSION {
            Err(FileError::at(path)(format!(
                "the session is of version {version}, and this release reads up to version \
                 {VERSION}; upgrade Pleach"
            )))?;
        }
        file.verified_hash().map_err(FileError::at(path))?;
        let restored = self.with_values(&file.tensors, &dimensions, steps).map_err(|error| {
            FileError::at(path)(format!("the session cannot be restored here: {error}"))
        })?;
        *self = Self { start: std::mem::take(&mut self.start), steps, ..restored };
        Ok(())
    }

    /// A new session of its program, with what one had that took so many `steps`.
    fn with_values(
        &self,
        tensors: &BTreeMap<String, Tensor>,
        dimensions: &BTreeMap<String, usize>,
        steps: u64,
    ) -> Result<Self, Error> {
        let mut restored = Self::new(&self.program, Value::Unset);
        tensors.iter().try_for_each(|(name, tensor)| restored.set(name, tensor))?;
        dimensions.iter().try_for_each(|(name, &size)| restored.set_dimension(name, size))?;
        // A session that has stepped has all its state, so a gap would silently become zeros.
        let (interface, is_unset) =
            (self.program.interface(), |&at: &usize| restored.values[at].data().is_none());
        interface.refuse_missing(
            interface.states.iter().copied().filter(|at| steps > 0 && is_unset(at)),
        )?;
        Ok(restored)
    }
}
