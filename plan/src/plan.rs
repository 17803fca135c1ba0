//! A plan as plain data.
//!
//! Values pass from step to step by numbered *ports*, of which the first are the inputs. Such a value
//! gets a new buffer in each run. Every other is in a *slot*, which is reused once the value is dead.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use pleach_graph::{DType, Dim, GraphError, Sizes, Tensor, Type};
use pleach_kernel::{DeviceError, Launch};

use crate::composed::{Composed, Operand, largest};
use crate::{Device, Launchable, RunError, SizeRules, Weight, check_indexable};

/// The expected time of one GPU submit. Desktops reset a GPU that is busy with one for about two
/// seconds, and an estimate for a slow GPU may be short by a factor of a hundred.
const SUBMIT_NS: f64 = 10e6;

/// Everything that a run does, for one size bucket.
pub struct Plan {
    pub(crate) steps: Vec<Step>,
    pub(crate) results: Vec<Supply>,
    pub(crate) ports: usize,
    pub(crate) slots: Vec<Slot>,
    /// By input: the first device whose kernels read it.
    pub(crate) readers: Vec<Option<Device>>,
    /// The inputs that it writes in place.
    pub(crate) overwritten: Vec<usize>,
    pub(crate) rules: Arc<SizeRules>,
    /// The types that its kernels index, and whose sizes can change.
    pub(crate) varying: IndexSet<Type>,
    pub(crate) expected_ns: f64,
}

pub(crate) enum Step {
    /// Puts the value of the first port of each pair in the second, on `device`. One that is there
    /// already is shared.
    Transfer {
        device: Device,
        ports: Vec<(usize, usize)>,
    },
    Launch(Launches),
    /// Has the reference interpreter compute an opaque op.
    HostCall {
        call: Call,
        inputs: Vec<Supply>,
        outputs: Vec<Option<usize>>,
    },
    /// Empties the ports that nothing later reads.
    Release(Vec<usize>),
}

/// Where a result, or an operand of a call on the host, is to be found.
pub(crate) enum Supply {
    Port(usize),
    Constant(Tensor),
}

/// Launches in a row on one device.
pub(crate) struct Launches {
    pub(crate) device: Device,
    /// What each position that the launches name stands for.
    pub(crate) bindings: Vec<Binding>,
    /// The positions whose buffers change from run to run.
    pub(crate) changing: Vec<usize>,
    pub(crate) launches: Vec<Launch>,
    /// By launch.
    pub(crate) calls: Vec<Call>,
    pub(crate) exports: Vec<Export>,
    pub(crate) saves: Vec<Save>,
    /// The first launch that writes state with no way back. None from there on can fail on its inputs.
    pub(crate) renews_from: Option<usize>,
}

/// What a launch is for.
pub(crate) struct Call {
    pub(crate) region: usize,
    pub(crate) kernel: Arc<Launchable>,
    /// Whether it saves what the kernel will overwrite, and is not the kernel itself.
    pub(crate) is_journal: bool,
    /// Each input of the kernel's signature that is a constant: its buffer may hold it repacked.
    pub(crate) constants: Vec<Option<Tensor>>,
}

pub(crate) enum Binding {
    Weight(Arc<Weight>),
    Slot(usize),
    /// The buffer of a port's value.
    Read(usize),
    /// A new buffer for a port's value.
    Write {
        port: usize,
        bytes: Dim,
    },
    /// A buffer of the journal, of this many bytes.
    Saved(Dim),
    /// Where the kernels report a bad index.
    Flag,
}

/// A binding whose buffer becomes a port's value.
pub(crate) struct Export {
    pub(crate) binding: usize,
    pub(crate) port: usize,
    pub(crate) ty: Type,
}

/// A launch that makes an entry of the journal.
pub(crate) struct Save {
    pub(crate) launch: usize,
    pub(crate) input: usize,
    pub(crate) dtype: DType,
    pub(crate) elements: Dim,
}

