//! Functions whose results take a size from data.

use std::sync::Arc;

use super::{Graph, Value};
use crate::{Bind, DType, Dim, Op, ReduceOp, Shape};

/// What [`Value::unique`] finds. All but the `rows` are vectors of `i64`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Unique<'g> {
    /// The distinct rows, in ascending order.
    pub rows: Value<'g>,
    /// Where each of them is first.
    pub firsts: Value<'g>,
    /// How often each is there.
    pub counts: Value<'g>,
    /// Which of them each row of the whole is.
    pub inverse: Value<'g>,
}

impl Graph {
    /// `start, start + step, ...` up to but not with `end`. The three are scalars of one dtype.
    #[track_caller]
    pub fn range<'g>(&'g self, start: Value<'g>, end: Value<'g>, step: Value<'g>) -> Value<'g> {
        let dtype = start.dtype();
        if [end, step].iter().any(|own| own.dtype() != dtype) {
            let types = format!("{}, {} and {}", start.ty(), end.ty(), step.ty());
            return self.fail("range", format!("dtypes differ: {types}"));
        }
        let wide = if dtype.is_float() { start.widened().dtype() } else { DType::I64 };
        let (start, end, step) = (start.cast(wide), end.cast(wide), step.cast(wide));
        let count = if dtype.is_float() {
            ((end - start) / step).ceil().cast(DType::I64)
        } else {
            (end - start + step - step.clamp(-1, 1)) / step
        };
        (start + self.iota(count.maximum(0).to_dim()).cast(wide) * step).cast(dtype)
    }
}

impl<'g> Value<'g> {
    /// A new named dimension, whose size in each run is this one integer. A negative one fails the run.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph};
    /// let g = Graph::new();
    /// let length = g.input("durations", DType::I64, ["n"]).sum(0).to_dim();
    /// g.output("times", g.iota(length));
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn to_dim(self) -> Dim {
        self.bind(1, None).remove(0)
    }

    /// Like [`to_dim`](Self::to_dim). A size past `bound` fails the run too.
    #[track_caller]
    pub fn to_dim_at_most(self, bound: impl Into<Dim>) -> Dim {
        self.bind(1, Some(bound.into())).remove(0)
    }

    /// Like [`to_dim`](Self::to_dim), for each element of a shape.
    #[track_caller]
    pub fn to_dims(self) -> Vec<Dim> {
        match self.shape().elements().known() {
            Some(count) if count as usize <= crate::MAX_RANK * 2 => self.bind(count as usize, None),
            _ => self.graph.fail("to_dims", format!("{} is no shape", self.ty())).shape().to_vec(),
        }
    }

    #[track_caller]
    fn bind(self, count: usize, at_most: Option<Dim>) -> Vec<Dim> {
        if !self.dtype().is_integer() || self.shape().elements() != count.into() {
            let _ = self.graph.fail("to_dim", format!("a size is one integer, not {}", self.ty()));
        }
        let names: Vec<_> = (0..count).map(|_| self.graph.new_name("size")).collect();
        let dims = names.iter().map(|name| Dim::named(name)).collect();
        let _ = self.apply(Op::Bind(Arc::new(Bind { names, at_most })));
        dims
    }

    /// The slices along `axis` for which the `bool` vector `mask` is true.
    #[track_caller]
    pub fn compress(self, axis: isize, mask: Self) -> Self {
        if mask.dtype() != DType::Bool || mask.shape() != [self.dim(axis)].into() {
            let problem = format!("the mask is {}, not bool[{}]", mask.ty(), self.dim(axis));
            return self.graph.fail("compress", problem);
        }
        self.gather(axis, mask.repeated_positions())
    }

    /// Each slice along `axis` as many times in a row as the integer vector `counts` says. A negative
    /// count fails the run.
    #[track_caller]
    pub fn repeat_each(self, axis: isize, counts: Self) -> Self {
        if !counts.dtype().is_integer() || counts.shape() != [self.dim(axis)].into() {
            let problem =
                format!("the counts are {}, not {} integers", counts.ty(), self.dim(axis));
            return self.graph.fail("repeat_each", problem);
        }
        self.gather(axis, counts.repeated_positions())
    }

    /// Where it is not zero, in row-major order: an `i64` matrix with a row for each such element, and
    /// a column for each axis.
    #[track_caller]
    pub fn nonzero(self) -> Self {
        let (graph, shape) = (self.graph, self.shape());
        let found = self.cast(DType::Bool).flattened().repeated_positions();
        let (mut rest, mut columns) = (found.unsqueeze(1), Vec::new());
        for size in shape.iter().skip(1).rev() {
            let size = graph.size(size).cast(DType::I32);
            columns.insert(0, rest % size);
            rest /= size;
        }
        columns.insert(0, rest);
        graph.concat(&columns, 1).slice(1, 0, shape.len()).cast(DType::I64)
    }

    /// Its distinct rows, which are its slices along the first axis. NaN equals NaN, and comes last.
    #[track_caller]
    pub fn unique(self) -> Unique<'g> {
        let (graph, count) = (self.graph, self.dim(0));
        let width: Dim = self.shape().iter().skip(1).product();
        let (table, places) = (self.reshape([&count, &width]), graph.iota(&count));
        let keys = table.equal(0).select(0, table);
        // A stable sort by each column, the last one first.
        let order = match width.known() {
            Some(1) => keys.squeeze(1).argsort(0),
            _ => {
                let columns = keys.transpose(0, 1).flip(0);
                let by = |order: Self, column: Self| {
                    (order.gather(0, column.gather(0, order).argsort(0)), ())
                };
                graph.scan(places, columns, by).0
            }
        };
        let [row, before] =
            [order, order.gather(0, (places - 1).maximum(0))].map(|at| keys.gather(0, at));
        let mut differs = row.not_equal(before);
        if self.dtype().is_float() {
            differs = differs & !(row.is_nan() & before.is_nan());
        }
        let is_first = differs.max(1).squeeze(1) | places.equal(0);
        let starts = is_first.repeated_positions().cast(DType::I64);
        let ends = starts.pad(0, 0, 1, graph.size(count)).slice(0, 1, starts.dim(0));
        let (firsts, numbers) =
            (order.gather(0, starts), is_first.cast(DType::I32).scan(ReduceOp::Sum, 0) - 1);
        let inverse = numbers.scalar_like(0).broadcast(numbers.shape()).scatter(
            order,
            numbers,
            Some(ReduceOp::Sum),
        );
        Unique {
            rows: self.gather(0, firsts),
            firsts,
            counts: ends - starts,
            inverse: inverse.cast(DType::I64),
        }
    }

    /// Each position in this vector of counts, as many times as it says.
    #[track_caller]
    fn repeated_positions(self) -> Self {
        let counts = self.cast(DType::I32);
        let total = if self.dtype() == DType::Bool {
            counts.sum(0).to_dim_at_most(self.dim(0))
        } else {
            // A count that an `i32` cannot hold makes a size that is refused, not a sum that wraps.
            let wide = self.cast(DType::I64).minimum(1_i64 << 31);
            let least = wide.min(0);
            least.less(0).select(least, wide.sum(0)).to_dim()
        };
        // A place's position is the number of runs that end at or before it.
        let ones = counts.scalar_like(1).broadcast(self.shape());
        let none = counts.scalar_like(0).broadcast(Shape::from([&total + 1]));
        let endings = none.scatter(counts.scan(ReduceOp::Sum, 0), ones, Some(ReduceOp::Sum));
        endings.slice(0, 0, total).scan(ReduceOp::Sum, 0)
    }
}
