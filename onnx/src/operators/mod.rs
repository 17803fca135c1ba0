//! The operators, each expanded to primitives. Every module lists its own in a table, with the
//! domain before the name unless it is the standard one.
//!
//! A builder call that fails gives a stand-in with no axes, so code here indexes only the shapes of
//! a node's inputs, and asks for other sizes with [`Value::dim`].

mod activations;
mod attention;
mod audio;
mod casts;
mod chosen_axes;
mod conditional;
mod convolution;
mod cropping;
mod elementwise;
mod elimination;
mod experts;
mod fourier;
mod heads;
mod indexing;
mod integer_products;
mod interpolation;
mod linear_attention;
mod loops;
mod losses;
mod microsoft;
mod ml;
mod normalization;
mod packing;
mod patches;
mod products;
mod quantization;
mod ragged;
mod random;
mod ranking;
mod recurrent;
mod reduction;
mod regions;
mod resize;
mod rotary;
mod selection;
mod sequences;
mod shapes;
mod slicing;
mod streaming;
mod suppression;
mod warping;

use pleach_graph::{DType, Dim, Shape, Value};

use crate::Node;
use crate::known::number;
use crate::node::axis;

type Output<'g> = Result<Value<'g>, String>;
type Outputs<'g> = Result<Vec<Value<'g>>, String>;
type Table = &'static [(&'static str, Expansion)];

/// How an operator's outputs follow from its node.
#[derive(Clone, Copy)]
pub enum Expansion {
    /// A function of its one input.
    Unary(for<'g> fn(Value<'g>) -> Value<'g>),
    /// A function of its first input that takes several steps, so is computed in f32 at least.
    Wide(for<'g> fn(Value<'g>, &Node<'_, 'g>) -> Value<'g>),
    /// A function of its two inputs, which broadcast.
    Binary(for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>),
    /// Any other operator with one output.
    One(for<'g> fn(&Node<'_, 'g>) -> Output<'g>),
    /// An operator with several outputs.
    Many(for<'g> fn(&Node<'_, 'g>) -> Outputs<'g>),
}

impl Expansion {
    pub fn apply<'g>(self, node: &Node<'_, 'g>) -> Outputs<'g> {
        Ok(vec![match self {
            Self::Unary(expand) => expand(node.input(0)?),
            Self::Wide(expand) => {
                let x = node.input(0)?;
                expand(floating(x), node).cast(x.dtype())
            }
            Self::Binary(expand) => {
                let [a, b] = operands(node)?;
                expand(a, b)
            }
            Self::One(expand) => expand(node)?,
            Self::Many(expand) => return expand(node),
        }])
    }
}

pub fn all() -> impl Iterator<Item = (&'static str, Expansion)> {
    let tables = [
        activations::OPERATORS,
        attention::OPERATORS,
        audio::OPERATORS,
        casts::OPERATORS,
        conditional::OPERATORS,
        convolution::OPERATORS,
        cropping::OPERATORS,
        elementwise::OPERATORS,
        elimination::OPERATORS,
        experts::OPERATORS,
        fourier::OPERATORS,
        indexing::OPERATORS,
        integer_products::OPERATORS,
        linear_attention::OPERATORS,
        loops::OPERATORS,
        losses::OPERATORS,
        microsoft::attention::OPERATORS,
        microsoft::block_weights::OPERATORS,
        microsoft::fused::OPERATORS,
        microsoft::grouped_query::OPERATORS,
        microsoft::normalization::OPERATORS,
        microsoft::quantized::OPERATORS,
        ml::ensembles::OPERATORS,
        ml::features::OPERATORS,
        ml::linear::OPERATORS,
        normalization::OPERATORS,
        packing::OPERATORS,
        patches::OPERATORS,
        products::OPERATORS,
        quantization::OPERATORS,
        random::OPERATORS,
        ranking::OPERATORS,
        recurrent::OPERATORS,
        reduction::OPERATORS,
        regions::OPERATORS,
        resize::OPERATORS,
        rotary::OPERATORS,
        selection::OPERATORS,
        sequences::OPERATORS,
        shapes::OPERATORS,
        slicing::OPERATORS,
        streaming::OPERATORS,
        suppression::OPERATORS,
        warping::OPERATORS,
    ];
    tables.into_iter().flatten().copied()
}

