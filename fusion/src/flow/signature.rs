//! Kernel signatures: what a kernel computes, with holes for its tensor constants.
//!
//! Calls that differ only in their weights have one signature, so they are lowered, compiled and
//! tuned once.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use pleach_graph::{Backing, Dag, Dim, GraphError, NodeId, Op, Sizes, Tensor, Type};
use pleach_kernel::{DeviceError, Kernel, Work};
use rustc_hash::FxHashMap;

use super::key::Fingerprint;
use crate::composites::describe;

/// What a kernel computes.
pub struct Signature {
    identity: Arc<Identity>,
    generated: OnceLock<Result<Generated, DeviceError>>,
    fingerprint: OnceLock<Fingerprint>,
    summary: OnceLock<String>,
}

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    body: Dag,
    constant: Vec<bool>,
    backing: Backing,
}

/// A signature's kernel.
pub struct Generated {
    /// The kernel.
    pub kernel: Kernel,
    /// How its operands relate to the signature's inputs.
    pub wiring: Wiring,
}

/// Which buffers a launch is given.
#[derive(Clone, Default)]
pub struct Wiring {
    /// For each input of the kernel, the signature's input.
    pub inputs: Vec<usize>,
    /// The input that the output must be a copy of before the kernel runs.
    pub starts_as: Option<usize>,
    /// Whether a fault flag follows the outputs.
    pub faults: bool,
}

impl Signature {
    /// One that no other call shares.
    pub fn new(body: Dag, constant: Vec<bool>, backing: Backing) -> Arc<Self> {
        Self::of(Arc::new(Identity { body, constant, backing }))
    }

    fn of(identity: Arc<Identity>) -> Arc<Self> {
        let (generated, fingerprint, summary) = Default::default();
        Arc::new(Self { identity, generated, fingerprint, summary })
    }

    /// Its primitives. Their inputs are the node's operands, and then the holes.
    pub fn body(&self) -> &Dag {
        &self.identity.body
    }

    /// Which of its inputs are the same in every run.
    pub fn constant(&self) -> &[bool] {
        &self.identity.constant
    }

    /// Where its kernel comes from.
    pub fn backing(&self) -> &Backing {
        &self.identity.backing
    }

    /// The types of its inputs.
    pub fn input_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.body().input_types()
    }

    /// The types of its outputs.
    pub fn output_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.body().output_types()
    }

    /// The types of its inputs, and then of its outputs.
    pub fn operand_types(&self) -> impl Iterator<Item = &Type> {
        self.input_types().chain(self.output_types())
    }

    /// Whether only the user's reference function can compute it.
    pub fn runs_on_host(&self) -> bool {
        *self.backing() == Backing::Generated && self.body().has_opaque_ops()
    }

    /// Whether its outputs have no elements, whatever the sizes.
    pub fn is_idle(&self) -> bool {
        self.output_types().all(|ty| ty.shape.elements() == Dim::ZERO)
    }

    /// Its kernel, or why it is not one.
    pub fn generated(&self) -> Result<&Generated, DeviceError> {
        self.generated.get_or_init(|| self.lower()).as_ref().map_err(DeviceError::clone)
    }

    /// What it takes at these sizes. Of a region that is not one kernel, only the bytes are known.
    pub fn work(&self, sizes: &Sizes) -> Work {
        let bytes = || self.operand_types().map(|ty| bytes_of(ty, sizes)).sum();
        let work = self.generated().and_then(|generated| Ok(generated.kernel.work(sizes)?));
        work.unwrap_or_else(|_| Work { bytes: bytes(), ..Work::default() })
    }

    /// The bytes of its inputs that are constants.
    pub fn constant_bytes(&self, sizes: &Sizes) -> f64 {
        let inputs = self.input_types().zip(self.constant());
        inputs.filter(|(_, constant)| **constant).map(|(ty, _)| bytes_of(ty, sizes)).sum()
    }

    /// How many of those it reads. A gather reads but a part of its table.
    pub fn weights_read(&self, sizes: &Sizes) -> f64 {
        let held = self.constant_bytes(sizes);
        if held > 0.0 { held.min(self.work(sizes).bytes) } else { 0.0 }
    }

    /// Its composites and other ops in brief.
    pub fn summary(&self) -> &str {
        self.summary.get_or_init(|| describe(self.body()))
    }

    /// Its structure key.
    pub fn key(&self, sizes: &Sizes) -> String {
        self.fingerprint().key(self.body(), self.constant(), sizes)
    }

    /// The key, narrowed to this very signature: numbers are compiled in, so they pick the winner.
    pub fn exact_key(&self, sizes: &Sizes) -> String {
        self.key(sizes) + &self.fingerprint().suffix(sizes)
    }

    /// The values of the names that it uses.
    pub fn own_sizes(&self, sizes: &Sizes) -> Sizes {
        self.fingerprint().own_sizes(sizes)
    }

    fn fingerprint(&self) -> &Fingerprint {
        self.fingerprint.get_or_init(|| Fingerprint::of(self.body(), self.constant()))
    }

    fn lower(&self) -> Result<Generated, DeviceError> {
        let lowered =
            crate::lower(self.body()).map_err(|error| DeviceError::Compile(error.to_string()))?;
        let position = |source: NodeId| {
            let position = self.body().inputs().values().position(|&input| input == source);
            position.expect("constants in memory are holes")
        };
        let mut kernel = lowered.kernel;
        let inputs: Vec<usize> = lowered.sources.into_iter().map(position).collect();
        for (operand, &input) in kernel.inputs.iter_mut().zip(&inputs) {
            operand.constant = self.constant()[input];
        }
        let (starts_as, faults) = (lowered.starts_as.map(position), kernel.fault_output.is_some());
        Ok(Generated { kernel, wiring: Wiring { inputs, starts_as, faults } })
    }
}

