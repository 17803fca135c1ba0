//! Structures: regions with holes for their tensor constants.
//!
//! Regions that differ only in their weights have one structure, so they are lowered, compiled and
//! tuned once.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use pleach_graph::{Backing, Dag, Dim, GraphError, NodeId, Op, OpClass, Origin, Tensor, Type};
use pleach_kernel::{Compiled, DeviceError, Kernel};
use rustc_hash::FxHashMap;

use crate::TuningRecord;
use crate::key::Fingerprint;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Outline {
    /// The region. Its inputs are the node's operands, and then the holes.
    pub(crate) body: Dag,
    /// Which of those inputs are the same in every run.
    pub(crate) constant: Vec<bool>,
    pub(crate) backing: Backing,
}

pub(crate) struct Structure {
    pub(crate) outline: Arc<Outline>,
    generated: OnceLock<Result<Generated, DeviceError>>,
    fingerprint: OnceLock<Fingerprint>,
    /// By device and name. Plans keep their kernels alive, so those of losers are freed.
    compiled: Mutex<FxHashMap<(usize, String), Weak<dyn Compiled>>>,
    /// What is known of users' code here, by device and key. It is never taken on trust from disk.
    pub(crate) records: Mutex<FxHashMap<(usize, String), Arc<TuningRecord>>>,
}

/// A structure's kernel, and how its operands relate to the structure's inputs.
pub(crate) struct Generated {
    pub(crate) kernel: Kernel,
    pub(crate) wiring: Wiring,
}

/// Which buffers a launch is given.
#[derive(Clone)]
pub(crate) struct Wiring {
    /// For each input of the kernel, the structure's input.
    pub(crate) inputs: Vec<usize>,
    /// The input that the output must be a copy of before the kernel runs.
    pub(crate) starts_as: Option<usize>,
    /// Whether a fault flag follows the outputs.
    pub(crate) faults: bool,
}

impl Structure {
    pub(crate) fn body(&self) -> &Dag {
        &self.outline.body
    }

    pub(crate) fn input_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.body().inputs().values().map(|&id| &self.body()[id].ty)
    }

    pub(crate) fn output_types(&self) -> impl ExactSizeIterator<Item = &Type> {
        self.body().outputs().values().map(|&id| &self.body()[id].ty)
    }

    /// Whether only the user's reference function can compute it.
    pub(crate) fn runs_on_host(&self) -> bool {
        self.outline.backing == Backing::Generated
            && self.body().nodes().any(|(_, node)| node.op.class() == OpClass::Opaque)
    }

    /// Whether its outputs have no elements, whatever the sizes.
    pub(crate) fn is_idle(&self) -> bool {
        self.output_types().all(|ty| ty.shape.elements() == Dim::ZERO)
    }

    pub(crate) fn generated(&self) -> Result<&Generated, DeviceError> {
        self.generated.get_or_init(|| self.lower()).as_ref().map_err(DeviceError::clone)
    }

    pub(crate) fn fingerprint(&self) -> &Fingerprint {
        self.fingerprint.get_or_init(|| Fingerprint::of(&self.outline))
    }

    /// The kernel called `name` on the device at `position`, which `build` makes unless it is alive.
    pub(crate) fn compiled(
        &self,
        position: usize,
        name: &str,
        build: impl FnOnce() -> Result<Arc<dyn Compiled>, DeviceError>,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let key = (position, name.to_owned());
        if let Some(alive) = self.compiled.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(alive);
        }
        let built = build()?;
        self.compiled.lock().insert(key, Arc::downgrade(&built));
        Ok(built)
    }

    fn lower(&self) -> Result<Generated, DeviceError> {
        let lowered = pleach_fusion::lower(self.body())
            .map_err(|error| DeviceError::Compile(error.to_string()))?;
        let position = |source: NodeId| {
            let position = self.body().inputs().values().position(|&input| input == source);
            position.expect("constants in memory are holes")
        };
        let mut kernel = lowered.kernel;
        let inputs: Vec<usize> = lowered.sources.into_iter().map(position).collect();
        for (operand, &input) in kernel.inputs.iter_mut().zip(&inputs) {
            operand.constant = self.outline.constant[input];
        }
        let (starts_as, faults) = (lowered.starts_as.map(position), kernel.fault_output.is_some());
        Ok(Generated { kernel, wiring: Wiring { inputs, starts_as, faults } })
    }
}

/// The structures of one program.
#[derive(Default)]
pub(crate) struct Structures(Mutex<FxHashMap<Arc<Outline>, Weak<Structure>>>);

impl Structures {
    /// The structure of `body`, whose inputs are constants where `constant` says so, and the
    /// tensors that fill its holes.
    pub(crate) fn intern(
        &self,
        body: &Dag,
        mut constant: Vec<bool>,
        backing: Backing,
    ) -> Result<(Arc<Structure>, Vec<Tensor>), GraphError> {
        let (body, fillings) = make_holes(body)?;
        constant.resize(body.inputs().len(), true);
        let outline = Arc::new(Outline { body, constant, backing });
        let mut known = self.0.lock();
        let structure = known.get(&outline).and_then(Weak::upgrade).unwrap_or_else(|| {
            let structure = Arc::new(Structure {
                outline: Arc::clone(&outline),
                generated: OnceLock::new(),
                fingerprint: OnceLock::new(),
                compiled: Mutex::default(),
                records: Mutex::default(),
            });
            known.insert(outline, Arc::downgrade(&structure));
            structure
        });
        Ok((structure, fillings))
    }

    /// The structure that copies a value of type `ty`.
    pub(crate) fn copy(&self, ty: &Type) -> Result<Arc<Structure>, GraphError> {
        let mut body = Dag::default();
        let ty = Type::new(ty.dtype, [ty.shape.elements()]);
        let input = body.push(Op::Input { name: "in0".into(), ty }, &[], Origin::Unknown)?;
        body.add_output("out0", input, &Origin::Unknown)?;
        Ok(self.intern(&body, vec![false], Backing::Generated)?.0)
    }

    pub(crate) fn forget_unused(&self) {
        self.0.lock().retain(|_, structure| structure.strong_count() > 0);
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
    for (position, &id) in body.inputs().values().chain(&holes).enumerate() {
        let input = Op::Input { name: format!("in{position}").into(), ty: body[id].ty.clone() };
        moved[id] = Some(holed.push(input, &[], Origin::Unknown)?);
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
