//! Made-up inputs, for measuring a kernel before its real inputs are known.

use pleach_graph::{DType, Element, Scalar, Tensor, with_element};
use pleach_kernel::DeviceError;
use rayon::prelude::*;

use crate::Error;

/// The elements that one generator fills. The result does not depend on the number of threads.
const CHUNK: usize = 1 << 16;

/// The values that made-up elements take: floats from the first pair, integers from the second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Domain {
    pub(crate) floats: (f32, f32),
    pub(crate) integers: (i64, i64),
}

impl Domain {
    /// Domains to try in turn, for a kernel whose indices must be below `limit`. The later ones
    /// suit roots, logarithms and masks.
    pub(crate) fn ladder(limit: Option<i64>) -> [Self; 3] {
        let integers = limit.map_or((-9, 9), |limit| (0, (limit - 1).max(0)));
        [
            Self { floats: (-1.0, 1.0), integers },
            Self { floats: (0.5, 1.5), integers: (0, 1) },
            Self { floats: (0.01, 0.5), integers: (0, 0) },
        ]
    }
}

/// A tensor of random elements from `domain`, the same for the same `seed`.
pub(crate) fn made_up(
    dtype: DType,
    shape: &[usize],
    domain: Domain,
    seed: u64,
) -> Result<Tensor, Error> {
    with_element!(dtype, T => {
        let (mut elements, count) = (Vec::<T>::new(), shape.iter().product::<usize>());
        let bytes = (count * dtype.size()) as u64;
        elements.try_reserve_exact(count).map_err(|_| DeviceError::OutOfMemory { bytes })?;
        elements.par_extend(rayon::iter::repeat_n(T::from_scalar(Scalar::Int(0)), count).with_min_len(CHUNK));
        elements.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, elements)| {
            fill(elements, domain, fastrand::Rng::with_seed(seed << 32 | chunk as u64));
        });
        Ok(Tensor::new(shape, elements)?)
    })
}

fn fill<T: Element>(elements: &mut [T], domain: Domain, mut random: fastrand::Rng) {
    let (Domain { floats: (low, high), integers: (least, most) }, dtype) = (domain, T::DTYPE);
    elements.fill_with(|| {
        T::from_scalar(match dtype {
            DType::Bool => Scalar::Int(random.bool().into()),
            _ if dtype.is_float() => Scalar::Float((low + (high - low) * random.f32()).into()),
            _ => Scalar::Int(random.i64(least..=most)),
        })
    });
}
