//! The tables of audio front ends: window functions and mel filters.

use std::f64::consts::TAU;

use pleach_graph::{DType, Value};

use super::Expansion::One;
use super::{Output, Table, as_size, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("BlackmanWindow", One(|node| cosine_sum(node, &[0.42, -0.5, 0.08]))),
    ("HammingWindow", One(hamming)),
    ("HannWindow", One(|node| cosine_sum(node, &[0.5, -0.5]))),
    ("MelWeightMatrix", One(mel_filters)),
];

/// The frequency in hertz at which the mel scale turns from linear to logarithmic.
const MEL_CORNER: f64 = 700.0;

fn output_dtype(node: &Node) -> Result<DType, String> {
    Ok(node.dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// `0, 1, ...`, as many as the input at `position` says.
fn counting<'g>(node: &Node<'_, 'g>, position: usize) -> Output<'g> {
    Ok(node.graph().iota(as_size(node, node.input(position)?)?))
}

fn hamming<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (alpha, beta) = if node.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_sum(node, &[node.float("alpha").unwrap_or(alpha), -node.float("beta").unwrap_or(beta)])
}

/// The window whose harmonics have these `amplitudes`, from the constant one on.
fn cosine_sum<'g>(node: &Node<'_, 'g>, amplitudes: &[f64]) -> Output<'g> {
    let (places, dtype) = (counting(node, 0)?, output_dtype(node)?);
    let real = |x: Value<'g>| x.cast(if dtype == DType::F64 { dtype } else { DType::F32 });
    let period = places.dim(0) - i64::from(node.int("periodic") == Some(0));
    let angles = real(places) * (TAU / real(node.graph().size(period)));
    let mut window = angles.scalar_like(amplitudes[0]);
    for (harmonic, &amplitude) in amplitudes.iter().enumerate().skip(1) {
        window += amplitude * (angles * harmonic).cos();
    }
    Ok(node.known.precomputed(window.cast(dtype)))
}

/// A triangle for each filter, over the bins of a spectrum. Its corners are rounded down to bins.
fn mel_filters<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let real = |position| Ok::<_, String>(scalar(node.input(position)?).cast(DType::F64));
    let (filters, length, rate) = (counting(node, 0)?, real(1)?, real(2)?);
    let bins = node.graph().iota(counting(node, 1)?.dim(0).floor_div(2) + 1);
    let bins = bins.cast(DType::F64).unsqueeze(1);
    let [low, high] = [real(3)?, real(4)?].map(|hertz| (hertz / MEL_CORNER).log1p());
    let step = (high - low) / (real(0)? + 2);
    let [left, peak, right] = [0, 1, 2].map(|corner| {
        let hertz = MEL_CORNER * (low + (filters + corner).cast(DType::F64) * step).expm1();
        ((length + 1) * hertz / rate).floor()
    });
    let slopes = ((bins - left) / (peak - left), (right - bins) / (right - peak));
    let weights = bins.equal(peak).select(1, bins.less(peak).select(slopes.0, slopes.1).relu());
    Ok(node.known.precomputed(weights.cast(output_dtype(node)?)))
}
