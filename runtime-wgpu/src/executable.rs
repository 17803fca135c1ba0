//! Kernels that are ready to launch: pipelines, and what each of them binds.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Kernel, Preparation};

use crate::gpu::Gpu;
use crate::pipelines::{Pipeline, Source};
use crate::program::{Packing, Program, Slot};
use crate::{bindings, link};

/// Dispatches that run in order. It is this runtime's only [`Compiled`].
pub(crate) struct Executable {
    pub dispatches: Vec<Arc<Dispatch>>,
    /// The bytes of each scratch buffer.
    pub scratch: Vec<Dim>,
    /// See [`Kernel::fault_output`].
    pub fault_output: Option<usize>,
    /// Where it came from, unless a user wrote it.
    pub generated: Option<Generated>,
    /// For each input of a user's kernel, how the user repacks it.
    pub preparations: Vec<Option<Preparation>>,
    /// Last, because it keeps the device.
    pub gpu: Arc<Gpu>,
}

pub(crate) struct Generated {
    pub program: Program,
    /// The kernel, if it is small enough to join a [chain](crate::chain).
    pub tiny: Option<Kernel>,
}

pub(crate) struct Dispatch {
    pub pipeline: Arc<Pipeline>,
    pub bindings: Vec<Binding>,
    /// The number of a uniform binding, and the `u32`s that it holds.
    pub arguments: Option<(u32, Vec<Dim>)>,
    pub grid: Grid,
}

/// A storage binding of group 0.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub number: u32,
    pub slot: Slot,
    /// Where in the buffer it starts.
    pub offset: u64,
    /// The size that the buffer must have.
    pub bytes: Dim,
    pub writable: bool,
    /// Whether it must show all of `bytes`, rounded up to a word, and no more. Users' do.
    pub exact: bool,
}

/// The workgroups of a dispatch.
pub(crate) enum Grid {
    /// At least so many, over the first two dimensions.
    Linear(Dim),
    Exact([Dim; 3]),
}

impl Executable {
    /// Builds `program` for operands that are no larger than at `sizes`, or than one binding.
    pub fn build(
        gpu: &Arc<Gpu>,
        program: Program,
        tiny: Option<Kernel>,
        sizes: &Sizes,
    ) -> Result<Self, DeviceError> {
        program.check_trips(sizes)?;
        let fitted = bindings::fit(&program, &gpu.caps, sizes)?;
        let dispatches = fitted.passes.iter().map(|pass| {
            let link::Linked { source, bindings, arguments } = link::link(pass, &gpu.caps, sizes);
            let uniform = (!arguments.is_empty()).then_some(bindings.len() as u32);
            let source = Source { text: &source, entry_point: "main", generated: true };
            Ok(Arc::new(Dispatch {
                pipeline: gpu.pipeline(source, &bindings, uniform)?,
                bindings,
                arguments: uniform.map(|number| (number, arguments)),
                grid: Grid::Linear(pass.groups.clone()),
            }))
        });
        Ok(Self {
            gpu: gpu.clone(),
            dispatches: dispatches.collect::<Result<_, DeviceError>>()?,
            scratch: fitted.scratch,
            fault_output: None,
            generated: Some(Generated { program, tiny }),
            preparations: Vec::new(),
        })
    }

    /// Itself, or a rebuilt form if an operand with a named size outgrows a binding at `sizes`.
    pub fn at(self: &Arc<Self>, sizes: &Sizes) -> Result<Arc<Self>, DeviceError> {
        let Some(Generated { program, .. }) = &self.generated else { return Ok(self.clone()) };
        program.check_trips(sizes)?;
        let has_outgrown = |Binding { bytes, .. }: &Binding| {
            bytes.known().is_none() && bindings::windows(bytes, &self.gpu.caps, sizes) > 1
        };
        if self.dispatches.iter().flat_map(|dispatch| &dispatch.bindings).any(has_outgrown) {
            return Self::build(&self.gpu, program.clone(), None, sizes).map(Arc::new);
        }
        Ok(self.clone())
    }

    fn find_packing(&self, input: usize) -> Option<&Packing> {
        self.generated.as_ref()?.program.packings.iter().find(|packing| packing.input == input)
    }
}

impl Compiled for Executable {
    fn code(&self) -> String {
        let mut texts: Vec<_> = self.dispatches.iter().map(|each| &*each.pipeline.text).collect();
        texts.dedup();
        texts.join("\n")
    }

    fn packing(&self, input: usize) -> Option<String> {
        match self.preparations.get(input) {
            Some(preparation) => Some(preparation.as_ref()?.layout.clone()),
            None => Some(self.find_packing(input)?.name.clone()),
        }
    }

    fn pack(&self, input: usize, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        if let Some(Some(preparation)) = self.preparations.get(input) {
            let prepared = (preparation.repack)(tensor).map_err(DeviceError::Compile)?;
            bindings::check_whole(prepared.bytes().len() as u64, &self.gpu.caps)?;
            return Ok(Buffer::Device(self.gpu.upload(prepared.bytes())?));
        }
        let packing = (self.find_packing(input)).ok_or_else(|| {
            DeviceError::Unsupported(format!("input {input} has no packed layout"))
        })?;
        Ok(Buffer::Device(self.gpu.upload((packing.pack)(tensor).bytes())?))
    }
}
