//! Products of 8-bit integers, summed in `i32`.
//!
//! The runtimes are far faster at `f32` products, and those are exact while no sum passes 2^24. So
//! the depth is cut into *parts* that are short enough, and their results are added as integers.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::One;
use super::convolution::conv;
use super::products::matmul;
use super::{Output, Table, along, scalar};
use crate::Node;

pub const OPERATORS: Table =
    &[("MatMulInteger", One(integer_matmul)), ("ConvInteger", One(integer_conv))];

/// The most terms in a part. Less its zero point, each factor is at most 255 in magnitude.
const EXACT_TERMS: i64 = 256;

/// Each part is a kernel. A product that needs more is computed in `i32` instead.
const MAX_PARTS: i64 = 256;

fn integer_matmul<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (a, b) = (centred(node, 0, -2)?, centred(node, 1, -1)?);
    let depth_of_b = if b.rank() > 1 { -2 } else { -1 };
    node.sizes().equate(&a.dim(-1), &b.dim(depth_of_b));
    in_parts([(a, -1), (b, depth_of_b)], &Dim::ONE, |a, b| Ok(matmul(node, a, b)))
}

fn integer_conv<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, weights) = (centred(node, 0, 1)?, centred(node, 1, 0)?);
    let taps = weights.shape().iter().skip(2).product();
    in_parts([(x, 1), (weights, 1)], &taps, |x, weights| conv(node, x, weights, None))
}

/// The input at `position` less its zero point, which is one element or lies along `axis`.
fn centred<'g>(node: &Node<'_, 'g>, position: usize, axis: i64) -> Output<'g> {
    let (x, zero) = (node.input(position)?, node.optional_input(position + 2));
    require!(matches!(x.dtype(), DType::I8 | DType::U8), "{} are not 8-bit integers", x.ty());
    require!(
        zero.is_none_or(|zero| zero.dtype() == x.dtype()),
        "the zero point of {} is of another type",
        x.ty()
    );
    let x = x.cast(DType::F32);
    Ok(match zero.map(|zero| zero.cast(DType::F32)) {
        None => x,
        Some(zero) if zero.shape().elements() == Dim::ONE => x - scalar(zero),
        Some(zero) if zero.rank() == 1 => x - along(zero, super::axis(axis, x.rank())?, x.rank()),
        Some(zero) => x - zero,
    })
}

/// The exact `product` of two factors, each with the axis that it sums along. Each index along that
/// axis gives `taps` terms.
fn in_parts<'g>(
    [(a, a_axis), (b, b_axis)]: [(Value<'g>, isize); 2],
    taps: &Dim,
    product: impl Fn(Value<'g>, Value<'g>) -> Output<'g>,
) -> Output<'g> {
    let as_integers = || product(a.cast(DType::I32), b.cast(DType::I32));
    let (Some(depth), Some(taps @ 1..=EXACT_TERMS)) = (b.dim(b_axis).known(), taps.known()) else {
        return as_integers();
    };
    let longest = EXACT_TERMS / taps;
    if depth <= longest {
        return Ok(product(a, b)?.cast(DType::I32));
    }
    // The depths differ in a convolution with groups.
    if a.dim(a_axis) != b.dim(b_axis) || depth > MAX_PARTS * longest {
        return as_integers();
    }
    let parts = (depth + longest - 1) / longest;
    let part = |nth: i64| {
        let [start, end] = [nth, nth + 1].map(|nth| nth * depth / parts);
        let cut = |x: Value<'g>, axis| x.slice(axis, start, end - start);
        product(cut(a, a_axis), cut(b, b_axis)).map(|sums| sums.cast(DType::I32))
    };
    (1..parts).try_fold(part(0)?, |sums, nth| Ok(sums + part(nth)?))
}