pub(crate) struct Slot {
    pub(crate) device: Device,
    /// The sizes of the values that it holds in turn.
    pub(crate) tenants: Vec<Dim>,
}

impl Slot {
    pub(crate) fn bytes(&self, sizes: &Sizes) -> Result<usize, GraphError> {
        largest(&self.tenants, sizes)
    }
}

impl Call {
    pub(crate) fn ops(&self) -> &str {
        if self.is_journal { "journal" } else { self.kernel.signature.summary() }
    }

    pub(crate) fn name(&self) -> &str {
        if self.is_journal { "journal" } else { &self.kernel.name }
    }
}

impl Launches {
    /// The launch before which all that can fail must be known not to have.
    pub(crate) fn checkpoint(&self) -> Option<usize> {
        self.renews_from.filter(|_| self.calls.iter().any(|call| call.kernel.may_fail()))
    }

    /// The launches, cut into stretches that are each issued as one. A guarded one starts its own,
    /// and so does the checkpoint.
    pub(crate) fn submits(&self) -> Vec<Range<usize>> {
        let (mut submits, mut total_ns) = (Vec::<Range<usize>>::new(), 0.0);
        let checkpoint = self.checkpoint();
        for (position, Call { kernel, .. }) in self.calls.iter().enumerate() {
            total_ns += kernel.expected_ns;
            let joins = kernel.guard.is_none()
                && checkpoint != Some(position)
                && (self.device.is_cpu() || total_ns <= SUBMIT_NS);
            match submits.last_mut() {
                Some(submit) if joins => submit.end += 1,
                _ => {
                    submits.push(position..position + 1);
                    total_ns = kernel.expected_ns;
                }
            }
        }
        submits
    }
}

