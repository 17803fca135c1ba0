//! Lowering: one region to one kernel.
//!
//! The region's *anchor* (its attention, matmul, serial op or reduction, if it has one) sets the
//! kernel's axes. Each output is then evaluated at a symbolic position over those axes, and each
//! node passes the position on to its operands, changed as its views require.

mod element;
mod scalar;
mod unsigned;

use pleach_graph::{DType, Dag, Dim, NodeId, Op, OpClass, Rounding, Scalar, Table};
use pleach_kernel::{
    Axis, Body, Bound, Extent, Form, Index, Inst, Kernel, Operand, ProductTypes, Role, Store, Ty,
    Value,
};
use rustc_hash::FxHashMap;

use self::element::{Level, Place};
use crate::composites::{Attention, Attentions};
use crate::spread::{Spread, is_short_reduction};
use crate::subgraph::beneath_reshapes;

/// A kernel, and how its operands relate to the region that it came from. Its outputs are the
/// region's, in order, and then the fault output if it has one.
#[derive(Clone, Debug)]
pub struct Lowered {
    /// The kernel.
    pub kernel: Kernel,
    /// For each input of the kernel, the region's input or constant.
    pub sources: Vec<NodeId>,
    /// The input or constant that the output must be a copy of before the kernel runs.
    pub starts_as: Option<NodeId>,
}

/// A region is not one kernel.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{op} cannot be computed in this kernel: {problem}")]
pub struct LowerError {
    op: &'static str,
    problem: &'static str,
}

/// The kernel that computes all the outputs of `region`.
pub fn lower(region: &Dag) -> Result<Lowered, LowerError> {
    let mut lowering = Lowering::new(region);
    let last =
        |is: &dyn Fn(NodeId) -> bool| region.nodes().rev().map(|(id, _)| id).find(|&id| is(id));
    let has_class = |class| move |id: NodeId| region[id].op.class() == class;
    if let Some(serial) = last(&has_class(OpClass::Serial)) {
        return lowering.serial(serial);
    }
    let form = if let Some(product) = last(&has_class(OpClass::Contraction)) {
        match Attentions::new(region).around(product) {
            Some(attention) => lowering.attention(product, &attention)?,
            None => lowering.contraction(product)?,
        }
    } else {
        lowering.map_reduce()
    };
    let filled =
        region.results().enumerate().filter(|&(_, id)| region[id].ty.shape.elements() != Dim::ZERO);
    let stores = filled.map(|(output, id)| lowering.store(output, id));
    let stores = stores.collect::<Result<_, _>>()?;
    Ok(lowering.finish(form, stores, None))
}

struct Lowering<'a> {
    dag: &'a Dag,
    roundings: Table<Rounding>,
    axes: Vec<Extent>,
    body: Body,
    sources: Vec<NodeId>,
    /// The row-major position and the number of elements at each level that the kernel has.
    levels: FxHashMap<Level, (Index, Dim)>,
    /// How the full level relates to the row level.
    spread: Option<Spread>,
    values: FxHashMap<(NodeId, Place), Value>,
}

impl<'a> Lowering<'a> {
    fn new(dag: &'a Dag) -> Self {
        Self {
            dag,
            roundings: dag.roundings(),
            axes: Vec::new(),
            body: Body::default(),
            sources: Vec::new(),
            levels: FxHashMap::default(),
            spread: None,
            values: FxHashMap::default(),
        }
    }

    /// `value`, which `id` computes, as its readers may have it.
    fn narrow(&mut self, id: NodeId, value: Value) -> Value {
        scalar::narrow(&mut self.body, self.dag[id].ty.dtype, self.roundings[id], value)
    }

    /// A new axis, as a coordinate.
    fn axis(&mut self, size: &Dim, role: Role) -> Index {
        if *size == Dim::ONE {
            return Index::ZERO;
        }
        self.axes.push(Extent { size: size.clone(), role });
        Axis(self.axes.len() - 1).into()
    }

    /// Gives `shape` new axes, as the kernel's full level.
    fn span(&mut self, shape: &[Dim], role: impl Fn(usize) -> Role) -> Vec<Index> {
        let at: Vec<_> =
            shape.iter().enumerate().map(|(i, size)| self.axis(size, role(i))).collect();
        self.define(Level::Full, &at, shape);
        at
    }

    fn define(&mut self, level: Level, at: &[Index], shape: &[Dim]) {
        self.levels.insert(level, (Index::flatten(at, shape), shape.iter().product()));
    }

    fn map_reduce(&mut self) -> Form {
        let dag = self.dag;
        match self.anchor_reduction().map(|id| (id, &dag[id].op)) {
            Some((id, Op::Reduce { axes, .. })) => {
                let role = |i| if axes.contains(&i) { Role::Reduced } else { Role::Parallel };
                let mut at = self.span(&dag[dag[id].args[0]].ty.shape, role);
                axes.iter().for_each(|&axis| at[axis] = Index::ZERO);
                self.define(Level::Row, &at, &dag[id].ty.shape);
                self.spread = Some(Spread::of_reduction(dag, id));
            }
            _ => {
                let first = dag.results().next().expect("a region has an output");
                self.span(&dag[first].ty.shape, |_| Role::Parallel);
            }
        }
        Form::MapReduce
    }

