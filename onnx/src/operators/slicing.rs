//! Operators that cut, join or extend values along an axis.

use pleach_graph::{DType, Dim, Scalar, Value};

use super::Expansion::{Many, One};
use super::chosen_axes::{for_all_axes, open_axes};
use super::{Output, Outputs, Table, along, number, scalar, share};
use crate::Node;
use crate::known::{Assuming, Element, Reasoner, comes_from_data};

pub const OPERATORS: Table = &[
    ("Concat", One(concat)),
    ("DynamicSlice", One(slice)),
    ("Pad", One(pad)),
    ("ReverseSequence", One(reverse_sequences)),
    ("Slice", One(slice)),
    ("Split", Many(split)),
];

/// A bound this far out is an exporter's way to say "to the end".
const ENDLESS: i64 = i32::MAX as i64;

fn concat<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let first = node.input(0)?;
    let axis = if node.opset < 4 { 1 } else { node.required_int("axis")? };
    Ok(concatenated(node, &node.inputs(), node.axis(first, axis)?))
}

/// `parts` joined along `axis`. Their other sizes are taken to be the same, whatever their names.
pub fn concatenated<'g>(node: &Node<'_, 'g>, parts: &[Value<'g>], axis: usize) -> Value<'g> {
    parts.iter().for_each(|part| equate_across(node, [parts[0], *part], axis));
    node.graph().concat(parts, axis as isize)
}

/// Notes that the node fails unless the two have the same sizes, `axis` aside.
pub fn equate_across(node: &Node, [a, b]: [Value; 2], axis: usize) {
    for (at, (a, b)) in a.shape().iter().zip(b.shape().iter()).enumerate() {
        if at != axis {
            node.sizes().equate(a, b);
        }
    }
}

fn split<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let (axis, parts) = (node.axis(x, 0)? as isize, node.output_count());
    let size = x.dim(axis);
    let lengths = match node.list("split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => lengths,
        None if node.opset < 18 || parts == 0 => vec![share(&size, &parts.into())?; parts],
        None => {
            let exact = size.exact_div(&parts.into());
            let each = exact.unwrap_or_else(|| (&size + parts - 1).floor_div(parts));
            [vec![each.clone(); parts - 1], vec![&size - each * (parts - 1)]].concat()
        }
    };
    require!(lengths.len() == parts, "{lengths:?} are not {parts} parts of {size}");
    self::parts(node, x, axis, &lengths)
}

/// `x` cut along `axis` into parts of these `lengths`.
pub fn parts<'g>(node: &Node<'_, 'g>, x: Value<'g>, axis: isize, lengths: &[Dim]) -> Outputs<'g> {
    let (size, total) = (x.dim(axis), lengths.iter().sum());
    if comes_from_data(&total) {
        node.sizes().assume_equal(&total, &size);
    } else {
        node.sizes().equate(&total, &size);
        require!(size == total, "{lengths:?} are not {} parts of {size}", lengths.len());
    }
    let mut end = Dim::ZERO;
    let part = |length| {
        end = &end + length;
        x.slice(axis, &end - length, length)
    };
    Ok(lengths.iter().map(part).collect())
}

fn slice<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let mut x = node.input(0)?;
    let (rank, open) = (x.rank(), open_axes(node, 3)?);
    let list = |name, position, usual| {
        let attribute = node.ints(name).map(|list| node.graph().constant(list.to_vec()));
        let spread = |list| open.map_or(list, |axes| for_all_axes(list, axes, rank, usual));
        let list = attribute.or(node.optional_input(position)).map(spread);
        list.map(|own| node.known.elements(own)).transpose()
    };
    // Every list is asked for before any problem is passed on, so one retry fixes them all.
    let (starts, ends, steps) =
        (list("starts", 1, 0), list("ends", 2, i64::MAX), list("steps", 4, 1));
    let axes = if open.is_some() { Ok(None) } else { node.axes(3, rank) };
    let (starts, ends) = (starts?.ok_or("it has no starts")?, ends?.ok_or("it has no ends")?);
    let axes = axes?.unwrap_or_else(|| (0..starts.len()).collect());
    let ones = || node.known.elements(node.graph().constant(vec![1_i64; starts.len()]));
    let steps = steps?.map_or_else(ones, Ok)?;
    require!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "its starts, ends, axes and steps differ in number"
    );
    for (i, &axis) in axes.iter().enumerate() {
        let bounds = [&starts[i], &ends[i], &steps[i]];
        let [Some(start), Some(end), Some(step)] = bounds.map(Element::dim) else {
            x = computed_slice(node, x, axis as isize, bounds);
            continue;
        };
        let (size, step) = (x.dim(axis as isize), number(&step)?);
        require!(step != 0, "a step is 0");
        let (start, length) = extent(node.sizes(), &size, [&start, &end], step);
        if (&length, step) != (&size, 1) || start != Dim::ZERO {
            x = x.strided_slice(axis as isize, start, length, step);
        }
    }
    Ok(x)
}

