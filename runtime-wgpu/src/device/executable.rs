//! Kernels that are ready to launch.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, Preparation};
use pleach_platform::OnceLock;

use super::gpu::{Gpu, Pipeline};
use crate::codegen::joint::Member;
use crate::codegen::{Binding, LinkedProgram, LinkedShader, ShaderProgram, link};

/// Dispatches that run in order. It is this runtime's only [`Compiled`](pleach_kernel::Compiled).
pub(crate) struct Executable {
    pub dispatches: Vec<Arc<Dispatch>>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<Dim>,
    pub(super) preparations: Vec<(usize, Preparation)>,
    /// What it was linked from, unless a user wrote it.
    pub(super) program: Option<ShaderProgram>,
    /// What carries out that program's packing, once it is needed.
    pub(super) packer: OnceLock<Arc<Executable>>,
    /// See [`Kernel::fault_output`].
    pub fault_output: Option<usize>,
    /// Its kernel, if that can be a link of a [chain](crate::codegen::chain).
    pub as_link: Option<Kernel>,
    /// What it is in a [joint](crate::codegen::joint) launch, if it can be in one.
    pub as_member: Option<Member>,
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
            packer: OnceLock::new(),
            as_link: None,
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
}
