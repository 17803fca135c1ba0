//! Moves that add the shapes of graph that have schedules of their own.

use pleach_graph::{DType, Dim, ReduceOp, Sliding, Value};

use super::{Action, Draft, Fill};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] = &[
    (4, normalise),
    (2, normalise_groups),
    (3, activate),
    (1, argmax),
    (2, mean),
    (5, attention),
    (4, convolve),
    (2, convolve_transposed),
    (2, pool),
    (2, stencil),
    (1, rotate_halves),
    (3, dense),
];

pub fn float(x: Value<'_>) -> Option<Value<'_>> {
    x.dtype().is_float().then_some(x)
}

fn normalise<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(float(x)?)?;
    Some(match draft.random.u8(..5) {
        0 => x.softmax(axis),
        1 => x.log_softmax(axis),
        2 => x.layer_norm(axis, 1e-3),
        3 => x.rms_norm(axis, 1e-3),
        _ => (x + draft.partner(x, x.dtype(), Fill::Mask)).softmax(axis),
    })
}

/// Groups of channels that lie last in memory, as they do after a convolution.
fn normalise_groups<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let last = float(x)?.rank().checked_sub(1).filter(|&last| last >= 1)?;
    let (order, groups) =
        (Vec::from_iter([last].into_iter().chain(0..last)), draft.pick(&[1, 2, 3, 4]));
    let x = x.permute(&order);
    let members = x.dim(0).exact_div(&groups.into())? * x.shape()[1..].iter().product::<Dim>();
    let y = x.reshape([Dim::from(groups), members]).layer_norm(-1, 1e-3);
    let y = (y * draft.fresh(x.dtype(), [groups, 1], Fill::Signed)).reshape(x.shape());
    Some(y + draft.partner(y, x.dtype(), Fill::Signed))
}

fn activate<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let functions = [Value::relu, Value::sigmoid, Value::silu, Value::gelu, Value::gelu_tanh];
    Some(draft.pick(&functions)(float(x)?))
}

fn argmax<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    Some(draft.pick(&[Value::argmax, Value::argmin])(x, draft.axis(x)?))
}

fn mean<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x).filter(|_| x.dtype() != DType::Bool)?;
    Some(x.mean(axis))
}

/// With `x` as the queries, each kind of mask, and at times values whose plain sum overflows.
fn attention<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (shape, dtype) = (float(x)?.shape(), x.dtype());
    let [batch @ .., queries, depth] = &shape[..] else { return None };
    let most = draft.room * 3 / draft.greatest(&(queries + depth)).max(1);
    let count = draft.dim(most / draft.greatest(&batch.iter().product()).max(1));
    let width = if draft.one_in(2) { depth.clone() } else { draft.size(33).into() };
    let shared: Vec<_> =
        batch.iter().map(|dim| draft.pick(&[dim, dim, &Dim::ONE]).clone()).collect();
    let [keys, values] = [depth.clone(), width]
        .map(|last| draft.exactly(dtype, [&shared[..], &[count.clone(), last]].concat().into()));
    let scale = (draft.greatest(depth).max(1) as f64).sqrt().recip();
    let scores = x.matmul(keys.transpose(-1, -2)) * scale;
    let scores = match draft.random.u8(..4) {
        0 => scores + draft.partner(scores, dtype, Fill::Mask),
        1 => {
            let is_past =
                draft.graph.iota(&count).less_equal(draft.graph.iota(queries).unsqueeze(-1));
            is_past.select(scores, f64::NEG_INFINITY)
        }
        _ => scores,
    };
    let x = (scores.dim(-1) == count).then(|| scores.widened())?;
    let (powers, plain) = ((x - x.max(-1)).exp(), scores.softmax(-1));
    let weights = match draft.random.u8(..8) {
        0 => return Some(powers.cast(dtype).matmul(values).widened() / powers.sum(-1)),
        1 => 1.0 / powers.sum(-1) * powers,
        2 => x.log_softmax(-1).exp(),
        3 | 4 => plain.is_nan().select(0, plain),
        _ => plain,
    };
    let weights = weights.cast(dtype);
    if dtype != DType::F16 && draft.one_in(5) {
        return Some(weights.matmul(draft.fresh(dtype, values.shape(), Fill::Huge)) * 1e-37);
    }
    Some(weights.matmul(values))
}