/// A slice whose bounds come from data.
fn computed_slice<'g>(
    node: &Node<'_, 'g>,
    x: Value<'g>,
    axis: isize,
    [start, end, step]: [&Element<'g>; 3],
) -> Value<'g> {
    let (graph, known, size) = (node.graph(), node.known, node.graph().size(x.dim(axis)));
    let is_plain = step.dim() == Some(Dim::ONE);
    let from_start = |bound: Value<'g>| bound.less(0).select(bound + size, bound);
    // A loop that takes one row in each trip should not have to wait for its length.
    if let Some(length) = start.distance_to(end).filter(|own| is_plain && own.is_never_negative())
        && (length == Dim::ONE && known.is_in_loop()
            || node.sizes().may_assume(Assuming::NamedBounds))
    {
        // Where ONNX would give a shorter slice, an index is out of range.
        let first = (start.value.less(0) & end.value.greater_equal(0)).select(size, start.value);
        return x.gather(axis, first + graph.iota(length));
    }
    let (is_forward, step) = (step.value.greater(0), step.value.clamp(-ENDLESS, ENDLESS));
    let least = is_forward.cast(DType::I64) - 1;
    let first = from_start(start.value).maximum(0).minimum(size + least);
    let last = from_start(end.value).maximum(least).minimum(size + least);
    let length = known.dim(((last - first + step - step.clamp(-1, 1)) / step).maximum(0));
    if is_plain && start.dim() == Some(Dim::ZERO) {
        return x.slice(axis, 0, length);
    }
    x.gather(axis, first + graph.iota(length) * step)
}

/// The first position and the length of a slice between `bounds` on an axis of `size`.
fn extent(sizes: &Reasoner, size: &Dim, bounds: [&Dim; 2], step: i64) -> (Dim, Dim) {
    if *size == Dim::ZERO {
        return (Dim::ZERO, Dim::ZERO);
    }
    sizes.note_sizes(std::slice::from_ref(size));
    // What it takes to assume that `slack`, which follows from `bounds`, is not negative.
    let level = |bounds: &[&Dim], slack: Dim| match (slack - size).known() {
        Some(-1..) => Assuming::Little,
        _ if bounds.iter().all(|bound| bound.known().is_some()) => Assuming::AllBounds,
        _ => Assuming::NamedBounds,
    };
    let last = if step > 0 { size.clone() } else { size - 1 };
    let place = |bound: &Dim, first: i64| match bound.known().filter(|_| size.known().is_none()) {
        Some(ENDLESS..) => last.clone(),
        Some(number) if number <= -ENDLESS => first.into(),
        _ if is_from_end(sizes, bound) => {
            sizes.greater(&(size + bound), &first.into(), level(&[bound], size + bound - first))
        }
        _ if sizes.holds(bound, Assuming::NamedBounds) => {
            sizes.lesser(bound, &last, level(&[bound], &last - bound))
        }
        _ => {
            let is_negative = (-bound.clone()).at_least(0).at_most(1);
            (bound + size * is_negative).at_least(first).at_most(&last)
        }
    };
    let (start, end) = (place(bounds[0], 0), place(bounds[1], if step > 0 { 0 } else { -1 }));
    let distance = (end - &start) * step.signum();
    let distance = sizes.greater(&distance, &Dim::ZERO, level(&bounds, distance.clone()));
    let stride = step.unsigned_abs().min(pleach_graph::MAX_ELEMENTS as u64);
    (start, (distance + stride - 1).floor_div(stride))
}

fn is_from_end(sizes: &Reasoner, bound: &Dim) -> bool {
    let distance = -bound.clone();
    sizes.is_never_negative(&distance) && sizes.holds(&(distance - 1), Assuming::NamedBounds)
}

