//! What the readers of a value allow to be done with it.

use pleach_graph::BinaryOp;
use pleach_kernel::{AxisSet, Inst, Kernel, Ty, Value};

use super::LoopNest;

pub(super) struct Uses {
    /// For a float product with one reader, which may fuse it with an addition, its factors.
    factors: Vec<Option<[Value; 2]>>,
    /// Whether it is a quotient whose divisor stays the same over an inner loop.
    by_reciprocal: Vec<bool>,
}

impl Uses {
    pub(super) fn of(kernel: &Kernel, nest: &LoopNest, dependence: &[AxisSet]) -> Self {
        let body = &kernel.body;
        let mut readers = vec![0; body.len()];
        let stored = kernel.stores.iter().map(|store| store.value);
        stored.chain(kernel.form.values()).for_each(|value| readers[value.index()] += 2);
        let operands = body.iter().flat_map(|(_, inst)| inst.operands());
        operands.for_each(|operand| readers[operand.index()] += 1);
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
        let by_reciprocal = body.iter().map(|(_, inst)| {
            matches!(*inst, Inst::Binary(BinaryOp::Div, a, b)
                if body.ty(a) == Ty::F32 && depth(b) < depth(a))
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
