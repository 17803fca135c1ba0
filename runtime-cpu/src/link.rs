//! Dynamic quantisation, joined to the launch that makes its input.
//!
//! Such a kernel finds the extremes of a whole tensor, and then makes codes of it. If the launch
//! before it can be [watched](crate::watch), the extremes are known when that ends, and only a map is
//! left to do. Each of the two is still tuned and checked by itself.

use std::sync::{Arc, OnceLock};

use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, Sizes, UnaryOp};
use pleach_kernel::{
    Body, DeviceError, Extent, Form, Index, Inst, Kernel, Operand, Role, Store, Ty, Value,
};

use crate::extremes::Extremes;
use crate::launch::{Call, Launcher, Needs, Prepared};
use crate::machine::Machine;
use crate::map_reduce;

/// `launcher`, able to follow a watched launch if `kernel` is such a quantisation.
pub(crate) fn linkable(kernel: &Kernel, launcher: Box<dyn Launcher>) -> Box<dyn Launcher> {
    match measured_input(kernel) {
        Some(input) => {
            let (kernel, maps) = (kernel.clone(), OnceLock::new());
            Box::new(Quantisation { alone: launcher, kernel, input, maps })
        }
        None => launcher,
    }
}

struct Quantisation {
    alone: Box<dyn Launcher>,
    kernel: Kernel,
    input: usize,
    /// What makes its stores, given the extremes.
    maps: OnceLock<Result<Vec<Box<dyn Launcher>>, DeviceError>>,
}

/// The element whose extreme a reduction finds, and whether that is the extreme of its size.
fn measured(body: &Body, op: ReduceOp, value: Value) -> (&Inst, bool) {
    match body[value] {
        Inst::Narrow(DType::F32, inner) => measured(body, op, inner),
        Inst::Unary(UnaryOp::Abs, inner) if op == ReduceOp::Max => (&body[inner], true),
        ref element => (element, false),
    }
}

/// The input of `f32`s, if `kernel` makes bytes and reduces nothing but the whole of it, to extremes.
fn measured_input(kernel: &Kernel) -> Option<usize> {
    let is_whole = kernel.axes.iter().all(|axis| axis.role == Role::Reduced);
    let makes_bytes = kernel.outputs.iter().any(|output| output.dtype.is_byte());
    (kernel.form == Form::MapReduce && is_whole && makes_bytes).then_some(())?;
    let mut inputs = kernel.body.iter().filter_map(|(_, inst)| {
        let &Inst::Reduce(op, value) = inst else { return None };
        Some(match measured(&kernel.body, op, value).0 {
            Inst::Load { input, index, guard, .. }
                if matches!(op, ReduceOp::Max | ReduceOp::Min)
                    && guard.is_empty()
                    && kernel.inputs[*input].dtype == DType::F32
                    && covers(kernel, index, &kernel.inputs[*input].elements) =>
            {
                Some(*input)
            }
            _ => None,
        })
    });
    let first = inputs.next()?;
    first.filter(|_| inputs.all(|other| other == first))
}

/// Whether `index` takes each of so many `elements` once, in some order of `kernel`'s axes.
fn covers(kernel: &Kernel, index: &Index, elements: &Dim) -> bool {
    let mut left = Vec::from_iter(kernel.axes_of(Role::Reduced).iter());
    let (mut dense, mut stride) = (Index::ZERO, Dim::ONE);
    while let Some(nth) = left.iter().position(|&axis| index.coefficient(axis) == stride) {
        let axis = left.swap_remove(nth);
        dense = dense + Index::from(axis) * &stride;
        stride = stride * &kernel.axes[axis.0].size;
    }
    left.is_empty() && dense == *index && stride == *elements
}

/// The maps that make `kernel`'s stores, with the least and the greatest in one more input.
fn given_extremes(kernel: &Kernel) -> Vec<Kernel> {
    let input = kernel.inputs.len();
    let mut given = kernel.rewrite(|body, inst| {
        let Inst::Reduce(op, value) = inst else { return body.push(inst) };
        let is_of_size = measured(body, op, value).1;
        let [least, greatest] = [Dim::ZERO, Dim::ONE].map(|nth| {
            body.push(Inst::Load { ty: Ty::F32, input, index: nth.into(), guard: Vec::new() })
        });
        if !is_of_size {
            return if op == ReduceOp::Min { least } else { greatest };
        }
        let sizes = [least, greatest].map(|end| body.unary(UnaryOp::Abs, end));
        body.fold(BinaryOp::Max, &sizes)
    });
    given.inputs.push(Operand { dtype: DType::F32, elements: 2.into(), constant: false });
    let is_single = |store: &Store| store.index.terms().is_empty();
    let (single, stores) = given.stores.iter().cloned().partition(is_single);
    let parallel = |axis: &Extent| Extent { role: Role::Parallel, ..axis.clone() };
    let axes = given.axes.iter().map(parallel).collect();
    let codes = Kernel { stores, axes, ..given.clone() }.with_simplest_axes();
    let scales =
        Kernel { stores: single, ..given }.rewrite_axes(Vec::new(), &|_| Index::ZERO, Body::push);
    [codes, scales].into_iter().filter(|map| !map.stores.is_empty()).collect()
}

impl Launcher for Quantisation {
    fn code(&self) -> String {
        self.alone.code()
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        self.alone.prepare(machine, sizes)
    }

    fn measures(&self) -> Option<usize> {
        Some(self.input)
    }

    fn prepare_given(
        &self,
        machine: &Machine,
        sizes: &Sizes,
        extremes: Arc<Extremes>,
    ) -> Result<Box<dyn Prepared>, DeviceError> {
        let compile = |map: &Kernel| map_reduce::compile_generic(machine, map);
        let maps =
            self.maps.get_or_init(|| given_extremes(&self.kernel).iter().map(compile).collect());
        let maps = maps.as_ref().map_err(DeviceError::clone)?.iter();
        let maps = maps.map(|map| map.prepare(machine, sizes)).collect::<Result<_, _>>()?;
        Ok(Box::new(Rest { extremes, maps }))
    }
}

/// What is left of a quantisation once the extremes are known.
struct Rest {
    extremes: Arc<Extremes>,
    maps: Vec<Box<dyn Prepared>>,
}

impl Prepared for Rest {
    fn needs(&self) -> Needs {
        self.maps.iter().map(|map| map.needs()).fold(Needs::default(), Needs::max)
    }

    unsafe fn run(&self, call: &Call<'_>) {
        let mut extremes = self.extremes.get();
        call.with_more_inputs(&[extremes.as_mut_ptr().cast()], |call| {
            // SAFETY: the maps have the kernel's operands, and that one more input.
            self.maps.iter().for_each(|map| unsafe { map.run(call) });
        });
    }
}
