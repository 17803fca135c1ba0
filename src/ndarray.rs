//! Conversions to and from the crate `ndarray`.
//!
//! ```
//! use pleach::ndarray::{from_array, view};
//!
//! let array = ndarray::array![[1.0_f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
//! let tensor = from_array(array.t().to_owned());
//! assert_eq!(tensor.as_slice::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
//! assert_eq!(view::<f32>(&tensor)?, array.t().into_dyn());
//! # Ok::<(), pleach::TensorError>(())
//! ```

use ndarray::{Array, ArrayView, ArrayViewD, Dimension};

use crate::{Element, Input, Tensor, TensorError};

/// `array` as a tensor, which takes over its elements if they are in row-major order.
pub fn from_array<T: Element>(array: Array<T, impl Dimension>) -> Tensor {
    if !array.is_standard_layout() {
        return copy_of(&array.view());
    }
    let (shape, length) = (array.shape().to_vec(), array.len());
    let (mut elements, start) = array.into_raw_vec_and_offset();
    elements.drain(..start.unwrap_or(0));
    elements.truncate(length);
    Tensor::new(&shape, elements).expect("an array has as many elements as its shape")
}

/// `array` as the input of a run: borrowed if it is in row-major order, and otherwise a copy.
pub fn input<T: Element>(array: ArrayView<'_, T, impl Dimension>) -> Input<'_> {
    let borrowed = array.to_slice().and_then(|slice| Input::slice(array.shape(), slice).ok());
    borrowed.unwrap_or_else(|| copy_of(&array).into())
}

/// The elements of `tensor`, if they are `T`s, with no copy.
pub fn view<T: Element>(tensor: &Tensor) -> Result<ArrayViewD<'_, T>, TensorError> {
    // An empty tensor's other axes may multiply to more than ndarray allows.
    let too_large = |_| TensorError::Length { shape: tensor.shape().to_vec(), found: tensor.len() };
    ArrayViewD::from_shape(tensor.shape(), tensor.as_slice()?).map_err(too_large)
}

fn copy_of<T: Element>(array: &ArrayView<'_, T, impl Dimension>) -> Tensor {
    let elements = array.iter().copied().collect();
    Tensor::new(array.shape(), elements).expect("an array has as many elements as its shape")
}
