//! Gathers and scatters along any axis, and what is made of them.

use super::Value;
use crate::{Composite, DType, Dim, ReduceOp, Shape};

impl Value<'_> {
    /// One element for each of `indices`, which replaces its position along `axis`: for axis 1,
    /// `y[i, j] = self[i, indices[i, j]]`. The other axes of `indices` may be shorter than its own.
    #[track_caller]
    pub fn take_along(self, axis: isize, indices: Self) -> Self {
        let _parts = self.expand(Composite::TakeAlong);
        self.graph.attempt("take_along", || {
            Ok(self.flattened().gather(0, self.element_positions(axis, indices)?))
        })
    }

    /// With `updates` written over the elements that [`take_along`](Self::take_along) would take, in
    /// order, or combined with them.
    #[track_caller]
    pub fn scatter_along(
        self,
        axis: isize,
        indices: Self,
        updates: Self,
        combine: Option<ReduceOp>,
    ) -> Self {
        let _parts = self.expand(Composite::ScatterAlong);
        self.graph.attempt("scatter_along", || {
            updates.require_shape(&indices.shape())?;
            let positions = self.element_positions(axis, indices)?.flattened();
            Ok(self
                .flattened()
                .scatter(positions, updates.flattened(), combine)
                .reshape(self.shape()))
        })
    }

    /// With `updates` written over the slices that [`gather`](Self::gather) would take, in order, or
    /// combined with them.
    #[track_caller]
    pub fn scatter_slices(
        self,
        axis: isize,
        indices: Self,
        updates: Self,
        combine: Option<ReduceOp>,
    ) -> Self {
        self.graph.attempt("scatter_slices", || {
            let (position, picked) = (self.axis("scatter_slices", axis), indices.shape());
            require!(self.rank() > 0, "a scalar has no slices");
            updates.require_shape(&self.shape().with_axis(position, picked.iter()))?;
            let updates = updates.reshape(self.shape().with_axis(position, [picked.elements()]));
            let [x, updates] = [self, updates].map(|own| own.swapped(axis, 0));
            Ok(x.scatter(indices.flattened(), updates, combine).swapped(axis, 0))
        })
    }

    /// The sums of the rows that have each id, for the ids below `count`. The `ids` need not be sorted.
    #[track_caller]
    pub fn segment_sum(self, ids: Self, count: impl Into<Dim>) -> Self {
        let shape: Shape = [count.into()].iter().chain(self.shape().iter().skip(1)).collect();
        self.scalar_like(0).broadcast(shape).scatter(ids, self, Some(ReduceOp::Sum))
    }

    /// With a new last axis of `count` elements of `dtype`: 1 at the position that each integer names,
    /// and 0 elsewhere. An integer that names none gives all zeros.
    #[track_caller]
    pub fn one_hot(self, count: impl Into<Dim>, dtype: DType) -> Self {
        if !self.dtype().is_integer() {
            return self.graph.fail("one_hot", format!("{} are not integers", self.ty()));
        }
        self.cast(DType::I64).unsqueeze(-1).equal(self.graph.iota(count)).cast(dtype)
    }

    /// The row-major position in `sizes` of the element at `coordinates`, each counted from the start.
    #[doc(hidden)]
    #[track_caller]
    pub fn flat_position(sizes: &[Dim], coordinates: &[Self]) -> Option<Self> {
        // What kernels index fits 32 bits, and wider arithmetic is slow.
        let mut flat = coordinates.first()?.cast(DType::I32);
        for (coordinate, size) in coordinates.iter().zip(sizes).skip(1) {
            flat = flat * flat.graph.size(size).cast(DType::I32) + coordinate.cast(DType::I32);
        }
        Some(flat)
    }

    /// Indices into an axis of `size`, counted from its start. One out of range fails the run, where
    /// as a part of a [flat position](Self::flat_position) it would land in a neighbouring row.
    #[doc(hidden)]
    #[track_caller]
    pub fn checked_against(self, size: &Dim) -> Self {
        self.graph.iota(size).gather(0, self)
    }

    /// Its elements as a vector.
    #[doc(hidden)]
    #[track_caller]
    pub fn flattened(self) -> Self {
        self.reshape([self.shape().elements()])
    }

    /// The position of each element along `axis`, in a shape that broadcasts with it.
    #[track_caller]
    pub(super) fn positions(self, op: &str, axis: isize) -> Self {
        let mut positions = self.graph.iota(self.dim(axis));
        for _ in self.axis(op, axis) + 1..self.rank() {
            positions = positions.unsqueeze(-1);
        }
        positions
    }

    /// [`transpose`](Self::transpose), which adds no node if the axes are one.
    #[track_caller]
    pub(super) fn swapped(self, a: isize, b: isize) -> Self {
        let is_same = self.axis("transpose", a) == self.axis("transpose", b);
        if is_same { self } else { self.transpose(a, b) }
    }

    /// The row-major position of each element that `indices` pick along `axis`.
    fn element_positions(self, axis: isize, indices: Self) -> Result<Self, String> {
        let (axis, shape, picked) = (self.axis("take_along", axis), self.shape(), indices.shape());
        let misfit = || format!("{picked} are not indices into {shape}");
        require!(picked.len() == shape.len(), "{}", misfit());
        if shape.len() == 1 {
            return Ok(indices);
        }
        let coordinate = |(at, size)| match at == axis {
            true => indices.checked_against(size),
            false => {
                let along = Shape::from(vec![Dim::ONE; shape.len()]).with_axis(at, [&picked[at]]);
                self.graph.iota(size).slice(0, 0, &picked[at]).reshape(along)
            }
        };
        let coordinates = Vec::from_iter(shape.iter().enumerate().map(coordinate));
        Self::flat_position(&shape, &coordinates).ok_or_else(misfit)
    }

    fn require_shape(self, needed: &Shape) -> Result<(), String> {
        require!(self.shape() == *needed, "the updates are {}, not {needed}", self.shape());
        Ok(())
    }
}
