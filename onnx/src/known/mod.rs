//! What is *known* of a value while its model is imported: elements that follow from constants and
//! from the sizes of other values. A size, an axis or a condition that is not known is left to the run.

mod computed;
mod draws;
mod sequence;
mod sizes;
mod stretching;
mod symbolic;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use pleach_graph::{Dim, Graph, NodeId, Op, OpClass, Scalar, Sizes, Tensor, Value, reference};

pub use self::computed::Element;
use self::computed::{Computed, Numbers};
use self::draws::Draws;
pub use self::sequence::{Join, MAX_LISTED, Sequence};
pub use self::sizes::{
    Assuming, Assumptions, Findings, Reasoner, Resort, comes_after, comes_from_data,
};

use crate::narrow::Marks;

/// The most elements of a value that is worked out unasked. Shape arithmetic stays far below it.
const MAX_SMALL_ELEMENTS: i64 = 64;

/// The most elements that one import works out, which bounds its time and memory.
const MAX_WORK: i64 = 1 << 25;

pub struct Known<'g> {
    pub sizes: Reasoner<'g>,
    pub marks: Marks,
    pub draws: Draws<'g>,
    graph: &'g Graph,
    sources: RefCell<HashMap<NodeId, Sources>>,
    elements: RefCell<HashMap<NodeId, Result<Elements, String>>>,
    work: Cell<i64>,
    /// The inputs that the caller has offered as constants.
    offered: HashSet<String>,
    numbers: RefCell<Numbers>,
    computed: RefCell<Computed<'g>>,
    sequences: RefCell<HashMap<NodeId, Sequence<'g>>>,
    /// By the name of an output: the input of which it is the next value.
    pub pasts: RefCell<HashMap<String, Value<'g>>>,
    /// The sizes from data that may be 1 where they are broadcast.
    stretchy: RefCell<HashSet<Arc<str>>>,
    /// How many loops it is in.
    loops: Cell<usize>,
}

/// What a value is computed from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sources {
    SmallValues,
    LargeValues,
    /// Or from control flow.
    Inputs,
}

#[derive(Clone)]
enum Elements {
    Numbers(Tensor),
    /// In row-major order. At least one is not a number.
    Dims(Vec<Dim>),
}

impl Elements {
    fn dims(&self) -> Result<Vec<Dim>, String> {
        let whole = |element: Scalar| {
            let number = element.to_i64();
            require!(number as f64 == element.to_f64(), "{element} is not a whole number");
            Ok(number.into())
        };
        match self {
            Self::Numbers(tensor) => tensor.scalars().map(whole).collect(),
            Self::Dims(dims) => Ok(dims.clone()),
        }
    }
}

impl<'g> Known<'g> {
    pub fn new(graph: &'g Graph, assumptions: &Assumptions, offered: HashSet<String>) -> Self {
        Self {
            sizes: Reasoner::new(graph, assumptions.clone()),
            marks: Marks::default(),
            draws: Draws::default(),
            graph,
            sources: RefCell::default(),
            elements: RefCell::default(),
            work: Cell::new(0),
            offered,
            numbers: RefCell::default(),
            computed: RefCell::default(),
            sequences: RefCell::default(),
            pasts: RefCell::default(),
            stretchy: RefCell::default(),
            loops: Cell::new(0),
        }
    }

    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    pub fn findings(self) -> Findings {
        let mut findings = self.sizes.findings.into_inner();
        // What is left of a bound where every name is 0 tells how much it demands.
        findings.assumed_bounds.sort_by_key(|bound| bound.evaluate_with(&mut |_| Some(0)));
        findings
    }

    pub fn tensor(&self, value: Value<'g>) -> Result<Tensor, String> {
        match self.demand(value)? {
            Elements::Numbers(tensor) => Ok(tensor),
            Elements::Dims(dims) => Err(needs_sizes(&dims)),
        }
    }

    /// The elements of `value`, which must follow from constants and named dimensions.
    pub fn fixed(&self, value: Value<'g>) -> Result<Vec<Dim>, String> {
        self.demand(value)?.dims()
    }

    /// Like [`fixed`](Self::fixed), or `None` if they are left to the run.
    pub fn if_fixed(&self, value: Value<'g>) -> Result<Option<Vec<Dim>>, String> {
        self.unless_left_to_run(value, Self::fixed)
    }

