//! Fourier transforms. The last axis holds a real number, or the two parts of a complex one.

use pleach_graph::{Dim, Op, Value};

use super::Expansion::One;
use super::{Output, Table, number, scalar};
use crate::Node;

pub const OPERATORS: Table = &[("DFT", One(transform)), ("STFT", One(short_time))];

fn transform<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let axis = match node.optional_input(2) {
        Some(axis) => node.known_int(axis)?,
        None => node.int("axis").unwrap_or(if node.opset < 20 { 1 } else { -2 }),
    };
    let axis = super::axis(axis, x.rank())? as isize;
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
    let step = node.known_int(node.input(1)?)?;
    let step = usize::try_from(step).map_err(|_| "its frame_step is negative")?;
    let length = match window {
        Some(window) => Some(window.dim(0)),
        None => optional_size(node, 3)?,
    };
    let frames = match length {
        Some(length) => x.windows(1, number(&length)? as usize, step, 1),
        None => x.unsqueeze(1),
    };
    let is_one_sided = node.int("onesided") != Some(0);
    let Some(window) = window.map(|own| own.unsqueeze(-1)) else {
        return spectrum(frames, 2, is_one_sided);
    };
    let leak = node.known.precomputed(spectrum(window, 0, is_one_sided)?);
    if x.dim(-1) != Dim::ONE || !matches!(leak.definition().0, Op::Constant(_)) {
        return spectrum(frames * window, 2, is_one_sided);
    }
    // What the window leaks from a frame's offset would be lost in rounding. A smooth frame would
    // then have bins of exactly 0, whose phase, as models compute it, is NaN.
    let weights = window * window;
    let offset = (frames * (weights / weights.sum(0).maximum(1))).sum(2);
    let bins = spectrum((frames - offset) * window, 2, is_one_sided)? + offset * leak;
    // PyTorch gives a negative real bin the phase π, but its exported `angle` does so only above the axis.
    Ok(bins + (bins.slice(-1, 0, 1).minimum(0) * -1e-20).pad(-1, 1, 0, 0))
}

fn optional_size(node: &Node, position: usize) -> Result<Option<Dim>, String> {
    let size = |value| Ok(node.known_dims(scalar(value))?.swap_remove(0));
    node.optional_input(position).map(size).transpose()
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
