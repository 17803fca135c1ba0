//! Tensors as NumPy's `.npy` files.

use std::convert::identity;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use npyz::{FixedSizeBytes, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use pleach::{DType, Element, Tensor, bf16, f16};

/// The longest header of the first version. NumPy writes a longer one only for structured arrays.
const MAX_HEADER_BYTES: u32 = 65_535;

pub fn read(path: &Path) -> Result<Tensor> {
    read_file(path).with_context(|| path.display().to_string())
}

fn read_file(path: &Path) -> Result<Tensor> {
    let mut file = File::open(path)?;
    // A pipe does not tell its length.
    let length = Some(file.metadata()?).filter(|it| it.is_file()).map_or(u64::MAX, |it| it.len());
    let mut start = Vec::new();
    file.by_ref().take(12).read_to_end(&mut start)?;
    match start[..] {
        [b'P', b'K', ..] => bail!("it is an archive such as .npz; save the array with numpy.save"),
        // npyz would allocate whatever is stated here.
        [0x93, .., 2 | 3, 0, a, b, c, d] if u32::from_le_bytes([a, b, c, d]) > MAX_HEADER_BYTES => {
            bail!("its header is longer than {MAX_HEADER_BYTES} bytes")
        }
        _ => {}
    }
    let whole = BufReader::with_capacity(1 << 16, start.as_slice().chain(file));
    let npy = NpyFile::new(whole).context("it is not an .npy file")?;
    let npyz::DType::Plain(ty) = npy.dtype() else { bail!("structured arrays are not supported") };
    let bytes =
        npy.shape().iter().try_fold(ty.size_field(), |bytes, &size| bytes.checked_mul(size));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= length),
        "it is cut off: too short for the shape {:?}",
        npy.shape()
    );
    match (ty.type_char(), ty.size_field()) {
        (TypeChar::Float, 2) => elements(npy, identity::<f16>),
        (TypeChar::Float, 4) => elements(npy, identity::<f32>),
        (TypeChar::Float, 8) => elements(npy, identity::<f64>),
        (TypeChar::Int, 1) => elements(npy, identity::<i8>),
        (TypeChar::Int, 2) => elements(npy, identity::<i16>),
        (TypeChar::Int, 4) => elements(npy, identity::<i32>),
        (TypeChar::Int, 8) => elements(npy, identity::<i64>),
        (TypeChar::Uint, 1) => elements(npy, identity::<u8>),
        (TypeChar::Uint, 2) => elements(npy, identity::<u16>),
        (TypeChar::Uint, 4) => elements(npy, identity::<u32>),
        (TypeChar::Uint, 8) => elements(npy, identity::<u64>),
        (TypeChar::Bool, 1) => elements(npy, identity::<bool>),
        // This is how NumPy saves the `bfloat16` of JAX and `ml_dtypes`.
        (TypeChar::RawData, 2) => elements(npy, |FixedSizeBytes(bytes)| bf16::from_le_bytes(bytes)),
        _ => bail!("its dtype {ty} is not supported"),
    }
}

fn elements<T: Element, Stored: npyz::Deserialize>(
    npy: NpyFile<impl Read>,
    load: impl Fn(Stored) -> T,
) -> Result<Tensor> {
    let as_sizes = |sizes: &[u64]| sizes.iter().map(|&size| size as usize).collect::<Vec<_>>();
    let (shape, strides, order) = (as_sizes(npy.shape()), as_sizes(npy.strides()), npy.order());
    let mut stored = Vec::<T>::new();
    stored.try_reserve_exact(npy.len() as usize).context("it is too large for memory")?;
    for element in npy.data()? {
        stored.push(load(element.context("it is cut off or damaged")?));
    }
    if order == Order::C {
        return Ok(Tensor::new(&shape, stored)?);
    }
    Ok(Tensor::from_fn(&shape, |mut position| {
        let offsets = shape.iter().zip(&strides).rev().map(|(size, stride)| {
            let index = position % size;
            position /= size;
            index * stride
        });
        stored[offsets.sum::<usize>()]
    }))
}

/// The `bf16` tensor that would be written as `tensor`, if there is one.
pub fn as_bf16(tensor: &Tensor) -> Option<Tensor> {
    let narrow = |&x: &f32| Some(bf16::from_f32(x)).filter(|it| it.to_f32() == x || x.is_nan());
    let elements = tensor.as_slice().ok()?.iter().map(narrow).collect::<Option<_>>()?;
    Tensor::new(tensor.shape(), elements).ok()
}

/// NumPy has no `bf16`, so such a tensor is written as `f32`.
pub fn write(file: &File, tensor: &Tensor) -> Result<()> {
    match tensor.dtype() {
        DType::F16 => write_as(file, tensor, identity::<f16>),
        DType::BF16 => write_as(file, tensor, bf16::to_f32),
        DType::F32 => write_as(file, tensor, identity::<f32>),
        DType::F64 => write_as(file, tensor, identity::<f64>),
        DType::I8 => write_as(file, tensor, identity::<i8>),
        DType::I16 => write_as(file, tensor, identity::<i16>),
        DType::I32 => write_as(file, tensor, identity::<i32>),
        DType::I64 => write_as(file, tensor, identity::<i64>),
        DType::U8 => write_as(file, tensor, identity::<u8>),
        DType::U16 => write_as(file, tensor, identity::<u16>),
        DType::U32 => write_as(file, tensor, identity::<u32>),
        DType::U64 => write_as(file, tensor, identity::<u64>),
        DType::Bool => write_as(file, tensor, identity::<bool>),
        other => bail!("an npy file cannot hold {other}"),
    }
}

fn write_as<T: Element, Stored: npyz::AutoSerialize>(
    file: &File,
    tensor: &Tensor,
    store: impl Fn(T) -> Stored,
) -> Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let file = BufWriter::with_capacity(1 << 16, file);
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
    writer.extend(tensor.as_slice::<T>()?.iter().copied().map(store))?;
    Ok(writer.finish()?)
}
