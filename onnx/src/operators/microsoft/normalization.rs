//! Norms, fused with the sums before them or the gates after them.

use pleach_graph::{DType, Dim, Shape, Value};

use crate::Node;
use crate::operators::Expansion::{Many, One};
use crate::operators::{Output, Outputs, Table, dims, regrouped, share};

pub const OPERATORS: Table = &[
    ("com.microsoft.EmbedLayerNormalization", Many(embedding)),
    ("com.microsoft.GatedRMSNorm", One(gated)),
    ("com.microsoft.GroupNorm", Many(group)),
    ("com.microsoft.SkipGroupNorm", Many(group)),
    ("com.microsoft.SkipLayerNormalization", Many(|node| skip(node, true))),
    ("com.microsoft.SkipSimplifiedLayerNormalization", Many(|node| skip(node, false))),
];

/// `x` plus the input at `position`, if there is one.
fn plus<'g>(node: &Node<'_, 'g>, x: Value<'g>, position: usize) -> Value<'g> {
    let Some(term) = node.optional_input(position) else { return x };
    node.sizes().align(&[x.shape(), term.shape()]);
    x + term.cast(x.dtype())
}

/// The norm of the sum of two inputs and a bias. The simplified one takes no mean off.
fn skip<'g>(node: &Node<'_, 'g>, is_centred: bool) -> Outputs<'g> {
    let (x, epsilon) = (node.input(0)?, node.float("epsilon").unwrap_or(1e-12));
    let sum = plus(node, plus(node, x.widened(), 1), if is_centred { 4 } else { 3 });
    let gain = node.input(2)?.cast(sum.dtype());
    let (y, mean) = if is_centred {
        (plus(node, sum.layer_norm(-1, epsilon) * gain, 3), sum.mean(-1))
    } else {
        (sum.rms_norm(-1, epsilon) * gain, sum.scalar_like(0))
    };
    let scale = 1.0 / (((sum - mean) * (sum - mean)).mean(-1) + epsilon).sqrt();
    let [mean, scale] = [mean.broadcast(scale.shape()), scale].map(|x| x.cast(DType::F32));
    Ok(vec![y.cast(x.dtype()), mean, scale, sum.cast(x.dtype())])
}

fn embedding<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    embedded(node, |position, rows| {
        let table = node.input(position)?;
        Ok(rows.map_or(table, |rows| table.gather(0, rows)))
    })
}

/// The norm of the sum of BERT's embeddings, each sequence's length, and that sum. `read` gives the
/// table or the parameter that is the input at a position, or the rows of it that are asked for.
pub fn embedded<'g>(
    node: &Node<'_, 'g>,
    read: impl Fn(usize, Option<Value<'g>>) -> Output<'g>,
) -> Outputs<'g> {
    let (graph, tokens) = (node.graph(), node.input(0)?);
    let [batch, length] = dims(tokens)?;
    let places = node.optional_input(8).filter(|places| places.rank() == 2);
    let words = read(2, Some(tokens))?;
    let mut sum = words.widened();
    for (table, rows) in [(3, places.or(Some(graph.iota(length)))), (4, node.optional_input(1))] {
        if let Some(rows) = rows {
            node.sizes().align(&[tokens.shape(), rows.shape()]);
            sum += read(table, Some(rows))?.widened();
        }
    }
    let normalized = sum.layer_norm(-1, node.float("epsilon").unwrap_or(1e-12));
    let y = normalized * read(5, None)?.widened() + read(6, None)?.widened();
    let lengths = match node.optional_input(7) {
        Some(mask) => mask.equal(1).cast(DType::I32).sum(1).squeeze(1),
        None => graph.zeros(DType::I32, [batch]),
    };
    Ok(vec![y.cast(words.dtype()), lengths, sum.cast(words.dtype())])
}

fn group<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, is_channels_last) = (node.input(0)?, node.int("channels_last") != Some(0));
    let inward = |x: Value<'g>| match x.rank() {
        2 => x.unsqueeze(1).unsqueeze(1),
        _ if is_channels_last => x,
        _ => x.permute(&[0, 2, 3, 1]),
    };
    let outward = |y: Value<'g>| if is_channels_last { y } else { y.permute(&[0, 3, 1, 2]) };
    let wide = inward(x.widened());
    let sum = node.optional_input(3).map_or(wide, |skip| wide + inward(skip.widened()));
    let (sum, groups) = (plus(node, sum, 4), Dim::from(node.required_int("groups")?));
    let grouped = regrouped(sum, 3, &[groups.clone(), share(&sum.dim(3), &groups)?]);
    let normalized = grouped.layer_norm_over(&[1, 2, 4], node.float("epsilon").unwrap_or(1e-5));
    let y = plus(node, normalized.reshape(sum.shape()) * node.input(1)?.cast(sum.dtype()), 2);
    let y = if node.flag("activation") { y.silu() } else { y };
    Ok([y, sum].map(|y| outward(y).cast(x.dtype())).into())
}

fn gated<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, gain) = (node.input(0)?, node.input(1)?.widened());
    let rows = Shape::from([share(&x.shape().elements(), &gain.dim(0))?, gain.dim(0)]);
    let normalized = x.widened().reshape(rows).rms_norm(-1, node.float("epsilon").unwrap_or(1e-5));
    let gate = match node.choice("activation", &["silu", "swish", "sigmoid"])? {
        "sigmoid" => node.input(2)?.widened().sigmoid(),
        _ => node.input(2)?.widened().silu(),
    };
    Ok(((normalized * gain).reshape(x.shape()) * gate).cast(x.dtype()))
}
