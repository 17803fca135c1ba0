//! Conditionals and loops. Their bodies are closures, which may read any value around them.

use std::sync::Arc;

use indexmap::IndexSet;

use super::{Graph, Value};
use crate::{DType, Dim, If, Loop, NodeId, Op, Shape, Trips, Type};

/// What a body takes or gives: a [`Value`], an array or a `Vec` of them, or `()`.
pub trait Values<'g> {
    /// Its values in order.
    #[doc(hidden)]
    fn into_list(self) -> Vec<Value<'g>>;

    /// The reverse, for as many values.
    #[doc(hidden)]
    fn from_list(list: Vec<Value<'g>>) -> Self;
}

impl<'g> Values<'g> for Value<'g> {
    fn into_list(self) -> Vec<Self> {
        vec![self]
    }

    fn from_list(list: Vec<Self>) -> Self {
        list[0]
    }
}

impl<'g, const N: usize> Values<'g> for [Value<'g>; N] {
    fn into_list(self) -> Vec<Value<'g>> {
        self.into()
    }

    fn from_list(list: Vec<Value<'g>>) -> Self {
        std::array::from_fn(|position| list[position])
    }
}

impl<'g> Values<'g> for Vec<Value<'g>> {
    fn into_list(self) -> Self {
        self
    }

    fn from_list(list: Self) -> Self {
        list
    }
}

impl<'g> Values<'g> for () {
    fn into_list(self) -> Vec<Value<'g>> {
        Vec::new()
    }

    fn from_list(_: Vec<Value<'g>>) {}
}

/// The terms of any loop.
#[doc(hidden)]
#[derive(Default)]
pub struct Looping<'g> {
    /// With none, it goes on while the first carried value is true.
    pub trips: Option<Dim>,
    /// The first values of what is carried.
    pub initial: Vec<Value<'g>>,
    /// Their shapes within the loop, with a [new name](Graph::new_name) for each size that varies.
    /// Those left out stay as they start.
    pub shapes: Vec<Shape>,
    /// What it takes a row of in each trip.
    pub sequences: Vec<Value<'g>>,
}

