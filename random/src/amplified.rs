//! Moves in which one wrong rounding becomes another answer.
//!
//! They start from fresh values, which the judge knows exactly.

use pleach_graph::{DType, ReduceOp, Value};

use super::layers::float;
use super::{Action, Draft, Fill};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] = &[(8, stepped), (4, less_own_extreme), (2, histogram)];

/// Numbers whose reciprocals, as one float type or another, do not undo them.
const DIVISORS: [f64; 7] = [3.75, 7.0, 14.0, 41.0, 47.0, 49.0, 61.0];

/// A whole number or a tie, made by arithmetic that a kernel could round another way, carried
/// through other ops to one that takes it to a step.
fn stepped<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (dtype, unit) = (float(x)?.dtype(), draft.pick(&DIVISORS));
    let multiples = draft.fresh(dtype, x.shape(), Fill::Halves(unit));
    let mut y = match draft.random.u8(..5) {
        0 => multiples * unit.recip() - 1.0,
        1 => (multiples * multiples).sqrt(),
        2 => multiples / draft.fresh(dtype, x.shape().get(1..)?, Fill::Only(unit)),
        _ => multiples / unit,
    };
    for _ in 0..draft.random.u8(..3) {
        y = match (draft.random.u8(..5), draft.axis(y)) {
            (0, Some(axis)) => y.strided_slice(axis, y.dim(axis) - 1, y.dim(axis), -1),
            (1, Some(axis)) => y.scan(ReduceOp::Max, axis),
            (2, _) => draft.fresh(DType::Bool, y.shape(), Fill::Signed).select(y, 0.5),
            (3, _) => y.clamp(-15.0, 15.0),
            _ => y + 3.0,
        };
    }
    let whole = draft.fresh(dtype, y.shape(), Fill::Whole);
    let integers = y.cast(draft.pick(&[DType::I32, DType::I8, DType::I64]));
    let steps = [y.floor(), y.ceil(), y.round(), y % 1.0, integers, y.equal(whole), y.less(whole)];
    Some(x + draft.pick(&steps).cast(dtype))
}

/// A value too large for its roundings to go unseen, beside its own maximum or minimum.
fn less_own_extreme<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (dtype, axis) = (x.dtype(), draft.axis(float(x)?)?);
    let scale = if dtype == DType::F16 { 1e4 } else { 1e19 };
    let y = draft.fresh(dtype, x.shape(), Fill::Signed) * scale;
    let results = [
        y.softmax(axis),
        (y.min(axis) - y).exp(),
        (y - y.scan(ReduceOp::Max, axis)).exp(),
        y.equal(y.max(axis)).cast(dtype),
    ];
    Some(x + draft.pick(&results))
}

/// Many 16-bit terms scattered into a few sums, which start where each term is half a last place.
fn histogram<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (dtype, start) = draft.pick(&[(DType::F16, 2048.0), (DType::BF16, 256.0)]);
    let (bins, count) = (draft.random.usize(1..4), draft.dim_beside(&[]));
    let totals = draft.fresh(dtype, [bins], Fill::Only(start));
    let indices = draft.fresh(DType::I32, [&count], Fill::Indices(bins.into()));
    let ones = draft.fresh(dtype, [&count], Fill::Only(1.0));
    Some(totals.scatter(indices, ones, Some(ReduceOp::Sum)).cast(float(x)?.dtype()))
}
