//! Quantized values: codes that stand for `(code - zero point) * scale`.

use pleach_graph::{DType, Dim, Op, ReduceOp, Value};

use super::Expansion::{Many, One};
use super::casts::{Element, integer_range, rounded};
use super::reduction::reduce;
use super::{Output, Outputs, Table, along, repeated, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("DequantizeLinear", One(dequantize)),
    ("QuantizeLinear", One(quantize)),
    ("DynamicQuantizeLinear", Many(quantize_dynamically)),
    ("com.microsoft.DequantizeLinear", One(dequantize)),
    ("com.microsoft.QuantizeLinear", One(quantize)),
];

/// The zero point at `position`, unless it is left out or all 0. If its elements are alike, it is
/// one of them.
pub fn zero_point<'g>(node: &Node<'_, 'g>, position: usize) -> Option<Value<'g>> {
    let zero = node.optional_input(position)?;
    let Op::Constant(tensor) = zero.definition().0 else { return Some(zero) };
    match tensor.scalars().next() {
        Some(first) if tensor.scalars().all(|other| other == first) => {
            (first.to_f64() != 0.0).then(|| node.graph().scalar(zero.dtype(), first))
        }
        _ => Some(zero),
    }
}

/// `parameter`, which has an element for each block of `size` along `axis`, for each element of `x`.
/// The last block may be short.
pub fn over_blocks<'g>(parameter: Value<'g>, x: Value<'g>, axis: usize, size: i64) -> Value<'g> {
    repeated(parameter, axis, &size.into()).slice(axis as isize, 0, x.dim(axis as isize))
}

/// A scale or a zero point, shaped to broadcast against `x`. It has one element for the whole of
/// `x`, for each index along the node's axis, or for each block along that axis.
fn spread<'g>(node: &Node<'_, 'g>, parameter: Value<'g>, x: Value<'g>) -> Output<'g> {
    if parameter.shape().elements() == Dim::ONE {
        return Ok(scalar(parameter));
    }
    let axis = node.axis(x, 1)?;
    Ok(match node.int("block_size").unwrap_or(0) {
        0 => {
            let (count, size) = (parameter.shape().elements(), x.dim(axis as isize));
            node.sizes().equate(&count, &size);
            require!(count == size, "{} is not one element for each of {size}", parameter.ty());
            along(parameter, axis, x.rank())
        }
        size => over_blocks(parameter, x, axis, size),
    })
}

fn dequantize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let dtype = node.dtype("output_dtype")?.unwrap_or(scale.dtype());
    let zero = zero_point(node, 2).map(|zero| spread(node, zero, x)).transpose()?;
    let scale = if dtype == scale.dtype() { scale } else { scale.widened() };
    Ok(x.dequantize(spread(node, scale, x)?, zero).cast(dtype))
}

fn quantize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let to = match (node.optional_input(2), node.int("output_dtype")) {
        (Some(zero), _) => Element::of(node, zero),
        (None, None | Some(0)) => Element { dtype: DType::U8, narrow: None },
        (None, Some(code)) => Element::numbered(code)?,
    };
    let precision = node.dtype("precision")?.unwrap_or(scale.dtype());
    let precision = if precision.is_float() { precision } else { DType::F64 };
    let (x, scale) = (x.cast(precision), spread(node, scale.cast(precision), x)?);
    let zero = zero_point(node, 2).map(|zero| spread(node, zero, x)).transpose()?;
    let codes = match to.narrow {
        None => x.quantize(scale, zero, to.dtype),
        Some(kind) if to.dtype.is_float() => {
            let ratio = (x / scale).widened();
            rounded(node, zero.map_or(ratio, |zero| ratio + zero.cast(ratio.dtype())), kind)?
        }
        Some(kind) => {
            let (least, greatest) = integer_range(kind);
            x.quantize(scale, zero, to.dtype).clamp(least, greatest)
        }
    };
    Ok(node.known.marks.marked(codes, to.narrow))
}

fn quantize_dynamically<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    Ok(by_range(node.input(0)?).into())
}

/// `x` as `u8` codes that span its range and 0, then their scale and their zero point.
pub fn by_range(x: Value) -> [Value; 3] {
    let extreme = |op| reduce(x, op, &Vec::from_iter(0..x.rank()));
    let (least, greatest) = (extreme(ReduceOp::Min).minimum(0), extreme(ReduceOp::Max).maximum(0));
    let scale = greatest.not_equal(least).select((greatest - least) / 255, 1);
    let zero = (-least / scale).clamp(0, 255).round();
    [x.quantize(scale, Some(zero), DType::U8), scalar(scale), scalar(zero.cast(DType::U8))]
}
