//! ONNX tensors as [`Tensor`]s. Data that is aligned in its file is shared, not copied.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use pleach_graph::{DType, Element, Storage, Tensor, TensorError, bf16, f16};

use crate::file::Source;
use crate::{ImportError, proto};

const _: () = assert!(cfg!(target_endian = "little"), "ONNX data is used in place");

/// The dtype that ONNX numbers `code`.
pub fn dtype(code: i64) -> Result<DType, String> {
    let unsupported = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        16 => return Ok(DType::BF16),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        _ => &format!("number {code}"),
    };
    Err(format!("the element type {unsupported} is not supported"))
}

/// Reads the tensors of one model.
pub struct Tensors {
    model: Source,
    /// Where the model is, if it came from a file.
    path: Option<PathBuf>,
    external: RefCell<HashMap<String, Source>>,
}

/// A part of a file.
struct View {
    file: Source,
    part: Bytes,
}

impl Storage for View {
    fn bytes(&self) -> &[u8] {
        &self.part
    }

    fn release(&self) {
        self.file.release(&self.part);
    }
}

impl Tensors {
    pub fn new(model: Source, path: Option<&Path>) -> Self {
        Self { model, path: path.map(Path::to_owned), external: RefCell::default() }
    }

    pub fn read(&self, tensor: &proto::Tensor) -> Result<Tensor, ImportError> {
        self.decode(tensor)
            .map_err(|problem| ImportError::invalid(format!("tensor {:?}", tensor.name), problem))
    }

    fn decode(&self, tensor: &proto::Tensor) -> Result<Tensor, String> {
        let dtype = dtype(tensor.data_type.into())?;
        let shape: Result<Vec<usize>, _> =
            tensor.dims.iter().map(|&size| size.try_into()).collect();
        let shape =
            shape.map_err(|_| format!("the shape {:?} has a negative size", tensor.dims))?;
        if tensor.is_external {
            let (file, bytes) = self.external(tensor, dtype, &shape)?;
            from_raw(dtype, &shape, &file, bytes)
        } else if tensor.raw_data.is_empty() {
            from_fields(dtype, &shape, tensor)
        } else {
            from_raw(dtype, &shape, &self.model, tensor.raw_data.clone())
        }
        .map_err(|error| error.to_string())
    }

    fn external(
        &self,
        tensor: &proto::Tensor,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(Source, Bytes), String> {
        let entry = |key| tensor.external_data.iter().find(|entry| entry.key == key);
        let number = |key, default: usize| {
            entry(key).map_or(Ok(default), |proto::Entry { value, .. }| {
                value.parse().map_err(|_| format!("its {key} {value:?} is not a number of bytes"))
            })
        };
        let location = &entry("location").ok_or("its external data has no location")?.value;
        let start = number("offset", 0)?;
        let needed = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        let end = start.saturating_add(number("length", needed)?);

        let mut files = self.external.borrow_mut();
        if !files.contains_key(location) {
            let file = Source::open(&self.locate(location)?).map_err(|error| error.to_string())?;
            files.insert(location.clone(), file);
        }
        let file = &files[location];
        let size = file.bytes().len();
        require!(end <= size, "{location:?} is cut off: it has {size} bytes of the {end} needed");
        Ok((file.clone(), file.bytes().slice(start..end)))
    }

    /// The path of the external data file called `location`, if it is within the model's folder.
    fn locate(&self, location: &str) -> Result<PathBuf, String> {
        let model = self.path.as_deref().ok_or("external data needs a model read from a file")?;
        let outside = format!("its external data {location:?} is outside the model's folder");
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        require!(Path::new(location).components().all(descends), "{outside}");
        let resolve = |path: PathBuf| {
            path.canonicalize().map_err(|cause| ImportError::Io { path, cause }.to_string())
        };
        let data = resolve(model.with_file_name(location))?;
        // Download caches link both files into one store, so the model's real folder counts too.
        let (folder, real) = (resolve(model.with_file_name("."))?, resolve(model.into())?);
        require!(
            data.starts_with(folder) || data.starts_with(real.with_file_name("")),
            "{outside}"
        );
        Ok(data)
    }
}

fn from_raw(
    dtype: DType,
    shape: &[usize],
    file: &Source,
    raw: Bytes,
) -> Result<Tensor, TensorError> {
    let view = Arc::new(View { file: file.clone(), part: raw });
    match Tensor::from_storage(dtype, shape, view.clone()) {
        Ok(shared) if shared.bytes().len() == view.part.len() => Ok(shared),
        _ => Tensor::from_bytes(dtype, shape, &view.part).inspect(|_| view.release()),
    }
}

/// Moves the data of those of `tensors` that are not aligned in `file` to where they are.
pub fn align(file: &Source, tensors: &mut [proto::Tensor]) -> Result<(), ImportError> {
    let is_misaligned = |tensor: &&mut proto::Tensor| {
        let size = dtype(tensor.data_type.into()).map_or(1, DType::size);
        !tensor.raw_data.is_empty() && !tensor.raw_data.as_ptr().addr().is_multiple_of(size)
    };
    let mut parts: Vec<_> =
        tensors.iter_mut().filter(is_misaligned).map(|t| &mut t.raw_data).collect();
    file.copy_aligned(&mut parts)
        .map_err(|cause| file.error(format!("does not fit in memory: {cause}")))
}

fn from_fields(
    dtype: DType,
    shape: &[usize],
    tensor: &proto::Tensor,
) -> Result<Tensor, TensorError> {
    fn narrowed<T: Element, W: Copy>(
        shape: &[usize],
        wide: &[W],
        narrow: impl Fn(W) -> T,
    ) -> Result<Tensor, TensorError> {
        Tensor::new(shape, wide.iter().copied().map(narrow).collect())
    }
    let words = &tensor.int32_data;
    match dtype {
        DType::F32 => Tensor::new(shape, tensor.float_data.clone()),
        DType::F64 => Tensor::new(shape, tensor.double_data.clone()),
        DType::I64 => Tensor::new(shape, tensor.int64_data.clone()),
        DType::I32 => Tensor::new(shape, words.clone()),
        DType::U32 => narrowed(shape, &tensor.uint64_data, |word| word as u32),
        DType::F16 => narrowed(shape, words, |word| f16::from_bits(word as u16)),
        DType::BF16 => narrowed(shape, words, |word| bf16::from_bits(word as u16)),
        DType::I8 => narrowed(shape, words, |word| word as i8),
        DType::U8 => narrowed(shape, words, |word| word as u8),
        DType::Bool => narrowed(shape, words, |word| word != 0),
        other => unreachable!("no ONNX type is imported as {other}"),
    }
}
