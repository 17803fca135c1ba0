//! Moves that sort, transform or index whole lines.

use pleach_graph::{Dim, Value};

use super::layers::float;
use super::primitives::{combiner, factors, indices};
use super::{Action, Draft};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] = &[(3, sort), (2, transform), (2, along)];

fn sort<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let least = draft.least(&x.dim(axis));
    let (values, positions) = x.top_k(axis, draft.size(least).min(least));
    // The judge cannot tell the order of values that are nearly equal and not exact.
    let is_exact = !x.dtype().is_float() || x.definition().1.is_empty();
    let is_short = draft.greatest(&x.dim(axis)) <= 128 && !x.dtype().is_half();
    (is_exact || is_short).then(|| draft.pick(&[values, positions, x.sort(axis), x.argsort(axis)]))
}

fn transform<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(float(x)?)?;
    let length = x.dim(axis);
    // Nothing is known of a line with a NaN, and the reference is slow at a long one of prime length.
    if draft.has_specials || draft.least(&length) == 0 || draft.greatest(&length) > 2048 {
        return None;
    }
    let numbers = draft.graph.stack(&[x, draft.exactly(x.dtype(), x.shape())], -1);
    Some(match draft.random.u8(..4) {
        0 => numbers.fft(axis),
        1 => numbers.ifft(axis),
        2 => x.rfft(axis),
        _ => numbers.irfft(axis, draft.pick(&[&length * 2 - 1, length])),
    })
}

/// Reads or writes one element, or one slice, for each index.
fn along<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let count = draft.dim_beside(&x.shape().with_axis(axis as usize, [Dim::ONE]));
    let shape = x.shape().with_axis(axis as usize, [&count]);
    let (updates, combine) = (draft.exactly(x.dtype(), shape.clone()), combiner(draft, x.dtype()));
    let updates = combine.map_or(updates, |op| factors(updates, op));
    if draft.one_in(3) {
        let picks = indices(draft, vec![count], x.dim(axis))?;
        return Some(x.scatter_slices(axis, picks, updates, combine));
    }
    let picks = indices(draft, shape.to_vec(), x.dim(axis))?;
    Some(draft.pick(&[x.take_along(axis, picks), x.scatter_along(axis, picks, updates, combine)]))
}
