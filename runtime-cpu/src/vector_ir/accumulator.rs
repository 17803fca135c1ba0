//! Values that gather contributions from the turns of a loop.

use pleach_graph::ReduceOp;
use pleach_kernel::Ty;

use super::arithmetic::binary_op;
use super::{Builder, Class, Op, Statement, Vector};

/// A running reduction. It is plain arithmetic until something is added from within a loop, and
/// only then gets a register that is set again and again.
#[derive(Clone)]
pub(crate) struct Accumulator {
    op: ReduceOp,
    ty: Ty,
    depth: usize,
    value: Option<Vector>,
    is_variable: bool,
}

impl Accumulator {
    /// An empty one, which starts afresh with each turn of the loops that are open now.
    pub(crate) fn new(code: &Builder, op: ReduceOp, ty: Ty) -> Self {
        Self { op, ty, depth: code.depth(), value: None, is_variable: false }
    }

    pub(crate) fn add(&mut self, code: &mut Builder, value: Vector) {
        match (self.variable(code), self.value) {
            (Some(own), _) => {
                code.push(Statement::Set(own.reg, binary_op(self.op.binary(), own, value)))
            }
            (None, Some(own)) => self.value = Some(code.binary(self.op.binary(), own, value)),
            (None, None) => self.value = Some(value),
        }
    }

    /// Adds `a * b` to a sum of floats.
    pub(crate) fn add_product(&mut self, code: &mut Builder, a: Vector, b: Vector) {
        let negated = [false; 2];
        match (self.variable(code), self.value) {
            (Some(own), _) => {
                let operands = [a.reg, b.reg, own.reg];
                code.push(Statement::Set(own.reg, Op::Fma { ty: self.ty, negated, operands }));
            }
            (None, Some(own)) => self.value = Some(code.fma(negated, [a, b, own])),
            (None, None) => self.value = Some(code.binary(ReduceOp::Product.binary(), a, b)),
        }
    }

    /// What it holds at this point, though more may be added.
    pub(crate) fn so_far(&mut self, code: &mut Builder) -> Vector {
        match (self.variable(code), self.value) {
            (Some(own), _) => {
                Vector { reg: code.pinned(Class::of(self.ty), Op::Copy(own.reg)), ..own }
            }
            (None, value) => value.unwrap_or_else(|| code.identity(self.op, self.ty)),
        }
    }

    /// What it holds once its loops are closed, if anything was added.
    pub(crate) fn finish(self) -> Option<Vector> {
        self.value
    }

    fn variable(&mut self, code: &mut Builder) -> Option<Vector> {
        if !self.is_variable && code.depth() > self.depth {
            let start = self.value.unwrap_or_else(|| code.identity(self.op, self.ty));
            let reg = code.register(Class::of(self.ty), false, self.depth);
            code.push_at(self.depth, Statement::Set(reg, Op::Copy(start.reg)));
            (self.value, self.is_variable) = (Some(Vector { reg, ty: self.ty }), true);
        }
        self.value.filter(|_| self.is_variable)
    }
}
