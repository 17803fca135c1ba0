//! Sizes that only a run can compute. Each becomes a named dimension.
//!
//! Shapes agree only where their names do, so one size must get one name however often a model
//! computes it. Values that are computed alike share a *number*, and an element that is not known is
//! an *unknown* named after its value's number. Sums and products of unknowns then compare as
//! dimensions do.

use std::collections::HashMap;

use pleach_graph::{BinaryOp, DType, Dim, NodeId, Op, OpClass, UnaryOp, Value};

use super::{Elements, Known, MAX_SMALL_ELEMENTS, fill, is_small, symbolic};

/// What the name of an unknown starts with. No dimension's does, since it would be read as unnamed.
const UNKNOWN: char = '?';

/// How far back the elements of a value are traced. Shape arithmetic takes a few steps.
const MAX_DEPTH: usize = 12;

/// The numbers of values.
#[derive(Default)]
pub struct Numbers {
    by_node: HashMap<NodeId, usize>,
    by_definition: HashMap<(Op, Vec<usize>), usize>,
    traced: HashMap<NodeId, Vec<Dim>>,
}

/// What has been computed in one graph or body, for those within it too.
#[derive(Clone, Default)]
pub struct Computed<'g> {
    /// The dimension that each expression over unknowns has become.
    dims: HashMap<Dim, Dim>,
    /// By operator and the numbers of its operands.
    results: HashMap<(&'static str, Vec<usize>), Value<'g>>,
}

/// One element of a list of integers.
#[derive(Clone)]
pub struct Element<'g> {
    /// An `i64` scalar.
    pub value: Value<'g>,
    /// What it is, in terms of dimensions and unknowns.
    terms: Dim,
}

impl Element<'_> {
    /// It, if it follows from dimensions.
    pub fn dim(&self) -> Option<Dim> {
        is_known(&self.terms).then(|| self.terms.clone())
    }

    /// By how much `other` is greater, if that follows from dimensions.
    pub fn distance_to(&self, other: &Self) -> Option<Dim> {
        Some(&other.terms - &self.terms).filter(is_known)
    }
}

fn is_known(terms: &Dim) -> bool {
    terms.names().iter().all(|name| !name.starts_with(UNKNOWN))
}

impl<'g> Known<'g> {
    /// The elements of the short list `value`.
    pub fn elements(&self, value: Value<'g>) -> Result<Vec<Element<'g>>, String> {
        let terms = match self.if_fixed(value)? {
            Some(dims) => dims,
            None if is_small(value) => self.traced(value, MAX_DEPTH),
            None => return Err(format!("a list of sizes is needed, not {}", value.ty())),
        };
        let list = value.cast(DType::I64).reshape([terms.len()]);
        let element = |(position, terms): (usize, Dim)| {
            let named = self.computed.borrow().dims.get(&terms).cloned();
            let terms = self.sizes.resolved(&named.unwrap_or(terms));
            let value = match is_known(&terms) {
                true => self.graph.size(&terms),
                false => list.slice(0, position, 1).squeeze(0),
            };
            Element { value, terms }
        };
        Ok(terms.into_iter().enumerate().map(element).collect())
    }

    /// The elements of `value` as sizes. Those that only a run knows fail it if they are negative.
    pub fn dims(&self, value: Value<'g>) -> Result<Vec<Dim>, String> {
        if let Some(dims) = self.if_fixed(value)? {
            return Ok(dims.iter().map(|dim| self.sizes.resolved(dim)).collect());
        }
        Ok(self.elements(value)?.iter().map(|element| self.named(element)).collect())
    }

    /// The size that the `i64` scalar `value` is.
    pub fn dim(&self, value: Value<'g>) -> Dim {
        self.named(&Element { value, terms: self.traced(value, MAX_DEPTH).remove(0) })
    }

    /// Like [`dims`](Self::dims), where an element may be negative.
    pub fn signed_dims(&self, value: Value<'g>) -> Result<Vec<Dim>, String> {
        let parts = |x: Value<'g>| self.dim(x.maximum(0)) - self.dim((-x).maximum(0));
        let signed = |element: &Element<'g>| element.dim().unwrap_or_else(|| parts(element.value));
        Ok(self.elements(value)?.iter().map(signed).collect())
    }

    fn named(&self, element: &Element<'g>) -> Dim {
        let dim = element.dim().unwrap_or_else(|| {
            let dims = &mut self.computed.borrow_mut().dims;
            dims.entry(element.terms.clone()).or_insert_with(|| element.value.to_dim()).clone()
        });
        self.sizes.resolved(&dim)
    }

    /// What `make` gives, or gave when the `operator` last had operands like these.
    pub fn once(
        &self,
        operator: &'static str,
        operands: &[Value<'g>],
        make: impl FnOnce() -> Value<'g>,
    ) -> Value<'g> {
        let key = (operator, operands.iter().map(|&operand| self.number(operand)).collect());
        let earlier = self.computed.borrow().results.get(&key).copied();
        let result = earlier.unwrap_or_else(make);
        self.computed.borrow_mut().results.insert(key, result);
        result
    }

    /// The elements of the short list `value`, in terms of dimensions and unknowns.
    fn traced(&self, value: Value<'g>, depth: usize) -> Vec<Dim> {
        if let Some(dims) = self.if_small(value).and_then(|elements| elements.dims().ok()) {
            return dims;
        }
        if let Some(terms) = self.numbers.borrow().traced.get(&value.id()) {
            return terms.clone();
        }
        let (op, operands) = value.definition();
        let is_list = |x: &Value| matches!(x.dtype(), DType::I64 | DType::I32) && is_small(*x);
        let is_polynomial = matches!(op.class(), OpClass::View | OpClass::Gather)
            || matches!(op, Op::Cast(_) | Op::Unary(UnaryOp::Neg))
            || matches!(op, Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul));
        let is_traced = depth > 0 && is_polynomial && operands.iter().chain([&value]).all(is_list);
        let of = |&operand: &Value<'g>| {
            self.if_small(operand)
                .unwrap_or_else(|| Elements::Dims(self.traced(operand, depth - 1)))
        };
        let lists = is_traced.then(|| Vec::from_iter(operands.iter().map(of)));
        let terms = lists.and_then(|lists| symbolic::apply(&self.sizes, value, &lists));
        let terms = terms.unwrap_or_else(|| {
            let (number, count) = (self.number(value), value.shape().elements().known());
            let unknown = |position| Dim::named(&format!("{UNKNOWN}{number}.{position}"));
            (0..count.unwrap_or(1)).map(unknown).collect()
        });
        self.numbers.borrow_mut().traced.insert(value.id(), terms.clone());
        terms
    }

    fn number(&self, value: Value<'g>) -> usize {
        let Numbers { by_node, by_definition, .. } = &mut *self.numbers.borrow_mut();
        fill(by_node, value, |value, op, operands| match op {
            // These are costly to compare, and a model seldom repeats them.
            Op::Constant(tensor) if tensor.len() > MAX_SMALL_ELEMENTS as usize => {
                value.id().index()
            }
            _ if op.class() == OpClass::Control => value.id().index(),
            _ => *by_definition.entry((op.clone(), operands)).or_insert(value.id().index()),
        })
    }
}
