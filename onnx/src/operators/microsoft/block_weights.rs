//! ONNX Runtime's operators on weights of a few bits, with a scale for each block.

use pleach_graph::{DType, Dim, Value};

use crate::Node;
use crate::operators::Expansion::One;
use crate::operators::products::matmul;
use crate::operators::quantization::over_blocks;
use crate::operators::{Output, Table, axis, number, share};

pub const OPERATORS: Table = &[
    ("com.microsoft.MatMulNBits", One(matmul_n_bits)),
    ("com.microsoft.MatMulBnb4", One(matmul_bnb4)),
    ("com.microsoft.GatherBlockQuantized", One(gather)),
];

/// The `accuracy_level` that lets a product quantize its activations to 8 bits.
const EIGHT_BIT_ACTIVATIONS: i64 = 4;

/// The levels of bitsandbytes' 4-bit floats, in twelfths. The other eight are their negatives.
const FP4_TWELFTHS: [f64; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The levels of its NF4: quantiles of a normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

fn positive(node: &Node, name: &str, default: Option<i64>) -> Result<i64, String> {
    let value = node.int(name).or(default).map_or_else(|| node.required_int(name), Ok)?;
    require!((1..=i32::MAX.into()).contains(&value), "its {name} is {value}");
    Ok(value)
}

/// The first `count` fields along the last axis of `bytes`.
fn fields(bytes: Value, bits: i64, count: impl Into<Dim>) -> Value {
    bytes.unpack_bits(bits as usize, 1).slice(-1, 0, count)
}

/// The zero point of unsigned codes that have none of their own.
fn middle<'g>(node: &Node<'_, 'g>, bits: i64) -> Value<'g> {
    node.graph().scalar(DType::U8, 1_i64 << (bits.min(8) - 1))
}

fn matmul_n_bits<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    require!(!node.flag("weight_prepacked"), "its weights are packed for one kind of GPU");
    let (x, bytes) = (node.input(0)?, node.input(1)?);
    let (depth, columns) = (positive(node, "K", None)?, positive(node, "N", None)?);
    let (bits, size) = (positive(node, "bits", Some(4))?, positive(node, "block_size", None)?);
    let (blocks, dtype) = ((depth + size - 1) / size, x.dtype());
    node.sizes().equate(&x.dim(-1), &depth.into());
    require!(x.dim(-1) == depth.into(), "the rows of {} are not {depth} long", x.ty());

    let rows = |flat: Value<'g>| {
        let length = share(&flat.shape().elements(), &columns.into())?;
        Ok::<_, String>(flat.reshape([columns.into(), length]))
    };
    let mut codes = fields(rows(bytes)?, bits, blocks * size);
    let mut scales = node.input(2)?.reshape([columns, blocks]);
    let mut zeros = match node.optional_input(3) {
        Some(packed) if packed.dtype() == DType::U8 => fields(rows(packed)?, bits, blocks),
        Some(floats) => floats.reshape([columns, blocks]),
        None => middle(node, bits),
    };
    if let Some(block_of_each) = node.optional_input(4) {
        let picked = |x: Value<'g>| x.broadcast([columns, blocks]).gather(1, block_of_each);
        (scales, zeros) = (picked(scales), picked(zeros));
        codes = codes.slice(1, 0, block_of_each.dim(0));
    }
    let mut x = x.pad_or_crop(-1, Dim::ZERO, codes.dim(1) - depth, x.scalar_like(0));
    if node.int("accuracy_level") == Some(EIGHT_BIT_ACTIVATIONS) && node.optional_input(4).is_none()
    {
        let (codes, steps) = x.quantize_blocks(size as usize);
        (x, scales) = (codes.dequantize(steps, None), scales.widened());
    }
    let y = matmul(node, x, codes.dequantize(scales, Some(zeros)).transpose(0, 1));
    Ok(node.optional_input(5).map_or(y, |bias| y + bias.cast(y.dtype())).cast(dtype))
}

fn matmul_bnb4<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, bytes, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let shape = [positive(node, "N", None)?, positive(node, "K", None)?];
    let levels = match node.required_int("quant_type")? {
        0 => {
            std::array::from_fn(|code| FP4_TWELFTHS[code % 8] / if code < 8 { 12.0 } else { -12.0 })
        }
        1 => NF4.map(f64::from),
        other => return Err(format!("the quant_type {other} is neither FP4 nor NF4")),
    };
    // Here a byte's high bits come first.
    let pairs = bytes.reshape([bytes.shape().elements(), Dim::ONE]).unpack_bits(4, 1).flip(1);
    let codes = pairs.flattened().slice(0, 0, shape[0] * shape[1]);
    let scales = over_blocks(scales, codes, 0, positive(node, "block_size", None)?);
    let weights = (codes.look_up(&levels, x.dtype()) * scales).reshape(shape);
    Ok(matmul(
        node,
        x,
        if node.int("transB") == Some(0) { weights } else { weights.transpose(0, 1) },
    ))
}

fn gather<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (data, indices, scales) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let picked = axis(node.int("gather_axis").unwrap_or(0), data.rank())?;
    let blocked = axis(node.int("quantize_axis").unwrap_or(1), data.rank())?;
    let (mut codes, mut zeros) = (data, node.optional_input(3));
    if data.dtype() == DType::U8 && node.known.marks.kind(data).is_none() {
        let bits = positive(node, "bits", Some(4))?;
        codes = data.unpack_bits(bits as usize, 1);
        zeros =
            zeros.map(|packed| fields(packed, bits, scales.dim(-1))).or(Some(middle(node, bits)));
    }
    let size = match node.int("block_size").unwrap_or(128) {
        0 => number(&codes.dim(blocked as isize))?,
        size => size,
    };
    let spread =
        |x: Value<'g>| if x.rank() == 0 { x } else { over_blocks(x, codes, blocked, size) };
    let table = codes.dequantize(spread(scales), zeros.map(spread));

    // An index that is out of range gives zeros.
    let (indices, count) =
        (indices.cast(DType::I64), node.graph().size(table.dim(picked as isize)));
    let exists = indices.less(count) & indices.greater_equal(-count);
    let rows = table.gather(picked as isize, exists.select(indices, 0));
    Ok((picked + 1..table.rank()).fold(exists, |x, _| x.unsqueeze(-1)).select(rows, 0))
}