    /// Like [`tensor`](Self::tensor), or `None` if it is left to the run.
    pub fn if_constant(&self, value: Value<'g>) -> Result<Option<Tensor>, String> {
        self.unless_left_to_run(value, Self::tensor)
    }

    fn unless_left_to_run<T>(
        &self,
        value: Value<'g>,
        find: fn(&Self, Value<'g>) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        match (self.sources(value), self.sizes.resort()) {
            (_, Resort::Freeze) => find(self, value).map(Some),
            (Sources::Inputs, _) if !self.is_offered(value) => Ok(None),
            (Sources::SmallValues | Sources::LargeValues, Resort::ComputeAll) => {
                Ok(find(self, value).ok())
            }
            _ => find(self, value).map(Some),
        }
    }

    /// Whether `value` follows from inputs that are offered as constants, by small values alone.
    fn is_offered(&self, value: Value<'g>) -> bool {
        let (mut seen, mut pending) = (HashSet::new(), vec![value]);
        while let Some(value) = pending.pop() {
            match value.definition() {
                _ if self.sources(value) != Sources::Inputs => {}
                (Op::Input { name, .. }, _) if !self.offered.contains(&*name) => return false,
                (op, _) if op.class() == OpClass::Control || !is_small(value) => return false,
                (_, operands) => pending.extend(operands.iter().filter(|x| seen.insert(x.id()))),
            }
        }
        true
    }

