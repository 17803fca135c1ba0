//! Functions that rearrange elements.

use super::{Graph, Operand, Value};
use crate::{Dim, Op, ReduceOp, Shape};

/// The most parts of one concat node, so that its kernel fits the buffer bindings of any GPU.
const MAX_CONCAT_PARTS: usize = 6;

impl Graph {
    /// `parts` joined along `axis`.
    #[track_caller]
    pub fn concat<'g>(&'g self, parts: &[Value<'g>], axis: isize) -> Value<'g> {
        let Some(first) = parts.first() else { return self.fail("concat", "there are no parts") };
        let op = Op::Concat { axis: first.axis("concat", axis) };
        let mut level = parts.to_vec();
        while level.len() > 1 {
            let mut joined = Vec::new();
            for chunk in level.chunks(MAX_CONCAT_PARTS) {
                joined.push(if let [only] = chunk { *only } else { self.apply(op.clone(), chunk) });
            }
            level = joined;
        }
        level[0]
    }

    /// `parts`, which have one shape, side by side along a new axis that is `axis` of the result.
    #[track_caller]
    pub fn stack<'g>(&'g self, parts: &[Value<'g>], axis: isize) -> Value<'g> {
        self.attempt("stack", || {
            Ok(self.concat(&Vec::from_iter(parts.iter().map(|part| part.unsqueeze(axis))), axis))
        })
    }
}

/// `op` of `x`, without the negative numbers that stand for other sizes.
#[track_caller]
pub(super) fn spelled_out(mut op: Op, x: Value) -> Op {
    match &mut op {
        Op::Reshape(shape) if shape.check_product().is_ok() => {
            let Some(axis) = shape.iter().position(|size| size.known() == Some(-1)) else {
                return op;
            };
            let others = shape.with_axis(axis, [1]);
            let (total, rest) = (x.shape().elements(), others.elements());
            let misfits = total.known().is_some()
                && rest.known().is_some()
                && total.exact_div(&rest).is_none();
            if misfits || rest == Dim::ZERO || others.iter().any(|size| size.known() == Some(-1)) {
                let problem =
                    format!("no single size for -1 gives {shape} the elements of {}", x.shape());
                _ = x.graph.fail("reshape", problem);
            }
            *shape = shape.with_axis(axis, [total / rest]);
        }
        Op::Slice { axis, start, .. } if start.known().is_some_and(|start| start < 0) => {
            let from_end = x.shape().get(*axis).map(|size| size + &*start);
            *start =
                from_end.filter(|it| it.known().is_none_or(|it| it >= 0)).unwrap_or(start.clone());
        }
        _ => {}
    }
    op
}

impl<'g> Value<'g> {
    /// The same elements, in the same order, in another shape. One size may be -1, for what the
    /// others leave. With a quotient such as `n / 2`, a run fails unless it divides evenly.
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape() { self } else { self.apply(Op::Reshape(shape)) }
    }

    /// With a new axis of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        let mut dims = self.shape().to_vec();
        let rank = dims.len() as isize + 1;
        if !(-rank..rank).contains(&axis) {
            return self.graph.fail("unsqueeze", format!("{dims:?} has no place {axis}"));
        }
        dims.insert(axis.rem_euclid(rank) as usize, Dim::ONE);
        self.reshape(dims)
    }

    /// Without `axis`, whose size must be 1.
    #[track_caller]
    pub fn squeeze(self, axis: isize) -> Self {
        let (position, shape) = (self.axis("squeeze", axis), self.shape());
        if shape.get(position) != Some(&Dim::ONE) {
            return self.graph.fail("squeeze", format!("axis {axis} of {shape} is not of size 1"));
        }
        self.reshape(shape.with_axis(position, [Dim::ONE; 0]))
    }

    /// With axis `i` of the result being axis `order[i]`.
    #[track_caller]
    pub fn permute(self, order: &[usize]) -> Self {
        self.apply(Op::Permute(order.into()))
    }

    /// With two axes swapped.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        let (a, b) = (self.axis("transpose", a), self.axis("transpose", b));
        let swapped = |axis| [(a, b), (b, a)].iter().find(|s| s.0 == axis).map_or(axis, |s| s.1);
        self.apply(Op::Permute((0..self.rank()).map(swapped).collect()))
    }

    /// Repeated to fill `shape`.
    #[track_caller]
    pub fn broadcast(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape() { self } else { self.apply(Op::Broadcast(shape)) }
    }

    /// `length` elements along `axis`, from `start`. A negative number starts that far from the end.
    #[track_caller]
    pub fn slice(self, axis: isize, start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        self.strided_slice(axis, start, length, 1)
    }

    /// `length` elements along `axis`, from `start` and `step` apart. The step may be negative.
    #[track_caller]
    pub fn strided_slice(
        self,
        axis: isize,
        start: impl Into<Dim>,
        length: impl Into<Dim>,
        step: i64,
    ) -> Self {
        let axis = self.axis("slice", axis);
        self.apply(Op::Slice { axis, start: start.into(), length: length.into(), step })
    }

    /// The parts along `axis` that have these `lengths`, which must add up to its size.
    #[track_caller]
    pub fn split(self, axis: isize, lengths: impl Into<Shape>) -> Vec<Self> {
        let (lengths, size) = (lengths.into(), self.dim(axis));
        if size != lengths.iter().sum() {
            let _ = self.graph.fail("split", format!("{lengths} do not add up to {size}"));
        }
        let (mut parts, mut start) = (Vec::new(), Dim::ZERO);
        for length in lengths.iter() {
            parts.push(self.slice(axis, &start, length));
            start = start + length;
        }
        parts
    }

    /// With `axis` reversed.
    #[track_caller]
    pub fn flip(self, axis: isize) -> Self {
        self.strided_slice(axis, self.dim(axis) - 1, self.dim(axis), -1)
    }

    /// With `axis` extended at both ends by the scalar `fill`.
    #[track_caller]
    pub fn pad(
        self,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        fill: impl Operand<'g>,
    ) -> Self {
        let op =
            Op::Pad { axis: self.axis("pad", axis), before: before.into(), after: after.into() };
        self.graph.apply(op, &[self, fill.beside(self)])
    }

    /// Sliding windows: `axis` becomes two, so that element `[i, j]` is element
    /// `i * stride + j * dilation`, for `j < size` and every window that fits.
    #[track_caller]
    pub fn windows(self, axis: isize, size: usize, stride: usize, dilation: usize) -> Self {
        self.apply(Op::Window { axis: self.axis("window", axis), size, stride, dilation })
    }

    /// The slices along `axis` that `indices` pick. Negative indices count from the end, and one
    /// that is out of range fails the run.
    #[track_caller]
    pub fn gather(self, axis: isize, indices: Self) -> Self {
        self.graph.apply(Op::Gather { axis: self.axis("gather", axis) }, &[self, indices])
    }

    /// With `updates[i]` written over `self[indices[i]]` in order of `i`, or combined with it.
    #[track_caller]
    pub fn scatter(self, indices: Self, updates: Self, combine: Option<ReduceOp>) -> Self {
        self.graph.apply(Op::Scatter { combine }, &[self, indices, updates])
    }

    /// With `update` written along `axis` from the integer scalar `start`. One that does not fit
    /// fails the run.
    #[track_caller]
    pub fn update_slice(self, axis: isize, update: Self, start: Self) -> Self {
        let axis = self.axis("update_slice", axis);
        self.graph.apply(Op::UpdateSlice { axis }, &[self, update, start])
    }
}
