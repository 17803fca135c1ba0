//! What an entry is about, in the terms of the feed's schema.

use std::sync::Arc;

use pleach_dispatch::{Candidates, Decision};
use pleach_fusion::flow::{Region, Signature};
use pleach_graph::{BinaryOp, Dag, Op, OpClass, ReduceOp, Sizes, UnaryOp};
use pleach_plan::Device;
use pleach_telemetry::recording::Entry;
use pleach_telemetry::{Hardware, Implementation, Reason};
use xxhash_rust::xxh3::xxh3_64;

use super::times::{Claim, Part, Timed};

/// A signature, and the kernels that compute it.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub(super) signature: &'a Arc<Signature>,
    pub(super) device: &'a Device,
    pub(super) kernels: &'a [Arc<Candidates>],
}

impl<'s> Subject<'s> {
    pub(super) fn of(region: &'s Region, decision: &'s Decision) -> Self {
        Self { signature: &region.signature, device: &decision.device, kernels: decision.kernels() }
    }

    pub(super) fn miss(self, sizes: &Sizes, reason: Reason, why: &str) -> Entry {
        let key = self.signature.key(sizes);
        Entry::miss(key, self.winner(), self.hardware(), reason).explanation(why)
    }

    pub(super) fn part(self) -> Part {
        let kernels = launched(self.kernels).map(|own| Arc::clone(&own.signature));
        Part { whole: Arc::clone(self.signature), kernels: kernels.collect() }
    }

    pub(super) fn timed(self, claim: Option<Claim>) -> Timed {
        let (device, tuned_ns) = (self.device.clone(), self.measured_ns());
        Timed { device, parts: vec![self.part()], tuned_ns, claim }
    }

    pub(super) fn hardware(self) -> Hardware {
        Hardware::new(&self.device.info().name, &self.device.info().driver)
    }

    fn measured_ns(self) -> Option<f64> {
        self.kernels.iter().map(|kernel| Some(kernel.time()?.ns)).sum()
    }

    pub(super) fn winner(self) -> Implementation {
        self.implementation(self.kernels.iter().map(|kernel| (&**kernel, &*kernel.schedule().name)))
    }

    /// Each timed schedule of a single kernel, or several kernels as one.
    pub(super) fn candidates(self) -> Vec<(Implementation, Option<f64>)> {
        match self.kernels {
            [kernel] if kernel.time().is_some() => {
                let records = kernel.record.iter().flat_map(|record| &record.candidates);
                let timed = records.filter_map(|record| Some((&*record.name, record.time?.ns)));
                timed
                    .map(|(name, ns)| {
                        (self.implementation([(&**kernel, name)].into_iter()), Some(ns))
                    })
                    .collect()
            }
            _ => vec![(self.winner(), self.measured_ns())],
        }
    }

    fn implementation<'a>(
        self,
        chosen: impl Iterator<Item = (&'a Candidates, &'a str)>,
    ) -> Implementation {
        let (mut sources, mut revisions) = (indexmap::IndexSet::new(), String::new());
        for (kernel, candidate) in chosen {
            sources.insert(kernel.source(candidate));
            let revision = kernel.entry().map_or(self.device.info().revision.into(), |entry| {
                entry.kernel.revision().unwrap_or(0)
            });
            revisions += &format!("{candidate}@{revision};");
        }
        let dtypes = self.signature.operand_types().map(|ty| format!("{:?}", ty.dtype));
        let (source, op) = (Vec::from_iter(sources).join(" + "), op_kind(self.signature.body()));
        Implementation::new(
            &self.device.info().backend,
            op,
            dtypes,
            source,
            xxh3_64(revisions.as_bytes()) >> 11,
        )
    }
}

/// Those of `kernels` that have anything to do.
pub(super) fn launched<'a>(
    kernels: impl IntoIterator<Item = &'a Arc<Candidates>>,
) -> impl Iterator<Item = &'a Candidates> {
    kernels.into_iter().map(|own| &**own).filter(|own| !own.signature.is_idle())
}

/// The name that schema 2 has for `body`, if it is one op that has a name there.
/// Its remainder is floored, so ours has none, and its `Gather` takes single elements.
fn op_kind(body: &Dag) -> String {
    use {BinaryOp::*, UnaryOp::*};
    let is_work = |op: &&Op| op.class() != OpClass::Source && !matches!(op, Op::Reshape(_));
    let ops: Vec<&Op> = body.nodes().map(|(_, node)| &node.op).filter(is_work).take(2).collect();
    match ops[..] {
        [
            Op::Unary(
                op @ (Neg | Abs | Sqrt | Tanh | Exp | Log | Sin | Cos | Floor | Ceil | Round | Erf),
            ),
        ] => format!("{op:?}Elementwise"),
        [Op::Binary(op @ (Add | Sub | Mul | Div | Pow))] => format!("{op:?}Elementwise"),
        [Op::Reduce { op: op @ (ReduceOp::Sum | ReduceOp::Max | ReduceOp::Min), .. }] => {
            format!("{op:?}Reduce")
        }
        [Op::Binary(Max)] => "MaximumElementwise".into(),
        [Op::Binary(Min)] => "MinimumElementwise".into(),
        [Op::Binary(Eq)] => "EqualElementwise".into(),
        [Op::Binary(Ne)] => "NotEqualElementwise".into(),
        [Op::Binary(Lt)] => "LessElementwise".into(),
        [Op::Binary(Le)] => "LessEqualElementwise".into(),
        [Op::MatMul] => "MatMul".into(),
        [Op::Cast(_)] => "Cast".into(),
        [Op::Select] => "Where".into(),
        [Op::Gather { .. }] => "IndexSelect".into(),
        [Op::Concat { .. }] => "Concat".into(),
        [Op::Pad { .. }] => "Pad".into(),
        [Op::Scan { op: ReduceOp::Sum, .. }] => "CumSum".into(),
        [Op::UpdateSlice { .. }] => "WriteSlice".into(),
        [Op::Permute(_) | Op::Slice { .. } | Op::Broadcast(_)] => "Copy".into(),
        _ => "RuntimeFused".into(),
    }
}
