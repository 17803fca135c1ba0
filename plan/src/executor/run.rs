//! What sets one run of a plan apart from another, besides its inputs.

use std::any::Any;
use std::sync::Arc;

use pleach_fusion::flow::Signature;
use pleach_graph::{Sizes, Type};
use pleach_kernel::{Buffer, DeviceError, Launch, Timing};

use crate::plan::Call;
use crate::{Data, Device, DeviceData, Diagnosis, Journal, RunError, Spares};

/// The terms of one run.
pub struct Run<'a> {
    /// The values of the named dimensions.
    pub sizes: &'a Sizes,
    /// When its launches reach their device.
    pub issue: Issue<'a>,
    /// The caller's buffers, each with the port whose value it is for.
    pub destinations: &'a [(usize, DeviceData)],
    /// Where results look for a buffer first.
    pub spares: Option<&'a mut Spares>,
    /// Where what it overwrites is saved. A plan that overwrites an input needs one.
    pub journal: Option<&'a mut Journal>,
    /// Who sees each launch. They are then issued one by one. A recorded run has none.
    pub watcher: Option<&'a dyn Watcher>,
    /// What explains a bad index that shows after the run has returned.
    pub diagnosis: Option<Diagnosis>,
    /// Whether a bad index is let through, as position 0.
    pub ignores_faults: bool,
}

/// When launches reach their device.
pub enum Issue<'a> {
    /// Before the run returns.
    Now,
    /// By the workspace's next flush. Until then every input and result must be kept.
    Deferred,
    /// When the application submits this command encoder.
    Recorded(&'a mut dyn Any),
}

impl<'a> Run<'a> {
    /// A run that is issued at once, and gives its results new buffers.
    pub fn new(sizes: &'a Sizes) -> Self {
        Self {
            sizes,
            issue: Issue::Now,
            destinations: &[],
            spares: None,
            journal: None,
            watcher: None,
            diagnosis: None,
            ignores_faults: false,
        }
    }

    /// Where `device` is to write the value of `port`.
    pub(super) fn buffer_for(
        &mut self,
        port: usize,
        device: &Device,
        bytes: usize,
    ) -> Result<Buffer, DeviceError> {
        let mut given = self.destinations.iter();
        match (given.find(|(own, data)| *own == port && data.device == *device), &mut self.spares) {
            (Some((_, data)), _) => Ok(data.buffer.clone()),
            (None, Some(spares)) => spares.take(device, bytes),
            (None, None) => device.runtime().allocate(bytes),
        }
    }

    pub(super) fn journal(&mut self) -> &mut Journal {
        self.journal.as_mut().expect("a plan that overwrites an input is given a journal")
    }
}

/// Sees each launch of a run, while its operands are still in their buffers.
pub trait Watcher {
    /// Whether each launch is to be waited for, and timed.
    fn is_timed(&self) -> bool;

    /// Whether it wants just the time of each of a GPU's submits, which are issued as in any run.
    /// It then sees none of their launches.
    fn times_submits(&self) -> bool {
        false
    }

    /// Is told that time.
    fn see_submit(&self, _time: Timing) {}

    /// An error stops the run.
    fn see(&self, launch: &Seen<'_>) -> Result<(), RunError>;
}

/// A launch that was just issued or is about to be, or a call on the host that was just made.
pub struct Seen<'a> {
    /// What it took, if that was asked for and the device could tell.
    pub time: Option<Timing>,
    pub(super) call: &'a Call,
    pub(super) buffers: Option<(&'a Launch, &'a [Buffer])>,
    pub(super) sizes: &'a Sizes,
}

impl Seen<'_> {
    /// The position of its region, its ops in brief, its kernel's name, and its device.
    pub fn describe(&self) -> (usize, &str, &str, &Device) {
        (self.call.region, self.call.ops(), self.call.name(), &self.call.kernel.device)
    }

    /// Whether it only saves what its kernel is about to overwrite.
    pub fn is_journal(&self) -> bool {
        self.call.is_journal
    }

    /// What its kernel computes.
    pub fn signature(&self) -> &Arc<Signature> {
        &self.call.kernel.signature
    }

    /// The inputs and the outputs of the signature, unless it is a call on the host.
    pub fn operands(&self) -> Result<[Vec<Data>; 2], RunError> {
        let (Some((launch, buffers)), kernel) = (self.buffers, &self.call.kernel) else {
            return Ok(Default::default());
        };
        let data = |buffer: usize, ty: &Type| -> Result<Data, RunError> {
            let (buffer, shape) = (buffers[buffer].clone(), self.sizes.shape(&ty.shape)?);
            Ok(Data::Device(DeviceData::new(kernel.device.clone(), buffer, ty.dtype, &shape)))
        };
        let inputs = kernel.signature.input_types().enumerate().map(|(input, ty)| {
            let read = kernel.wiring.inputs.iter().position(|&read| read == input);
            match &self.call.constants[input] {
                Some(tensor) => Data::Host(tensor.clone()).reshape(&self.sizes.shape(&ty.shape)?),
                None => {
                    data(launch.inputs[read.expect("it is asked of a kernel that reads all")], ty)
                }
            }
        });
        let outputs = launch.outputs.iter().zip(kernel.signature.output_types());
        let outputs = outputs.map(|(&buffer, ty)| data(buffer, ty));
        Ok([inputs.collect::<Result<_, _>>()?, outputs.collect::<Result<_, _>>()?])
    }
}
