//! Axes that only a run knows.
//!
//! Each set of axes that they could be has a branch, which costs nothing until a run takes it.

use std::cell::RefCell;

use pleach_graph::{DType, Dim, ReduceOp, Value};

use super::{Output, scalar};
use crate::Node;

/// The most sets of axes that have a branch: any number of 8 axes.
const MAX_BRANCHES: usize = 70;

/// An operator's result for its first input and some axes.
type Expand<'e, 'g> = dyn Fn(Value<'g>, Option<Vec<usize>>) -> Output<'g> + 'e;

/// The node's input at `position`, if it lists axes that only a run knows.
pub fn open_axes<'g>(node: &Node<'_, 'g>, position: usize) -> Result<Option<Value<'g>>, String> {
    let Some(axes) = node.optional_input(position) else { return Ok(None) };
    let has_some = axes.shape().elements().known().is_some_and(|count| count > 0);
    Ok((has_some && node.known.if_fixed(axes)?.is_none()).then(|| axes.flattened()))
}

/// `list`, which has an element for each of `axes`, as one for each of `rank` axes. The others get `usual`.
pub fn for_all_axes<'g>(list: Value<'g>, axes: Value<'g>, rank: usize, usual: i64) -> Value<'g> {
    let all = list.graph().scalar(DType::I64, usual).broadcast([rank]);
    all.scatter(axes, list.cast(DType::I64), None)
}

/// What `expand` gives for the node's [axes](Node::axes), of `rank` in all. Their order must not matter.
/// Those that a run chooses must be ones that it `allows`.
pub fn with_axes<'g>(
    node: &Node<'_, 'g>,
    (position, rank): (usize, usize),
    allows: impl Fn(usize) -> bool,
    expand: impl Fn(Value<'g>, Option<Vec<usize>>) -> Output<'g>,
) -> Output<'g> {
    let (graph, x) = (node.graph(), node.input(0)?);
    let open = open_axes(node, position)?.filter(|_| rank <= pleach_graph::MAX_RANK);
    let choices = open.map(|axes| {
        let is_possible = |set: &i64| {
            Dim::from(i64::from(set.count_ones())) == axes.dim(0) && members(*set).all(&allows)
        };
        (axes, Vec::from_iter((1..1 << rank).filter(is_possible)))
    });
    let Some((axes, sets)) = choices.filter(|(_, sets)| sets.len() <= MAX_BRANCHES) else {
        return expand(x, node.axes(position, rank)?);
    };
    require!(!sets.is_empty(), "no {} axes suit {}", axes.dim(0), x.ty());
    let bits = graph.constant(Vec::from_iter((0..rank).map(|axis| 1_i64 << axis)));
    let chosen = scalar(bits.gather(0, axes).sum(0));
    let is_among = graph.constant(sets.clone()).equal(chosen).cast(DType::I32);
    let place = node.proto.describe();
    graph.describe_origin(Some(&format!("{place}, whose axes repeat or do not suit its input")));
    let x = x.unsqueeze(0).gather(0, scalar(1 - is_among.reduce(ReduceOp::Max, &[0])));
    graph.describe_origin(Some(&place));
    // After an error `x` is a stand-in, which lacks the axes.
    graph.check().map_err(|error| error.to_string())?;
    branches(node, x, chosen, &sets, &expand).inspect(|&y| node.known.note_stretchy(y, x))
}

/// The axis of an operator that takes just one.
pub fn only_axis(axes: Option<Vec<usize>>) -> Result<isize, String> {
    match axes.unwrap_or_default()[..] {
        [axis] => Ok(axis as isize),
        ref others => Err(format!("one axis is needed, not {others:?}")),
    }
}

/// The axes whose bits are in `set`.
fn members(set: i64) -> impl Iterator<Item = usize> {
    (0..pleach_graph::MAX_RANK).filter(move |axis| set >> axis & 1 == 1)
}

/// A binary search for the `chosen` one of `sets`, which are in order.
fn branches<'g>(
    node: &Node<'_, 'g>,
    x: Value<'g>,
    chosen: Value<'g>,
    sets: &[i64],
    expand: &Expand<'_, 'g>,
) -> Output<'g> {
    if let [set] = sets {
        return expand(node.known.resolved(x), Some(members(*set).collect()));
    }
    let ((low, high), problem) = (sets.split_at(sets.len() / 2), RefCell::new(None));
    let branch = |sets| {
        let translate = || node.known.in_body(|| branches(node, x, chosen, sets, expand));
        node.sizes().in_branch(translate).unwrap_or_else(|own| {
            problem.replace(Some(own));
            x
        })
    };
    let result = node.graph().if_else(chosen.less(high[0]), || branch(low), || branch(high));
    problem.into_inner().map_or(Ok(result), Err)
}