    /// A long reduction; or else a short one whose result is spread back over an output.
    fn anchor_reduction(&self) -> Option<NodeId> {
        let dag = self.dag;
        let elements = |id: NodeId| dag[id].ty.shape.elements();
        let reductions = || {
            dag.nodes()
                .rev()
                .filter(|(_, node)| node.op.class() == OpClass::Reduce)
                .map(|(id, _)| id)
        };
        reductions().find(|&id| !is_short_reduction(dag, id)).or_else(|| {
            reductions().find(|&id| {
                let (full, row) = (elements(dag[id].args[0]), elements(id));
                full != row
                    && dag.results().any(|output| elements(output) == full)
                    && dag.results().all(|output| [&full, &row].contains(&&elements(output)))
            })
        })
    }

    fn product_axes(&mut self, id: NodeId) -> Vec<Index> {
        let (shape, roles) = (&self.dag[id].ty.shape, [Role::Batch, Role::Row, Role::Column]);
        self.span(shape, |axis| roles[(axis + 3).saturating_sub(shape.len())])
    }

    fn contraction(&mut self, id: NodeId) -> Result<Form, LowerError> {
        let types = ProductTypes::of(self.dag[id].ty.dtype);
        let at = self.product_axes(id);
        let depth = self.axis(self.depth(id), Role::Depth);
        let (left, right) = (self.left(id, &at, &depth)?, self.right(id, &at, &depth)?);
        self.bind(id, Level::Full, Inst::Product(types.accumulator));
        Ok(Form::Contraction { left, right, types })
    }

    fn attention(&mut self, last: NodeId, attention: &Attention) -> Result<Form, LowerError> {
        let (dag, first) = (self.dag, attention.product);
        let mut at = self.product_axes(last);
        let keys = self.axis(self.depth(last), Role::Key);
        let value = self.right(last, &at, &keys)?;

        *at.last_mut().expect("a matrix") = keys;
        self.define(Level::Scores, &at, &dag[dag[last].args[0]].ty.shape);
        let at = self.coordinates(&Place::flat(Level::Scores), first);
        let depth = self.axis(self.depth(first), Role::Depth);
        let (query, key) = (self.left(first, &at, &depth)?, self.right(first, &at, &depth)?);

        // Each score is computed once, so to meet its maximum only its last step must be rounded.
        for &id in &attention.interior {
            if self.roundings[id] == Rounding::Repeatable {
                self.roundings[id] = Rounding::Free;
            }
        }
        self.bind(first, Level::Scores, Inst::Product(Ty::F32));
        let (mut result, keys) = (Inst::Attended, self.depth(last));
        // With no keys the kernel gives 0, but a division after the product gives 0 / 0.
        if attention.result != last && keys.known().is_none_or(|count| count == 0) {
            let has_keys = Inst::Holds(Bound { index: Index::ZERO, limit: keys.clone() });
            let [has_keys, attended] = [has_keys, result].map(|inst| self.body.push(inst));
            let nan = self.body.constant(Ty::F32, Scalar::Float(f64::NAN));
            result = Inst::Select(has_keys, attended, nan);
        }
        self.bind(attention.result, Level::Full, result);
        let score = self.element(attention.scores, Place::flat(Level::Scores))?;
        let score = scalar::narrow(&mut self.body, DType::F32, Rounding::Repeatable, score);
        let dtypes = [first, last].map(|id| dag[id].ty.dtype);
        let precision = if dtypes[0] == dtypes[1] { dtypes[0] } else { DType::F32 };
        Ok(Form::Attention { query, key, score, value, precision, safe: attention.safe })
    }

