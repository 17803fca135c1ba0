//! Several launches that stand as one kernel, as those of a user's replacement graph do.

use std::any::Any;
use std::sync::Arc;

use pleach_graph::{Dim, GraphError, Sizes, Type};
use pleach_kernel::{Buffer, Compiled, DeviceError, Launch, Sequence, Timing};

use crate::{Device, Weight, check_indexable};

/// Launches in order, with the buffers that only they know of.
pub struct Composed {
    /// Their buffers are positions in `operands`.
    pub(crate) launches: Vec<Launch>,
    pub(crate) operands: Vec<Operand>,
    /// The types of its values whose sizes can change.
    pub(crate) varying: Vec<Type>,
}

pub(crate) enum Operand {
    Input(usize),
    Output(usize),
    Weight(Arc<Weight>),
    /// It holds values of these sizes in turn.
    Scratch(Vec<Dim>),
}

impl Compiled for Composed {
    fn code(&self) -> String {
        Vec::from_iter(self.launches.iter().map(|launch| launch.compiled.code())).join("\n")
    }
}

/// The bytes of a buffer that holds values of these sizes in turn.
pub(crate) fn largest(tenants: &[Dim], sizes: &Sizes) -> Result<usize, GraphError> {
    tenants.iter().try_fold(0, |most, bytes| Ok(sizes.size(bytes)?.max(most)))
}

fn as_composed(launch: &Launch) -> Option<&Composed> {
    (&*launch.compiled as &dyn Any).downcast_ref()
}

/// A buffer of a sequence's own.
enum Local {
    Weight(Arc<Weight>),
    /// Shared by all its composed kernels, which run one after another.
    Scratch(Vec<Dim>),
}

/// A runtime's sequence of the launches within composed kernels, and of any others between them.
struct Flattened {
    device: Device,
    inner: Box<dyn Sequence>,
    /// By inner launch: the launch that it is a part of.
    origins: Vec<usize>,
    locals: Vec<Local>,
    varying: Vec<Type>,
    /// Those of `locals` and, during a call, the caller's after them.
    buffers: Vec<Buffer>,
    /// By local: the bytes of its buffer.
    capacities: Vec<usize>,
}

impl Device {
    /// Strings together `launches`, which may be of composed kernels.
    pub fn sequence(&self, launches: &[Launch]) -> Result<Box<dyn Sequence>, DeviceError> {
        let composed = || launches.iter().filter_map(as_composed);
        if composed().next().is_none() {
            return self.runtime().sequence(launches);
        }
        let (mut locals, mut scratch, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for kernel in composed() {
            let mut used = 0;
            places.extend(kernel.operands.iter().filter_map(|operand| match operand {
                Operand::Input(_) | Operand::Output(_) => None,
                Operand::Weight(weight) => {
                    locals.push(Local::Weight(Arc::clone(weight)));
                    Some(locals.len() - 1)
                }
                Operand::Scratch(sizes) => {
                    if used == scratch.len() {
                        scratch.push(locals.len());
                        locals.push(Local::Scratch(Vec::new()));
                    }
                    if let Local::Scratch(all) = &mut locals[scratch[used]] {
                        all.extend_from_slice(sizes);
                    }
                    used += 1;
                    Some(scratch[used - 1])
                }
            }));
        }
        let (mut flat, mut origins, mut places) = (Vec::new(), Vec::new(), places.into_iter());
        for (origin, launch) in launches.iter().enumerate() {
            let outer = renumbered(launch, |position| position + locals.len());
            match as_composed(launch) {
                None => flat.push(outer),
                Some(kernel) => {
                    let place = |operand: &Operand| match *operand {
                        Operand::Input(input) => outer.inputs[input],
                        Operand::Output(output) => outer.outputs[output],
                        _ => places.next().expect("it was placed above"),
                    };
                    let own = Vec::from_iter(kernel.operands.iter().map(place));
                    flat.extend(kernel.launches.iter().map(|it| renumbered(it, |at| own[at])));
                }
            }
            origins.resize(flat.len(), origin);
        }
        let buffers = locals.iter().map(|local| match local {
            Local::Weight(weight) => Ok(weight.buffer.clone()),
            Local::Scratch(_) => self.runtime().allocate(0),
        });
        Ok(Box::new(Flattened {
            device: self.clone(),
            inner: self.runtime().sequence(&flat)?,
            origins,
            varying: composed().flat_map(|kernel| kernel.varying.clone()).collect(),
            buffers: buffers.collect::<Result<_, _>>()?,
            capacities: vec![0; locals.len()],
            locals,
        }))
    }
}

fn renumbered(launch: &Launch, new: impl Fn(usize) -> usize) -> Launch {
    let [inputs, outputs] =
        [&launch.inputs, &launch.outputs].map(|own| own.iter().copied().map(&new).collect());
    Launch { compiled: Arc::clone(&launch.compiled), inputs, outputs }
}

impl Flattened {
    fn with<T>(
        &mut self,
        buffers: &[Buffer],
        call: impl FnOnce(&mut dyn Sequence, &[Buffer]) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        self.buffers.extend_from_slice(buffers);
        let outcome = call(&mut *self.inner, &self.buffers);
        self.buffers.truncate(self.locals.len());
        outcome.map_err(|error| match error {
            DeviceError::Launch { launch, message } => {
                DeviceError::Launch { launch: self.origins[launch], message }
            }
            other => other,
        })
    }
}

impl Sequence for Flattened {
    fn resize(&mut self, sizes: &Sizes) -> Result<(), DeviceError> {
        let indexable = self.varying.iter().try_for_each(|ty| check_indexable(ty, sizes));
        indexable.map_err(|error| DeviceError::Unsupported(error.to_string()))?;
        // First, since it issues what was held back, which still needs the old buffers.
        self.inner.resize(sizes)?;
        for (position, local) in self.locals.iter().enumerate() {
            let Local::Scratch(tenants) = local else { continue };
            let bytes = largest(tenants, sizes)?;
            if bytes > self.capacities[position] {
                self.buffers[position] = self.device.runtime().allocate(bytes)?;
                self.capacities[position] = bytes;
            }
        }
        Ok(())
    }

    fn run(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.with(buffers, |inner, all| inner.run(all))
    }

    fn enqueue(&mut self, buffers: &[Buffer]) -> Result<(), DeviceError> {
        self.with(buffers, |inner, all| inner.enqueue(all))
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        self.inner.flush()
    }

    fn record(&mut self, buffers: &[Buffer], encoder: &mut dyn Any) -> Result<(), DeviceError> {
        self.with(buffers, |inner, all| inner.record(all, encoder))
    }

    fn time(&mut self, buffers: &[Buffer], repeats: usize) -> Result<Timing, DeviceError> {
        self.with(buffers, |inner, all| inner.time(all, repeats))
    }

    fn launches(&self) -> usize {
        self.inner.launches()
    }
}