fn pad<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let mut x = node.input(0)?;
    let name = if node.ints("paddings").is_some() { "paddings" } else { "pads" };
    let (rank, open) = (x.rank(), open_axes(node, 3)?);
    let spread = |pads: Value<'g>, axes: Value<'g>| {
        let side = |side: usize| {
            for_all_axes(
                pads.reshape([2.into(), axes.dim(0)]).slice(0, side, 1).squeeze(0),
                axes,
                rank,
                0,
            )
        };
        node.graph().concat(&[side(0), side(1)], 0)
    };
    let pads = node.optional_input(1).map(|pads| open.map_or(pads, |axes| spread(pads, axes)));
    let computed = pads.map(|pads| node.known.signed_dims(pads).map(Some));
    let amounts = computed.unwrap_or_else(|| node.list(name, 1));
    let axes = if open.is_some() { Ok(None) } else { node.axes(3, rank) };
    let (amounts, axes) = (amounts?.unwrap_or_default(), axes?.unwrap_or((0..x.rank()).collect()));
    require!(amounts.len() == 2 * axes.len(), "{amounts:?} are not pads for {} axes", axes.len());
    let fill = match node.optional_input(2).filter(|fill| fill.shape().elements() != Dim::ZERO) {
        Some(fill) => scalar(fill),
        None => node.graph().scalar(x.dtype(), Scalar::Float(node.float("value").unwrap_or(0.0))),
    };
    let mode = node.string("mode").unwrap_or("constant");
    for (i, &axis) in axes.iter().enumerate() {
        let (axis, ends) = (axis as isize, [amounts[i].clone(), amounts[axes.len() + i].clone()]);
        x = if mode == "constant" && ends.iter().any(comes_from_data) {
            let [before, after] = ends.clone().map(|amount| amount.at_least(0));
            let length = x.dim(axis) + &ends[0] + &ends[1];
            x.pad(axis, &before, after, fill).slice(axis, before - &ends[0], length)
        } else if mode == "constant" {
            let [before, after] = ends;
            x.pad_or_crop(axis, before, after, fill)
        } else {
            let [before, after] = ends.clone().map(|amount| amount.at_most(0));
            let cropped = x.slice(axis, -before.clone(), x.dim(axis) + before + after);
            extended(node, cropped, axis, ends.map(|amount| amount.at_least(0)), mode)?
        };
    }
    Ok(x)
}

/// `x` extended along `axis` with its own elements.
fn extended<'g>(
    node: &Node<'_, 'g>,
    x: Value<'g>,
    axis: isize,
    [before, after]: [Dim; 2],
    mode: &str,
) -> Output<'g> {
    if before == Dim::ZERO && after == Dim::ZERO {
        return Ok(x);
    }
    let graph = node.graph();
    // A single reflection is a copy of slices, which is quicker than a gather.
    let is_short = |amount: &Dim| (x.dim(axis) - amount).known().is_some_and(|rest| rest > 0);
    if mode == "reflect" && is_short(&before) && is_short(&after) {
        let mirrored = |start: Dim, length: Dim| {
            (length != Dim::ZERO).then(|| x.strided_slice(axis, start, length, -1))
        };
        let parts = [mirrored(before.clone(), before), Some(x), mirrored(x.dim(axis) - 2, after)];
        return Ok(graph.concat(&Vec::from_iter(parts.into_iter().flatten()), axis));
    }
    let size = graph.size(x.dim(axis));
    let places = graph.iota(x.dim(axis) + &before + after) - graph.size(before);
    let sources = match mode {
        "edge" => places.clamp(0, size - 1),
        "wrap" => places % size,
        "reflect" => {
            let period = (size - 1) * 2;
            let phase = places.abs() % period;
            phase.minimum(period - phase)
        }
        _ => return Err(format!("the mode {mode:?} is not supported")),
    };
    Ok(x.gather(axis, node.known.precomputed(sources)))
}

/// Each sequence of the batch reversed up to its own length.
fn reverse_sequences<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (graph, input) = (node.graph(), node.input(0)?);
    let is_time_first = node.int("time_axis").unwrap_or(0) == 0;
    let x = if is_time_first { input } else { input.transpose(0, 1) };
    let (steps, batch) = (x.dim(0), x.dim(1));
    node.sizes().equate(&batch, &node.input(1)?.dim(0));
    // The gather fails the run if a length is more than there is.
    let lengths = graph.iota(&steps + 1).gather(0, node.input(1)?.reshape([&batch]));
    let step = along(graph.iota(&steps), 0, 2);
    let source = step.less(lengths).select(lengths - 1 - step, step);
    let rows = x.reshape([&[steps * &batch], x.shape().get(2..).unwrap_or_default()].concat());
    let y = rows.gather(0, source * graph.size(&batch) + graph.iota(batch));
    Ok(if is_time_first { y } else { y.transpose(0, 1) })
}
