//! Users' kernels: safe closures over typed slices.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pleach_graph::{DType, Element, Sizes, Tensor};
use pleach_kernel::{Buffer, Compiled, DeviceError, Port, Preparation, UserRegion};
use pleach_platform::Mutex;

use crate::CpuRuntime;
use crate::launch::{Call, Launcher, Needs, Packing, Prepared};
use crate::machine::Machine;
use crate::memory::LINE;

/// A user's kernel.
pub type Closure = dyn Fn(&CpuCall<'_>) + Send + Sync;

/// One run of a CPU kernel: its operands, their shapes, and the engine's threads.
///
/// Inputs and outputs are numbered as in the pattern, and have the pattern's shapes. A method that
/// is asked for something that is not there panics, which fails the kernel and not the run.
pub struct CpuCall<'a> {
    kernel: &'a Resized,
    call: &'a Call<'a>,
}

impl<'a> CpuCall<'a> {
    /// The elements of an input, in row-major order unless the kernel accepts strides. For a
    /// prepared input, they are those of the prepared tensor.
    #[track_caller]
    pub fn input<T: Element>(&self, position: usize) -> &'a [T] {
        let port = port(&self.kernel.inputs, "input", position);
        let mut start = self.call.input(position);
        let mut contents = port.contents;
        if port.is_prepared {
            // SAFETY: the buffer came from `pack`, which puts this header before the elements.
            (contents, start) = unsafe { (start.cast::<Contents>().read(), start.add(LINE)) };
        }
        contents.expect::<T>("input", position);
        if contents.elements == 0 {
            return &[];
        }
        // SAFETY: the buffer has this many elements, and nothing writes it during the launch.
        let bytes = unsafe { std::slice::from_raw_parts(start, contents.bytes()) };
        &bytemuck::checked::cast_slice(bytes)[port.offset..]
    }

    /// The value of an input that has one element, such as a captured epsilon.
    #[track_caller]
    pub fn scalar<T: Element>(&self, position: usize) -> T {
        self.input(position)[0]
    }

    /// The elements of an output, in row-major order. They start with any values, so the kernel must
    /// write them all. Each output can be taken once.
    #[track_caller]
    #[allow(clippy::mut_from_ref, reason = "each output is handed out once")]
    pub fn output<T: Element>(&self, position: usize) -> &'a mut [T] {
        let Extent { contents, is_taken, .. } = port(&self.kernel.outputs, "output", position);
        contents.expect::<T>("output", position);
        assert!(!is_taken.swap(true, Relaxed), "output {position} was taken twice");
        if contents.elements == 0 {
            return &mut [];
        }
        let start = self.call.output(position);
        // SAFETY: the buffer has this many bytes and is no other operand's, and `is_taken` makes
        // this the only reference to it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, contents.bytes()) };
        if T::DTYPE == DType::Bool {
            bytes.fill(0);
        }
        bytemuck::checked::cast_slice_mut(bytes)
    }

    /// The shape of an input.
    #[track_caller]
    pub fn shape(&self, position: usize) -> &'a [usize] {
        &port(&self.kernel.inputs, "input", position).shape
    }

    /// The distance between neighbours along each axis of an input; 0 along a repeated one.
    #[track_caller]
    pub fn strides(&self, position: usize) -> &'a [usize] {
        &port(&self.kernel.inputs, "input", position).strides
    }

    /// The value of one of the pattern's dimensions, of a tunable constant, or of `axis`.
    #[track_caller]
    pub fn size(&self, name: &str) -> usize {
        let Some((_, value)) = self.kernel.values.iter().find(|(own, _)| **own == *name) else {
            let names: Vec<_> = self.kernel.values.iter().map(|(name, _)| name).collect();
            panic!("there is no size {name:?}; the sizes are {names:?}");
        };
        *value
    }

    /// How many threads [`parallel`](Self::parallel) uses.
    pub fn threads(&self) -> usize {
        self.call.workers.len()
    }

    /// Calls `work` on each of `items`, such as the chunks of an output, on the engine's threads.
    pub fn parallel<I>(&self, items: I, work: impl Fn(I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        let (tasks, items) = (items.len(), Mutex::new(items));
        self.call.team.parallel(tasks, None, &|_, _| {
            let item = items.lock().next();
            item.map(&work);
        });
    }
}

#[track_caller]
fn port<'a>(ports: &'a [Extent], kind: &str, position: usize) -> &'a Extent {
    assert!(
        position < ports.len(),
        "there is no {kind} {position}: the pattern has {}",
        ports.len()
    );
    &ports[position]
}

