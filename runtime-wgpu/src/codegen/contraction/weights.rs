//! Constant operands, copied once into the form in which they are read: quantised ones into
//! [planes](super::planes), and those that are read against their layout, such as a convolution's
//! filters, into another order.

use std::sync::Arc;

use pleach_graph::{Dim, Tensor};
use pleach_kernel::{AxisSet, Form, Index, Inst, Kernel, Preparation, Role, Slot, Term};

use super::planes::{Codes, Planes};
use crate::codegen::program::{Packing, ShaderProgram};

/// A constant with fewer elements stays in the cache, whatever its order.
const MIN_ELEMENTS: i64 = 4096;

/// How to make the constants that a [`packed`] kernel reads.
pub(super) struct Layouts {
    /// The input of the launch that each of the kernel's is.
    pub inputs: Vec<usize>,
    pub codes: Option<Codes>,
    packing: Option<Packing>,
    preparations: Vec<(usize, Preparation)>,
}

impl Layouts {
    /// `program`, which runs the packed kernel, for a launch of the one that it was made from.
    pub fn attach(self, mut program: ShaderProgram) -> ShaderProgram {
        for access in program.passes.iter_mut().flat_map(|pass| &mut pass.accesses) {
            if let Slot::Input(input) = &mut access.slot {
                *input = self.inputs[*input];
            }
        }
        ShaderProgram { preparations: self.preparations, packing: self.packing, ..program }
    }
}

/// `kernel` reading such operands in that form, and how to make them.
pub(super) fn packed(kernel: &Kernel) -> (Kernel, Layouts) {
    let mut inputs = Vec::from_iter(0..kernel.inputs.len());
    let planes = match kernel.form {
        Form::Contraction { right, .. } => Planes::of(kernel, right, MIN_ELEMENTS),
        _ => None,
    };
    let (kernel, preparations) = in_order(planes.as_ref().map_or(kernel, |own| &own.kernel));
    let (codes, packing) = planes.map(|own| (own.codes, own.packing)).unzip();
    inputs.resize(kernel.inputs.len(), packing.as_ref().map_or(0, |own| own.input));
    (kernel, Layouts { inputs, codes, packing, preparations })
}

fn in_order(kernel: &Kernel) -> (Kernel, Vec<(usize, Preparation)>) {
    let (mut preparations, mut inputs) = (Vec::new(), kernel.inputs.clone());
    let packed = kernel.rewrite(|body, mut inst| {
        if let Inst::Load { input, index, guard, .. } = &mut inst
            && guard.is_empty()
            && let Some(view) = StridedView::of(kernel, *input, index)
        {
            *index = view.dense.clone();
            inputs[*input].elements = view.elements().into();
            let layout = format!("dense from {} by {:?}", view.start, view.steps);
            let repack = Arc::new(move |tensor: &Tensor| Ok(view.gather(tensor)));
            preparations.push((*input, Preparation { layout, repack }));
        }
        body.push(inst)
    });
    (Kernel { inputs, ..packed }, preparations)
}

/// The elements that a load reads, in the order of the packed constant.
struct StridedView {
    start: i64,
    /// The size and stride of each axis, outermost first.
    steps: Vec<(i64, i64)>,
    /// The index into the packed constant.
    dense: Index,
}

impl StridedView {
    /// The view of the only load of `input`, if packing it pays.
    fn of(kernel: &Kernel, input: usize, index: &Index) -> Option<Self> {
        let operand = &kernel.inputs[input];
        let is_load =
            |inst: &Inst| matches!(inst, Inst::Load { input: other, .. } if *other == input);
        let loads = kernel.body.iter().filter(|(_, inst)| is_load(inst)).count();
        let axis =
            |(term, _): &(Term, Dim)| if let Term::Axis(axis) = term { Some(*axis) } else { None };
        let used: AxisSet = index.terms().iter().map(axis).collect::<Option<_>>()?;
        let of = |role| kernel.axes_of(role).iter().filter(move |&axis| used.contains(axis));
        let is_unit =
            |role| of(role).next_back().is_some_and(|axis| index.coefficient(axis) == Dim::ONE);
        let is_factor = used.meets(kernel.axes_of(Role::Depth));
        if !operand.constant
            || loads != 1
            || !is_factor
            || [Role::Row, Role::Depth, Role::Column].into_iter().any(is_unit)
        {
            return None;
        }

        let axes: Vec<_> =
            [Role::Batch, Role::Row, Role::Depth, Role::Column].into_iter().flat_map(of).collect();
        let shape: Vec<_> = axes.iter().map(|axis| kernel.axes[axis.0].size.clone()).collect();
        let steps = shape
            .iter()
            .zip(&axes)
            .map(|(size, &axis)| size.known().zip(index.coefficient(axis).known()));
        let view = Self {
            start: index.offset().known()?,
            steps: steps.collect::<Option<_>>()?,
            dense: Index::flatten(&axes.into_iter().map(Index::from).collect::<Vec<_>>(), &shape),
        };
        (MIN_ELEMENTS..=operand.elements.known()?).contains(&view.elements()).then_some(view)
    }

    fn elements(&self) -> i64 {
        self.steps.iter().fold(1, |elements, (size, _)| elements.saturating_mul(*size))
    }

    fn gather(&self, tensor: &Tensor) -> Tensor {
        let (size, elements) = (tensor.dtype().size(), self.elements() as usize);
        let (&(length, stride), outer) = self.steps.split_last().expect("a depth axis");
        let (source, mut bytes) = (tensor.bytes(), Vec::with_capacity(elements * size));
        for line in 0..self.elements() / length {
            let (first, _) =
                outer.iter().rev().fold((self.start, line), |(at, rest), (size, stride)| {
                    (at + rest % size * stride, rest / size)
                });
            for at in (0..length).map(|step| (first + step * stride) as usize) {
                bytes.extend_from_slice(&source[at * size..][..size]);
            }
        }
        Tensor::from_bytes(tensor.dtype(), &[elements], &bytes).expect("whole elements")
    }
}
