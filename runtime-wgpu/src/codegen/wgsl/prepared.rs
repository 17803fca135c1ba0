//! A kernel that is ready to render for a device, with its operands in the buffers of a launch.

use pleach_graph::UnaryOp;
use pleach_kernel::{AxisSet, Inst, Kernel, Pass, Role, Slot, Ty};

use super::barriers::Barriers;
use crate::codegen::{Capabilities, Flaw};

/// A kernel with its math functions expanded, and a slot for each operand. The expansion renumbers
/// the body's values, so take them from this `kernel`.
pub(crate) struct Prepared<'a> {
    pub caps: &'a Capabilities,
    pub kernel: Kernel,
    /// That of [`Kernel::dependence`].
    pub dependence: Vec<AxisSet>,
    pub(super) barriers: Barriers,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
}

impl<'a> Prepared<'a> {
    /// `pass`, or a kernel on the launch's own inputs and outputs.
    pub fn new(pass: impl Into<Pass>, caps: &'a Capabilities) -> Self {
        let Pass { kernel, inputs, outputs, .. } = pass.into();
        let lacks = |role| kernel.axes_of(role).is_empty();
        let kernel = kernel.rewrite(|body, inst| match inst {
            Inst::Reduce(_, only) if lacks(Role::Reduced) => only,
            Inst::Running(_, only) if lacks(Role::Serial) => only,
            _ => body.push(inst),
        });
        // The other built-ins are too inexact, or wrong for special values.
        let kernel = kernel.expand_math(&|inst, ty| {
            matches!((inst, ty), (Inst::Unary(UnaryOp::Exp, _), Ty::F32))
                && !caps.flaws.contains(&Flaw::Exp)
        });
        let dependence = kernel.dependence();
        Self {
            barriers: Barriers::new(&kernel, &dependence),
            caps,
            dependence,
            kernel,
            inputs,
            outputs,
        }
    }
}
