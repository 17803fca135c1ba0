//! The order of a line of elements.

use crate::{DType, Scalar};

/// The positions of `length` elements of `dtype`, least first. Equal ones keep their order, and
/// NaNs come last.
pub(super) fn positions(
    dtype: DType,
    length: usize,
    element: impl Fn(usize) -> Scalar,
) -> Vec<usize> {
    let elements = Vec::from_iter((0..length).map(element));
    let mut positions = Vec::from_iter(0..length);
    positions.sort_by(|&a, &b| match (elements[a], elements[b]) {
        (Scalar::Int(a), Scalar::Int(b)) if dtype == DType::U64 => (a as u64).cmp(&(b as u64)),
        (Scalar::Int(a), Scalar::Int(b)) => a.cmp(&b),
        (a, b) => {
            let (a, b) = (a.to_f64(), b.to_f64());
            a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
    });
    positions
}
