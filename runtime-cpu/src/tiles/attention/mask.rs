//! Finds the keys that a mask hides, before their scores are computed.
//!
//! If the score never falls as the product grows, its value for a huge product bounds it. So the
//! score's own map tells what is hidden, whatever form the mask has.

use pleach_graph::BinaryOp;
use pleach_kernel::{Inst, Kernel, Role, Value};

/// Queries and keys up to this size have no product beyond [`HUGE_PRODUCT`], in any head.
pub(super) const ORDINARY: f32 = 1e12;
pub(super) const HUGE_PRODUCT: f32 = 1e28;

/// Whether `score` has a mask, and never falls as the product grows.
pub(super) fn may_hide(kernel: &Kernel, score: Value) -> bool {
    let (body, dependence, keys) = (&kernel.body, kernel.dependence(), kernel.axes_of(Role::Key));
    // For each value that the product reaches, whether it rises with it.
    let mut rises: Vec<Option<bool>> = vec![None; body.len()];
    let mut has_mask = false;
    for value in body.needed_by([score], |_| false) {
        let (inst, of) = (&body[value], |value: Value| rises[value.index()]);
        let is_positive = |factor| body.as_constant(factor).is_some_and(|n| n.to_f64() > 0.0);
        let reached = inst.operands().into_iter().filter_map(of).reduce(|a, b| a && b);
        let is_product = matches!(inst, Inst::Product(_));
        has_mask |= !is_product && reached.is_none() && dependence[value.index()].meets(keys);
        let keeps_order = match *inst {
            Inst::Narrow(..) | Inst::Binary(BinaryOp::Add | BinaryOp::Max | BinaryOp::Min, ..) => {
                true
            }
            Inst::Binary(BinaryOp::Sub, _, other) | Inst::Select(other, ..) => of(other).is_none(),
            Inst::Binary(BinaryOp::Mul, a, b) => is_positive(a) || is_positive(b),
            Inst::Binary(BinaryOp::Div, _, divisor) | Inst::ExactDiv(_, divisor) => {
                is_positive(divisor)
            }
            _ => false,
        };
        rises[value.index()] = reached.map(|all| all && keeps_order).or(is_product.then_some(true));
    }
    has_mask && rises[score.index()] == Some(true)
}
