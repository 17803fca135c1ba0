//! Functions that combine elements. As a rule reduced axes stay, with size 1, so results broadcast back.

use smallvec::SmallVec;

use super::Value;
use crate::{DType, Dim, Op, ReduceOp, Shape};

/// The width of the halves in which an `i64` is summed.
const HALF_BITS: u32 = 32;

macro_rules! without_axes {
    ($($what:literal: $some:ident, $all:ident => $method:ident($($op:ident)?);)*) => {$(
        #[doc = concat!("The ", $what, " along `axes`, without those axes.")]
        #[track_caller]
        pub fn $some(self, axes: &[isize]) -> Self {
            self.$method($(ReduceOp::$op,)? axes).without(axes)
        }

        #[doc = concat!("The ", $what, " of all, as a scalar.")]
        #[track_caller]
        pub fn $all(self) -> Self {
            if self.rank() == 0 { self } else { self.$some(&Vec::from_iter(0..self.rank() as isize)) }
        }
    )*};
}

impl Value<'_> {
    without_axes! {
        "sum": sum_axes, sum_all => reduce(Sum);
        "mean": mean_axes, mean_all => mean_over();
        "greatest element": max_axes, max_all => reduce(Max);
        "least element": min_axes, min_all => reduce(Min);
    }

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

    /// The mean along `axis`, which stays with size 1. That of integers is exact, and then truncated.
    #[track_caller]
    pub fn mean(self, axis: isize) -> Self {
        self.mean_over(&[axis])
    }

    /// Like [`mean`](Self::mean), along several axes.
    #[doc(hidden)]
    #[track_caller]
    pub fn mean_over(self, axes: &[isize]) -> Self {
        let mut count = Dim::ONE;
        for &axis in axes {
            count = count * self.dim(axis);
        }
        let mut sums = self.summands(&count);
        for sum in &mut sums {
            *sum = sum.reduce(ReduceOp::Sum, axes);
        }
        Self::average(&sums, self.graph.size(count)).cast(self.dtype())
    }

    /// Itself in a form of which `count` elements add up without loss: widened, or if it is a
    /// 64-bit integer, as its high and low halves.
    #[track_caller]
    pub(super) fn summands(self, count: &Dim) -> Vec<Self> {
        let most_in_i32 = i64::from(i32::MAX) >> (8 * self.dtype().size().min(4));
        let is_short = count.known().is_some_and(|count| count <= most_in_i32);
        match self.dtype() {
            DType::I64 | DType::U64 => vec![self >> HALF_BITS, self & u32::MAX],
            dtype if dtype.is_narrow_integer() && is_short => vec![self.cast(DType::I32)],
            dtype if dtype.is_integer() => vec![self.cast(DType::I64)],
            _ => vec![self.widened()],
        }
    }

    /// The mean, from the `sums` of `count` [summands](Self::summands).
    #[track_caller]
    pub(super) fn average(sums: &[Self], count: Self) -> Self {
        let count = count.cast(sums[0].dtype());
        let &[high, low] = sums else { return sums[0] / count };
        // Long division. A negative sum can leave a positive rest, and then it has rounded down.
        let high = high + (low >> HALF_BITS);
        let low = ((high % count) << HALF_BITS) + (low & u32::MAX);
        let (mean, rest) = (((high / count) << HALF_BITS) + low / count, low % count);
        mean + (mean.less(0) & rest.greater(0)).cast(mean.dtype())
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

    fn without(self, axes: &[isize]) -> Self {
        let (shape, rank) = (self.shape(), self.rank() as isize);
        let stays = |axis: isize| !axes.contains(&axis) && !axes.contains(&(axis - rank));
        let kept = (0..).zip(shape.iter()).filter(|&(axis, _)| stays(axis));
        self.reshape(kept.map(|(_, size)| size).collect::<Shape>())
    }

    #[track_caller]
    fn first_position(self, wanted: Self, axis: isize) -> Self {
        let positions = self.positions("reduce", axis);
        let equal = self.equal(wanted);
        let found = if self.dtype().is_float() { equal | self.is_nan() } else { equal };
        found.select(positions, self.graph.size(self.dim(axis))).min(axis)
    }
}