/// A window that fits the spatial axes of `x` once they are padded, and how it slides.
pub fn sliding<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<(Vec<usize>, Sliding)> {
    let shape = x.shape();
    let spatial = shape.get(2..).filter(|spatial| (1..=2).contains(&spatial.len()))?;
    let (stride, dilation) = (draft.pick(&[1, 1, 2, 3]), draft.pick(&[1, 1, 1, 2]));
    let window: Vec<_> = spatial.iter().map(|_| draft.pick(&[1, 2, 3, 3, 5])).collect();
    let padding = draft.random.usize(..=window.iter().min()? / 2);
    let fits = |(dim, size): (&Dim, &usize)| (size - 1) * dilation < draft.least(dim) + 2 * padding;
    let sliding = Sliding::new().stride([stride]).dilation([dilation]).padding([padding]);
    spatial.iter().zip(&window).all(fits).then_some((window, sliding))
}

/// Plain, grouped or depthwise, and at times followed by a batch norm.
fn convolve<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (window, sliding) = sliding(draft, float(x)?)?;
    let channels = x.dim(1).known().filter(|channels| (1..=256).contains(channels))? as usize;
    let groups =
        Some(draft.pick(&[1, 1, 1, 2, channels])).filter(|&n| channels.is_multiple_of(n))?;
    let (filters, dtype) = (groups * draft.size(33 / groups).max(1), x.dtype());
    let weights =
        draft.fresh(dtype, [&[filters, channels / groups], &window[..]].concat(), Fill::Signed);
    let bias = draft.one_in(2).then(|| draft.fresh(dtype, [filters], Fill::Signed));
    let y = x.conv(weights, bias, &sliding);
    if !draft.one_in(3) {
        return Some(y);
    }
    let each_filter = [vec![filters], vec![1; window.len()]].concat();
    let [mean, deviation, shift] = [Fill::Signed, Fill::Positive, Fill::Signed]
        .map(|fill| draft.fresh(dtype, &each_filter[..], fill));
    Some(((y - mean) / deviation + shift).relu())
}

fn convolve_transposed<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (window, sliding) = sliding(draft, float(x)?)?;
    let channels = x.dim(1).known().filter(|channels| (1..=256).contains(channels))? as usize;
    let groups = Some(draft.pick(&[1, 1, 2, channels])).filter(|&n| channels.is_multiple_of(n))?;
    let shape = [&[channels, draft.size(17 / groups).max(1)], &window[..]].concat();
    let is_filled = x.shape()[2..].iter().all(|size| draft.least(size) > 0);
    is_filled.then(|| {
        x.conv_transpose(draft.fresh(x.dtype(), shape, Fill::Signed), None, groups, &sliding)
    })
}

fn pool<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (window, sliding) = sliding(draft, x)?;
    let is_mean = x.dtype() != DType::Bool && draft.one_in(2);
    Some(if is_mean {
        x.average_pool(&window, &sliding)
    } else {
        x.pool(ReduceOp::Max, &window, &sliding)
    })
}

/// A step of diffusion, which keeps the shape and so can be the next value of a state.
fn stencil<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(float(x)?)?;
    let shifted = |by: i32| x.pad(axis, 1, 1, 0).slice(axis, by, x.dim(axis));
    Some(0.5 * x + 0.25 * (shifted(0) + shifted(2)))
}

fn rotate_halves<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(float(x)?)?;
    let half = x.dim(axis).exact_div(&2.into())?;
    let halves = [-x.slice(axis, &half, &half), x.slice(axis, 0, &half)];
    Some(x + draft.graph.concat(&halves, axis) * draft.partner(x, x.dtype(), Fill::Signed))
}

/// A linear layer, whose weights may be stored narrow with a scale.
fn dense<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (shape, dtype) = (float(x)?.shape(), x.dtype());
    let (depth, rows) = shape.split_last()?;
    let width = draft.dim_beside(&[rows.iter().product::<Dim>().at_least(depth)]);
    let stored = draft.pick(&[dtype, dtype, DType::F16, DType::I8]);
    let weights = draft.fresh(stored, [depth, &width], Fill::Signed).cast(dtype);
    let [scale, bias] =
        [Fill::Positive, Fill::Signed].map(|fill| draft.fresh(dtype, [&width], fill));
    Some(
        if stored == DType::I8 {
            x.matmul(weights * (scale / 64.0))
        } else {
            x.matmul(weights) * scale
        } + bias,
    )
}
