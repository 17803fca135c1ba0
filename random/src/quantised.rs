//! Moves that add quantised layers.

use pleach_graph::{DType, Dim, Narrow, Shape, Value};

use super::layers::{float, sliding};
use super::{Action, Draft, Fill};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] =
    &[(2, dense), (2, convolve), (2, in_blocks), (1, unpack), (1, by_range)];

const BYTES: [DType; 2] = [DType::U8, DType::I8];

/// `x`, quantised and dequantised again.
fn coded<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Value<'g> {
    let (dtype, none) = (draft.pick(&BYTES), Shape::default());
    let scale = draft.fresh(x.dtype(), none.clone(), Fill::Positive) / 50.0;
    let zero = (!draft.one_in(3)).then(|| draft.fresh(dtype, none, Fill::Signed));
    x.quantize(scale, zero, dtype).dequantize(scale, zero)
}

/// Weights for `x`, with a scale for each element of `scales`, and at times a zero point.
fn weights<'g>(draft: &mut Draft<'g>, x: Value<'g>, shape: Shape, scales: Shape) -> Value<'g> {
    let dtype = draft.pick(&BYTES);
    let zero = draft.one_in(2).then(|| draft.fresh(dtype, scales.clone(), Fill::Signed));
    let scale = draft.fresh(x.dtype(), scales, Fill::Positive) / 128.0;
    draft.fresh(dtype, shape, Fill::Signed).dequantize(scale, zero)
}

/// A product of dequantised values, or of the integers themselves.
fn dense<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let shape = float(x)?.shape();
    let (depth, rows) = shape.split_last()?;
    let width = draft.dim_beside(&[rows.iter().product::<Dim>().at_least(depth)]);
    if draft.one_in(3) {
        let codes = x.quantize(x.scalar_like(1.0 / 32.0), None, draft.pick(&BYTES));
        let zero = draft.fresh(codes.dtype(), Shape::default(), Fill::Signed);
        let weights = draft.fresh(DType::I8, [depth, &width], Fill::Signed).cast(DType::I32);
        return Some((codes.cast(DType::I32) - zero.cast(DType::I32)).matmul(weights));
    }
    let y = coded(draft, x).matmul(weights(draft, x, [depth, &width].into(), [&width].into()));
    Some(if draft.one_in(2) { coded(draft, y.relu()) } else { y })
}

/// Plain or depthwise.
fn convolve<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (window, sliding) = sliding(draft, float(x)?)?;
    let channels = x.dim(1).known().filter(|channels| (1..=256).contains(channels))? as usize;
    let filters = if draft.one_in(2) { [channels, 1] } else { [draft.size(33).max(1), channels] };
    let each_filter = [vec![filters[0]], vec![1; window.len() + 1]].concat();
    let weights = weights(draft, x, [&filters[..], &window].concat().into(), each_filter.into());
    Some(coded(draft, x).conv(weights, None, &sliding))
}

/// Narrow weights with a scale for each block, at times against 8-bit activations.
fn in_blocks<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (size, depth) = (draft.pick(&[8, 16, 32]), float(x)?.shape().last()?.known()? as usize);
    let (blocks, width) = (depth.div_ceil(size), draft.size(33));
    let mut x = x.widened().pad(-1, 0, blocks * size - depth, 0);
    if draft.one_in(2) {
        let (codes, scales) = x.quantize_blocks(size);
        x = codes.dequantize(scales, None);
    }
    let narrow =
        draft.pick(&[Narrow::I4, Narrow::U4, Narrow::I2, Narrow::F4E2M1, Narrow::F8E4M3Fnuz]);
    let bytes = draft.fresh(DType::U8, [width, blocks * size * narrow.bits() / 8], Fill::Signed);
    let scales = draft.fresh(x.dtype(), [width, blocks], Fill::Positive) / 8.0;
    Some(x.matmul(bytes.unpack(narrow).dequantize(scales, None).transpose(0, 1)))
}

/// Codes with a scale that the whole of `x` decides.
fn by_range<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let x = float(x)?.widened();
    let (least, greatest) = (x.min_all().minimum(0), x.max_all().maximum(0));
    let range = if draft.one_in(2) { greatest - least } else { x.abs().max_all() };
    Some(x.quantize(range / 127, None, DType::I8))
}

fn unpack<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    (x.rank() > 0).then(|| x.cast(DType::U8).unpack(draft.pick(Narrow::ALL)))
}
