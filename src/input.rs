//! What a caller gives a run: tensors to read, and memory to write to.

use pleach_graph::{DType, Element, Tensor, TensorError, bf16, f16};
use pleach_plan::{Data, Extents};

use crate::DeviceTensor;

/// The inputs of a graph that has none, or of a session that starts from zeros.
pub const NO_INPUTS: [(&str, Tensor); 0] = [];

/// A [`Tensor`], a [`DeviceTensor`] or a borrowed slice, as given to a run. Making one copies no
/// elements.
#[derive(Clone, Debug)]
pub struct Input<'a>(pub(crate) Given<'a>);

#[derive(Clone, Debug)]
pub(crate) enum Given<'a> {
    Shared(Data),
    Borrowed { dtype: DType, shape: Extents, bytes: &'a [u8] },
}

impl<'a> Input<'a> {
    /// `elements` in row-major order. The CPU reads them where they are.
    pub fn slice<T: Element>(shape: &[usize], elements: &'a [T]) -> Result<Self, TensorError> {
        if shape.iter().fold(1, |count, &size| size.saturating_mul(count)) != elements.len() {
            return Err(TensorError::Length { shape: shape.to_vec(), found: elements.len() });
        }
        let bytes = bytemuck::cast_slice(elements);
        Ok(Self(Given::Borrowed { dtype: T::DTYPE, shape: shape.into(), bytes }))
    }

    #[cfg(feature = "wgpu")]
    pub(crate) fn on_device(&self) -> Option<&pleach_plan::DeviceData> {
        if let Given::Shared(data) = &self.0 { data.on_device() } else { None }
    }

    pub(crate) fn borrowed_bytes(&self) -> Option<&'a [u8]> {
        if let Given::Borrowed { bytes, .. } = self.0 { Some(bytes) } else { None }
    }

    /// It as a tensor, which is a copy if it is borrowed.
    pub(crate) fn into_data(self) -> Result<Data, TensorError> {
        match self.0 {
            Given::Shared(data) => Ok(data),
            Given::Borrowed { dtype, shape, bytes } => {
                Tensor::from_bytes(dtype, &shape, bytes).map(Data::Host)
            }
        }
    }
}

impl From<Tensor> for Input<'_> {
    fn from(tensor: Tensor) -> Self {
        Self(Given::Shared(Data::Host(tensor)))
    }
}

impl From<DeviceTensor> for Input<'_> {
    fn from(tensor: DeviceTensor) -> Self {
        Self(Given::Shared(Data::Device(tensor.data)))
    }
}

impl<'a, T: Clone + Into<Input<'a>>> From<&T> for Input<'a> {
    fn from(tensor: &T) -> Self {
        tensor.clone().into()
    }
}

/// The caller's memory for one output: a `&mut [T]` of any element type.
#[derive(Debug)]
pub struct Destination<'a> {
    pub(crate) dtype: DType,
    pub(crate) length: usize,
    memory: Memory<'a>,
}

#[derive(Debug)]
enum Memory<'a> {
    Bytes(&'a mut [u8]),
    /// Not every byte is a `bool`, so kernels are not let near these.
    Bools(&'a mut [bool]),
}

impl Destination<'_> {
    /// Its bytes, if kernels may write them.
    pub(crate) fn bytes(&mut self) -> Option<&mut [u8]> {
        if let Memory::Bytes(bytes) = &mut self.memory { Some(bytes) } else { None }
    }

    /// Copies `tensor`, which has its dtype and length.
    pub(crate) fn fill(&mut self, tensor: &Tensor) -> Result<(), TensorError> {
        match &mut self.memory {
            Memory::Bytes(bytes) => bytes.copy_from_slice(tensor.bytes()),
            Memory::Bools(bools) => bools.copy_from_slice(tensor.as_slice()?),
        }
        Ok(())
    }
}

impl<'a> From<&'a mut [bool]> for Destination<'a> {
    fn from(elements: &'a mut [bool]) -> Self {
        Self { dtype: DType::Bool, length: elements.len(), memory: Memory::Bools(elements) }
    }
}

macro_rules! numeric_destinations {
    ($($number:ty),*) => {$(
        impl<'a> From<&'a mut [$number]> for Destination<'a> {
            fn from(elements: &'a mut [$number]) -> Self {
                let (dtype, length) = (<$number>::DTYPE, elements.len());
                Self { dtype, length, memory: Memory::Bytes(bytemuck::cast_slice_mut(elements)) }
            }
        }
    )*};
}

numeric_destinations!(f32, f16, bf16, f64, i64, u64, i32, u32, i16, u16, i8, u8);
