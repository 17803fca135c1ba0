//! Reading and writing single elements of any dtype, quickly.

use std::sync::Arc;

use crate::{DType, Element, Scalar, Tensor, Type, with_element};

/// A tensor's elements, without the indirection of its storage.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Reader<'a> {
    pub(super) fn of(tensor: &'a Tensor) -> Self {
        Self { dtype: tensor.dtype(), bytes: tensor.bytes() }
    }

    #[inline]
    pub(super) fn get(self, position: usize) -> Scalar {
        with_element!(self.dtype, T => {
            let bytes = &self.bytes[position * size_of::<T>()..][..size_of::<T>()];
            bytemuck::checked::pod_read_unaligned::<T>(bytes).to_scalar()
        })
    }
}

/// A tensor being written. It starts as zeros.
pub(super) struct Writer<'a> {
    dtype: DType,
    shape: &'a [usize],
    len: usize,
    words: Vec<i64>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(dtype: DType, shape: &'a [usize]) -> Result<Self, String> {
        let len = shape.iter().fold(1_usize, |len, &size| len.saturating_mul(size));
        let count = len.saturating_mul(dtype.size()).div_ceil(size_of::<i64>());
        let mut words = Vec::new();
        words.try_reserve_exact(count).map_err(|_| {
            format!("the result, {}, is too large for the memory", Type::new(dtype, shape))
        })?;
        words.resize(count, 0);
        Ok(Self { dtype, shape, len, words })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len * self.dtype.size()]
    }

    pub(super) fn get(&self, position: usize) -> Scalar {
        Reader { dtype: self.dtype, bytes: bytemuck::cast_slice(&self.words) }.get(position)
    }

    /// Stores `value`, cast to the tensor's dtype.
    #[inline]
    pub(super) fn set(&mut self, position: usize, value: Scalar) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        with_element!(self.dtype, T => {
            bytes[position * size_of::<T>()..][..size_of::<T>()]
                .copy_from_slice(bytemuck::bytes_of(&T::from_scalar(value)));
        });
    }

    pub(super) fn finish(self) -> Tensor {
        Tensor::from_storage(self.dtype, self.shape, Arc::new(self.words))
            .expect("the words are aligned, and were counted for this shape")
    }
}
