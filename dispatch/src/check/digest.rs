//! Digests, by which every element of one result is compared with another's.

use std::ops::Range;

use pleach_graph::{DType, Element, Tensor, with_element};

use crate::threads::in_parallel;

/// The most blocks in a digest. Up to this many elements, each is a block.
const MAX_BLOCKS: usize = 1 << 21;

/// Only the worst block of each of this many spans is a suspect, so that suspects are spread out.
const SPANS: usize = 1024;

/// The blocks that one thread sums at a time.
const SHARE: usize = 1 << 17;

/// The sum of a block that holds poison.
const POISONED: f64 = f64::MIN;

/// A sum for each block of a result's elements, weighted so that it tells their order too.
pub(crate) struct Digest {
    sums: Vec<f64>,
    block: usize,
    elements: usize,
}

impl Digest {
    /// `poison` gives the byte that unwritten elements are made of, if there may be any.
    pub(crate) fn of(result: &Tensor, poison: Option<fn(DType) -> u8>, threads: usize) -> Self {
        let (elements, poison) = (result.len(), poison.map(|poison| poison(result.dtype())));
        let block = elements.div_ceil(MAX_BLOCKS).max(1);
        let mut sums = vec![0.0; elements.div_ceil(block)];
        with_element!(result.dtype(), T => {
            let all = result.as_slice::<T>().unwrap_or_default().chunks(SHARE * block);
            in_parallel(threads, sums.chunks_mut(SHARE).zip(all), |(sums, share)| {
                sums.iter_mut().zip(share.chunks(block)).for_each(|(own, block)| *own = sum(block, poison));
            });
        });
        Self { sums, block, elements }
    }

    /// Whether at least half of it is finite.
    pub(crate) fn is_telling(&self) -> bool {
        2 * self.sums.iter().filter(|sum| sum.is_finite()).count() >= self.sums.len()
    }

    /// The blocks that are poisoned or differ from `other`, the worst first: by how much beside the
    /// values there and beside typical ones, and their elements.
    pub(crate) fn suspects(
        &self,
        other: &Self,
    ) -> impl Iterator<Item = (f64, Range<usize>)> + use<> {
        let (span, typical) = (self.sums.len().div_ceil(SPANS).max(1), other.typical_size());
        let distance = |x: f64, y: f64| match (x - y).abs() / (y.abs() + typical) {
            _ if x == POISONED => f64::MAX,
            _ if x == y || x.is_nan() && y.is_nan() => 0.0,
            distance if distance.is_nan() => f64::INFINITY,
            distance => distance,
        };
        let worst = (0..self.sums.len()).step_by(span).map(|start| {
            let blocks = start..self.sums.len().min(start + span);
            let all = blocks.map(|block| (distance(self.sums[block], other.sums[block]), block));
            all.fold((0.0, 0), |worst, next| if next.0 > worst.0 { next } else { worst })
        });
        let mut worst: Vec<(f64, usize)> = worst.filter(|(distance, _)| *distance > 0.0).collect();
        worst.sort_by(|a, b| b.0.total_cmp(&a.0));
        let Self { block, elements, .. } = *self;
        worst
            .into_iter()
            .map(move |(distance, at)| (distance, at * block..elements.min((at + 1) * block)))
    }

    /// The median size of some finite sums that are not 0.
    fn typical_size(&self) -> f64 {
        let sample = self.sums.iter().step_by((self.sums.len() / SPANS) | 1);
        let mut sizes: Vec<f64> =
            sample.map(|sum| sum.abs()).filter(|size| size.is_normal()).collect();
        sizes.sort_by(f64::total_cmp);
        sizes.get(sizes.len() / 2).copied().unwrap_or(f64::MIN_POSITIVE)
    }
}

fn sum<T: Element>(block: &[T], poison: Option<u8>) -> f64 {
    if block.iter().any(|x| bytemuck::bytes_of(x).iter().all(|&byte| Some(byte) == poison)) {
        return POISONED;
    }
    block.iter().zip(16..).map(|(x, weight)| x.to_scalar().to_f64() * f64::from(weight)).sum()
}
