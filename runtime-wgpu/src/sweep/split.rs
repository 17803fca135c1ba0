//! Long reductions, cut across workgroups.
//!
//! Each stage takes two passes: one writes a *partial* result for each chunk, and a small one combines
//! those into *totals*. A last pass maps the full outputs. No float is added atomically, so every run
//! gives the same bits.

use pleach_graph::Dim;
use pleach_kernel::{Axis, Extent, Index, Inst, Kernel, Operand, Role, Store, Value};

use super::reduce::{Chunks, Reduce, reductions_by_stage};
use crate::caps::Caps;
use crate::program::{Program, Slot};
use crate::wgsl::{Shader, Wired};

/// A scratch buffer's place among a kernel's inputs, and among its outputs.
#[derive(Clone, Copy)]
struct Array {
    input: usize,
    output: usize,
}

/// One reduction, and where its results go.
struct Results {
    value: Value,
    stage: usize,
    partials: Array,
    totals: Array,
}

/// A kernel that can also read and write the results of each of its reductions.
struct Extended {
    kernel: Kernel,
    inputs: Vec<Slot>,
    outputs: Vec<Slot>,
    /// In the order of the body.
    results: Vec<Results>,
    /// The place of a parallel position among totals, and of one of its chunks among partials.
    total: Index,
    partial: Index,
}

/// The two passes of a stage.
#[derive(Clone, Copy, PartialEq)]
enum Half {
    Partials,
    Totals,
}

pub(super) fn append(program: &mut Program, wired: &Wired, plan: Reduce, count: u32, caps: &Caps) {
    let (reduced, chunk) = (wired.kernel.axes_of(Role::Reduced), Axis(wired.kernel.axes.len()));
    let chunk_axis = |role| Extent { size: i64::from(count).into(), role };
    let is_full = |store: &Store| store.index.axes(&wired.dependence).meets(reduced);
    let has_full = wired.kernel.stores.iter().any(is_full);
    let extended = Extended::new(program, wired, chunk, count);
    let Extended { inputs, outputs, .. } = &extended;
    let append_sweep = |program: &mut Program, sweep: Kernel| {
        super::append(program, &sweep.pruned(), inputs.clone(), outputs.clone(), caps);
    };

    let stages = reductions_by_stage(wired).len();
    for stage in 0..stages {
        let (mut first, partials) = extended.at(stage, Half::Partials);
        first.stores = partials;
        first.axes.push(chunk_axis(Role::Batch));
        // Passes go in alternate directions, so that each starts on what the cache still holds.
        let backwards = has_full && (stages - stage) % 2 == 1;
        let mut shader = Shader::new(caps, plan.along * plan.across);
        let first = Wired::with_slots(&first, inputs.clone(), outputs.clone());
        let groups = plan.emit(&mut shader, &first, Some(Chunks { axis: chunk, count, backwards }));
        program.passes.push(shader.finish(groups));

        let (mut second, totals) = extended.at(stage, Half::Totals);
        let is_last = stage + 1 == stages;
        second.stores.retain(|store| is_last && !is_full(store));
        if has_full || !is_last {
            second.stores.extend(totals);
        }
        reduced.iter().for_each(|axis| second.axes[axis.0].size = Dim::ONE);
        second.axes.push(chunk_axis(Role::Reduced));
        append_sweep(program, second);
    }
    if has_full || stages == 0 {
        let (mut last, _) = extended.at(stages, Half::Partials);
        last.stores.retain(|store| is_full(store) || stages == 0);
        last.axes.iter_mut().for_each(|axis| axis.role = Role::Parallel);
        append_sweep(program, last);
    }
}

impl Extended {
    /// `wired`, for `count` chunks along the new axis `chunk`.
    fn new(program: &mut Program, wired: &Wired, chunk: Axis, count: u32) -> Self {
        let (kernel, parallel) = (&wired.kernel, wired.kernel.axes_of(Role::Parallel));
        let (total, rows) = (kernel.flat_index(parallel), kernel.positions(parallel));
        let mut extended = Self {
            kernel: kernel.clone(),
            inputs: wired.inputs.clone(),
            outputs: wired.outputs.clone(),
            results: Vec::new(),
            partial: Index::from(chunk) * &rows + total.clone(),
            total,
        };
        for (stage, reductions) in reductions_by_stage(wired).into_iter().enumerate() {
            for (value, ..) in reductions {
                let dtype = kernel.body.ty(value).dtype();
                let [partials, totals] = [&rows * i64::from(count), rows.clone()].map(|elements| {
                    extended.add_array(program, Operand { dtype, elements, constant: false })
                });
                extended.results.push(Results { value, stage, partials, totals });
            }
        }
        extended.results.sort_by_key(|results| results.value);
        extended
    }

    fn add_array(&mut self, program: &mut Program, operand: Operand) -> Array {
        let array = Array { input: self.inputs.len(), output: self.outputs.len() };
        let slot = program.add_scratch(operand.bytes());
        self.inputs.push(slot);
        self.outputs.push(slot);
        self.kernel.inputs.push(operand.clone());
        self.kernel.outputs.push(operand);
        array
    }

    /// The kernel for one `half` of `stage`, which reads the totals of the other stages, and a store
    /// for each result of that half.
    fn at(&self, stage: usize, half: Half) -> (Kernel, Vec<Store>) {
        let (mut results, mut stores) = (self.results.iter(), Vec::new());
        let kernel = self.kernel.rewrite(|body, inst| {
            let Inst::Reduce(op, operand) = inst else { return body.push(inst) };
            let (own, ty) = (results.next().expect("one for each reduction"), body.ty(operand));
            let mut load = |Array { input, .. }, index: &Index| {
                body.push(Inst::Load { ty, input, index: index.clone(), guard: Vec::new() })
            };
            let (operand, Array { output, .. }, index) = match half {
                _ if own.stage != stage => return load(own.totals, &self.total),
                Half::Partials => (operand, own.partials, &self.partial),
                Half::Totals => (load(own.partials, &self.partial), own.totals, &self.total),
            };
            let value = body.push(Inst::Reduce(op, operand));
            stores.push(Store { output, index: index.clone(), value, combine: None });
            value
        });
        (kernel, stores)
    }
}
