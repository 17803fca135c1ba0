//! Safetensors files.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::{Dtype, SafeTensors, View};
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3;

use super::rename::rename_over;
use crate::{DType, Storage, Tensor};

const DTYPES: &[(DType, Dtype)] = &[
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I16, Dtype::I16),
    (DType::U16, Dtype::U16),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// The key under which a sealed file has the hash of its tensors.
const HASH_KEY: &str = "pleach.weights";

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A file could not be saved or loaded.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
    io_kind: Option<io::ErrorKind>,
}

crate::debug_as_display!(FileError);

impl FileError {
    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The cause, without the file.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// The kind of error, if the system gave one.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        self.io_kind
    }

    /// Makes a cause the error of the file at `path`.
    #[doc(hidden)]
    pub fn at<E: Into<Cause>>(path: &Path) -> impl FnOnce(E) -> Self {
        |cause| {
            let cause = cause.into();
            let io_kind = cause.downcast_ref().map(io::Error::kind);
            Self { path: path.into(), problem: cause.to_string(), io_kind }
        }
    }
}

/// The tensors of a safetensors file, by name. They share one copy of the file in memory.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>, FileError> {
    TensorFile::load(path.as_ref()).map(|file| file.tensors)
}

/// Saves tensors by name as a safetensors file. If that fails, the file stays as it was.
pub fn save_tensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<Tensor>)>,
) -> Result<(), FileError> {
    let (path, mut file) = (path.as_ref(), TensorFile::default());
    for (name, tensor) in tensors {
        let name = name.into();
        if file.tensors.insert(name.clone(), tensor.into()).is_some() {
            return Err(FileError::at(path)(format!("the tensor {name:?} is given twice")));
        }
    }
    file.save(path)
}

/// What a safetensors file holds.
#[derive(Default)]
#[allow(missing_docs)]
pub struct TensorFile {
    pub tensors: BTreeMap<String, Tensor>,
    pub metadata: HashMap<String, String>,
}

impl TensorFile {
    /// Reads the file at `path`.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let bytes = Arc::new(fs::read(path).map_err(FileError::at(path))?);
        Self::decode(&bytes).map_err(FileError::at(path))
    }

    fn decode(bytes: &Arc<Vec<u8>>) -> Result<Self, String> {
        let (_, header) = SafeTensors::read_metadata(bytes)
            .map_err(|error| format!("it is cut off, or is not a safetensors file ({error})"))?;
        let (start, mut tensors) = (bytes.len() - header.data_len(), BTreeMap::new());
        for (name, info) in header.tensors() {
            let dtype = DTYPES.iter().find(|(_, own)| *own == info.dtype).map(|pair| pair.0);
            let dtype = dtype
                .ok_or(format!("the tensor {name:?} is {}, which is no dtype here", info.dtype))?;
            let range = start + info.data_offsets.0..start + info.data_offsets.1;
            let part = Arc::new(Part { whole: Arc::clone(bytes), range });
            // The format does not promise that a tensor is aligned.
            let tensor = Tensor::from_storage(dtype, &info.shape, part.clone())
                .or_else(|_| Tensor::from_bytes(dtype, &info.shape, part.bytes()))
                .map_err(|error| format!("the tensor {name:?}: {error}"))?;
            tensors.insert(name, tensor);
        }
        Ok(Self { tensors, metadata: header.metadata().clone().unwrap_or_default() })
    }

    /// Puts the hash of its tensors among its metadata, and gives that.
    pub fn seal(&mut self) -> String {
        let hash = self.hash();
        self.metadata.insert(HASH_KEY.into(), hash.clone());
        hash
    }

    /// The hash that it was sealed with, if it was. It is an error if its tensors have changed since.
    pub fn verified_hash(&self) -> Result<Option<&str>, &'static str> {
        match self.metadata.get(HASH_KEY) {
            Some(hash) if *hash != self.hash() => {
                Err("it is damaged: its tensors are not those that were saved")
            }
            hash => Ok(hash.map(String::as_str)),
        }
    }

    fn hash(&self) -> String {
        let mut hasher = Xxh3::new();
        for (name, tensor) in &self.tensors {
            hasher.update(format!("{name:?}{}", tensor.ty()).as_bytes());
            hasher.update(tensor.bytes());
        }
        format!("{:016x}", hasher.digest())
    }

    /// Writes the file at `path` whole, or not at all.
    pub fn save(self, path: &Path) -> Result<(), FileError> {
        const RESERVED: &str = "__metadata__";
        let write = || -> Result<(), Cause> {
            if self.tensors.contains_key(RESERVED) {
                return Err(format!("no tensor can be called {RESERVED:?}").into());
            }
            // On Windows, safetensors takes a long path only in its canonical form.
            let folder = folder_of(path).canonicalize().unwrap_or_else(|_| folder_of(path));
            let written = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
            let views = self.tensors.iter().map(|(name, tensor)| (name, Saved(tensor)));
            safetensors::serialize_to_file(views, Some(self.metadata), &written)?;
            Ok(put_in_place(written, path)?)
        };
        write().map_err(FileError::at(path))
    }
}

pub(super) fn folder_of(path: &Path) -> PathBuf {
    path.with_file_name(".")
}

/// Makes `written` the file at `path`, once it is on the disk, with the permissions of a new file.
pub(super) fn put_in_place(written: TempPath, path: &Path) -> io::Result<()> {
    let plain = tempfile::Builder::new().make_in(folder_of(path), |path| File::create_new(path))?;
    let file = File::options().write(true).open(&written)?;
    file.set_permissions(
        fs::metadata(path).or_else(|_| plain.as_file().metadata())?.permissions(),
    )?;
    file.sync_all()?;
    rename_over(&written, path)
}

struct Part {
    whole: Arc<Vec<u8>>,
    range: Range<usize>,
}

impl Storage for Part {
    fn bytes(&self) -> &[u8] {
        &self.whole[self.range.clone()]
    }
}

struct Saved<'a>(&'a Tensor);

impl View for Saved<'_> {
    fn dtype(&self) -> Dtype {
        DTYPES.iter().find(|(own, _)| *own == self.0.dtype()).expect("every dtype is listed").1
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.0.bytes().len()
    }
}
