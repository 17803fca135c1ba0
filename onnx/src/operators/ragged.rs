//! Sequences to which a loop adds elements of changing sizes, and which are then joined.
//!
//! The loop carries a *pile*: a vector with room to spare, how much of it is in use, and the sizes of
//! what is joined so far. Each element goes in with the axis that it is joined along first.

use pleach_graph::{DType, Dim, Graph, Value};

use super::{Output, axis, moved};
use crate::Node;
use crate::known::{Join, Sequence};

pub type Pile<'g> = [Value<'g>; 3];

impl Join {
    /// The number of axes of the result.
    fn joined_rank(self) -> usize {
        self.rank + usize::from(self.is_new)
    }

    pub fn empty_pile(self, graph: &Graph) -> Pile<'_> {
        let zeros = |dtype, count: usize| graph.zeros(dtype, [count]);
        [zeros(self.dtype, 0), graph.scalar(DType::I64, 0), zeros(DType::I64, self.joined_rank())]
    }

    /// `element`, as it lies in a pile.
    pub fn turned(self, element: Value) -> Output {
        let along = axis(self.axis, self.joined_rank())?;
        let element = if self.is_new { element.unsqueeze(along as isize) } else { element };
        Ok(moved(element, along, 0))
    }

    /// The sequence `first` and the elements in `pile`, joined. `sizes` are those of the [turned](Self::turned)
    /// elements that every trip agrees on.
    pub fn joined<'g>(
        self,
        node: &Node<'_, 'g>,
        first: Value<'g>,
        [all, used, shape]: Pile<'g>,
        sizes: &[Option<Dim>],
    ) -> Output<'g> {
        let size = |axis: usize| {
            let fixed = sizes.get(axis).filter(|_| axis > 0).cloned().flatten();
            fixed.unwrap_or_else(|| node.known.dim(shape.slice(0, axis, 1).squeeze(0)))
        };
        let shape = Vec::from_iter((0..self.joined_rank()).map(size));
        let count = shape.iter().product();
        node.sizes().assume_equal(&count, &node.known.dim(used));
        let added = all.slice(0, 0, count).reshape(shape);
        let earlier = node.known.list(first)?.into_iter().map(|own| self.turned(own));
        let parts = earlier.chain([Ok(added)]).collect::<Result<Vec<_>, _>>()?;
        let along = axis(self.axis, self.joined_rank())?;
        let joined = moved(super::slicing::concatenated(node, &parts, 0), 0, along);
        Ok(node.known.handle(Sequence::Joined(self, joined)))
    }
}

/// `pile` with one more turned `element`. Its room doubles when it runs out.
pub fn piled<'g>([all, used, shape]: Pile<'g>, element: Value<'g>) -> Pile<'g> {
    let (graph, room, count) = (all.graph(), all.dim(0), element.shape().elements());
    let needed = used + graph.size(&count);
    let has_room = needed.less_equal(graph.size(&room));
    let all = graph.if_else(has_room, || all, || all.pad(0, 0, &room + &count, 0));
    let mut sizes =
        Vec::from_iter(element.shape().iter().map(|size| graph.size(size).unsqueeze(0)));
    sizes.iter_mut().take(1).for_each(|length| *length += shape.slice(0, 0, 1));
    [all.update_slice(0, element.flattened(), used), needed, graph.concat(&sizes, 0)]
}
