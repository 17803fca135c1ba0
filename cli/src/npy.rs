//! Tensors as NumPy's `.npy` files.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use npyz::{NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use pleach::{DType, Element, Tensor, bf16, f16};

pub fn read(path: &Path) -> Result<Tensor> {
    read_file(path).with_context(|| path.display().to_string())
}

fn read_file(path: &Path) -> Result<Tensor> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let npy =
        NpyFile::new(BufReader::with_capacity(1 << 16, file)).context("it is not an .npy file")?;
    let npyz::DType::Plain(ty) = npy.dtype() else { bail!("structured arrays are not supported") };
    let bytes =
        npy.shape().iter().try_fold(ty.size_field(), |bytes, &size| bytes.checked_mul(size));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= length),
        "it is cut off: too short for the shape {:?}",
        npy.shape()
    );
    match (ty.type_char(), ty.size_field()) {
        (TypeChar::Float, 2) => elements::<f16>(npy),
        (TypeChar::Float, 4) => elements::<f32>(npy),
        (TypeChar::Float, 8) => elements::<f64>(npy),
        (TypeChar::Int, 1) => elements::<i8>(npy),
        (TypeChar::Int, 4) => elements::<i32>(npy),
        (TypeChar::Int, 8) => elements::<i64>(npy),
        (TypeChar::Uint, 1) => elements::<u8>(npy),
        (TypeChar::Uint, 4) => elements::<u32>(npy),
        (TypeChar::Bool, 1) => elements::<bool>(npy),
        _ => bail!("its dtype {ty} is not supported"),
    }
}

fn elements<T: Element + npyz::Deserialize>(npy: NpyFile<impl Read>) -> Result<Tensor> {
    let as_sizes = |sizes: &[u64]| sizes.iter().map(|&size| size as usize).collect::<Vec<_>>();
    let (shape, strides, order) = (as_sizes(npy.shape()), as_sizes(npy.strides()), npy.order());
    let mut stored = Vec::<T>::new();
    stored.try_reserve_exact(npy.len() as usize).context("it is too large for memory")?;
    for element in npy.data()? {
        stored.push(element.context("it is cut off or damaged")?);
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

/// NumPy has no `bf16`, so such a tensor is written as `f32`.
pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let written = match tensor.dtype() {
        DType::F16 => write_as::<f16, _>(path, tensor, |x| x),
        DType::BF16 => write_as(path, tensor, bf16::to_f32),
        DType::F32 => write_as::<f32, _>(path, tensor, |x| x),
        DType::F64 => write_as::<f64, _>(path, tensor, |x| x),
        DType::I8 => write_as::<i8, _>(path, tensor, |x| x),
        DType::I32 => write_as::<i32, _>(path, tensor, |x| x),
        DType::I64 => write_as::<i64, _>(path, tensor, |x| x),
        DType::U8 => write_as::<u8, _>(path, tensor, |x| x),
        DType::U32 => write_as::<u32, _>(path, tensor, |x| x),
        DType::Bool => write_as::<bool, _>(path, tensor, |x| x),
        other => bail!("{}: an npy file cannot hold {other}", path.display()),
    };
    written.with_context(|| path.display().to_string())
}

fn write_as<T: Element, Stored: npyz::AutoSerialize>(
    path: &Path,
    tensor: &Tensor,
    store: impl Fn(T) -> Stored,
) -> Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let file = BufWriter::with_capacity(1 << 16, File::create(path)?);
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
    writer.extend(tensor.as_slice::<T>()?.iter().copied().map(store))?;
    Ok(writer.finish()?)
}
