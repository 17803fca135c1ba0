//! Fourier transforms. The last axis holds a real number, or the two parts of a complex one.

use pleach_graph::{BinaryOp, Dim, Op, OpClass, UnaryOp, Value};

use super::Expansion::One;
use super::chosen_axes::{only_axis, with_axes};
use super::{Output, Table, as_size};
use crate::Node;

pub const OPERATORS: Table = &[("DFT", One(transform)), ("STFT", One(short_time))];

fn transform<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let rank = node.input(0)?.rank();
    with_axes(
        node,
        (2, rank),
        |axis| axis + 1 < rank,
        |x, axes| {
            let usual = || {
                super::axis(node.int("axis").unwrap_or(if node.opset < 20 { 1 } else { -2 }), rank)
            };
            let axes = axes.map_or_else(|| usual().map(|axis| vec![axis]), Ok)?;
            transformed(node, x, only_axis(Some(axes))?)
        },
    )
}

fn transformed<'g>(node: &Node<'_, 'g>, x: Value<'g>, axis: isize) -> Output<'g> {
    let (size, length) = (x.dim(axis), optional_size(node, 1)?);
    let (is_inverse, is_one_sided) = (node.flag("inverse"), node.flag("onesided"));
    if is_inverse && is_one_sided {
        return Ok(complex(x)?.irfft(axis, length.unwrap_or((size - 1) * 2)).unsqueeze(-1));
    }
    let resized =
        |length: Dim| x.pad(axis, 0, (&length - size).at_least(0), 0).slice(axis, 0, length);
    let x = length.map_or(x, resized);
    if is_inverse { Ok(complex(x)?.ifft(axis)) } else { spectrum(x, axis, is_one_sided) }
}

fn short_time<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, window) = (node.input(0)?, node.optional_input(2));
    // PyTorch leaves out the last axis of a real signal.
    let x = if x.rank() == 2 { x.unsqueeze(-1) } else { x };
    require!(x.rank() == 3, "{} is not a batch of signals", x.ty());
    let step = optional_size(node, 1)?.ok_or("it has no frame_step")?;
    require!(step.known().is_none_or(|step| step > 0), "its frame_step is {step}");
    let length = match window {
        Some(window) => Some(window.dim(0)),
        None => optional_size(node, 3)?,
    };
    let frames = length.map_or_else(|| x.unsqueeze(1), |length| frames(x, length, step));
    let frames = window.map_or(frames, |window| frames * window.unsqueeze(-1));
    spectrum(frames, 2, node.int("onesided") != Some(0))
}

/// The stretches of `length` that start `step` apart along the second axis.
fn frames(x: Value, length: Dim, step: Dim) -> Value {
    if let Some((length, step)) = length.known().zip(step.known()) {
        return x.windows(1, length as usize, step as usize, 1);
    }
    let (graph, count) = (x.graph(), (x.dim(1) - &length).floor_div(&step) + 1);
    x.gather(1, graph.iota(count).unsqueeze(1) * graph.size(step) + graph.iota(length))
}

/// The phase that `value` stands for, if it is PyTorch's exported `angle` of a transform's result.
///
/// That spelling is `atan(im / re)`, turned by π where `re < 0`, and by -π unless `im > 0`. So it gives
/// -π on the negative real axis and NaN at 0, where PyTorch gives π and 0. Models get by with it because
/// rounding keeps ONNX Runtime's transforms off that axis, while ours are exactly on it.
pub fn as_phase(value: Value) -> Option<Value> {
    let [is_left, turned, slope] = operands_of(value, &Op::Select)?;
    let [is_above, up, down] = operands_of(turned, &Op::Select)?;
    let [ratio] = operands_of(slope, &Op::Unary(UnaryOp::Atan))?;
    let [im, re] = operands_of(ratio, &Op::Binary(BinaryOp::Div))?;
    let [zero, tested] = operands_of(is_above, &Op::Binary(BinaryOp::Lt))?;
    let is_zero = matches!(zero.definition().0, Op::Constant(own) if own.scalars().all(|own| own.to_f64() == 0.0));
    (is_zero && tested.id() == im.id() && is_transformed(im)).then(|| {
        let phase = is_left.select(im.greater_equal(zero).select(up, down), slope);
        (re.equal(0) & im.equal(0)).select(0, phase)
    })
}

fn operands_of<'g, const N: usize>(value: Value<'g>, op: &Op) -> Option<[Value<'g>; N]> {
    let (own, operands) = value.definition();
    <[_; N]>::try_from(&operands[..]).ok().filter(|_| own == *op)
}

/// Whether the elements of `value` are picked from the result of a Fourier transform.
fn is_transformed(value: Value) -> bool {
    let mut sources = std::iter::successors(Some(value), |value| match value.definition() {
        (Op::Select, operands) => operands.last().copied(),
        (Op::Cast(_), operands) => Some(operands[0]),
        (op, operands) => {
            matches!(op.class(), OpClass::View | OpClass::Gather).then(|| operands[0])
        }
    });
    sources.any(|value| value.definition().0 == Op::Dft)
}

fn optional_size(node: &Node, position: usize) -> Result<Option<Dim>, String> {
    node.optional_input(position).map(|value| as_size(node, value)).transpose()
}

fn spectrum(x: Value, axis: isize, is_one_sided: bool) -> Output {
    let count = if is_one_sided { x.dim(axis).floor_div(2) + 1 } else { x.dim(axis) };
    if x.dim(-1) == Dim::ONE && axis + 1 < x.rank() as isize {
        return Ok(x.squeeze(-1).real_spectrum(axis, count));
    }
    Ok(complex(x)?.fft(axis).slice(axis, 0, count))
}

fn complex(x: Value) -> Output {
    match x.dim(-1).known() {
        Some(1) => Ok(x.pad(-1, 0, 1, 0)),
        Some(2) => Ok(x),
        _ => Err(format!("the last axis of {} is not of size 1 or 2", x.shape())),
    }
}