impl Graph {
    /// What `then` gives if the one `bool` of `condition` is true, and else what `otherwise` gives.
    /// Only that one is computed. Where their sizes differ, the result has a new named dimension.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph};
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, [8]);
    /// g.output("y", g.if_else(x.min(0).greater(0), || x.log(), || x.exp()));
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn if_else<'g, V: Values<'g>>(
        &'g self,
        condition: Value<'g>,
        then: impl FnOnce() -> V,
        otherwise: impl FnOnce() -> V,
    ) -> V {
        let mut count = 0;
        let then = self.trace("if", Vec::new(), |_| {
            let results = then().into_list();
            count = results.len();
            results
        });
        let traces = [then, self.trace("if", Vec::new(), |_| otherwise().into_list())];
        let captured = traces.iter().flat_map(|trace| trace.captured()).collect();
        let branches = traces.each_ref().map(|trace| self.body(trace, &captured));
        let op = Op::If(Arc::new(If::new(branches, || self.new_name("size"))));
        V::from_list(self.apply_nested(op, vec![condition], captured, count))
    }

    /// `initial`, after `trips` of `step`. That is given the number of the trip, an `i64` from 0, and
    /// what the trip before has made. The types must stay the same.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph};
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, ["n"]);
    /// g.output("root", g.repeat(20, x, |_, guess| (guess + x / guess) / 2));
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn repeat<'g, V: Values<'g>>(
        &'g self,
        trips: impl Into<Dim>,
        initial: V,
        step: impl FnOnce(Value<'g>, V) -> V,
    ) -> V {
        let (trips, first) = (Some(trips.into()), self.scalar(DType::I64, 0));
        let initial = joined(first, initial);
        let (mut last, _) =
            self.looped(Looping { trips, initial, ..Looping::default() }, |mut carried, _| {
                let trip = carried.remove(0);
                (joined(trip + 1, step(trip, V::from_list(carried))), Vec::new())
            });
        V::from_list(last.split_off(1))
    }

    /// Goes through `sequences` along their first axes. `step` is given what is carried and one row of
    /// each, and gives what is carried on and rows of its own. The results are what is carried at the
    /// end, and those rows, stacked along a new first axis.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let samples = g.input("samples", DType::F32, shape!["time", 4]);
    /// let (_, smooth) = g.scan(g.input("start", DType::F32, [4]), samples, |mean, sample| {
    ///     let mean = mean * 0.9 + sample * 0.1;
    ///     (mean, mean)
    /// });
    /// assert_eq!(smooth.ty(), samples.ty());
    /// ```
    #[track_caller]
    pub fn scan<'g, C: Values<'g>, S: Values<'g>, R: Values<'g>>(
        &'g self,
        initial: C,
        sequences: S,
        step: impl FnOnce(C, S) -> (C, R),
    ) -> (C, R) {
        let (initial, sequences) = (initial.into_list(), sequences.into_list());
        let trips = match sequences.first() {
            Some(first) => first.dim(0),
            None => self.fail("scan", "it has no sequence").shape().elements(),
        };
        if let Some(other) = sequences.iter().find(|own| own.dim(0) != trips) {
            let _ =
                self.fail("scan", format!("its sequences have {trips} and {} rows", other.dim(0)));
        }
        let terms = Looping { trips: Some(trips), initial, sequences, shapes: Vec::new() };
        let (last, stacked) = self.looped(terms, |carried, rows| {
            let (next, rows) = step(C::from_list(carried), S::from_list(rows));
            (next.into_list(), rows.into_list())
        });
        (C::from_list(last), R::from_list(stacked))
    }

    /// `initial`, after `step` has been repeated for as long as `holds` is true of it, which may be
    /// never. The types must stay the same.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph};
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, ["n"]);
    /// g.output("small", g.while_loop(x, |x| x.abs().max(0).greater(1), |x| x / 2));
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn while_loop<'g, V: Values<'g>>(
        &'g self,
        initial: V,
        holds: impl FnOnce(V) -> Value<'g>,
        step: impl FnOnce(V) -> V,
    ) -> V {
        // The test is made before the loop and in it. As a body, none of its values can leave it.
        let types = |values: &[Value<'g>]| Vec::from_iter(values.iter().map(|value| value.ty()));
        let initial = initial.into_list();
        let trace = self.trace("while", types(&initial), |own| vec![holds(V::from_list(own))]);
        let captured = trace.captured().collect();
        let test = self.body(&trace, &captured);
        let tested = |values: &[Value<'g>]| {
            let inputs = values.iter().copied().chain(captured.iter().map(|&id| self.value(id)));
            self.inline(&test, &Vec::from_iter(inputs)).pop().unwrap_or_else(|| self.stand_in())
        };
        let terms = Looping { initial: joined(tested(&initial), initial), ..Looping::default() };
        let (mut last, _) = self.looped(terms, |mut carried, _| {
            let values = carried.split_off(1);
            let (before, next) = (types(&values), step(V::from_list(values)).into_list());
            // Values of other types are for the loop to report.
            let condition = if types(&next) == before { tested(&next) } else { carried[0] };
            (joined(condition, next), Vec::new())
        });
        V::from_list(last.split_off(1))
    }

    /// Any loop. `step` and the results are as for [`scan`](Self::scan).
    #[doc(hidden)]
    #[track_caller]
    pub fn looped<'g>(
        &'g self,
        Looping { trips, initial, shapes, sequences }: Looping<'g>,
        step: impl FnOnce(Vec<Value<'g>>, Vec<Value<'g>>) -> (Vec<Value<'g>>, Vec<Value<'g>>),
    ) -> (Vec<Value<'g>>, Vec<Value<'g>>) {
        let mut types: Vec<Type> = initial.iter().map(|value| value.ty()).collect();
        let mut varying = IndexSet::new();
        for (ty, shape) in types.iter_mut().zip(shapes) {
            let changed = shape.iter().zip(&*ty.shape).filter(|(within, first)| within != first);
            varying.extend(changed.filter_map(|(within, _)| within.as_shared_name().cloned()));
            ty.shape = shape;
        }
        let row = |all: &Value<'_>| Type::new(all.dtype(), all.shape().get(1..).unwrap_or(&[]));
        types.extend(sequences.iter().map(row));
        let (carried, mut counts) = (initial.len(), [0; 2]);
        let trace = self.trace("loop", types, |mut parameters| {
            let rows = parameters.split_off(carried);
            let (next, rows) = step(parameters, rows);
            counts = [next.len(), rows.len()];
            [next, rows].concat()
        });
        if counts[0] != carried {
            let _ = self.fail("loop", "its body gives another number of values than it carries");
        }
        let captured = trace.captured().collect();
        let op = Op::Loop(Arc::new(Loop {
            trips: trips.map_or_else(|| Trips::While(self.new_name("trips")), Trips::Counted),
            carried,
            sequences: sequences.len(),
            varying: varying.into_iter().collect(),
            body: self.body(&trace, &captured),
        }));
        let operands = [initial, sequences].concat();
        let mut last = self.apply_nested(op, operands, captured, carried + counts[1]);
        let stacked = last.split_off(carried);
        (last, stacked)
    }

    /// The `count` results of `op`, whose last operands are `captured`.
    #[track_caller]
    fn apply_nested<'g>(
        &'g self,
        op: Op,
        mut operands: Vec<Value<'g>>,
        captured: IndexSet<NodeId>,
        count: usize,
    ) -> Vec<Value<'g>> {
        operands.extend(captured.into_iter().map(|id| self.value(id)));
        let mut results = Vec::with_capacity(count);
        for position in 0..count {
            results.push(match position {
                0 => self.apply(op.clone(), &operands),
                _ => self.apply(Op::Output(position), &results[..1]),
            });
        }
        results
    }
}

fn joined<'g>(first: Value<'g>, rest: impl Values<'g>) -> Vec<Value<'g>> {
    [vec![first], rest.into_list()].concat()
}