    /// `value`, with its sizes in the terms that the equations here prefer.
    pub fn resolved(&self, value: Value<'g>) -> Value<'g> {
        value.shape().iter().enumerate().fold(value, |value, (axis, size)| {
            let preferred = self.sizes.resolved(size);
            if preferred == *size { value } else { value.slice(axis as isize, 0, preferred) }
        })
    }

    /// Calls `translate` for a body, whose values and checks are unknown outside it.
    pub fn in_body<T>(&self, translate: impl FnOnce() -> T) -> T {
        let around = self.computed.borrow().clone();
        let outcome = self.sizes.in_body(translate);
        self.computed.replace(around);
        // What was worked out there may rest on what is assumed there.
        self.elements.borrow_mut().retain(|_, known| matches!(known, Ok(Elements::Numbers(_))));
        outcome
    }

    pub fn in_loop<T>(&self, translate: impl FnOnce() -> T) -> T {
        let around = self.loops.replace(self.loops.get() + 1);
        let outcome = self.in_body(translate);
        self.loops.set(around);
        outcome
    }

    pub fn is_in_loop(&self) -> bool {
        self.loops.get() > 0
    }

    /// The element of `value`, if it has just one and that is known at little cost.
    pub fn single(&self, value: Value<'g>) -> Option<Dim> {
        let [only] = self.if_small(value)?.dims().ok()?.try_into().ok()?;
        Some(only)
    }

    /// `value`, or its elements in place of the shape arithmetic that led to them.
    pub fn folded(&self, value: Value<'g>) -> Value<'g> {
        if value.dtype().is_float()
            || matches!(value.definition().0, Op::Constant(_) | Op::Size(_))
            || self.marks.kind(value).is_some()
        {
            return value;
        }
        match self.if_small(value) {
            Some(Elements::Numbers(tensor)) => self.graph.constant(tensor),
            Some(Elements::Dims(dims)) if dims.len() == 1 => {
                self.graph.size(&dims[0]).cast(value.dtype()).reshape(value.shape())
            }
            _ => value,
        }
    }

    /// `value` as a constant if it can be worked out, so that no device has to.
    pub fn precomputed(&self, value: Value<'g>) -> Value<'g> {
        match (self.sources(value) != Sources::Inputs).then(|| self.evaluate(value)) {
            Some(Ok(Elements::Numbers(tensor))) => self.graph.constant(tensor),
            _ => value,
        }
    }

    fn if_small(&self, value: Value<'g>) -> Option<Elements> {
        (self.sources(value) == Sources::SmallValues).then(|| self.evaluate(value).ok())?
    }

    fn demand(&self, value: Value<'g>) -> Result<Elements, String> {
        if self.sources(value) != Sources::Inputs {
            return self.evaluate(value);
        }
        let (mut seen, mut pending, mut inputs) = (HashSet::new(), vec![value], Vec::new());
        while let Some(value) = pending.pop() {
            match value.definition() {
                (Op::Input { name, .. }, _) if !name.starts_with("parameter#") => inputs.push(name),
                (op, _) if matches!(op, Op::Input { .. }) || op.class() == OpClass::Control => {
                    return Err("it needs a value that a loop or a branch computes".into());
                }
                (_, operands) => pending.extend(operands.iter().filter(|x| seen.insert(x.id()))),
            }
        }
        let problem = format!("it needs the values of the inputs {inputs:?}, which were not given");
        self.sizes.findings.borrow_mut().wanted_inputs.extend(inputs);
        Err(problem)
    }

    fn sources(&self, value: Value<'g>) -> Sources {
        fill(&mut self.sources.borrow_mut(), value, |value, op, operands| {
            let own = match op {
                Op::Input { .. } | Op::If(_) | Op::Loop(_) => Sources::Inputs,
                Op::Opaque { .. } => Sources::LargeValues,
                _ if is_small(value) => Sources::SmallValues,
                _ => Sources::LargeValues,
            };
            operands.into_iter().fold(own, Sources::max)
        })
    }

    fn evaluate(&self, value: Value<'g>) -> Result<Elements, String> {
        fill(&mut self.elements.borrow_mut(), value, |value, op, operands| {
            self.apply(value, op, &operands.into_iter().collect::<Result<Vec<_>, _>>()?)
        })
    }

    fn apply(&self, value: Value<'g>, op: &Op, operands: &[Elements]) -> Result<Elements, String> {
        let ty = value.ty();
        let shape = ty.shape.evaluate(&Sizes::default()).ok_or_else(|| needs_sizes(&ty.shape))?;
        if let Op::Constant(tensor) = op {
            return Ok(Elements::Numbers(tensor.clone()));
        }
        self.work.set(self.work.get().saturating_add(shape.iter().product::<usize>() as i64));
        require!(
            self.work.get() <= MAX_WORK,
            "its shapes depend on more than {MAX_WORK} computed elements, which is too large"
        );
        let mut named = Vec::new();
        op.map_dims(&mut |dim| {
            named.extend(dim.known().is_none().then(|| dim.clone()));
            dim.clone()
        });
        let mut tensors = Vec::new();
        for operand in operands {
            match operand {
                Elements::Numbers(tensor) => tensors.push(tensor.clone()),
                Elements::Dims(dims) => named.extend_from_slice(dims),
            }
        }
        if named.is_empty() {
            let tensor = reference::evaluate_op(op, &tensors, &ty);
            return tensor.map(Elements::Numbers).map_err(|error| error.to_string());
        }
        let dims = symbolic::apply(&self.sizes, value, operands).ok_or(needs_sizes(&named))?;
        Ok(match dims.iter().map(Dim::known).collect::<Option<Vec<_>>>() {
            Some(numbers) => {
                Elements::Numbers(Tensor::from_scalars(ty.dtype, &shape, |position| {
                    Scalar::Int(numbers[position])
                }))
            }
            None => Elements::Dims(dims),
        })
    }
}

fn is_small(value: Value) -> bool {
    value.shape().elements().known().is_some_and(|count| count <= MAX_SMALL_ELEMENTS)
}

/// `dim`, where only a number will do.
pub fn number(dim: &Dim) -> Result<i64, String> {
    dim.known().ok_or_else(|| needs_sizes(std::slice::from_ref(dim)))
}

/// The problem with `dims`, where only numbers will do.
fn needs_sizes(dims: &[Dim]) -> String {
    let mut names: Vec<_> = dims.iter().flat_map(Dim::names).collect();
    names.sort();
    names.dedup();
    format!("it needs the sizes of the dimensions {names:?}, which were not given")
}

/// The entry of `root` in `table`, where `rule` gives a value's entry from those of its operands.
fn fill<'g, T: Clone>(
    table: &mut HashMap<NodeId, T>,
    root: Value<'g>,
    mut rule: impl FnMut(Value<'g>, &Op, Vec<T>) -> T,
) -> T {
    let mut pending = vec![root];
    while let Some(&value) = pending.last() {
        if table.contains_key(&value.id()) {
            pending.pop();
            continue;
        }
        let (op, operands) = value.definition();
        match operands.iter().map(|operand| table.get(&operand.id()).cloned()).collect() {
            Some(entries) => _ = table.insert(value.id(), rule(value, &op, entries)),
            None => pending.extend(operands),
        }
    }
    table[&root.id()].clone()
}
