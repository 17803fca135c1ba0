//! Files mapped into memory, so that tensors share their bytes with the system's page cache.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;
use prost::Message;

use crate::ImportError;

/// The contents of a model, a tensor file or an external data file.
#[derive(Clone)]
pub struct Source {
    name: String,
    bytes: Bytes,
    mapping: Option<Arc<Mmap>>,
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Self, ImportError> {
        let mapping = map(path).map_err(|cause| ImportError::Io { path: path.into(), cause })?;
        let mapping = Arc::new(mapping);
        let bytes = Bytes::from_owner(Shared(mapping.clone()));
        Self { name: path.display().to_string(), bytes, mapping: Some(mapping) }.unless_pointer()
    }

    pub fn from_bytes(bytes: Bytes) -> Result<Self, ImportError> {
        Self { name: "the model".into(), bytes, mapping: None }.unless_pointer()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Its contents as the message called `kind`.
    pub fn decode<M: Message + Default>(&self, kind: &str) -> Result<M, ImportError> {
        if self.bytes.is_empty() {
            return Err(self.error("is empty"));
        }
        M::decode(self.bytes.clone())
            .map_err(|cause| self.error(format!("is cut off, or is not an ONNX {kind} ({cause})")))
    }

    pub fn error(&self, problem: impl Into<String>) -> ImportError {
        ImportError::Format { file: self.name.clone(), problem: problem.into() }
    }

    /// Stops counting `part` of it as resident memory. It is read back in if it is used again.
    pub fn release(&self, part: &[u8]) {
        if let Some(mapping) = &self.mapping
            && mapping.as_ptr_range().contains(&part.as_ptr())
        {
            let start = part.as_ptr().addr() - mapping.as_ptr().addr();
            release(mapping, start..start + part.len());
        }
    }

    fn unless_pointer(self) -> Result<Self, ImportError> {
        if self.bytes.starts_with(b"version https://git-lfs") {
            return Err(
                self.error("is a Git LFS pointer, not the data; fetch it with `git lfs pull`")
            );
        }
        Ok(self)
    }
}

#[allow(unsafe_code)]
fn map(path: &Path) -> io::Result<Mmap> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // SAFETY: The mapping is read-only, and `Importer::import` documents that the file must not be
    // changed while it is in use.
    unsafe { Mmap::map(&File::open(path)?) }
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn release(mapping: &Mmap, range: Range<usize>) {
    let advice = memmap2::UncheckedAdvice::DontNeed;
    // SAFETY: The mapping is shared and read-only, so dropped pages come back from the file with
    // the same bytes. Advice that is not taken costs only memory.
    let _ = unsafe { mapping.unchecked_advise_range(advice, range.start, range.len()) };
}

#[cfg(not(unix))]
fn release(_: &Mmap, _: Range<usize>) {}