/// What a buffer holds.
#[derive(Clone, Copy)]
struct Contents {
    dtype: DType,
    elements: usize,
}

impl Contents {
    fn bytes(self) -> usize {
        self.elements * self.dtype.size()
    }

    #[track_caller]
    fn expect<T: Element>(self, kind: &str, position: usize) {
        assert!(self.dtype == T::DTYPE, "{kind} {position} holds {}, not {}", self.dtype, T::DTYPE);
    }
}

/// A [`Port`] at given sizes.
struct Extent {
    contents: Contents,
    shape: Vec<usize>,
    offset: usize,
    strides: Vec<usize>,
    is_prepared: bool,
    is_taken: AtomicBool,
}

impl Extent {
    fn of(port: &Port, sizes: &Sizes) -> Result<Self, DeviceError> {
        let elements = sizes.size(&port.buffer.elements)?;
        Ok(Self {
            contents: Contents { dtype: port.buffer.dtype, elements },
            shape: sizes.shape(&port.shape)?.to_vec(),
            offset: sizes.size(&port.offset)?,
            strides: sizes.shape(&port.strides)?.to_vec(),
            is_prepared: port.preparation.is_some(),
            is_taken: AtomicBool::new(false),
        })
    }
}

struct UserKernel {
    closure: Arc<Closure>,
    region: UserRegion,
}

/// A [`UserKernel`] at given sizes.
struct Resized {
    closure: Arc<Closure>,
    values: Vec<(Arc<str>, usize)>,
    inputs: Vec<Extent>,
    outputs: Vec<Extent>,
}

impl CpuRuntime {
    /// `closure` as a kernel for `region`.
    pub fn compile_user(&self, closure: Arc<Closure>, region: &UserRegion) -> Arc<dyn Compiled> {
        let buffers = |ports: &[Port]| ports.iter().map(|port| port.buffer.clone()).collect();
        let launcher = Box::new(UserKernel { closure, region: region.clone() });
        self.launchable(launcher, buffers(&region.inputs), buffers(&region.outputs))
    }
}

impl Launcher for UserKernel {
    fn code(&self) -> String {
        "a closure of the application's".into()
    }

    fn is_adopted(&self) -> bool {
        true
    }

    fn packing(&self, input: usize) -> Option<&dyn Packing> {
        Some(self.region.inputs.get(input)?.preparation.as_ref()?)
    }

    fn prepare(&self, _: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let UserRegion { sizes: dims, tunables, inputs, outputs } = &self.region;
        let extents = |ports: &[Port]| {
            ports.iter().map(|port| Extent::of(port, sizes)).collect::<Result<Vec<_>, _>>()
        };
        let dims = dims.iter().map(|(name, dim)| Ok((name.clone(), sizes.size(dim)?)));
        let tunables = tunables.iter().map(|(name, value)| Ok((name.clone(), *value as usize)));
        Ok(Box::new(Resized {
            closure: self.closure.clone(),
            values: dims.chain(tunables).collect::<Result<_, DeviceError>>()?,
            inputs: extents(inputs)?,
            outputs: extents(outputs)?,
        }))
    }
}

impl Packing for Preparation {
    fn name(&self) -> String {
        self.layout.clone()
    }

    /// Only the header's size is known ahead; it gives the size of the rest.
    fn bytes(&self) -> usize {
        LINE
    }

    fn pack(&self, machine: &Machine, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        let tensor = (self.repack)(tensor).map_err(DeviceError::Compile)?;
        let (header, bytes) =
            (Contents { dtype: tensor.dtype(), elements: tensor.len() }, tensor.bytes());
        let block = machine.pool.allocate(LINE + bytes.len())?;
        // SAFETY: the block is new, starts on a cache line, and has room for both.
        unsafe {
            block.as_mut_ptr().cast::<Contents>().write(header);
            block.as_mut_ptr().add(LINE).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(block.into())
    }
}

impl Prepared for Resized {
    fn needs(&self) -> Needs {
        Needs::default()
    }

    unsafe fn run(&self, call: &Call<'_>) {
        // One buffer may have been given in two places, and the closure gets its outputs as `&mut`.
        let ports = self.inputs.iter().chain(&self.outputs).zip(call.operands);
        let starts = ports.filter(|(port, _)| port.contents.elements > 0).map(|(_, &start)| start);
        for (position, output) in self.outputs.iter().enumerate() {
            let uses = starts.clone().filter(|&start| start == call.output(position)).count();
            assert!(uses <= 1, "output {position} is in the buffer of another operand");
            output.is_taken.store(false, Relaxed);
        }
        (self.closure)(&CpuCall { kernel: self, call });
    }
}