impl Plan {
    pub(crate) fn launches(&self) -> impl Iterator<Item = &Launches> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch(launches) => Some(launches),
            _ => None,
        })
    }

    /// The device of each stretch of launches, in order.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.launches().map(|launches| &launches.device)
    }

    /// How many calls on the host a run makes.
    pub fn host_calls(&self) -> usize {
        self.steps.iter().filter(|step| matches!(step, Step::HostCall { .. })).count()
    }

    /// Whether some launch has a guard.
    pub fn has_guards(&self) -> bool {
        self.launches().flat_map(|own| &own.calls).any(|call| call.kernel.guard.is_some())
    }

    /// Checks that a run can be recorded in a command encoder of `gpu`.
    pub fn check_recordable(&self, gpu: &Device) -> Result<(), DeviceError> {
        let problem = match self.devices().find(|device| *device != gpu) {
            Some(device) if device.is_cpu() => {
                "some of it runs on the CPU; compile it with Placement::Wgpu".into()
            }
            Some(device) => format!("some of it runs on another GPU, {}", device.name()),
            None if self.host_calls() > 0 => {
                "it has an opaque op that runs on the host; adopt a GPU kernel for it".into()
            }
            None => return Ok(()),
        };
        Err(DeviceError::Unsupported(format!("the program cannot be recorded: {problem}")))
    }

    /// Whether a run may return before its bad index shows.
    pub fn reports_late(&self) -> bool {
        let on_gpus = self.launches().filter(|launches| !launches.device.is_cpu());
        let mut changing = on_gpus.flat_map(|own| own.changing.iter().map(|&i| &own.bindings[i]));
        changing.any(|binding| matches!(binding, Binding::Flag))
    }

    /// The inputs that it writes in place. Each is state, and its next value is in the same buffer.
    pub fn overwritten_inputs(&self) -> &[usize] {
        &self.overwritten
    }

    /// Whether it writes some of those whole, so that a run which has succeeded cannot be undone.
    pub fn renews_state(&self) -> bool {
        self.launches().any(|launches| launches.renews_from.is_some())
    }

    /// The port of the result at `position`, unless it is a constant.
    pub fn port_of(&self, position: usize) -> Option<usize> {
        if let Supply::Port(port) = self.results[position] { Some(port) } else { None }
    }

    /// Whether the result at `position` is one of the inputs.
    pub fn is_input(&self, position: usize) -> bool {
        self.port_of(position).is_some_and(|port| port < self.readers.len())
    }

    /// The first device whose kernels read `input`.
    pub fn reader_of(&self, input: usize) -> Option<&Device> {
        self.readers[input].as_ref()
    }

    /// How long a run is expected to take.
    pub fn expected_ns(&self) -> f64 {
        self.expected_ns
    }

    /// How many runs in a row make up one submit's worth of time; at least one.
    pub fn runs_per_submit(&self) -> usize {
        /// Estimates for the shortest runs leave out most of their time.
        const MAX_RUNS: usize = 256;
        ((SUBMIT_NS / self.expected_ns) as usize).clamp(1, MAX_RUNS)
    }

    /// The memory that one run works in, without inputs and weights.
    pub fn peak_bytes(&self, sizes: &Sizes) -> Result<u64, GraphError> {
        let bindings = self.launches().flat_map(|launches| &launches.bindings);
        let new = bindings.filter_map(|binding| match binding {
            Binding::Write { bytes, .. } | Binding::Saved(bytes) => Some(sizes.size(bytes)),
            _ => None,
        });
        let all = self.slots.iter().map(|slot| slot.bytes(sizes)).chain(new);
        all.map(|bytes| Ok(bytes? as u64)).sum()
    }

    /// What one run adds to the journal, in bytes.
    pub fn saved_bytes(&self, sizes: &Sizes) -> Result<usize, GraphError> {
        let saves = self.launches().flat_map(|launches| &launches.saves);
        saves
            .map(|own| Ok(sizes.size(&own.elements)? * (own.dtype.size() + size_of::<i32>())))
            .sum()
    }

    /// How many times a run launches something. A runtime may join or split kernels.
    pub fn count_launches(&self, sizes: &Sizes) -> Result<usize, DeviceError> {
        let mut count = self.host_calls();
        for own in self.launches().filter(|own| !own.launches.is_empty()) {
            own.device.reach()?;
            let mut sequence = own.device.sequence(&own.launches)?;
            sequence.resize(sizes)?;
            count += sequence.launches();
        }
        Ok(count)
    }

    /// The ports that its inputs move to, and its launches, if it is no more than one stretch of those.
    pub(crate) fn only_launches(&self) -> Option<(&[(usize, usize)], &Launches)> {
        let [Step::Transfer { ports: moves, .. }, Step::Launch(own), rest @ ..] = &self.steps[..]
        else {
            return None;
        };
        rest.iter().all(|step| matches!(step, Step::Release(_))).then_some((moves, own))
    }

    /// Its launches as one kernel, if they are on one device and write every result once. That
    /// kernel reports no bad index.
    pub fn as_one_kernel(&self) -> Option<Composed> {
        let (moves, own) = self.only_launches()?;
        let operand = |binding: &Binding| match binding {
            Binding::Weight(weight) => Some(Operand::Weight(Arc::clone(weight))),
            Binding::Slot(slot) => Some(Operand::Scratch(self.slots[*slot].tenants.clone())),
            Binding::Read(port) => Some(Operand::Input(moves.iter().find(|own| own.1 == *port)?.0)),
            Binding::Write { port, .. } => (0..self.results.len())
                .find(|&result| self.port_of(result) == Some(*port))
                .map(Operand::Output),
            Binding::Flag => Some(Operand::Scratch(vec![size_of::<u32>().into()])),
            Binding::Saved(_) => None,
        };
        let operands: Vec<_> = own.bindings.iter().map(operand).collect::<Option<_>>()?;
        let is_whole = own.exports.len() == self.results.len();
        let (launches, varying) = (own.launches.clone(), self.varying.iter().cloned().collect());
        is_whole.then_some(Composed { launches, operands, varying })
    }

    pub(crate) fn check_sizes(&self, sizes: &Sizes) -> Result<(), RunError> {
        self.rules.verify(sizes)?;
        self.varying.iter().try_for_each(|ty| check_indexable(ty, sizes))
    }
}
