//! ONNX tensors as [`Tensor`]s.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pleach_graph::{DType, Element, Storage, Tensor, TensorError, bf16, f16};
use pleach_platform::{cores, in_parallel};

use crate::file::Source;
use crate::{ImportError, external, narrow, proto};

/// More threads than this would only wait for memory.
const MAX_THREADS: usize = 4;

const _: () = assert!(cfg!(target_endian = "little"), "ONNX data is used in place");

/// The dtype that ONNX numbers `code`.
pub fn dtype(code: i64) -> Result<DType, String> {
    if let Some(kind) = narrow::kind(code) {
        return Ok(kind.dtype());
    }
    let unsupported = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        4 => return Ok(DType::U16),
        5 => return Ok(DType::I16),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        12 => return Ok(DType::U32),
        13 => return Ok(DType::U64),
        16 => return Ok(DType::BF16),
        8 => "string",
        14 | 15 => "complex",
        27 | 28 => "float6",
        _ => &format!("number {code}"),
    };
    Err(format!("the element type {unsupported} is not supported"))
}

/// Reads the tensors of one model.
pub struct Tensors {
    model: Arc<Source>,
    in_place: bool,
    read: Mutex<AlreadyRead>,
}

/// Files go by their location, which is `None` for the model's own.
#[derive(Default)]
struct AlreadyRead {
    files: HashMap<String, Arc<Source>>,
    parts: HashMap<(Option<String>, Range<usize>), Arc<dyn Storage>>,
}

impl Tensors {
    pub fn new(model: Source, in_place: bool) -> Self {
        Self { model: model.into(), in_place, read: Mutex::default() }
    }

    pub fn read(&self, tensor: &proto::Tensor) -> Result<Tensor, ImportError> {
        self.decode(tensor, |_| false).map_err(|problem| invalid(tensor, problem))
    }

    /// Like [`read`](Self::read), but a large tensor of a narrow type is given as its bytes.
    pub fn read_packed(&self, tensor: &proto::Tensor) -> Result<Tensor, ImportError> {
        self.decode(tensor, narrow::stays_packed).map_err(|problem| invalid(tensor, problem))
    }

    /// [Reads](Self::read_packed) on several threads, if they can be started.
    pub fn read_all(&self, tensors: &[proto::Tensor]) -> Result<Vec<Tensor>, ImportError> {
        let read = |tensor| self.read_packed(tensor);
        in_parallel(cores().min(MAX_THREADS), tensors.iter(), read).into_iter().collect()
    }

    fn decode(
        &self,
        tensor: &proto::Tensor,
        stays_packed: fn(&[usize]) -> bool,
    ) -> Result<Tensor, String> {
        let dtype = dtype(tensor.data_type.into())?;
        let shape: Result<Vec<usize>, _> =
            tensor.dims.iter().map(|&size| size.try_into()).collect();
        let shape =
            shape.map_err(|_| format!("the shape {:?} has a negative size", tensor.dims))?;
        let Some(kind) = narrow::kind(tensor.data_type.into()) else {
            return self.data(tensor, dtype, &shape);
        };
        let bytes = self.data(tensor, DType::U8, &[narrow::bytes(kind, &shape)])?;
        if stays_packed(&shape) { Ok(bytes) } else { narrow::unpacked_tensor(bytes, kind, &shape) }
    }

    fn data(
        &self,
        tensor: &proto::Tensor,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, String> {
        let (location, file, range) = if tensor.is_external {
            let location =
                tensor.external("location").ok_or("its external data has no location")?;
            let (file, range) = (self.file(location)?, external_range(tensor, dtype, shape)?);
            let (size, end) = (file.len(), range.end);
            require!(
                end <= size,
                "{location:?} is cut off: it has {size} bytes of the {end} needed"
            );
            (Some(location.to_owned()), file, range)
        } else if let Some(raw) = &tensor.raw_data {
            (None, self.model.clone(), raw.range(self.model.len()))
        } else {
            return from_fields(dtype, shape, tensor).map_err(|error| error.to_string());
        };
        let key = (location, range.clone());
        let known = self.already_read().parts.get(&key).cloned();
        let in_place = self.in_place && range.start.is_multiple_of(dtype.size());
        let part = known.map_or_else(|| file.part(range, in_place), Ok);
        let part = part.map_err(|error| error.to_string())?;
        let part = self.already_read().parts.entry(key).or_insert(part).clone();
        match Tensor::from_storage(dtype, shape, part.clone()) {
            Ok(shared) if shared.bytes().len() == part.bytes().len() => Ok(shared),
            _ => Tensor::from_bytes(dtype, shape, part.bytes()).map_err(|error| error.to_string()),
        }
    }

    fn file(&self, location: &str) -> Result<Arc<Source>, String> {
        let files = &mut self.already_read().files;
        if !files.contains_key(location) {
            let model = self.model.path().ok_or("external data needs a model read from a file")?;
            let file = Source::open(&external::locate(model, location)?);
            files.insert(location.into(), file.map_err(|error| error.to_string())?.into());
        }
        Ok(files[location].clone())
    }

    fn already_read(&self) -> MutexGuard<'_, AlreadyRead> {
        self.read.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn invalid(tensor: &proto::Tensor, problem: String) -> ImportError {
    ImportError::invalid(format!("tensor {:?}", tensor.name), problem)
}

fn external_range(
    tensor: &proto::Tensor,
    dtype: DType,
    shape: &[usize],
) -> Result<Range<usize>, String> {
    let number = |key, default: usize| {
        tensor.external(key).map_or(Ok(default), |value| {
            value.parse().map_err(|_| format!("its {key} {value:?} is not a number of bytes"))
        })
    };
    let needed = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    let start = number("offset", 0)?;
    Ok(start..start.saturating_add(number("length", needed)?))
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
        DType::U64 => Tensor::new(shape, tensor.uint64_data.clone()),
        DType::I16 => narrowed(shape, words, |word| word as i16),
        DType::U16 => narrowed(shape, words, |word| word as u16),
        DType::I8 => narrowed(shape, words, |word| word as i8),
        DType::U8 => narrowed(shape, words, |word| word as u8),
        DType::Bool => narrowed(shape, words, |word| word != 0),
        other => unreachable!("no ONNX type is imported as {other}"),
    }
}
