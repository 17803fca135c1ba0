//! Computing a layer's inner values again, so that they need not be kept from the forward pass. The
//! cotangent is handed to the copy, which the sweep then takes like any other value.

use std::collections::BTreeSet;

use super::step::{Shares, Step};
use crate::{Dim, OpClass, Value};

/// The most ops in an activation.
const MAX_NODES: usize = 32;

/// A run of elementwise ops on one tensor, such as a GELU, keeps only that tensor.
pub(super) fn activation<'g>(step: &Step<'_, 'g>) -> Option<Shares<'g>> {
    let (Step { y, dy, activity }, shape) = (*step, step.y.shape());
    if activity.has_made(y) || shape.elements() == Dim::ONE {
        return None;
    }
    let is_tensor = |x: &Value<'g>| x.shape().elements() != Dim::ONE || activity.is_active(*x);
    let (mut frontier, mut start) = (BTreeSet::from([y.id()]), None);
    for passed in 1..MAX_NODES {
        let latest = y.graph().value(frontier.pop_last()?);
        match step.inside(latest) {
            Some((op, operands)) if op.class() == OpClass::Elementwise => {
                frontier.extend(operands.into_iter().filter(is_tensor).map(Value::id));
            }
            _ => break,
        }
        let only = frontier.first().filter(|_| frontier.len() == 1 && passed > 1);
        start = only.map(|&id| y.graph().value(id)).filter(|x| x.shape() == shape).or(start);
    }
    Some(vec![(step.recomputed(y, start?, tied(start?, dy))?, dy)])
}

/// `x`, as a value that waits for `cotangent`. What is computed from it is neither shared with the
/// forward pass, nor done before it is needed.
pub(super) fn tied<'g>(x: Value<'g>, cotangent: Value<'g>) -> Value<'g> {
    cotangent.is_nan().select(x, x)
}
