//! Kernels that are ready to launch.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Kernel, Preparation, Slot};

use super::gpu::{Gpu, Pipeline};
use crate::codegen::{Binding, LinkedProgram, LinkedShader, ShaderProgram, link};

/// Dispatches that run in order. It is this runtime's only [`Compiled`].
pub(crate) struct Executable {
    pub dispatches: Vec<Arc<Dispatch>>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<Dim>,
    preparations: Vec<(usize, Preparation)>,
    /// What it was linked from, unless a user wrote it.
    program: Option<ShaderProgram>,
    /// See [`Kernel::fault_output`].
    pub fault_output: Option<usize>,
    /// Its kernel, if that can be a member of a [chain](crate::codegen::chain).
    pub as_member: Option<Kernel>,
    /// Last, because it keeps the device.
    pub gpu: Arc<Gpu>,
}

pub(crate) struct Dispatch {
    pub shader: LinkedShader,
    pub pipeline: Arc<Pipeline>,
}

impl Executable {
    pub fn new(gpu: &Arc<Gpu>, linked: LinkedProgram) -> Result<Self, DeviceError> {
        let build = |shader| Ok(Arc::new(Dispatch { pipeline: gpu.pipeline(&shader)?, shader }));
        Ok(Self {
            dispatches: linked
                .shaders
                .into_iter()
                .map(build)
                .collect::<Result<_, DeviceError>>()?,
            scratch: linked.scratch,
            preparations: linked.preparations,
            program: None,
            fault_output: None,
            as_member: None,
            gpu: gpu.clone(),
        })
    }

    /// Builds `program` for operands that are no larger than at `sizes`, or than one binding.
    pub fn generated(
        gpu: &Arc<Gpu>,
        program: ShaderProgram,
        sizes: &Sizes,
    ) -> Result<Self, DeviceError> {
        let built = Self::new(gpu, link::program(&program, &gpu.caps, sizes)?)?;
        Ok(Self { program: Some(program), ..built })
    }

    /// Itself, or a rebuilt form if an operand with a named size outgrows a binding at `sizes`.
    pub fn at(self: &Arc<Self>, sizes: &Sizes) -> Result<Arc<Self>, DeviceError> {
        let Some(program) = &self.program else { return Ok(self.clone()) };
        program.check_trips(sizes)?;
        let has_outgrown = |Binding { bytes, .. }: &Binding| {
            bytes.known().is_none() && self.gpu.caps.windows(bytes, sizes) > 1
        };
        if self.dispatches.iter().flat_map(|own| &own.shader.bindings).any(has_outgrown) {
            return Self::generated(&self.gpu, program.clone(), sizes).map(Arc::new);
        }
        Ok(self.clone())
    }

    fn preparation(&self, input: usize) -> Option<&Preparation> {
        self.preparations.iter().find(|(own, _)| *own == input).map(|(_, preparation)| preparation)
    }
}

impl Compiled for Executable {
    fn code(&self) -> String {
        let mut texts: Vec<_> = self.dispatches.iter().map(|own| &*own.shader.source).collect();
        texts.dedup();
        texts.join("\n")
    }

    fn packing(&self, input: usize) -> Option<String> {
        Some(self.preparation(input)?.layout.clone())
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
        let unpacked = || DeviceError::Unsupported(format!("input {input} has no packed layout"));
        let repack = &self.preparation(input).ok_or_else(unpacked)?.repack;
        let packed = repack(tensor).map_err(DeviceError::Compile)?;
        if self.program.is_none() {
            self.gpu.caps.check_binding(packed.bytes().len() as u64)?;
        }
        Ok(Buffer::Device(self.gpu.upload(packed.bytes())?))
    }
}
