//! From a graph to its outline.
//!
//! The nodes of every body are copied into one *flat* graph, in which whatever passes through control
//! flow is a new input. A node stays pending until some step needs its value. It then joins a block,
//! with all the pending nodes that it needs, so blocks are as large and as late as they can be.

use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::{
    Dag, Dim, GraphError, If, Node, NodeId, Op, OpClass, Origin, Rounding, Shape, Trips, Type,
};

use super::{Control, Outline};

pub(super) type Cut<T> = Result<T, GraphError>;

/// The most work in a branch that is computed whether or not it is taken, counted in elements. On
/// the CPU that takes about as long as two more blocks do, and on a GPU as one wait does.
const SLIGHT_WORK: i64 = 1 << 14;
const SLIGHT_WORK_ON_GPUS: i64 = 1 << 24;

/// How many of a product's multiplications take as long as one element.
const PRODUCTS_PER_ELEMENT: i64 = 32;

/// Where a node of the flat graph is computed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Home {
    /// Control flow puts it in a register.
    Register,
    /// In every block that reads it. Weights stay constants that way, and views stay free.
    Everywhere,
    Pending,
    Block(usize),
}

#[derive(Default)]
pub(super) struct Cutter {
    pub(super) flat: Dag,
    /// By node.
    pub(super) homes: Vec<Home>,
    /// By node: whether it follows from constants alone, whatever the sizes.
    is_fixed: Vec<bool>,
    /// The node whose value is in each.
    pub(super) registers: IndexSet<NodeId>,
    /// Those of the body that is being cut.
    pub(super) steps: Vec<Control>,
    /// By block: whether it is in a loop.
    pub(super) blocks: Vec<bool>,
    pub(super) is_in_loop: bool,
    is_for_gpus: bool,
}

/// A graph or a body, and what is asked of it.
#[derive(Clone, Copy)]
pub(super) struct Asked<'a> {
    pub(super) dag: &'a Dag,
    /// By result.
    pub(super) wanted: &'a [bool],
    pub(super) carried: usize,
    pub(super) rounding: Rounding,
}

impl Outline {
    /// That of `dag`, which is verified. `is_for_gpus` says that it will run on one.
    pub fn of(dag: &Dag, is_for_gpus: bool) -> Result<Self, GraphError> {
        let mut cutter = Cutter { is_for_gpus, ..Cutter::default() };
        let inputs = dag.input_types().map(|ty| cutter.register(ty.clone()).map(Some));
        let inputs = inputs.collect::<Cut<Vec<_>>>()?;
        let wanted = &vec![true; dag.results().count()];
        let asked = Asked { dag, wanted, carried: 0, rounding: Rounding::Free };
        let results = cutter.inline(asked, &inputs)?;
        let mut results: Vec<NodeId> = results.into_iter().flatten().collect();
        if cutter.blocks.is_empty() {
            results[0] = cutter.copy(results[0])?;
        }
        let results = cutter.compute(&results)?;
        cutter.finish(results, &Vec::from_iter(dag.state_positions()))
    }
}

impl Cutter {
    /// Adds the nodes of a graph that reads `inputs`, and gives its results. Those that are not
    /// wanted are `None`, and so may be the inputs that only they need.
    pub(super) fn inline(
        &mut self,
        Asked { dag, wanted, carried, rounding }: Asked<'_>,
        inputs: &[Option<NodeId>],
    ) -> Cut<Vec<Option<NodeId>>> {
        let roots = Vec::from_iter(dag.results().zip(wanted).filter(|own| *own.1).map(|own| own.0));
        let (needed, roundings) =
            (dag.needed_for(roots.clone()), dag.roundings_as_body(carried, rounding));
        let mut read = dag.table(Vec::new());
        roots.iter().for_each(|&root| read[root].push(0));
        for (_, node) in dag.nodes().filter(|(id, _)| needed[*id]) {
            let position = if let Op::Output(position) = node.op { position } else { 0 };
            node.args.iter().for_each(|&arg| read[arg].push(position));
        }
        let names: IndexSet<_> = dag.nodes().flat_map(|(_, node)| node.op.used_names()).collect();
        let mut made = dag.table(Vec::new());
        dag.inputs().values().zip(inputs).for_each(|(&id, &input)| made[id].push(input));
        for (id, node) in dag.nodes() {
            if !needed[id] {
                self.require(node)?;
                continue;
            }
            let args: Vec<Option<NodeId>> = node.args.iter().map(|&arg| made[arg][0]).collect();
            let within = |dag, wanted| Asked { dag, wanted, carried: 0, rounding: roundings[id] };
            let count =
                node.op.nested().first().or(node.op.body()).map_or(0, |b| b.outputs().len());
            let wanted = &Vec::from_iter((0..count).map(|position| read[id].contains(&position)));
            made[id] = match (&node.op, node.op.body()) {
                (Op::Input { .. }, _) => continue,
                (&Op::Output(position), _) if made[node.args[0]].len() > position => {
                    vec![made[node.args[0]][position]]
                }
                (Op::WithGradient, _) => vec![args[0]],
                (Op::If(own), _) => self.conditional(own, within(dag, wanted), &args)?,
                (Op::Loop(own), _) => {
                    let tells_count =
                        matches!(&own.trips, Trips::While(name) if names.contains(name));
                    self.repetition(
                        own,
                        within(&own.body, wanted),
                        &args,
                        tells_count,
                        &node.origin,
                    )?
                }
                (Op::Bind(bind), _) => {
                    let register = self.compute(&present(&args))?[0];
                    let (bind, origin) = (Arc::clone(bind), node.origin.clone());
                    self.steps.push(Control::Bind { register, bind, origin });
                    args
                }
                (_, Some(body)) => self.inline(within(body, wanted), &args)?,
                (_, None) => {
                    let copy = self.flat.push_like(node, &present(&args))?;
                    self.flat.tighten(copy, roundings[id]);
                    vec![Some(self.place(copy))]
                }
            };
        }
        let results = dag.results().zip(wanted);
        Ok(results.map(|(id, wanted)| wanted.then(|| made[id][0]).flatten()).collect())
    }