/// The bytes of a value, for estimates. One whose size is not known is never worth having.
pub fn bytes_of(ty: &Type, sizes: &Sizes) -> f64 {
    ty.bytes().evaluate(sizes).map_or(f64::INFINITY, |bytes| bytes as f64)
}

/// The signatures of one program.
#[derive(Default)]
pub struct Signatures(Mutex<FxHashMap<Arc<Identity>, Weak<Signature>>>);

impl Signatures {
    /// The signature of `body`, whose inputs are constants where `constant` says so, and the
    /// tensors that fill its holes.
    pub(super) fn intern(
        &self,
        body: &Dag,
        mut constant: Vec<bool>,
        backing: Backing,
    ) -> Result<(Arc<Signature>, Vec<Tensor>), GraphError> {
        let (body, fillings) = make_holes(body)?;
        constant.resize(body.inputs().len(), true);
        let identity = Arc::new(Identity { body, constant, backing });
        let mut known = self.0.lock();
        let signature = known.get(&identity).and_then(Weak::upgrade).unwrap_or_else(|| {
            let signature = Signature::of(Arc::clone(&identity));
            known.insert(identity, Arc::downgrade(&signature));
            signature
        });
        Ok((signature, fillings))
    }

    /// That of a copy of a value of type `ty`.
    pub fn copy(&self, ty: &Type) -> Result<Arc<Signature>, GraphError> {
        let mut body = Dag::default();
        let input = body.push_numbered_input(Type::new(ty.dtype, [ty.shape.elements()]))?;
        body.add_numbered_output(input)?;
        Ok(self.intern(&body, vec![false], Backing::Generated)?.0)
    }

    pub(super) fn forget_unused(&self) {
        self.0.lock().retain(|_, signature| signature.strong_count() > 0);
    }
}

/// `body` with its inputs first, then a new input for each constant that takes a buffer.
fn make_holes(body: &Dag) -> Result<(Dag, Vec<Tensor>), GraphError> {
    let mut overwritten = body.table(false);
    for (id, node) in body.nodes().rev() {
        let is_base = matches!(node.op, Op::Scatter { .. } | Op::UpdateSlice { .. });
        if is_base || (overwritten[id] && matches!(node.op, Op::Reshape(_))) {
            overwritten[node.args[0]] = true;
        }
    }
    let constants = body.nodes().filter_map(|(id, node)| match &node.op {
        Op::Constant(tensor) if tensor.len() != 1 || overwritten[id] => Some((id, tensor.clone())),
        _ => None,
    });
    let (holes, fillings): (Vec<NodeId>, Vec<Tensor>) = constants.unzip();
    let (mut holed, mut moved) = (Dag::default(), body.table(None));
    for &id in body.inputs().values().chain(&holes) {
        moved[id] = Some(holed.push_numbered_input(body[id].ty.clone())?);
    }
    for (id, node) in body.nodes() {
        if moved[id].is_none() {
            let args: Vec<NodeId> = node.args.iter().filter_map(|&arg| moved[arg]).collect();
            moved[id] = Some(holed.push_like(node, &args)?);
        }
    }
    holed.copy_results(body, |id| moved[id].expect("every node was copied"))?;
    Ok((holed, fillings))
}
