//! What a rule works with: one value with its cotangent, and what is known of the values before it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use crate::{BinaryOp, Dim, Graph, NodeId, Op, ReduceOp, Shape, UnaryOp, Value};

/// Earlier values, each with what is to be added to its cotangent. A share may be larger than its
/// value, and is then summed over the axes along which that was broadcast.
pub(super) type Shares<'g> = Vec<(Value<'g>, Value<'g>)>;

/// Those of an op's results that have one, by position.
pub(super) type Cotangents<'g> = BTreeMap<usize, Value<'g>>;

/// Which values are targets, and which depend on one.
pub(super) struct Activity<'g> {
    graph: &'g Graph,
    targets: HashSet<NodeId>,
    /// From the first target to the first node that the sweep makes.
    given: Range<NodeId>,
    /// By node, from the first target on. It grows with the graph, since some rules compute values again.
    active: RefCell<Vec<bool>>,
}

impl<'g> Activity<'g> {
    pub fn new(graph: &'g Graph, targets: &[Value<'g>]) -> Self {
        let ids = || targets.iter().map(|target| target.id());
        let given = ids().min().unwrap_or(graph.next_id())..graph.next_id();
        Self { graph, targets: ids().collect(), given, active: RefCell::default() }
    }

    pub fn is_target(&self, value: Value<'g>) -> bool {
        self.targets.contains(&value.id())
    }

    pub fn is_active(&self, value: Value<'g>) -> bool {
        let (mut active, first) = (self.active.borrow_mut(), self.given.start.index());
        let holds = |active: &[bool], x: Value| {
            x.id().index().checked_sub(first).is_some_and(|at| active[at])
        };
        while first + active.len() <= value.id().index() {
            let next = self.graph.value(NodeId::at(first + active.len()));
            let depends = sources(next).into_iter().any(|source| holds(&active, source));
            active.push(self.is_target(next) || (depends && next.dtype().is_float()));
        }
        holds(&active, value)
    }

    /// Whether the cotangent of `value` bears on an earlier target.
    pub fn passes_on(&self, value: Value<'g>) -> bool {
        sources(value).into_iter().any(|source| self.is_active(source))
    }

    /// Whether a rule of this sweep made `value`.
    pub fn has_made(&self, value: Value<'g>) -> bool {
        value.id() >= self.given.end
    }
}

/// The values that the cotangent of `value` may pass to.
fn sources(value: Value) -> Vec<Value> {
    match value.definition() {
        (Op::WithGradient, operands) => operands.into_iter().skip(2).step_by(2).collect(),
        (Op::Output(_), operands) => operands[0].operands(),
        (_, operands) => operands,
    }
}

/// One step of the sweep.
#[derive(Clone, Copy)]
pub(super) struct Step<'a, 'g> {
    pub activity: &'a Activity<'g>,
    pub y: Value<'g>,
    /// The cotangent of `y`, which has its type.
    pub dy: Value<'g>,
}

