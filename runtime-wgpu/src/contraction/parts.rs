//! A long sum cut into *parts*, for a result with too few tiles to fill the device.
//!
//! One pass leaves each part's sums in scratch memory. A map then adds them in a fixed order, and
//! does the epilogue.

use pleach_graph::{BinaryOp, DType, Dim};
use pleach_kernel::{
    Axis, AxisSet, Body, Extent, Form, Index, Inst, Kernel, Operand, Role, Store, Ty, Value,
};

use crate::caps::Caps;
use crate::program::{Program, Slot};
use crate::wgsl::Wired;

/// The map adds the parts without a loop.
pub(crate) const MAX_PARTS: u32 = 64;

/// `f32`s in scratch memory, some for each part and each element of a kernel's result.
pub(crate) struct Partials {
    slot: Slot,
    operand: Operand,
    /// An element's place among those of one part.
    element: Index,
    elements: Dim,
}

impl Partials {
    pub fn new(program: &mut Program, kernel: &Kernel, parts: u32) -> Self {
        let axes = result_axes(kernel);
        let elements = kernel.positions(axes);
        let all = &elements * i64::from(parts);
        Self {
            slot: program.add_scratch(&all * 4),
            operand: Operand { dtype: DType::F32, elements: all, constant: false },
            element: kernel.flat_index(axes),
            elements,
        }
    }

    fn index(&self, part: Index) -> Index {
        self.element.clone() + part * &self.elements
    }
}

/// `kernel` with a parallel axis for its `parts`. In place of its own stores it has one for each of
/// `partials`, of the value of `result`.
pub(crate) fn first_pass(
    kernel: &Kernel,
    parts: u32,
    result: Inst,
    partials: &[Partials],
) -> Wired {
    let mut first = kernel.clone();
    let (inputs, mut outputs) = slots(kernel);
    let (part, value) = (Axis(first.axes.len()), first.body.push(result));
    first.axes.push(Extent { size: i64::from(parts).into(), role: Role::Parallel });
    first.stores.clear();
    for partials in partials {
        let index = partials.index(part.into());
        first.stores.push(Store { output: outputs.len(), index, value, combine: None });
        first.outputs.push(partials.operand.clone());
        outputs.push(partials.slot);
    }
    Wired::with_slots(&first, inputs, outputs)
}

/// Appends the map that does the stores of `kernel`. `combine` makes the value of `result` from
/// those of each of `partials`, part by part.
pub(crate) fn append_second_pass(
    program: &mut Program,
    kernel: &Kernel,
    (parts, partials): (u32, &[Partials]),
    result: Inst,
    combine: impl Fn(&mut Body, &[Vec<Value>]) -> Value,
    caps: &Caps,
) {
    let (mut inputs, outputs) = slots(kernel);
    let mut second = Kernel { form: Form::MapReduce, ..kernel.clone() };
    second.inputs.extend(partials.iter().map(|partials| partials.operand.clone()));
    inputs.extend(partials.iter().map(|partials| partials.slot));
    let second = second.rewrite(|body, inst| {
        if inst != result {
            return body.push(inst);
        }
        let loads = (kernel.inputs.len()..).zip(partials).map(|(input, partials)| {
            let indices = (0..i64::from(parts)).map(|part| partials.index(Dim::from(part).into()));
            let load = |index| Inst::Load { ty: Ty::F32, input, index, guard: Vec::new() };
            indices.map(|index| body.push(load(index))).collect()
        });
        let loads: Vec<_> = loads.collect();
        combine(body, &loads)
    });

    let kept: Vec<_> = result_axes(kernel).iter().collect();
    let extent = |axis: &Axis| Extent { role: Role::Parallel, ..kernel.axes[axis.0].clone() };
    let position =
        |old| kept.iter().position(|&axis| axis == old).map_or(Index::ZERO, |new| Axis(new).into());
    let second = second.rewrite_axes(kept.iter().map(extent).collect(), &position, Body::push);
    crate::sweep::append(program, &second.with_simplest_axes(), inputs, outputs, caps);
}

/// `values` combined by `op`, in order.
pub(crate) fn fold(body: &mut Body, op: BinaryOp, values: &[Value]) -> Value {
    values[1..].iter().fold(values[0], |so_far, &value| body.binary(op, so_far, value))
}

/// The axes of the result of a contraction, or of attention.
pub(crate) fn result_axes(kernel: &Kernel) -> AxisSet {
    kernel.axes_of(Role::Batch) | kernel.axes_of(Role::Row) | kernel.axes_of(Role::Column)
}

fn slots(kernel: &Kernel) -> (Vec<Slot>, Vec<Slot>) {
    let inputs = (0..kernel.inputs.len()).map(Slot::Input).collect();
    (inputs, (0..kernel.outputs.len()).map(Slot::Output).collect())
}