/// The two inputs of an elementwise operator, ready to broadcast. Before opset 7, the attribute
/// `axis` may say where in the first the second one's axes begin.
fn operands<'g>(node: &Node<'_, 'g>) -> Result<[Value<'g>; 2], String> {
    if node.int("axis").is_none() || !node.flag("broadcast") {
        return node.broadcast_inputs();
    }
    let (a, b) = (node.input(0)?, node.input(1)?);
    let after = node.axis(a, 0)? + b.rank()..a.rank();
    Ok([a, after.fold(b, |b, _| b.unsqueeze(-1))])
}

/// Fails if the node asks for one of the `features`, each of which is an integer attribute.
fn refuse(node: &Node, features: &[&str]) -> Result<(), String> {
    match features.iter().find(|feature| node.flag(feature)) {
        Some(feature) => Err(format!("its attribute {feature:?} is not supported")),
        None => Ok(()),
    }
}

/// The sizes of `x`, which must have `N` axes.
fn dims<const N: usize>(x: Value) -> Result<[Dim; N], String> {
    x.shape().to_vec().try_into().map_err(|_| format!("{} does not have {N} axes", x.shape()))
}

/// `x` as f32, unless it is f64.
fn floating(x: Value) -> Value {
    if x.dtype() == DType::F64 { x } else { x.cast(DType::F32) }
}

/// The one element of `x`, with no axes. Exporters often give a scalar as a list of one.
fn scalar(x: Value) -> Value {
    x.reshape(Shape::default())
}

/// The vector `x`, shaped to lie along `axis` of `rank` axes when it is broadcast.
fn along(x: Value, axis: usize, rank: usize) -> Value {
    let ones = (axis + 1..rank).map(|_| Dim::ONE);
    x.reshape([x.shape().elements()].into_iter().chain(ones).collect::<Shape>())
}

/// The position of each element of `x` along `axis`, shaped to broadcast against `x`.
fn positions(x: Value, axis: usize) -> Value {
    along(x.graph().iota(x.dim(axis as isize)), axis, x.rank())
}

/// `x` with the axis `from` at `to`, and the others in their order.
fn moved(x: Value, from: usize, to: usize) -> Value {
    let mut order = Vec::from_iter((0..x.rank()).filter(|&axis| axis != from));
    order.insert(to.min(order.len()), from);
    x.permute(&order)
}

/// The size that the one element of `x` is.
fn as_size<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Result<Dim, String> {
    Ok(node.known_dims(scalar(x))?.swap_remove(0))
}

/// `x` with `axis` replaced by `dims`, which may be any number of axes.
fn regrouped<'g>(x: Value<'g>, axis: usize, dims: &[Dim]) -> Value<'g> {
    let shape = x.shape();
    let (before, after) = (shape.iter().take(axis), shape.iter().skip(axis + 1));
    x.reshape(before.chain(dims).chain(after).collect::<Shape>())
}

/// `x` with each element along `axis` repeated `times` times in a row.
fn repeated<'g>(x: Value<'g>, axis: usize, times: &Dim) -> Value<'g> {
    if *times == Dim::ONE || axis >= x.rank() {
        return x;
    }
    let (shape, size) = (x.shape(), x.dim(axis as isize));
    let spread = x.unsqueeze(axis as isize + 1).broadcast(shape.with_axis(axis, [&size, times]));
    spread.reshape(shape.with_axis(axis, [size * times]))
}

/// `size` divided into `parts` that are all alike.
fn share(size: &Dim, parts: &Dim) -> Result<Dim, String> {
    require!(parts.known().is_none_or(|parts| parts > 0), "{size} cannot be cut in {parts} parts");
    size.exact_div(parts).ok_or_else(|| format!("{size} is not a multiple of {parts}"))
}
