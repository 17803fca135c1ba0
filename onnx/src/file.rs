//! Reads models and tensors' data from files that may be saved over at any time.
//!
//! A large tensor is a mapping, so that its pages can leave memory once it is packed or uploaded, and
//! come back if another layout is wanted. A mapping of the user's file would follow later writes to
//! it. So each is of a *snapshot*: a copy in a temporary file, which has no name to be opened by.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use memmap2::{Mmap, MmapOptions};
use pleach_graph::Storage;
use prost::Message;

use crate::ImportError;

/// Keeping less than this in memory costs less than a snapshot.
const WORTH_MAPPING: usize = 1 << 17;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A model, a tensor file or an external data file.
pub enum Source {
    Memory(Bytes),
    File { path: PathBuf, version: Version },
}

/// Differs once a file has been written to.
#[derive(PartialEq)]
pub struct Version {
    length: usize,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let length = metadata.len().try_into().map_err(io::Error::other)?;
        Ok(Self { length, modified: metadata.modified().ok() })
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Self, ImportError> {
        let version = Version::of(path).map_err(ImportError::io(path))?;
        Self::File { path: path.into(), version }.unless_pointer()
    }

    pub fn from_bytes(bytes: Bytes) -> Result<Self, ImportError> {
        Self::Memory(bytes).unless_pointer()
    }

    pub fn path(&self) -> Option<&Path> {
        if let Self::File { path, .. } = self { Some(path) } else { None }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File { version, .. } => version.length,
        }
    }

    /// Its contents as the message called `kind`.
    pub fn decode<M: Message + Default>(&self, kind: &str) -> Result<M, ImportError> {
        let decoded = match self {
            _ if self.len() == 0 => return Err(self.error("is empty")),
            Self::Memory(bytes) => M::decode(bytes.clone()),
            Self::File { path, version } => read_unchanged(path, version, |file| {
                let mut stream = Stream::new(file, version.length);
                let decoded = M::decode(&mut stream);
                stream.outcome.map(|()| decoded)
            })?,
        };
        decoded
            .map_err(|cause| self.error(format!("is cut off, or is not an ONNX {kind} ({cause})")))
    }

    /// The bytes in `range`. With `in_place`, a file's own pages serve for a snapshot.
    pub fn part(
        &self,
        range: Range<usize>,
        in_place: bool,
    ) -> Result<Arc<dyn Storage>, ImportError> {
        let (path, version) = match self {
            Self::Memory(bytes) => return Ok(Arc::new(Shared(bytes.slice(range)))),
            Self::File { path, version } => (path, version),
        };
        read_unchanged(path, version, |file| {
            // Where there is no room for a snapshot, memory has to serve.
            if range.len() >= WORTH_MAPPING
                && let Ok(mapping) = map(&file, &range, in_place)
            {
                return Ok(Arc::new(Mapped(mapping)) as _);
            }
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(range.len())?;
            copy(&file, &range, &mut bytes)?;
            Ok(Arc::new(bytes) as _)
        })
    }

    pub fn error(&self, problem: impl Into<String>) -> ImportError {
        let file = self.path().map_or("the model".into(), |path| path.display().to_string());
        ImportError::Format { file, problem: problem.into() }
    }

    fn unless_pointer(self) -> Result<Self, ImportError> {
        if self.part(0..self.len().min(LFS_POINTER.len()), false)?.bytes() == LFS_POINTER {
            let problem = "is a Git LFS pointer, not the data; fetch it with `git lfs pull`";
            return Err(self.error(problem));
        }
        Ok(self)
    }
}

/// What `read` makes of the file, unless that has changed, which could have mixed two models.
fn read_unchanged<T>(
    path: &Path,
    version: &Version,
    read: impl FnOnce(File) -> io::Result<T>,
) -> Result<T, ImportError> {
    let mut outcome = File::open(path).and_then(read);
    if Version::of(path).is_ok_and(|now| now != *version) {
        outcome = Err(io::Error::other("it changed while it was being read"));
    }
    outcome.map_err(ImportError::io(path))
}

fn copy(mut file: &File, range: &Range<usize>, to: &mut impl Write) -> io::Result<()> {
    file.seek(SeekFrom::Start(range.start as u64))?;
    let mut part =
        BufReader::with_capacity(range.len().min(WORTH_MAPPING), file.take(range.len() as u64));
    let is_whole = io::copy(&mut part, to)? == range.len() as u64;
    if is_whole { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

#[allow(unsafe_code)]
fn map(file: &File, range: &Range<usize>, in_place: bool) -> io::Result<Mmap> {
    if in_place {
        // SAFETY: The caller of `Importer::map_in_place` has promised that the file stays as it is.
        return unsafe { MmapOptions::new().offset(range.start as u64).len(range.len()).map(file) };
    }
    let mut snapshot = tempfile::tempfile_in(snapshot_folder())?;
    // A file that need not grow is written a quarter faster.
    snapshot.set_len(range.len() as u64)?;
    copy(file, range, &mut snapshot)?;
    // SAFETY: The file has no name, and its only handle is closed here.
    unsafe { Mmap::map(&snapshot) }
}

/// On Linux `/tmp` is often in memory, and `/var/tmp` is where large files belong.
fn snapshot_folder() -> PathBuf {
    match std::env::var_os("TMPDIR") {
        None if cfg!(target_os = "linux") => "/var/tmp".into(),
        _ => std::env::temp_dir(),
    }
}

struct Shared(Bytes);

impl Storage for Shared {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

struct Mapped(Mmap);

impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn release(&self) {
        // SAFETY: The mapping is shared and read-only, so dropped pages come back from the file with
        // the same bytes. Advice that is not taken costs only memory.
        _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

/// A file as the decoder's input. What the decoder passes over is not read.
struct Stream {
    file: BufReader<File>,
    remaining: usize,
    outcome: io::Result<()>,
}

impl Stream {
    fn new(file: File, length: usize) -> Self {
        let mut stream = Self { file: BufReader::new(file), remaining: length, outcome: Ok(()) };
        stream.advance(0);
        stream
    }
}

impl Buf for Stream {
    fn remaining(&self) -> usize {
        self.remaining
    }

    /// The decoder cannot be told of a failed read, so it gets zeros, which are no field.
    fn chunk(&self) -> &[u8] {
        let read = if self.file.buffer().is_empty() { &[0; 64] } else { self.file.buffer() };
        &read[..read.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        self.remaining -= count;
        let moved = self.file.seek_relative(count as i64);
        if let Err(error) = moved.and_then(|()| self.file.fill_buf()) {
            self.outcome = Err(error);
        }
    }
}
