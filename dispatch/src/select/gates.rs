//! Whether an arm may run on a kind of device, at exact sizes.

use pleach_graph::{Condition, DeviceKind, GateOperand, GraphError, Sizes};
use pleach_telemetry::Reason;

use super::Standing;
use crate::site::{Optimized, Site, adopted_in};

impl Optimized {
    /// How `arm` stands if a gate refuses it, or one of its kernels is quarantined.
    pub(crate) fn refusal(
        &self,
        site: &Site,
        arm: usize,
        device: DeviceKind,
        sizes: &Sizes,
    ) -> Result<Option<Standing>, GraphError> {
        let refused = |miss, why| Ok(Some(Standing::Refused { miss, why }));
        if let Some(pin) = site.pin.filter(|&pin| pin != device) {
            return refused(None, format!("it is pinned to {pin}"));
        }
        let gate = &site.arms()[arm].gate;
        if gate.device().is_some_and(|required| required != device) {
            return refused(None, format!("its gate is {gate}"));
        }
        if let Some(condition) = failed_condition(site, arm, device, sizes) {
            return refused(Some(Reason::GateRefused), format!("its gate needs {condition}"));
        }
        if adopted_in(&site.arms()[arm]).next().is_none() {
            return Ok(None);
        }
        for piece in &site.pieces(arm, &self.structures)?.steps {
            let Some(entry) = self.entry(&piece.work.outline.backing) else { continue };
            let name = entry.kernel.name();
            if let Some(cause) = entry.quarantine.get() {
                return refused(
                    Some(Reason::Quarantined),
                    format!("{name} is quarantined: {cause}"),
                );
            }
            if let Some(condition) = entry.kernel.refusal(&piece.work.outline, sizes) {
                return refused(
                    Some(Reason::GateRefused),
                    format!("the gate of {name} needs {condition}"),
                );
            }
        }
        Ok(None)
    }
}

fn failed_condition<'a>(
    site: &'a Site,
    arm: usize,
    device: DeviceKind,
    sizes: &Sizes,
) -> Option<&'a Condition> {
    let arm = &site.arms()[arm];
    if arm.gate.conditions().iter().all(|condition| matches!(condition, Condition::Device(_))) {
        return None;
    }
    let types = || site.region.input_types().take(arm.body.inputs().len());
    let shapes: Vec<_> = types().map(|ty| ty.shape.evaluate(sizes).unwrap_or_default()).collect();
    let operands = types().zip(&shapes).zip(&site.region.outline.constant);
    let operands =
        operands.map(|((ty, shape), &constant)| GateOperand { dtype: ty.dtype, shape, constant });
    arm.gate.refusal(device, &operands.collect::<Vec<_>>())
}
