//! Functions that combine elements. Reduced axes stay, with size 1, so results broadcast back.

use smallvec::SmallVec;

use super::Value;
use crate::{Op, ReduceOp};

impl Value<'_> {
    /// The elements along `axes`, combined by `op`. Those axes stay, with size 1.
    #[track_caller]
    pub fn reduce(self, op: ReduceOp, axes: &[isize]) -> Self {
        let mut sorted = SmallVec::new();
        for &axis in axes {
            sorted.push(self.axis("reduce", axis));
        }
        sorted.sort_unstable();
        self.apply(Op::Reduce { op, axes: sorted })
    }

    /// The sum along `axis`, which stays with size 1.
    #[track_caller]
    pub fn sum(self, axis: isize) -> Self {
        self.reduce(ReduceOp::Sum, &[axis])
    }

    /// The greatest element along `axis`, which stays with size 1.
    #[track_caller]
    pub fn max(self, axis: isize) -> Self {
        self.reduce(ReduceOp::Max, &[axis])
    }

    /// The least element along `axis`, which stays with size 1.
    #[track_caller]
    pub fn min(self, axis: isize) -> Self {
        self.reduce(ReduceOp::Min, &[axis])
    }

    /// The mean along `axis`, which stays with size 1.
    #[track_caller]
    pub fn mean(self, axis: isize) -> Self {
        let wide = self.widened();
        (wide.sum(axis) / self.graph.size(self.dim(axis)).cast(wide.dtype())).cast(self.dtype())
    }

    /// The first position of the greatest element, or of a NaN, along `axis`, which stays with size 1.
    #[track_caller]
    pub fn argmax(self, axis: isize) -> Self {
        self.first_position(self.max(axis), axis)
    }

    /// The first position of the least element, or of a NaN, along `axis`, which stays with size 1.
    #[track_caller]
    pub fn argmin(self, axis: isize) -> Self {
        self.first_position(self.min(axis), axis)
    }

    /// Each element combined by `op` with all those before it along `axis`.
    #[track_caller]
    pub fn scan(self, op: ReduceOp, axis: isize) -> Self {
        self.apply(Op::Scan { op, axis: self.axis("scan", axis) })
    }

    /// The matrix product, as in NumPy: leading axes broadcast, and a vector counts as one row on
    /// the left or one column on the right.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        match (self.rank(), other.rank()) {
            (_, 1) => self.matmul(other.unsqueeze(-1)).squeeze(-1),
            (1, _) => self.unsqueeze(0).matmul(other).squeeze(-2),
            _ => self.graph.apply(Op::MatMul, &[self, other]),
        }
    }

    #[track_caller]
    fn first_position(self, wanted: Self, axis: isize) -> Self {
        let mut positions = self.graph.iota(self.dim(axis));
        for _ in self.axis("reduce", axis) + 1..self.rank() {
            positions = positions.unsqueeze(-1);
        }
        let equal = self.equal(wanted);
        let found = if self.dtype().is_float() { equal | self.is_nan() } else { equal };
        found.select(positions, self.graph.size(self.dim(axis))).min(axis)
    }
}
