//! Files mapped into memory, so that tensors share their bytes with the system's page cache.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, Builder};

use bytes::Bytes;
use memmap2::{Mmap, MmapMut};
use prost::Message;

use crate::ImportError;

/// Keeping less than this costs less than the system call that releases it.
const WORTH_RELEASING: usize = 1 << 16;

/// How much is copied before its source is released, so that a file is never resident twice.
const PIECE: usize = 1 << 22;

/// More threads than this would only wait for memory.
const MAX_THREADS: usize = 4;

const CACHE_LINE: usize = 64;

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
            && part.len() >= WORTH_RELEASING
            && mapping.as_ptr_range().contains(&part.as_ptr())
        {
            let start = part.as_ptr().addr() - mapping.as_ptr().addr();
            release(mapping, start..start + part.len());
        }
    }

    /// Replaces `parts` of it with aligned copies. They share one mapping, because the time goes to
    /// page faults, and a large mapping can have huge pages.
    pub fn copy_aligned(&self, parts: &mut [&mut Bytes]) -> io::Result<()> {
        let room = |part: &Bytes| part.len().next_multiple_of(CACHE_LINE);
        let mut block = MmapMut::map_anon(parts.iter().map(|part| room(part)).sum())?;
        #[cfg(target_os = "linux")]
        let _ = block.advise(memmap2::Advice::HugePage);

        let (mut pieces, mut rest) = (Vec::new(), &mut block[..]);
        for part in parts.iter() {
            let copy;
            (copy, rest) = rest.split_at_mut(room(part));
            pieces.extend(part.chunks(PIECE).zip(copy.chunks_mut(PIECE)));
        }
        let bytes: usize = pieces.iter().map(|(from, _)| from.len()).sum();
        let threads = thread::available_parallelism().map_or(1, usize::from).min(bytes / PIECE);
        let pieces = Mutex::new(pieces);
        let copy = || {
            while let Some((from, to)) = pieces.lock().ok().and_then(|mut pieces| pieces.pop()) {
                to[..from.len()].copy_from_slice(from);
                self.release(from);
            }
        };
        thread::scope(|scope| {
            // A thread that cannot start leaves its share to the others.
            (1..threads.min(MAX_THREADS))
                .for_each(|_| _ = Builder::new().spawn_scoped(scope, copy));
            copy();
        });

        let mut block = Bytes::from_owner(block);
        for part in parts {
            **part = block.split_to(room(part)).slice(..part.len());
        }
        Ok(())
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
