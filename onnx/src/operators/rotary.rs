//! Rotary position embeddings, of heads that are `[batch, heads, positions, features]`.

use pleach_graph::{DType, Dim, Value};

use super::Expansion::One;
use super::heads::{joined, split};
use super::{Output, Table, along, refuse, regrouped, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("RotaryEmbedding", One(standard)),
    ("com.microsoft.MRotaryEmbedding", One(multimodal)),
    ("com.microsoft.RotaryEmbedding", One(microsoft)),
];

/// `heads` with their first features turned in pairs, by the angles whose cosines and sines are
/// `[batch, positions, pairs]`. A pair is two neighbours, or else one feature of each half.
pub fn rotated<'g>(heads: Value<'g>, angles: [Value<'g>; 2], is_interleaved: bool) -> Value<'g> {
    let (graph, pairs) = (heads.graph(), angles[0].dim(-1));
    let width = &pairs * 2;
    // The two members of each pair lie along `axis`.
    let (axis, split) =
        if is_interleaved { (4, [pairs, 2.into()]) } else { (3, [2.into(), pairs]) };
    let [cos, sin] = angles.map(|table| table.unsqueeze(1).widened().unsqueeze(axis));
    let x = heads.slice(3, 0, &width);
    let paired = regrouped(x.widened(), 3, &split);
    let signs = along(graph.constant(vec![-1.0_f32, 1.0]), axis as usize, 5).cast(paired.dtype());
    let turned = (paired * cos + paired.flip(axis) * (sin * signs)).cast(x.dtype());
    let turned = turned.reshape(x.shape());
    if width == heads.dim(3) {
        return turned;
    }
    graph.concat(&[turned, heads.slice(3, &width, heads.dim(3) - &width)], 3)
}

/// The node's first input, rotated by the rows that `look_up` takes from the tables of cosines and
/// of sines, which are the inputs from `first_table` on.
fn embedded<'g>(
    node: &Node<'_, 'g>,
    first_table: usize,
    look_up: impl Fn(Value<'g>) -> Value<'g>,
) -> Output<'g> {
    let (x, tables) = (node.input(0)?, [node.input(first_table)?, node.input(first_table + 1)?]);
    let stated = |name| node.int(name).filter(|&number| number != 0).map(Dim::from);
    let heads = match stated("num_heads") {
        _ if x.rank() == 4 => x,
        Some(count) => split(x, &count)?,
        None => split(x, &share(&x.dim(-1), &(tables[0].dim(-1) * 2))?)?,
    };
    let pairs = share(&stated("rotary_embedding_dim").unwrap_or(heads.dim(3)), &2.into())?;
    let angles = tables.map(|table| look_up(table.slice(-1, 0, &pairs)));
    let y = rotated(heads, angles, node.flag("interleaved"));
    Ok(if x.rank() == 4 { y } else { joined(y) })
}

fn standard<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    embedded(node, 1, |table| node.optional_input(3).map_or(table, |at| table.gather(0, at)))
}

/// A single position is that of the first token.
fn microsoft<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    refuse(node, &["is_packed_batching"])?;
    let mut places = node.input(1)?;
    if places.rank() < 2 {
        places = places.cast(DType::I64) + node.graph().iota(node.input(0)?.dim(-2)).unsqueeze(0);
    }
    embedded(node, 2, |table| table.gather(0, places))
}

/// A token has a position in time, height and width. Each pair of features follows one of them.
fn multimodal<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    refuse(node, &["is_packed_batching"])?;
    let Some(&[time, height, width]) = node.ints("mrope_section") else {
        return Err("its mrope_section is not 3 numbers".into());
    };
    let (places, scale) = (node.input(1)?, node.float("scale").unwrap_or(1.0));
    embedded(node, 2, |table| {
        let pair = node.graph().iota(table.dim(-1));
        let [by_height, by_width] = if node.flag("mrope_layout") {
            [(1, height), (2, width)]
                .map(|(at, count)| (pair % 3).equal(at) & (pair / 3).less(count))
        } else {
            [pair.greater_equal(time), (pair - time).greater_equal(height)]
        };
        let rows = |stream| table.gather(0, places.slice(0, stream, 1).squeeze(0));
        by_width.select(rows(2), by_height.select(rows(1), rows(0))) * scale
    })
}
