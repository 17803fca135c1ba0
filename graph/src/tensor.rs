//! Tensors in host memory.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::{DType, Element, Scalar, TensorError, Type, with_element};

/// Memory that a tensor can share: a vector, a mapped file, a pooled buffer.
pub trait Storage: Send + Sync + 'static {
    /// The bytes, which stay the same and at the same address for as long as `self` is shared.
    fn bytes(&self) -> &[u8];

    /// A hint that the bytes will not be read soon. A mapped file gives its pages back.
    fn release(&self) {}
}

impl<T: Element> Storage for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// An immutable array in host memory, in row-major order. Cloning shares the elements.
///
/// Tensors are equal if they have the same dtype, shape and bits.
///
/// ```
/// # use pleach_graph::{DType, Tensor};
/// let tensor = Tensor::new(&[2, 2], vec![1.0_f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(tensor, Tensor::from_fn(&[2, 2], |position| position as f32 + 1.0));
/// assert_eq!(tensor.as_slice::<f32>()?[2], 3.0);
/// assert_eq!(Tensor::zeros(DType::I64, &[3]).as_slice::<i64>()?, [0; 3]);
/// # Ok::<(), pleach_graph::TensorError>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    storage: Arc<dyn Storage>,
}

impl Tensor {
    /// A tensor that takes over `elements`.
    pub fn new<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self, TensorError> {
        let found = elements.len();
        if count(shape) != Some(found) {
            return Err(TensorError::Length { shape: shape.to_vec(), found });
        }
        Ok(Self { dtype: T::DTYPE, shape: shape.into(), storage: Arc::new(elements) })
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::from_fn(&[], |_| value)
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        Self::from_scalars(dtype, shape, |_| Scalar::Int(0))
    }

    /// A tensor whose element at each row-major position is `element(position)`.
    ///
    /// # Panics
    /// As a `Vec` does, if the elements would take more than `isize::MAX` bytes.
    pub fn from_fn<T: Element>(shape: &[usize], element: impl FnMut(usize) -> T) -> Self {
        let elements: Vec<T> = (0..count(shape).unwrap_or(usize::MAX)).map(element).collect();
        Self { dtype: T::DTYPE, shape: shape.into(), storage: Arc::new(elements) }
    }

    /// Like [`from_fn`](Self::from_fn), with each element cast to `dtype`.
    pub fn from_scalars(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Self {
        with_element!(dtype, T => Self::from_fn(shape, |position| T::from_scalar(element(position))))
    }

    /// A tensor with a copy of `bytes`, which are in this machine's byte order.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, TensorError> {
        check_bytes(dtype, shape, bytes, |needed| bytes.len() == needed)?;
        let mut words = vec![0_i64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Ok(Self { dtype, shape: shape.into(), storage: Arc::new(words) })
    }

    /// A tensor over the start of `storage`, which must be aligned for `dtype`.
    pub fn from_storage(
        dtype: DType,
        shape: &[usize],
        storage: Arc<dyn Storage>,
    ) -> Result<Self, TensorError> {
        let bytes = storage.bytes();
        check_bytes(dtype, shape, bytes, |needed| bytes.len() >= needed)?;
        if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Err(TensorError::Misaligned(dtype));
        }
        Ok(Self { dtype, shape: shape.into(), storage })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its dtype and shape.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        count(&self.shape).expect("checked when the tensor was made")
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements as bytes, in this machine's byte order.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[..self.len() * self.dtype.size()]
    }

    /// Says that the elements will not be read soon, as by [`Storage::release`]. They stay readable.
    #[doc(hidden)]
    pub fn release(&self) {
        self.storage.release();
    }

    /// The elements, if they are `T`s.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        match self.bytes() {
            _ if T::DTYPE != self.dtype => {
                Err(TensorError::DType { held: self.dtype, asked: T::DTYPE })
            }
            [] => Ok(&[]),
            bytes => Ok(bytemuck::checked::cast_slice(bytes)),
        }
    }

    /// The element at a row-major position.
    ///
    /// # Panics
    /// If the position is past the end.
    pub fn get(&self, position: usize) -> Scalar {
        let bytes = &self.bytes()[position * self.dtype.size()..][..self.dtype.size()];
        with_element!(self.dtype, T => bytemuck::checked::pod_read_unaligned::<T>(bytes).to_scalar())
    }

    /// The elements in row-major order, whatever their dtype.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> {
        (0..self.len()).map(|position| self.get(position))
    }

    /// Whether the two are equal, and share their elements.
    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self == other
    }

    /// The same elements in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        if count(shape) != Some(self.len()) {
            return Err(TensorError::Length { shape: shape.to_vec(), found: self.len() });
        }
        Ok(Self { shape: shape.into(), ..self.clone() })
    }
}

fn count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))
}

fn check_bytes(
    dtype: DType,
    shape: &[usize],
    bytes: &[u8],
    suffices: impl Fn(usize) -> bool,
) -> Result<(), TensorError> {
    let needed = count(shape).and_then(|count| count.checked_mul(dtype.size()));
    match needed.filter(|&needed| suffices(needed)) {
        None => {
            Err(TensorError::Length { shape: shape.to_vec(), found: bytes.len() / dtype.size() })
        }
        Some(needed) if dtype == DType::Bool && bytes[..needed].iter().any(|&byte| byte > 1) => {
            Err(TensorError::NotBool)
        }
        Some(_) => Ok(()),
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    fn from(elements: Vec<T>) -> Self {
        Self { dtype: T::DTYPE, shape: [elements.len()][..].into(), storage: Arc::new(elements) }
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Tensor {
    fn from(elements: [T; N]) -> Self {
        Vec::from(elements).into()
    }
}

impl<T: Element> From<T> for Tensor {
    fn from(element: T) -> Self {
        Self::scalar(element)
    }
}

impl From<&Tensor> for Tensor {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (Arc::ptr_eq(&self.storage, &other.storage) || self.bytes() == other.bytes())
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // A prefix tells weights apart well enough, and spares reading them whole.
        const PREFIX_BYTES: usize = 256;
        let bytes = self.bytes();
        (self.dtype, &self.shape, &bytes[..bytes.len().min(PREFIX_BYTES)]).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<_> = self.scalars().take(SHOWN).map(|x| x.display(self.dtype)).collect();
        let more = if self.len() > SHOWN { ", ..." } else { "" };
        write!(f, "{} {{{}{more}}}", self.ty(), shown.join(", "))
    }
}
