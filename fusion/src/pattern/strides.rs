//! Reads a hole in place, through the views that lead to it, for a kernel that accepts strides.

use pleach_graph::{Dag, Dim, NodeId, Op, Shape};

use super::shapes::Filling;

/// The strides of a contiguous value of this shape.
pub(crate) fn contiguous(shape: &[Dim]) -> Vec<Dim> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// The value beneath the views of `filling`, and the offset and strides of its elements there, if
/// one stride for each axis of the hole can say where they are.
pub(crate) fn in_place(dag: &Dag, filling: &Filling) -> Option<(NodeId, Dim, Vec<Dim>)> {
    let (mut source, mut views) = (filling.node, Vec::new());
    while let Op::Permute(_) | Op::Broadcast(_) | Op::Slice { step: 1.., .. } = dag[source].op {
        views.push(source);
        source = dag[source].args[0];
    }
    let shape = |id: NodeId| &dag[id].ty.shape;
    let (mut offset, mut strides) = (Dim::ZERO, contiguous(shape(source)));
    for view in views.into_iter().rev() {
        match &dag[view].op {
            Op::Permute(order) => strides = order.iter().map(|&a| strides[a].clone()).collect(),
            Op::Slice { axis, start, step, .. } => {
                offset = offset + start * &strides[*axis];
                strides[*axis] = &strides[*axis] * *step;
            }
            _ => strides = repeated(&strides, shape(dag[view].args[0]), shape(view)),
        }
    }
    let strides = repeated(&strides, shape(filling.node), &filling.shape);
    let merged = filling.spans.iter().map(|span| {
        let axes: Vec<_> = span.clone().filter(|&axis| filling.shape[axis] != Dim::ONE).collect();
        let is_even =
            axes.windows(2).all(|w| strides[w[0]] == &strides[w[1]] * &filling.shape[w[1]]);
        is_even.then(|| axes.last().map_or(Dim::ZERO, |&axis| strides[axis].clone()))
    });
    Some((source, offset, merged.collect::<Option<_>>()?))
}

/// The `strides` of a value of shape `from`, once it is broadcast `to` another.
fn repeated(strides: &[Dim], from: &Shape, to: &Shape) -> Vec<Dim> {
    let kept = strides.iter().zip(from.iter());
    let kept = kept.map(|(stride, dim)| if *dim == Dim::ONE { Dim::ZERO } else { stride.clone() });
    std::iter::repeat_n(Dim::ZERO, to.len() - from.len()).chain(kept).collect()
}
