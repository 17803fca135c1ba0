//! Sorting. Equal elements keep their order, and NaNs come last in either direction.

use super::Value;
use crate::{Dim, Op};

impl Value<'_> {
    /// The elements along `axis`, least first. Equal ones keep their order, and NaNs come last.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let logits = g.input("logits", DType::F32, shape!["batch", 50_257]);
    /// let (best, tokens) = logits.top_k(-1, 100);
    /// assert_eq!(best.sort(-1).shape(), shape!["batch", 100]);
    /// assert_eq!(tokens.dtype(), DType::I64);
    /// ```
    #[track_caller]
    pub fn sort(self, axis: isize) -> Self {
        self.take_along(axis, self.argsort(axis))
    }

    /// The `i64` positions along `axis` that [`sort`](Self::sort) takes its elements from.
    #[track_caller]
    pub fn argsort(self, axis: isize) -> Self {
        self.least_positions(axis, self.dim(axis))
    }

    /// The elements along `axis`, greatest first. Equal ones keep their order, and NaNs come last.
    #[track_caller]
    pub fn sort_descending(self, axis: isize) -> Self {
        self.top_k(axis, self.dim(axis)).0
    }

    /// The `i64` positions that [`sort_descending`](Self::sort_descending) takes its elements from.
    #[track_caller]
    pub fn argsort_descending(self, axis: isize) -> Self {
        self.reversed_order().argsort(axis)
    }

    /// The first `count` elements of [`sort_descending`](Self::sort_descending), and their positions.
    /// The others are not sorted.
    #[track_caller]
    pub fn top_k(self, axis: isize, count: impl Into<Dim>) -> (Self, Self) {
        let positions = self.reversed_order().least_positions(axis, count.into());
        (self.take_along(axis, positions), positions)
    }

    /// The first `count` positions of [`argsort`](Self::argsort).
    #[doc(hidden)]
    #[track_caller]
    pub fn least_positions(self, axis: isize, count: Dim) -> Self {
        self.swapped(axis, -1).apply(Op::Order { count }).swapped(axis, -1)
    }

    #[track_caller]
    fn reversed_order(self) -> Self {
        if self.dtype().is_float() { -self } else { !self }
    }
}
