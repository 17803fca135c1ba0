//! What the readers of a value allow to be done with it.

use pleach_graph::{BinaryOp, UnaryOp};
use pleach_kernel::{AxisSet, Inst, Kernel, Ty, Value};

use super::Nest;

pub(super) struct Uses {
    /// For a float product with one reader, which may fuse it with an addition, its factors. With
    /// two readers, one could see it rounded and the other not: `x * y - max(x * y)` would pass 0.
    factors: Vec<Option<[Value; 2]>>,
    /// Whether it is a quotient whose divisor stays the same over an inner loop.
    by_reciprocal: Vec<bool>,
}

impl Uses {
    pub(super) fn of(kernel: &Kernel, nest: &Nest, dependence: &[AxisSet]) -> Self {
        let body = &kernel.body;
        let (mut readers, mut is_rounded) = (vec![0; body.len()], vec![false; body.len()]);
        let stored = kernel.stores.iter().map(|store| store.value);
        stored.chain(kernel.form.values()).for_each(|value| readers[value.index()] += 2);
        for (_, inst) in body.iter() {
            for operand in inst.operands() {
                readers[operand.index()] += 1;
                is_rounded[operand.index()] |= matches!(
                    inst,
                    Inst::Unary(UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round, _)
                        | Inst::Convert(Ty::I32 | Ty::U32 | Ty::I64, _)
                );
            }
        }
        let depth = |value: Value| {
            let loops = nest.outer.iter().chain(&nest.inner).enumerate();
            loops
                .filter(|(_, axis)| dependence[value.index()].contains(**axis))
                .map(|(at, _)| at)
                .max()
        };
        let factors = body.iter().map(|(value, inst)| match *inst {
            Inst::Binary(BinaryOp::Mul, a, b) if body.ty(a).dtype().is_float() => {
                (readers[value.index()] == 1).then_some([a, b])
            }
            _ => None,
        });
        // A quotient that is about to become a whole number must not be a hair below one.
        let by_reciprocal = body.iter().map(|(value, inst)| {
            matches!(*inst, Inst::Binary(BinaryOp::Div, a, b)
                if body.ty(a) == Ty::F32 && depth(b) < depth(a) && !is_rounded[value.index()])
        });
        Self { factors: factors.collect(), by_reciprocal: by_reciprocal.collect() }
    }

    pub(super) fn factors(&self, value: Value) -> Option<[Value; 2]> {
        self.factors[value.index()]
    }

    pub(super) fn divides_by_reciprocal(&self, value: Value) -> bool {
        self.by_reciprocal[value.index()]
    }
}
