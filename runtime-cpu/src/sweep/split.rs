//! Split reductions. One reduced axis is cut into *chunks*, which threads share.
//!
//! Each stage of reductions takes two phases: the first leaves a partial result for each chunk, and
//! the second combines those in a fixed order. Later phases load the totals.

use pleach_graph::{Dim, ReduceOp};
use pleach_kernel::{
    Axis, Body, DeviceError, Extent, Form, Index, Inst, Kernel, Operand, Role, Store, Ty, Value,
};

use super::choice::plain_plan;
use super::phases::{Phases, Source};
use super::plan::{Plan, cut_into_blocks};
use crate::machine::Machine;

struct Splitter<'a> {
    phases: &'a mut Phases,
    /// The kernel, with an input for the totals of each reduction that has ended.
    kernel: Kernel,
    sources: Vec<Source>,
    /// Those reductions, and their inputs.
    ended: Vec<(Value, usize)>,
    /// The row-major position over the parallel axes, and how many there are.
    row: Index,
    rows: Dim,
}

pub(super) fn add_phases(
    phases: &mut Phases,
    machine: &Machine,
    kernel: &Kernel,
    plan: &Plan,
    (axis, size): (Axis, i64),
) -> Result<(), DeviceError> {
    let parallel = kernel.axes_of(Role::Parallel);
    let (sources, row, rows) =
        (phases.operands(), kernel.flat_index(parallel), kernel.positions(parallel));
    let mut splitter =
        Splitter { phases, kernel: kernel.clone(), sources, ended: Vec::new(), row, rows };
    let chunks = cut_into_blocks(&mut splitter.kernel, axis, size);
    let chunk_count = splitter.kernel.axes[chunks.selector.0].size.clone();
    let (stages, dependence) = (kernel.stages(), kernel.dependence());
    let is_full =
        |store: &&Store| store.index.axes(&dependence).meets(kernel.axes_of(Role::Reduced));

    for stage in 0..=stages.iter().copied().max().unwrap_or(0) {
        let (mut part, mut sources) = (splitter.kernel.clone(), splitter.sources.clone());
        part.stores.retain(|store| is_full(&store) && stages[store.value.index()] == stage);
        // Partial results are read again at once.
        let plan = &Plan { streams: plan.streams && !part.stores.is_empty(), ..plan.clone() };
        let mut partials = Vec::new();
        for (value, inst) in
            kernel.body.iter().filter(|(value, _)| stages[value.index()] == stage + 1)
        {
            let Inst::Reduce(op, _) = *inst else { continue };
            let array = array(kernel.body.ty(value), &splitter.rows * &chunk_count);
            let index = Index::from(chunks.selector) * &splitter.rows + splitter.row.clone();
            part.stores.push(Store { output: part.outputs.len(), index, value, combine: None });
            sources.push(splitter.phases.temporary(&array));
            part.outputs.push(array);
            partials.push((value, op, sources[sources.len() - 1]));
        }
        if !part.stores.is_empty() {
            let part = splitter.with_totals(&part);
            splitter.phases.add(machine, part, plan, sources, Some(chunks))?;
        }
        for (value, op, partials) in partials {
            splitter.combine(machine, value, op, partials, &chunk_count)?;
        }
    }

    let mut last = splitter.kernel.clone();
    last.stores.retain(|store| !is_full(&store));
    if last.stores.is_empty() {
        return Ok(());
    }
    last = splitter.with_totals(&last);
    let spent = kernel.axes_of(Role::Reduced).iter().chain([chunks.selector]);
    spent.for_each(|axis| last.axes[axis.0] = Extent { size: Dim::ONE, role: Role::Reduced });
    let plan = plain_plan(machine, &last);
    splitter.phases.add(machine, last, &plan, splitter.sources, None)
}

fn array(ty: Ty, elements: Dim) -> Operand {
    Operand { dtype: ty.dtype(), elements, constant: false }
}

impl Splitter<'_> {
    /// `part` with a load in place of each reduction that has ended.
    fn with_totals(&self, part: &Kernel) -> Kernel {
        let roots = part.stores.iter().map(|store| store.value);
        // The rewrite meets the live values in this order.
        let mut originals = part.body.needed_by(roots, |_| false).into_iter();
        let loading = part.rewrite(|body, inst| {
            let original = originals.next();
            match self.ended.iter().find(|(value, _)| Some(*value) == original) {
                Some(&(value, input)) => {
                    let (ty, index) = (part.body.ty(value), self.row.clone());
                    body.push(Inst::Load { ty, input, index, guard: Vec::new() })
                }
                None => body.push(inst),
            }
        });
        loading.pruned()
    }

    /// Adds the phase that combines the `partials` of the reduction `value`.
    fn combine(
        &mut self,
        machine: &Machine,
        value: Value,
        op: ReduceOp,
        partials: Source,
        chunks: &Dim,
    ) -> Result<(), DeviceError> {
        let (ty, mut body) = (self.kernel.body.ty(value), Body::default());
        let (chunk, row) = (Index::from(Axis(0)), Index::from(Axis(1)));
        let index = chunk * &self.rows + row.clone();
        let partial = body.push(Inst::Load { ty, input: 0, index, guard: Vec::new() });
        let total = body.push(Inst::Reduce(op, partial));
        let totals = array(ty, self.rows.clone());
        let kernel = Kernel {
            inputs: vec![array(ty, chunks * &self.rows)],
            outputs: vec![totals.clone()],
            fault_output: None,
            axes: vec![
                Extent { size: chunks.clone(), role: Role::Reduced },
                Extent { size: self.rows.clone(), role: Role::Parallel },
            ],
            body,
            stores: vec![Store { output: 0, index: row, value: total, combine: None }],
            form: Form::Sweep,
        };
        let (source, input) = (self.phases.temporary(&totals), self.kernel.inputs.len());
        self.sources.insert(input, source);
        self.kernel.inputs.push(totals);
        self.ended.push((value, input));
        let plan = plain_plan(machine, &kernel);
        self.phases.add(machine, kernel, &plan, vec![partials, source], None)
    }
}