    /// An importer states what it assumes of sizes as the length of a value that is never used.
    fn require(&mut self, node: &Node) -> Cut<()> {
        if matches!(&node.op, Op::Iota(length) if !length.is_never_negative()) {
            let mut rule = Dag::default();
            rule.push_like(node, &[])?;
            self.steps.push(Control::Require(rule.into()));
        }
        Ok(())
    }

    fn conditional(
        &mut self,
        own: &If,
        asked: Asked<'_>,
        args: &[Option<NodeId>],
    ) -> Cut<Vec<Option<NodeId>>> {
        let slight = if self.is_for_gpus { SLIGHT_WORK_ON_GPUS } else { SLIGHT_WORK };
        if self.is_in_loop
            && own.sizes.iter().all(Option::is_none)
            && own.branches.iter().all(|own| harmless_work(own).is_some_and(|work| work <= slight))
        {
            return self.select(own, asked, args);
        }
        // A size is known only if its result is computed.
        let gives_sizes = own.sizes.iter().any(Option::is_some);
        let wanted = &Vec::from_iter(asked.wanted.iter().map(|&wanted| wanted || gives_sizes));
        let condition = self.compute_with(&present(&args[..1]), &present(&args[1..]))?[0];
        let results = (0..wanted.len()).map(|position| {
            let ty = own.result(position).filter(|_| wanted[position]);
            ty.map(|ty| self.register(ty)).transpose()
        });
        let results = results.collect::<Cut<Vec<_>>>()?;
        let [then, otherwise] = [0, 1].map(|taken| {
            self.nested(|cutter| {
                let asked = Asked { dag: &own.branches[taken], wanted, ..asked };
                let made = cutter.inline(asked, &args[1..])?;
                cutter.pass(&present(&made), &present(&results), own.sizes_after(taken))
            })
        });
        self.steps.push(Control::If { condition, branches: [then?, otherwise?] });
        Ok(results)
    }

    /// Computes both branches, so that a loop stays one block and need not wait for the condition.
    fn select(
        &mut self,
        own: &If,
        asked: Asked<'_>,
        args: &[Option<NodeId>],
    ) -> Cut<Vec<Option<NodeId>>> {
        let at = &self.flat[present(args)[0]].origin.clone();
        let condition = self.add(Op::Reshape(Shape::default()), &present(&args[..1]), at)?;
        let [then, otherwise] =
            own.branches.each_ref().map(|dag| self.inline(Asked { dag, ..asked }, &args[1..]));
        let pairs = then?.into_iter().zip(otherwise?).map(|(a, b)| a.zip(b));
        pairs
            .map(|pair| pair.map(|(a, b)| self.add(Op::Select, &[condition, a, b], at)).transpose())
            .collect()
    }

    /// The steps that `cut` adds.
    pub(super) fn nested(&mut self, cut: impl FnOnce(&mut Self) -> Cut<()>) -> Cut<Vec<Control>> {
        let around = std::mem::take(&mut self.steps);
        cut(self).map(|()| std::mem::replace(&mut self.steps, around))
    }

    /// Has the registers `to` take the values `from`.
    pub(super) fn pass(
        &mut self,
        from: &[NodeId],
        to: &[NodeId],
        sizes: Vec<(Arc<str>, Dim)>,
    ) -> Cut<()> {
        let from = self.compute(from)?;
        let registers = from.into_iter().zip(self.compute(to)?).collect();
        self.steps.push(Control::Pass { registers, sizes });
        Ok(())
    }

