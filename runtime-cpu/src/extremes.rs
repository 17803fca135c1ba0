//! The least and the greatest of the `f32`s that several threads have seen.

use std::slice;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use fearless_simd::{Level, dispatch, prelude::*};

/// The keys of the least and the greatest of no values.
const NOTHING: (i32, i32) = (i32::MAX, i32::MIN);

/// They are kept as [`key`]s, so the order in which values come does not matter.
#[repr(align(128))]
pub(crate) struct Extremes {
    level: Level,
    least: AtomicI32,
    greatest: AtomicI32,
}

/// An integer that is ordered as the float with these `bits` is, with NaNs beyond the infinities.
/// The key of a key is the bits again.
#[inline(always)]
fn key(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// The extremes of `rows` that are finite and no shorter than two vectors.
#[inline(always)]
fn of_finite<'a, S: Simd>(simd: S, rows: impl Iterator<Item = &'a [f32]>) -> Option<[f32; 2]> {
    let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
    let mut least = S::f32s::splat(simd, f32::INFINITY);
    let (mut greatest, mut zeros) = (-least, zero);
    for row in rows {
        // The last pair may overlap the one before.
        let (last, mut at) = (row.len().checked_sub(2 * lanes)?, 0);
        while at < row.len() {
            let (a, b) = row[at.min(last)..][..2 * lanes].split_at(lanes);
            let (a, b) = (S::f32s::from_slice(simd, a), S::f32s::from_slice(simd, b));
            (least, greatest) = (least.min(a.min(b)), greatest.max(a.max(b)));
            (zeros, at) = ((a + b).mul_add(zero, zeros), at + 2 * lanes);
        }
    }
    let ends = [-(-least).reduce_max(), greatest.reduce_max()];
    (zeros.reduce_sum() == 0.0 && ends[0] <= ends[1]).then_some(ends)
}

impl Extremes {
    pub(crate) fn new(level: Level) -> Self {
        Self { level, least: NOTHING.0.into(), greatest: NOTHING.1.into() }
    }

    pub(crate) fn forget(&self) {
        self.least.store(NOTHING.0, Relaxed);
        self.greatest.store(NOTHING.1, Relaxed);
    }

    /// Takes in so many `rows` of one `length`, which are `stride` apart.
    ///
    /// # Safety
    /// They must be readable, and no other thread may write them.
    pub(crate) unsafe fn see(&self, start: *const f32, [rows, length]: [usize; 2], stride: isize) {
        // SAFETY: the caller vouches for the rows.
        let row = |row: usize| unsafe {
            slice::from_raw_parts(start.offset(row as isize * stride), length)
        };
        let rows = (0..rows).map(row);
        let found = dispatch!(self.level, simd => of_finite(simd, rows.clone()));
        let keys = |(least, greatest): (i32, i32), value: &f32| {
            let own = key(value.to_bits() as i32);
            (least.min(own), greatest.max(own))
        };
        let (least, greatest) = match found {
            Some(ends) => ends.iter().fold(NOTHING, keys),
            None => rows.flatten().fold(NOTHING, keys),
        };
        // Most values are no news, and then the threads go on sharing the cache line.
        if least < self.least.load(Relaxed) || greatest > self.greatest.load(Relaxed) {
            self.least.fetch_min(least, Relaxed);
            self.greatest.fetch_max(greatest, Relaxed);
        }
    }

    /// The least and the greatest, which are both NaN if any value was.
    pub(crate) fn get(&self) -> [f32; 2] {
        let ends = [&self.least, &self.greatest];
        let ends = ends.map(|end| f32::from_bits(key(end.load(Relaxed)) as u32));
        if ends.iter().any(|end| end.is_nan()) { [f32::NAN; 2] } else { ends }
    }
}
