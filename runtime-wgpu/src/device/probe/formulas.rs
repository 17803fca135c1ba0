//! The trials of arithmetic: formulas of awkward values, generated as any kernel is, and held to the
//! reference.

use std::sync::Arc;

use indexmap::IndexMap;
use pleach_graph::DType::{self, F16, F32, F64, I32, U32};
use pleach_graph::reference::{Judge, JudgeError};
use pleach_graph::{Dag, Dim, Op, Scalar, Sizes, Tensor};
use pleach_kernel::{
    Axis, DeviceError, Extent, Index, Inst, Kernel, Operand, Role, Schedule, Store, Ty,
};

use super::{Finding, launch};
use crate::codegen::{self, Flaw};
use crate::device::executable::Executable;
use crate::device::gpu::Gpu;

/// The dtype of `a` and `b`, a formula of them in the text form, and its suspects.
type Formula = (DType, &'static str, &'static [Flaw]);

const IN_32_BITS: &[Formula] = &[
    (F32, "sub(add(a, b), b)", &[Flaw::Algebra]),
    (F32, "mul(a, b)", &[]),
    (F32, "mul(a, 0.0)", &[Flaw::Algebra]),
    (F32, "cast(is_nan(sub(a, b)), to=i32)", &[Flaw::Algebra]),
    (F32, "max(mul(a, b), b)", &[Flaw::Algebra]),
    (F32, "min(a, b)", &[]),
    (F32, "cast(ne(a, b), to=i32)", &[Flaw::Comparisons]),
    (F32, "cast(eq(a, a), to=i32)", &[Flaw::Comparisons]),
    (F32, "cast(not(lt(a, b)), to=i32)", &[Flaw::Comparisons]),
    (F32, "cast(le(a, b), to=i32)", &[Flaw::Comparisons]),
    (F32, "div(a, b)", &[Flaw::Division]),
    (F32, "sqrt(a)", &[Flaw::Sqrt]),
    (F32, "exp(a)", &[Flaw::Exp]),
    (F32, "round(a)", &[Flaw::Round]),
    (F32, "floor(a)", &[]),
    (F32, "cast(a, to=i32)", &[]),
    (F32, "cast(a, to=u32)", &[]),
    (F32, "cast(a, to=f16)", &[Flaw::Halves, Flaw::U16]),
    (F16, "cast(a, to=f32)", &[Flaw::Halves]),
    (I32, "cast(a, to=f32)", &[Flaw::IntegerCasts]),
    (U32, "cast(a, to=f32)", &[Flaw::IntegerCasts]),
    (I32, "div(a, b)", &[]),
];

const IN_F64: &[Formula] = &[
    (F64, "sub(add(a, b), b)", &[Flaw::F64]),
    (F64, "div(a, b)", &[Flaw::F64]),
    (F64, "sqrt(a)", &[Flaw::F64]),
    (F64, "cast(not(lt(a, b)), to=i32)", &[Flaw::F64]),
    (F64, "cast(a, to=i32)", &[Flaw::F64]),
    (F64, "cast(a, to=u32)", &[Flaw::F64]),
    (F64, "cast(a, to=f32)", &[Flaw::F64]),
];