    /// Adds a node that the graph does not have.
    pub(super) fn add(&mut self, op: Op, args: &[NodeId], origin: &Origin) -> Cut<NodeId> {
        self.flat.push(op, args, origin.clone()).map(|id| self.place(id))
    }

    /// A value that control flow will give.
    pub(super) fn register(&mut self, ty: Type) -> Cut<NodeId> {
        let name = format!("r{}", self.registers.len()).into();
        let id = self.add(Op::Input { name, ty }, &[], &Origin::Unknown)?;
        self.registers.insert(id);
        Ok(id)
    }

    /// Finds a home for the newest node.
    fn place(&mut self, id: NodeId) -> NodeId {
        use OpClass::*;
        let Node { op, args, ty, origin, .. } = &self.flat[id];
        let is_fixed = matches!(op.class(), Source | Generator | Elementwise | View | Gather)
            && !matches!(op, Op::Input { .. })
            && ty.shape.elements().known().is_some()
            && args.iter().all(|arg| self.is_fixed[arg.index()]);
        let is_free = matches!(op.class(), Generator | View)
            && !matches!(op, Op::Concat { .. } | Op::Pad { .. });
        self.homes.push(match op {
            Op::Input { .. } => Home::Register,
            _ if (is_fixed || is_free) && origin.pin().is_none() => Home::Everywhere,
            _ => Home::Pending,
        });
        self.is_fixed.push(self.homes[id.index()] == Home::Everywhere && is_fixed);
        id
    }

    /// `id`, as a node that some block will give.
    fn copy(&mut self, id: NodeId) -> Cut<NodeId> {
        let Node { ty, origin, .. } = self.flat[id].clone();
        let copy = self.add(Op::Reshape(ty.shape), &[id], &origin)?;
        (self.homes[copy.index()], self.is_fixed[copy.index()]) = (Home::Pending, false);
        Ok(copy)
    }

    /// The registers of `values`, which a new block computes if they are pending.
    pub(super) fn compute(&mut self, values: &[NodeId]) -> Cut<Vec<usize>> {
        self.compute_with(values, &[])
    }

    /// Like [`compute`](Self::compute), where bodies are about to read `captured`.
    pub(super) fn compute_with(
        &mut self,
        values: &[NodeId],
        captured: &[NodeId],
    ) -> Cut<Vec<usize>> {
        let (mut registers, mut needed) = (Vec::new(), captured.to_vec());
        for &value in values {
            let mut id = value;
            // A register holds elements, in whatever shape.
            while let (Home::Everywhere, Op::Reshape(_)) =
                (self.homes[id.index()], &self.flat[id].op)
            {
                id = self.flat[id].args[0];
            }
            if self.homes[id.index()] == Home::Everywhere {
                id = self.copy(id)?;
            }
            registers.push(self.registers.insert_full(id).0);
            needed.push(id);
        }
        let (block, mut seen, mut is_empty) = (self.blocks.len(), IndexSet::new(), true);
        while let Some(id) = needed.pop() {
            let home = &mut self.homes[id.index()];
            match home {
                Home::Pending => (*home, is_empty) = (Home::Block(block), false),
                Home::Everywhere if seen.insert(id) => {}
                _ => continue,
            }
            needed.extend(&self.flat[id].args);
        }
        if !is_empty {
            self.blocks.push(self.is_in_loop);
            self.steps.push(Control::Run(block));
        }
        Ok(registers)
    }
}

/// The work of `branch`, if that is known and it cannot fail.
fn harmless_work(branch: &Dag) -> Option<i64> {
    use OpClass::*;
    branch.nodes().try_fold(0_i64, |sum, (_, node)| {
        let is_fixed = node.op.used_names().is_empty();
        let elements = node.ty.shape.elements().known().filter(|_| is_fixed)?;
        let work = match &node.op {
            Op::If(own) => {
                harmless_work(&own.branches[0])?.saturating_add(harmless_work(&own.branches[1])?)
            }
            Op::Output(_) => 0,
            Op::MatMul => {
                let depth = branch[node.args[0]].ty.shape.last()?.known()?;
                elements.saturating_mul(1 + depth / PRODUCTS_PER_ELEMENT)
            }
            op if matches!(op.class(), Source | Generator | Elementwise | View | Reduce) => {
                elements
            }
            _ => return None,
        };
        Some(sum.saturating_add(work))
    })
}

pub(super) fn present(values: &[Option<NodeId>]) -> Vec<NodeId> {
    values.iter().copied().flatten().collect()
}
