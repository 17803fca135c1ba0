//! An [`Executable`] as the dispatcher sees it.

use std::sync::Arc;

use pleach_graph::{Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Launch, Preparation, Sequence, Slot};

use super::executable::Executable;
use super::sequence::GpuSequence;
use crate::codegen::{self, Packing};

impl Executable {
    fn preparation(&self, input: usize) -> Option<&Preparation> {
        self.preparations.iter().find(|(own, _)| *own == input).map(|(_, preparation)| preparation)
    }

    fn packing_of(&self, input: usize) -> Option<&Packing> {
        self.program.as_ref()?.packing.as_ref().filter(|packing| packing.input == input)
    }

    fn pack_on_device(&self, packing: &Packing, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        let (gpu, sizes) = (&self.gpu, Sizes::default());
        let build =
            || Self::generated(gpu, codegen::packer(packing, &gpu.caps), &sizes).map(Arc::new);
        let compiled = self.packer.get().cloned().map_or_else(build, Ok)?;
        let compiled = self.packer.get_or_init(|| compiled).clone();
        let launch = Launch { compiled, inputs: vec![0], outputs: vec![1] };
        let buffers = [gpu.upload(tensor.bytes())?, gpu.allocate(packing.bytes)?];
        let (buffers, mut sequence) =
            (buffers.map(|own| Buffer::Device(own)), GpuSequence::new(gpu, &[launch])?);
        sequence.resize(&sizes)?;
        sequence.run(&buffers)?;
        let [_, packed] = buffers;
        Ok(packed)
    }
}

impl Compiled for Executable {
    fn code(&self) -> String {
        let mut texts: Vec<_> = self.dispatches.iter().map(|own| &*own.shader.source).collect();
        texts.dedup();
        texts.join("\n")
    }

    fn packing(&self, input: usize) -> Option<String> {
        let packed = self.packing_of(input).map(|packing| &packing.layout);
        packed.or(self.preparation(input).map(|own| &own.layout)).cloned()
    }

    /// A buffer cannot be bound twice if it is written, so the loads go to the output's binding. A
    /// thread makes all the loads of a position before its stores, and no other stores there.
    fn in_place(&self, pairs: &[[usize; 2]]) -> Option<Arc<dyn Compiled>> {
        let mut program = self.program.clone()?;
        for access in program.passes.iter_mut().flat_map(|pass| &mut pass.accesses) {
            let pair = pairs.iter().find(|&&[input, _]| access.slot == Slot::Input(input));
            access.slot = pair.map_or(access.slot, |&[_, output]| Slot::Output(output));
        }
        Some(Arc::new(Self::generated(&self.gpu, program, &Sizes::default()).ok()?))
    }

    fn pack(&self, input: usize, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        if let Some(packing) = self.packing_of(input) {
            return self.pack_on_device(packing, tensor);
        }
        let unpacked = || DeviceError::Unsupported(format!("input {input} has no packed layout"));
        let repack = &self.preparation(input).ok_or_else(unpacked)?.repack;
        let packed = repack(tensor).map_err(DeviceError::Compile)?;
        if self.program.is_none() {
            self.gpu.caps.check_binding(packed.bytes().len() as u64)?;
        }
        Ok(Buffer::Device(self.gpu.upload(packed.bytes())?))
    }
}
