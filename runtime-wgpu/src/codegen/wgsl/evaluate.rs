//! The values of a kernel's body at given points.

use pleach_graph::{BinaryOp, DType, Dim, UnaryOp};
use pleach_kernel::{AxisSet, Bound, Form, Index, Inst, Store, Term, Ty, Value};

use super::memory::Place;
use super::{Point, Shader, barriers};
use crate::codegen::Flaw;

/// For each lane, the name of each value that has been computed.
type Known = Vec<Vec<String>>;

impl Shader<'_> {
    /// The name of `value` at each of `points`, which must all be given the same values.
    pub fn evaluate(&mut self, points: &[Point], value: Value) -> Vec<String> {
        let known = self.evaluate_all(points, &[value]);
        known.into_iter().map(|mut lane| lane.swap_remove(value.index())).collect()
    }

    /// Like [`evaluate`](Self::evaluate), for the terms of a reduction or the factors of a product.
    pub fn evaluate_terms(&mut self, points: &[Point], value: Value) -> Vec<String> {
        let mut terms = self.evaluate(points, value);
        if self.prepared.barriers.for_term(value) {
            for term in &mut terms {
                let number = self.number();
                *term = self.bind(self.behind_barrier(self.kernel().body.ty(value), term, number));
            }
        }
        terms
    }

    /// Computes what `roots` need that does not vary with `axes`, ahead of a loop over those.
    pub fn hoist(&mut self, points: &[Point], roots: &[Value], axes: AxisSet) {
        let is_given = |value| points[0].find(value).is_some();
        let mut needed = self.kernel().body.needed_by(roots.iter().copied(), is_given);
        needed.retain(|value| !self.prepared.dependence[value.index()].meets(axes));
        self.evaluate_all(points, &needed);
    }

    /// Does `stores` at each of `points`. All loads come first, so that they overlap in time.
    pub fn store(&mut self, points: &[Point], stores: &[Store]) {
        let known = self.evaluate_all(points, &self.stored(stores));
        for store in stores {
            let (slot, operand) =
                (self.prepared.outputs[store.output], &self.kernel().outputs[store.output]);
            let value = self.unrounded(store);
            let places = self.places(&store.index, &[], points, &known);
            let mut values: Vec<_> = known.iter().map(|lane| lane[value.index()].clone()).collect();
            if let Some(op) = store.combine {
                let held = self.read_current(slot, operand, &places);
                for (value, held) in values.iter_mut().zip(held) {
                    *value =
                        self.bind(self.binary(op.binary(), Ty::of(operand.dtype), &held, value));
                }
            }
            self.store_elements(slot, operand, &places, &values);
            if self.kernel().form == Form::Serial {
                self.keep_unwritten(slot);
            }
        }
    }

    /// Computes what [`store`](Self::store) will write, so that its loads are not held up by a
    /// condition around it.
    pub fn precompute(&mut self, points: &[Point], stores: &[Store]) {
        self.evaluate_all(points, &self.stored(stores));
    }

    pub(super) fn evaluate_all(&mut self, points: &[Point], roots: &[Value]) -> Known {
        let body = &self.kernel().body;
        let mut known = vec![vec![String::new(); body.len()]; points.len()];
        let is_given = |value| points.first().is_some_and(|point| point.find(value).is_some());
        for value in body.needed_by(roots.iter().copied(), is_given) {
            self.pass.uses_f64 |= body.ty(value) == Ty::F64;
            let names = match &body[value] {
                _ if is_given(value) => {
                    points.iter().filter_map(|point| point.find(value).cloned()).collect()
                }
                Inst::Load { input, index, guard, .. } => {
                    let places = self.places(index, guard, points, &known);
                    self.load_elements(
                        self.prepared.inputs[*input],
                        &self.kernel().inputs[*input],
                        &places,
                    )
                }
                _ => (points.iter().zip(&known))
                    .map(|(point, known)| self.instruction(value, point, known))
                    .collect(),
            };
            known.iter_mut().zip(names).for_each(|(lane, name)| lane[value.index()] = name);
        }
        known
    }

    fn places(
        &mut self,
        index: &Index,
        guard: &[Bound],
        points: &[Point],
        known: &Known,
    ) -> Vec<Place> {
        let mut guard = guard.to_vec();
        // A position that had no valid choice is 0, which is then past the end.
        index.visit(&mut |part| {
            for (term, _) in part.terms() {
                if let Term::Value(_, limit) = term
                    && !(limit - 1).is_never_negative()
                {
                    guard.push(Bound { index: Index::ZERO, limit: limit.at_least(0) });
                }
            }
        });
        let place = |(point, known): (&Point, &Vec<String>)| {
            let (base, offset) = self.linear(index, point, known).split();
            Place { base, offset, guard: self.holds(&guard, point, known) }
        };
        points.iter().zip(known).map(place).collect()
    }

    fn instruction(&mut self, value: Value, point: &Point, known: &[String]) -> String {
        let body = &self.kernel().body;
        let name = |value: &Value| &known[value.index()];
        let expression = match &body[value] {
            Inst::Const(ty, bits) => self.constant(*ty, *bits),
            Inst::Index(index) => {
                let index = self.linear(index, point, known);
                format!("bitcast<i32>({})", self.sum(&index))
            }
            Inst::Holds(bound) => {
                return self.holds(std::slice::from_ref(bound), point, known).expect("one bound");
            }
            Inst::Position { value, limit, from_end, guard } => {
                let guard = self.holds(guard, point, known);
                let index = match body.ty(*value) {
                    Ty::I64 => self.call("i64", "saturated", &[name(value)]),
                    Ty::U32 => format!("i32(min({}, 0x7fffffffu))", name(value)),
                    _ => name(value).clone(),
                };
                return self.position(&index, limit, *from_end, guard);
            }
            &Inst::Unary(op, x) => self.guarded_unary(value, op, x, known),
            &Inst::Binary(op, a, b) => {
                if body.ty(a) == Ty::I64 && matches!(op, BinaryOp::Div | BinaryOp::Rem) {
                    self.count_trips(&i64::from(i64::BITS).into());
                }
                self.guarded_binary(value, op, [a, b], known)
            }
            Inst::Fma(a, b, c) => format!("fma({}, {}, {})", name(a), name(b), name(c)),
            Inst::Select(test, a, b) => format!("select({}, {}, {})", name(b), name(a), name(test)),
            &Inst::Convert(ty, x) if barriers::for_conversion(body, ty, x) => {
                let converted = self.convert(body.ty(x), ty, name(&x));
                self.behind_barrier(ty, &converted, self.prepared.barriers.number(value, 0))
            }
            Inst::Convert(ty, x) => self.convert(body.ty(*x), *ty, name(x)),
            Inst::Bitcast(ty, x) => self.of_words(*ty, &self.words(body.ty(*x), name(x))),
            Inst::Narrow(DType::F32 | DType::F64, x) => self.behind_barrier(
                body.ty(value),
                name(x),
                self.prepared.barriers.number(value, 0),
            ),
            Inst::Narrow(dtype, x) => self.narrow(*dtype, name(x)),
            inst => unreachable!("the schedule did not give the value of `{inst}`"),
        };
        let ty = body.ty(value);
        if ty.dtype().is_float() && self.prepared.caps.flaws.contains(&Flaw::Algebra) {
            let number = self.prepared.barriers.number(value, 0);
            return self.bind(self.behind_barrier(ty, &expression, number));
        }
        self.bind(expression)
    }

    /// The expression for `value`, which is `op` of `x`, with the barriers that it needs.
    fn guarded_unary(&self, value: Value, op: UnaryOp, x: Value, known: &[String]) -> String {
        let (body, name) = (&self.kernel().body, |value: Value| &known[value.index()]);
        let ty = body.ty(x);
        let operand = match barriers::as_scaled(body, x).filter(|_| op == UnaryOp::Exp) {
            Some([scaled, factor]) => format!("{} * {}", name(scaled), name(factor)),
            None if ty.dtype().is_float() && self.prepared.barriers.for_unary(body, op, x) => {
                self.behind_barrier(ty, name(x), self.prepared.barriers.number(value, 0))
            }
            None => name(x).clone(),
        };
        self.unary(op, ty, &operand)
    }

    /// Likewise for `op` of `operands`.
    fn guarded_binary(
        &self,
        value: Value,
        op: BinaryOp,
        operands: [Value; 2],
        known: &[String],
    ) -> String {
        let (body, names) = (&self.kernel().body, operands.map(|operand| &known[operand.index()]));
        let ty = body.ty(operands[0]);
        if !ty.dtype().is_float() {
            return self.binary(op, ty, names[0], names[1]);
        }
        let mut is_hidden = self.prepared.barriers.for_binary(body, op, operands);
        // Different loads may be of one element at this point.
        is_hidden[1] |= operands[0] != operands[1] && names[0] == names[1];
        let [x, y] = [0, 1].map(|side| match is_hidden[side] {
            true => {
                self.behind_barrier(ty, names[side], self.prepared.barriers.number(value, side))
            }
            false => names[side].clone(),
        });
        let [a, b] =
            operands.map(|operand| body.as_constant(operand).map(|scalar| scalar.to_f64()));
        match (op, ty, a, b) {
            _ if let Some(call) = self.call_safer(ty.dtype(), op, &[&x, &y]) => call,
            // Where the reciprocal underflows, so does this quotient.
            (BinaryOp::Div, Ty::F32, Some(-1.0..=1.0), _) => format!("{x} / {y}"),
            (BinaryOp::Max | BinaryOp::Min, Ty::F32, _, Some(bound)) if !bound.is_nan() => {
                format!("select({op}({x}, {y}), {x}, {})", self.unary(UnaryOp::IsNan, ty, &x))
            }
            _ => self.binary(op, ty, &x, &y),
        }
    }

    fn position(
        &mut self,
        index: &str,
        limit: &Dim,
        from_end: bool,
        guard: Option<String>,
    ) -> String {
        let limit = self.dim(&limit.at_least(0));
        let mut at = self.bind(format!("bitcast<u32>({index})"));
        if from_end {
            at = self.bind(format!("select({at}, {at} + {limit}, {at} > 0x7fffffffu)"));
        }
        let is_bad = format!("({at} >= {limit}) & {}", guard.as_deref().unwrap_or("true"));
        if let Some(output) = self.kernel().fault_output.filter(|_| self.bound(&is_bad).is_none()) {
            let (is_bad, slot) = (self.bind(is_bad), self.prepared.outputs[output]);
            let report = self.write(slot, &4.into(), "0u", &[format!("{limit} + 1u")]);
            emit!(self, "if {is_bad} {{ {report} }}");
            self.keep_unwritten(slot);
        }
        self.bind(format!("i32(select(0u, {at}, {at} < {limit}))"))
    }

    /// The values that `stores` read.
    pub fn stored(&self, stores: &[Store]) -> Vec<Value> {
        let read = |store: &Store| store.index.values().into_iter().chain([self.unrounded(store)]);
        stores.iter().flat_map(read).collect()
    }

    /// What `store` writes, before a rounding that the store itself does anyway.
    fn unrounded(&self, store: &Store) -> Value {
        match self.kernel().body[store.value] {
            Inst::Narrow(dtype, wide)
                if dtype == self.kernel().outputs[store.output].dtype
                    && store.combine.is_none() =>
            {
                wide
            }
            _ => store.value,
        }
    }
}