    fn depth(&self, product: NodeId) -> &'a Dim {
        self.dag[self.dag[product].args[0]].ty.shape.last().expect("a matrix")
    }

    fn left(&mut self, product: NodeId, at: &[Index], depth: &Index) -> Result<Value, LowerError> {
        self.factor(self.dag[product].args[0], at, at.len() - 1, depth)
    }

    fn right(&mut self, product: NodeId, at: &[Index], depth: &Index) -> Result<Value, LowerError> {
        self.factor(self.dag[product].args[1], at, at.len() - 2, depth)
    }

    /// A matmul's operand at the product's coordinates, with `depth` in place of one of them.
    fn factor(
        &mut self,
        operand: NodeId,
        at: &[Index],
        replaced: usize,
        depth: &Index,
    ) -> Result<Value, LowerError> {
        let mut at = at.to_vec();
        at[replaced] = depth.clone();
        self.element(operand, Place::broadcast(&at, &self.dag[operand].ty.shape))
    }

    fn bind(&mut self, id: NodeId, level: Level, inst: Inst) {
        let value = self.body.push(inst);
        let value = self.narrow(id, value);
        self.values.insert((id, Place::flat(level)), value);
    }

    fn serial(mut self, id: NodeId) -> Result<Lowered, LowerError> {
        let (dag, node) = (self.dag, &self.dag[id]);
        if !dag.results().map(|output| beneath_reshapes(dag, output)).eq([id]) {
            return Err(self.error(id, "it must be the only output"));
        }
        let full = || Place::flat(Level::Full);
        let in_order = |serial| move |i| if i == serial { Role::Serial } else { Role::Parallel };
        let (at, value, combine) = match node.op {
            Op::Order { ref count } => return self.sort(node.args[0], count),
            Op::Dft => return self.fourier(node.args[0]),
            Op::Scan { op, axis } => {
                let at = self.span(&node.ty.shape, in_order(axis));
                let element = self.element(node.args[0], full())?;
                let running = |element| Inst::Running(op, element);
                (at, unsigned::combined(&mut self.body, op, node.ty.dtype, element, running), None)
            }
            Op::Scatter { combine } => {
                let mut at = self.span(&dag[node.args[2]].ty.shape, in_order(0));
                let index = self.element(node.args[1], Place::at(at[..1].to_vec()))?;
                at[0] = self.position(index, &node.ty.shape[0], true, &[]).1;
                (at, self.element(node.args[2], full())?, combine)
            }
            Op::UpdateSlice { axis } => {
                let update = &dag[node.args[1]].ty.shape;
                let mut at = self.span(update, |_| Role::Parallel);
                let start = self.element(node.args[2], Place::at(Vec::new()))?;
                let starts = &node.ty.shape[axis] - &update[axis] + 1;
                at[axis] = at[axis].clone() + self.position(start, &starts, false, &[]).1;
                (at, self.element(node.args[1], full())?, None)
            }
            _ => return Err(self.error(id, "it is not a serial op")),
        };
        let base = beneath_reshapes(dag, node.args[0]);
        let starts_as = (!matches!(node.op, Op::Scan { .. })).then_some(base);
        if starts_as.is_some() && dag[base].op.class() != OpClass::Source {
            return Err(self.error(id, "what it writes over must be in memory"));
        }
        let index = Index::flatten(&at, &node.ty.shape);
        Ok(self.finish(Form::Serial, vec![Store { output: 0, index, value, combine }], starts_as))
    }

    /// Gives `shape` new axes, as lines along its last.
    fn lines(&mut self, shape: &[Dim]) -> Vec<Index> {
        self.span(shape, |axis| if axis + 1 < shape.len() { Role::Row } else { Role::Depth })
    }

    fn sort(mut self, x: NodeId, count: &Dim) -> Result<Lowered, LowerError> {
        let ty = &self.dag[x].ty;
        self.lines(&ty.shape);
        self.axis(count, Role::Column);
        let element = self.element(x, Place::flat(Level::Full))?;
        let key = scalar::sort_key(&mut self.body, ty.dtype, element);
        Ok(self.finish(Form::Sort { key }, Vec::new(), None))
    }

    fn fourier(mut self, x: NodeId) -> Result<Lowered, LowerError> {
        let shape = &self.dag[x].ty.shape;
        let at = self.lines(&shape[..shape.len() - 1]);
        let [real, imaginary] = [Dim::ZERO, Dim::ONE]
            .map(|part| self.element(x, Place::at([&at[..], &[part.into()]].concat())));
        Ok(self.finish(Form::Fourier { parts: [real?, imaginary?] }, Vec::new(), None))
    }

    fn store(&mut self, output: usize, id: NodeId) -> Result<Store, LowerError> {
        let elements = self.dag[id].ty.shape.elements();
        let level = [Level::Full, Level::Row]
            .into_iter()
            .find(|level| self.levels.get(level).is_some_and(|(_, count)| *count == elements))
            .ok_or(self.error(id, "its size is not that of the other outputs"))?;
        let value = self.element(id, Place::flat(level))?;
        Ok(Store { output, index: self.levels[&level].0.clone(), value, combine: None })
    }

    fn finish(self, form: Form, stores: Vec<Store>, starts_as: Option<NodeId>) -> Lowered {
        let operand = |id: NodeId, constant| {
            let ty = &self.dag[id].ty;
            Operand { dtype: ty.dtype, elements: ty.shape.elements(), constant }
        };
        let is_constant = |id: NodeId| matches!(self.dag[id].op, Op::Constant(_));
        let mut kernel = Kernel {
            inputs: self.sources.iter().map(|&id| operand(id, is_constant(id))).collect(),
            outputs: self.dag.results().map(|id| operand(id, false)).collect(),
            fault_output: None,
            axes: self.axes,
            body: self.body,
            stores,
            form,
        }
        .with_simplest_axes();
        if kernel.body.iter().any(|(_, inst)| matches!(inst, Inst::Position { .. })) {
            kernel.fault_output = Some(kernel.outputs.len());
            kernel.outputs.push(Operand { dtype: DType::U32, elements: Dim::ONE, constant: false });
        }
        Lowered { kernel, sources: self.sources, starts_as }
    }

    fn error(&self, id: NodeId, problem: &'static str) -> LowerError {
        LowerError { op: self.dag[id].op.name(), problem }
    }
}
