//! The rig: one kernel, set up to run by itself on given inputs.

use std::sync::Arc;

use pleach_fusion::flow::Signature;
use pleach_graph::{DType, Sizes, Tensor};
use pleach_kernel::{Buffer, DeviceError, Launch, Sequence, Timing};
use pleach_plan::{Device, Launchable, RunError, Weight, Weights};
use pleach_platform::CLOCK_STEP;

pub(crate) struct Rig<'a> {
    signature: Arc<Signature>,
    device: Device,
    has_flag: bool,
    sizes: &'a Sizes,
    /// Gives an output that the kernel writes in part its first value. It is not timed: a plan often
    /// does without it, and it would hide the differences between schedules.
    copy: Option<Box<dyn Sequence>>,
    sequence: Box<dyn Sequence>,
    /// Rigs that read an input in the same layout share it.
    inputs: Vec<Arc<Weight>>,
}

impl<'a> Rig<'a> {
    /// `inputs` are those of the kernel's signature.
    pub(crate) fn new(
        kernel: &Launchable,
        inputs: &[Tensor],
        weights: &Weights,
        sizes: &'a Sizes,
    ) -> Result<Self, DeviceError> {
        let Launchable { signature, device, wiring, .. } = kernel;
        let first_output = wiring.inputs.len() + usize::from(wiring.starts_as.is_some());
        let (mut placed, mut sequences) = (Vec::new(), Vec::new());
        let copy = kernel.copy.as_deref().zip(wiring.starts_as.as_slice().into());
        for (kernel, reads) in copy.into_iter().chain([(kernel, &wiring.inputs[..])]) {
            let compiled = kernel.compiled.clone().expect("only compiled kernels are tried");
            let first = placed.len();
            for (position, &input) in reads.iter().enumerate() {
                placed.push(weights.get(device, &*compiled, position, &inputs[input])?);
            }
            let outputs = kernel.signature.output_types().len() + usize::from(kernel.wiring.faults);
            let outputs = (first_output..first_output + outputs).collect();
            let launch = Launch { compiled, inputs: (first..placed.len()).collect(), outputs };
            let mut sequence = device.sequence(&[launch])?;
            sequence.resize(sizes)?;
            sequences.push(sequence);
        }
        let (sequence, copy) = (sequences.pop().expect("the kernel's own"), sequences.pop());
        let (signature, device) = (Arc::clone(signature), device.clone());
        Ok(Self {
            signature,
            device,
            has_flag: wiring.faults,
            sizes,
            copy,
            sequence,
            inputs: placed,
        })
    }

    /// New buffers to write to, each filled with the byte for its dtype. They suit every rig for
    /// the same signature.
    pub(crate) fn outputs(&self, fill: fn(DType) -> u8) -> Result<Vec<Buffer>, RunError> {
        let mut outputs = Vec::new();
        for ty in self.signature.output_types() {
            outputs.push(self.device.filled(self.sizes.size(&ty.bytes())?, fill(ty.dtype))?);
        }
        outputs.extend(self.has_flag.then(|| self.device.filled(size_of::<u32>(), 0)).transpose()?);
        Ok(outputs)
    }

    /// Runs the kernel, and reads `outputs` back.
    pub(crate) fn results(&mut self, outputs: &[Buffer]) -> Result<Vec<Tensor>, RunError> {
        let buffers = self.buffers(outputs);
        self.copy.iter_mut().chain([&mut self.sequence]).try_for_each(|own| own.run(&buffers))?;
        let results = self.signature.output_types().zip(outputs).map(|(ty, buffer)| {
            Ok(self.device.runtime().download(buffer, ty.dtype, &self.sizes.shape(&ty.shape)?)?)
        });
        results.collect()
    }

    /// The time of so many `launches` in a row. With `cold`, the operands start outside the caches.
    pub(crate) fn time(
        &mut self,
        outputs: &[Buffer],
        launches: usize,
        cold: bool,
    ) -> Result<Timing, DeviceError> {
        let buffers = self.buffers(outputs);
        if cold {
            self.device.runtime().flush_caches(&buffers);
        }
        let Timing { ns, clock } = self.sequence.time(&buffers, launches)?;
        // What ends within one step of a coarse clock may have taken all of it.
        Ok(Timing { ns: ns.max(CLOCK_STEP.as_nanos() as f64), clock })
    }

    fn buffers(&self, outputs: &[Buffer]) -> Vec<Buffer> {
        self.inputs.iter().map(|input| &input.buffer).chain(outputs).cloned().collect()
    }
}