impl<'g> Step<'_, 'g> {
    /// The share that `share` gives for each active operand, by its position.
    pub fn each(&self, mut share: impl FnMut(usize) -> Option<Value<'g>>) -> Shares<'g> {
        let operands = self.y.operands().into_iter().enumerate();
        let active = operands.filter(|&(_, operand)| self.activity.is_active(operand));
        active.filter_map(|(position, operand)| Some((operand, share(position)?))).collect()
    }

    /// The op and operands of `value`, unless it is a target, which a layer's rule may not skip.
    pub fn inside(&self, value: Value<'g>) -> Option<(Op, Vec<Value<'g>>)> {
        (value == self.y || !self.activity.is_target(value)).then(|| value.definition())
    }

    /// `root` with `new` in place of `old`, unless a copy on the way would take a target's share.
    pub fn recomputed(&self, root: Value<'g>, old: Value<'g>, new: Value<'g>) -> Option<Value<'g>> {
        let (copy, copied) = replay(root, &[(old, new)]);
        copied.into_iter().all(|value| self.inside(value).is_some()).then_some(copy)
    }

    /// The operands of `value`, if it is `op` of that many.
    pub fn operands<const N: usize>(&self, value: Value<'g>, op: &Op) -> Option<[Value<'g>; N]> {
        self.inside(value).filter(|(own, _)| own == op)?.1.try_into().ok()
    }

    pub fn unary(&self, value: Value<'g>, op: UnaryOp) -> Option<Value<'g>> {
        self.operands(value, &Op::Unary(op)).map(|[x]| x)
    }

    pub fn binary(&self, value: Value<'g>, op: BinaryOp) -> Option<[Value<'g>; 2]> {
        self.operands(value, &Op::Binary(op))
    }

    /// What `value` is a reduction of, and along which axes.
    pub fn reduced(&self, value: Value<'g>, by: ReduceOp) -> Option<(Value<'g>, Vec<isize>)> {
        match self.inside(value)? {
            (Op::Reduce { op, axes }, operands) if op == by => Some((operands[0], signed(&axes))),
            _ => None,
        }
    }

    /// Whether `value` is the constant scalar `number`, and no target.
    pub fn is_number(&self, value: Value<'g>, number: f64) -> bool {
        self::number(value) == Some(number) && value.rank() == 0 && !self.activity.is_active(value)
    }
}

/// The element of `value`, if it is a constant with just one.
pub(super) fn number(value: Value) -> Option<f64> {
    match value.definition().0 {
        Op::Constant(tensor) if tensor.len() == 1 => Some(tensor.get(0).to_f64()),
        _ => None,
    }
}

pub(super) fn no_rule(y: Value) -> String {
    format!("{} has no gradient; give it one by `with_gradient`", y.described())
}

pub(super) fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

pub(super) fn zeros_like(value: Value) -> Value {
    value.scalar_like(0).broadcast(value.shape())
}

/// `x` as a value of its own, which has a gradient apart from that of the other uses of `x`.
pub(super) fn alias(x: Value) -> Value {
    x.graph().apply(Op::Reshape(x.shape()), &[x])
}

/// `share`, summed over the axes along which `shape` broadcasts to it.
pub(super) fn sum_to<'g>(share: Value<'g>, shape: &Shape) -> Value<'g> {
    let own = share.shape();
    let kept = shape.iter().rev().chain(std::iter::repeat(&Dim::ONE));
    let axes = own.iter().enumerate().rev().zip(kept).filter(|((_, size), kept)| size != kept);
    let axes: Vec<_> = axes.map(|((axis, _), _)| axis as isize).collect();
    if axes.is_empty() { share } else { share.reduce(ReduceOp::Sum, &axes) }.reshape(shape.clone())
}

/// Where `after` is NaN and `before` is not.
///
/// Rules find zeros and infinities by the NaN that they make. A comparison would have all that leads
/// up to it rounded exactly, which is slower.
pub(super) fn became_nan<'g>(before: Value<'g>, after: Value<'g>) -> Value<'g> {
    after.is_nan() & !before.is_nan()
}

/// `root` computed again, with the second of each pair in place of the first. With it come the values
/// that were copied.
pub(super) fn replay<'g>(
    root: Value<'g>,
    pairs: &[(Value<'g>, Value<'g>)],
) -> (Value<'g>, Vec<Value<'g>>) {
    let (graph, mut moved) = (root.graph(), HashMap::<_, _>::from_iter(pairs.iter().copied()));
    let earliest = pairs.iter().map(|(old, _)| old.id()).min();
    let (mut cone, mut pending) = (BTreeSet::new(), vec![root]);
    while let Some(value) = pending.pop() {
        if earliest.is_some_and(|earliest| value.id() > earliest)
            && !moved.contains_key(&value)
            && cone.insert(value.id())
        {
            pending.extend(value.operands());
        }
    }
    let mut copied = Vec::new();
    for value in cone.into_iter().map(|id| graph.value(id)) {
        let (op, operands) = value.definition();
        let new: Vec<_> = operands.iter().map(|old| *moved.get(old).unwrap_or(old)).collect();
        // The operand of a later result stands for the op, and not for its first result.
        let is_of_given =
            matches!(op, Op::Output(_)) && pairs.iter().any(|pair| pair.0 == operands[0]);
        if new != operands && !is_of_given {
            moved.insert(value, graph.apply(op, &new));
            copied.push(value);
        }
    }
    (*moved.get(&root).unwrap_or(&root), copied)
}
