//! Long reductions, cut across workgroups.
//!
//! Each stage takes two passes: one writes a *partial* result for each chunk, and a small one combines
//! those into *totals*. A last pass maps the full outputs. No float is added atomically, so every run
//! gives the same bits.

use pleach_graph::Dim;
use pleach_kernel::{Axis, Body, Extent, Index, Inst, Kernel, Operand, Role, Store, Value};

use super::reduce::{Chunks, Reduce, reductions_by_stage};
use crate::caps::Caps;
use crate::program::{Program, Slot};
use crate::wgsl::{Shader, Wired};

/// One reduction, and where its results go.
struct Sum {
    value: Value,
    stage: usize,
    /// The positions of its scratch buffers among the inputs, and among the outputs.
    partials: [usize; 2],
    totals: [usize; 2],
}

pub(super) fn append(program: &mut Program, wired: &Wired, plan: Reduce, count: u32, caps: &Caps) {
    let (mut kernel, mut inputs, mut outputs) =
        (wired.kernel.clone(), wired.inputs.clone(), wired.outputs.clone());
    let (parallel, reduced) = (kernel.axes_of(Role::Parallel), kernel.axes_of(Role::Reduced));
    let (at, shape): (Vec<Index>, Vec<Dim>) =
        parallel.iter().map(|axis| (axis.into(), kernel.axes[axis.0].size.clone())).unzip();
    let (row, rows) = (Index::flatten(&at, &shape), kernel.positions(parallel));
    let chunk = Axis(kernel.axes.len());
    let partial = Index::from(chunk) * &rows + row.clone();

    let stages = reductions_by_stage(wired);
    let mut sums = Vec::new();
    for (stage, &(value, ..)) in
        stages.iter().enumerate().flat_map(|(n, stage)| stage.iter().map(move |r| (n, r)))
    {
        let dtype = kernel.body.ty(value).dtype();
        let [partials, totals] = [&rows * i64::from(count), rows.clone()].map(|elements| {
            let slot = program.add_scratch(&elements * dtype.size() as i64);
            for (operands, slots) in
                [(&mut kernel.inputs, &mut inputs), (&mut kernel.outputs, &mut outputs)]
            {
                operands.push(Operand { dtype, elements: elements.clone(), constant: false });
                slots.push(slot);
            }
            [inputs.len() - 1, outputs.len() - 1]
        });
        sums.push(Sum { value, stage, partials, totals });
    }
    sums.sort_by_key(|sum| sum.value);
    let is_full = |store: &Store| store.index.axes(&wired.dependence).meets(reduced);
    let has_full = kernel.stores.iter().any(is_full);

    // The kernel with the stages before `stage` read from their totals. If `combining`, that stage
    // reduces its partials. Also gives a store for each of the stage's results.
    let rewritten = |stage: usize, combining: bool| {
        let (mut sums, mut stores) = (sums.iter(), Vec::new());
        let kernel = kernel.rewrite(|body: &mut Body, inst| {
            let Inst::Reduce(op, operand) = inst else { return body.push(inst) };
            let (sum, ty) = (sums.next().expect("one for each reduction"), body.ty(operand));
            let load = |input, index: &Index| Inst::Load {
                ty,
                input,
                index: index.clone(),
                guard: Vec::new(),
            };
            if sum.stage != stage {
                return body.push(load(sum.totals[0], &row));
            }
            let operand =
                if combining { body.push(load(sum.partials[0], &partial)) } else { operand };
            let (output, index) =
                if combining { (sum.totals[1], &row) } else { (sum.partials[1], &partial) };
            let value = body.push(Inst::Reduce(op, operand));
            stores.push(Store { output, index: index.clone(), value, combine: None });
            value
        });
        (kernel, stores)
    };
    let slots = || -> (Vec<Slot>, Vec<Slot>) { (inputs.clone(), outputs.clone()) };
    let chunk_axis = |role| Extent { size: i64::from(count).into(), role };

    for stage in 0..stages.len() {
        let (mut first, stores) = rewritten(stage, false);
        first.stores = stores;
        first.axes.push(chunk_axis(Role::Batch));
        // Passes go in alternate directions, so that each starts on what the cache still holds.
        let backwards = has_full && (stages.len() - stage) % 2 == 1;
        let mut shader = Shader::new(caps, plan.along * plan.across);
        let chunks = Some(Chunks { axis: chunk, count, backwards });
        let groups =
            plan.emit(&mut shader, &Wired::with_slots(&first, slots().0, slots().1), chunks);
        program.passes.push(shader.finish(groups));

        let (mut second, mut stores) = rewritten(stage, true);
        let is_last = stage + 1 == stages.len();
        second.stores.retain(|store| is_last && !is_full(store));
        stores.retain(|_| has_full || !is_last);
        second.stores.append(&mut stores);
        reduced.iter().for_each(|axis| second.axes[axis.0].size = Dim::ONE);
        second.axes.push(chunk_axis(Role::Reduced));
        super::append(program, &pruned(&second), slots().0, slots().1, caps);
    }
    if has_full || stages.is_empty() {
        let (mut last, _) = rewritten(stages.len(), false);
        last.stores.retain(|store| is_full(store) || stages.is_empty());
        last.axes.iter_mut().for_each(|axis| axis.role = Role::Parallel);
        super::append(program, &pruned(&last), slots().0, slots().1, caps);
    }
}

fn pruned(kernel: &Kernel) -> Kernel {
    kernel.rewrite(|body, inst| body.push(inst))
}