/// Special values; ties; and those that are subnormal, inexact or too large in a narrower type.
const FLOATS: [f64; 14] = [
    0.0,
    1.0,
    -1.5,
    2.5,
    3e-6,
    -10.305,
    2049.0,
    65_520.0,
    3e9,
    -5e9,
    2e38,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

/// Extremes, and those that an `f32` rounds: up, down, from a tie, and wrongly if it is done twice.
const INTEGERS: [i64; FLOATS.len()] = [
    0,
    1,
    -1,
    7,
    -47,
    0x100_0001,
    0x100_0003,
    -0x100_0003,
    0x400_0005,
    0x7fff_ffff,
    -0x8000_0000,
    0x8100_0081,
    0xc000_0081,
    0xc000_017f,
];

/// Every pair of values.
const POSITIONS: usize = FLOATS.len().pow(2);

pub(super) fn in_32_bits(gpu: &Arc<Gpu>) -> Result<Vec<Finding>, DeviceError> {
    try_formulas(gpu, IN_32_BITS)
}

pub(super) fn in_f64(gpu: &Arc<Gpu>) -> Result<Vec<Finding>, DeviceError> {
    if gpu.caps.f64 { try_formulas(gpu, IN_F64) } else { Ok(Vec::new()) }
}

fn try_formulas(gpu: &Arc<Gpu>, formulas: &[Formula]) -> Result<Vec<Finding>, DeviceError> {
    let mut sheet = Sheet::new();
    let cases = Vec::from_iter(formulas.iter().map(|formula| sheet.add(formula)));
    let (kernel, inputs) = sheet.finish();
    let program = codegen::generate(&kernel, &Schedule::generic(), &gpu.caps)?;
    let sizes = Vec::from_iter(
        kernel.outputs.iter().flat_map(|own| own.bytes().known()).map(|bytes| bytes as usize),
    );
    let outputs = launch(Executable::generated(gpu, program, &Sizes::default())?, &inputs, &sizes)?;
    let finding = |(case, &(dtype, text, suspects)): (&Case, &Formula)| {
        let evidence = format!("for {dtype}, `{text}` {}", case.mistake(&outputs)?);
        Some(Finding { suspects, evidence })
    };
    Ok(cases.iter().zip(formulas).filter_map(finding).collect())
}

/// One formula, and where its results are.
struct Case {
    dag: Dag,
    operands: [Tensor; 2],
    dtype: DType,
    output: usize,
    start: usize,
}

impl Case {
    /// The first wrong result, among the bytes of the kernel's `outputs`.
    fn mistake(&self, outputs: &[Vec<u8>]) -> Option<String> {
        let size = self.dtype.size();
        let bytes = &outputs[self.output][self.start * size..][..POSITIONS * size];
        let results =
            Tensor::from_bytes(self.dtype, &[POSITIONS], bytes).expect("any bits will do");
        let judge = Judge::new(&self.dag, &self.operands, &Sizes::default());
        let JudgeError::Mismatch(wrong) =
            judge.expect("the types are its own").check(&[results]).err()?
        else {
            unreachable!("no formula can fail, and its results have its type")
        };
        let [a, b] = self.operands.each_ref().map(|operand| operand.get(wrong.element[0]));
        Some(format!("of {a} and {b} is {}, but should be {}", wrong.got, wrong.expected))
    }
}

/// One kernel for many formulas, since a pipeline is slow to build. It has an input and an output for
/// each dtype. Each formula has loads of its own, since compilers leave alone a value with other uses.
struct Sheet {
    kernel: Kernel,
    inputs: IndexMap<DType, Vec<Scalar>>,
    /// The length of each.
    outputs: IndexMap<DType, usize>,
}

impl Sheet {
    fn new() -> Self {
        let kernel = Kernel::empty(vec![Extent { size: POSITIONS.into(), role: Role::Parallel }]);
        Self { kernel, inputs: IndexMap::new(), outputs: IndexMap::new() }
    }

    fn add(&mut self, &(dtype, text, _): &Formula) -> Case {
        let ty = format!("{dtype}[{POSITIONS}]");
        let dag = format!("input a: {ty} input b: {ty} output y = {text}");
        let dag: Dag = dag.parse().expect("each formula is well formed");
        let operands = [1, FLOATS.len()].map(|period| awkward(dtype, period));
        let (mut values, mut unread) = (dag.table(None), operands.iter());
        for (id, node) in dag.nodes() {
            let ty = Ty::of(node.ty.dtype);
            let args = Vec::from_iter(node.args.iter().filter_map(|&arg| values[arg]));
            let inst = match (&node.op, &args[..]) {
                (Op::Input { .. }, _) => self.load(unread.next().expect("there are two")),
                (Op::Constant(scalar), _) => Inst::Const(ty, ty.bits(scalar.get(0))),
                (&Op::Unary(op), &[x]) => Inst::Unary(op, x),
                (&Op::Binary(op), &[a, b]) => Inst::Binary(op, a, b),
                (Op::Cast(_), &[x]) if self.kernel.body.ty(x) != ty => Inst::Convert(ty, x),
                // A broadcast, or a cast that the load or the store does.
                _ => self.kernel.body[args[0]].clone(),
            };
            values[id] = Some(self.kernel.body.push(inst));
        }
        let result = dag.outputs()[0];
        let (dtype, value) = (dag[result].ty.dtype, values[result].expect("each node has one"));
        let entry = self.outputs.entry(dtype);
        let (output, length) = (entry.index(), entry.or_default());
        let start = std::mem::replace(length, *length + POSITIONS);
        self.kernel.stores.push(Store { output, index: from(start), value, combine: None });
        Case { dag, operands, dtype, output, start }
    }

    fn load(&mut self, operand: &Tensor) -> Inst {
        let entry = self.inputs.entry(operand.dtype());
        let (input, elements) = (entry.index(), entry.or_default());
        let index = from(elements.len());
        elements.extend(operand.scalars());
        Inst::Load { ty: Ty::of(operand.dtype()), input, index, guard: Default::default() }
    }

    /// The kernel, and its inputs.
    fn finish(mut self) -> (Kernel, Vec<Tensor>) {
        let operand =
            |dtype, length: usize| Operand { dtype, elements: length.into(), constant: false };
        let mut inputs = Vec::new();
        for (dtype, elements) in self.inputs {
            self.kernel.inputs.push(operand(dtype, elements.len()));
            inputs.push(Tensor::from_scalars(dtype, &[elements.len()], |at| elements[at]));
        }
        self.kernel
            .outputs
            .extend(self.outputs.into_iter().map(|(dtype, length)| operand(dtype, length)));
        (self.kernel, inputs)
    }
}

/// The elements of an operand from `start` on.
fn from(start: usize) -> Index {
    Index::from(Axis(0)) + Dim::from(start).into()
}

/// The awkward values of `dtype`, each `period` times in a row.
fn awkward(dtype: DType, period: usize) -> Tensor {
    Tensor::from_scalars(dtype, &[POSITIONS], |at| match dtype.is_float() {
        true => Scalar::Float(FLOATS[at / period % FLOATS.len()]),
        false => Scalar::Int(INTEGERS[at / period % INTEGERS.len()]),
    })
}
