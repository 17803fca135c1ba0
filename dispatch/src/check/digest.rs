//! Digests, by which every element of one result is compared with another's.

use std::ops::Range;

use pleach_graph::{Element, Tensor, with_element};
use pleach_platform::in_parallel;

/// The most blocks in a digest. Up to this many elements, each is a block.
const MAX_BLOCKS: usize = 1 << 21;

/// Only the worst block of each of this many spans is a suspect, so that suspects are spread out.
const SPANS: usize = 1024;

/// The elements that one thread sums at a time.
const SHARE: usize = 1 << 17;

/// A brief digest has blocks of this many elements, unless there would be fewer than `BRIEF_BLOCKS`.
const BRIEF_BLOCK: usize = 16;
const BRIEF_BLOCKS: usize = 1 << 14;

/// The mark of a block that holds poison. Other bits are for NaN and the two infinities.
const POISONED: u8 = 1;

/// For each block of a result's elements, the sum of the finite ones, weighted so that it tells their
/// order too, and marks for the others.
pub(crate) struct Digest {
    sums: Vec<f64>,
    marks: Vec<u8>,
    block: usize,
    elements: usize,
}

impl Digest {
    /// One that tells single elements apart, as far as it can.
    pub(crate) fn of(result: &Tensor, threads: usize) -> Self {
        Self::in_blocks(result, 1, None, threads)
    }

    /// One that takes far less memory than `result`, whose unwritten elements are made of `poison`.
    pub(crate) fn brief(result: &Tensor, poison: u8, threads: usize) -> Self {
        let block = (result.len() / BRIEF_BLOCKS).clamp(1, BRIEF_BLOCK);
        Self::in_blocks(result, block, Some(poison), threads)
    }

    fn in_blocks(result: &Tensor, least: usize, poison: Option<u8>, threads: usize) -> Self {
        let (elements, block) = (result.len(), result.len().div_ceil(MAX_BLOCKS).max(least));
        let count = elements.div_ceil(block);
        let (mut sums, mut marks, share) =
            (vec![0.0; count], vec![0; count], SHARE.div_ceil(block));
        with_element!(result.dtype(), T => {
            let all = result.as_slice::<T>().unwrap_or_default().chunks(share * block);
            let shares = sums.chunks_mut(share).zip(marks.chunks_mut(share)).zip(all);
            in_parallel(threads, shares, |((sums, marks), share)| {
                for ((sum, marks), block) in sums.iter_mut().zip(marks).zip(share.chunks(block)) {
                    (*sum, *marks) = summarise(block, poison);
                }
            });
        });
        Self { sums, marks, block, elements }
    }

    /// Whether at least half of it is finite.
    pub(crate) fn is_telling(&self) -> bool {
        let blocks = self.sums.iter().zip(&self.marks);
        2 * blocks.filter(|&(sum, &marks)| sum.is_finite() && marks == 0).count() >= self.sums.len()
    }

    /// The blocks that are poisoned or differ from `other`, the worst first: by how much beside the
    /// values there and beside typical ones, and their elements.
    pub(crate) fn suspects(
        &self,
        other: &Self,
    ) -> impl Iterator<Item = (f64, Range<usize>)> + use<> {
        let (span, typical) = (self.sums.len().div_ceil(SPANS).max(1), other.typical_size());
        let distance = |block: usize| {
            let (x, y) = (self.sums[block], other.sums[block]);
            match (x - y).abs() / (y.abs() + typical) {
                _ if self.marks[block] & POISONED != 0 => f64::MAX,
                _ if self.marks[block] != other.marks[block] => f64::INFINITY,
                _ if x == y || x.is_nan() && y.is_nan() => 0.0,
                distance if distance.is_nan() => f64::INFINITY,
                distance => distance,
            }
        };
        let worst = (0..self.sums.len()).step_by(span).map(|start| {
            let blocks = start..self.sums.len().min(start + span);
            let all = blocks.map(|block| (distance(block), block));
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

/// The sum and the marks of `block`.
fn summarise<T: Element>(block: &[T], poison: Option<u8>) -> (f64, u8) {
    let (mut sum, mut marks) = (0.0, 0);
    for (element, weight) in block.iter().zip(16..) {
        match element.to_scalar().to_f64() {
            _ if bytemuck::bytes_of(element).iter().all(|&byte| Some(byte) == poison) => {
                marks |= POISONED
            }
            x if x.is_finite() => sum += x * f64::from(weight),
            f64::INFINITY => marks |= 2,
            f64::NEG_INFINITY => marks |= 4,
            _ => marks |= 8,
        }
    }
    (sum, marks)
}
