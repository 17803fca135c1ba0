//! Tile kernels: the inner loops for each type of product. One driver serves them all.
//!
//! A new type of float needs a [`TileKernel`], a [`Pack`] for its operands, a line in
//! [`KERNELS`](super::KERNELS), and its recipes in [`Recipe::ranked`](super::Recipe::ranked).

use std::ops::AddAssign;

use fearless_simd::{dispatch, prelude::*};

use super::micro::Micro;
use super::pack::Pack;
use super::registers;
use crate::tiles::layout::{Lines, PanelBlock, Right, Sums};

/// What multiplies blocks of a product's factors.
pub(crate) trait TileKernel: 'static {
    /// An element of a factor, as the inner loops read it.
    type Operand: Pack;
    type Sum: Copy + Default + AddAssign;

    /// Writes the product of `left` with `right` to `sums`, or adds it.
    ///
    /// # Safety
    /// The two must be readable and have the same depth; except beside panels, `left` must be
    /// contiguous. `sums` must be this thread's own, with room for whole panels.
    unsafe fn multiply(
        micro: Micro,
        left: Lines<Self::Operand>,
        right: Right<Self::Operand>,
        sums: Sums<Self::Sum>,
    );
}

impl TileKernel for f32 {
    type Operand = Self;
    type Sum = Self;

    #[inline]
    unsafe fn multiply(micro: Micro, left: Lines, right: Right, sums: Sums) {
        let Sums { grid, accumulates, .. } = sums;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match right {
                Right::Lines(right) => micro.dots(left, right, grid, accumulates),
                Right::F16(right) => micro.dots(left, right, grid, accumulates),
                Right::Bf16(right) => micro.dots(left, right, grid, accumulates),
                Right::Rows(right) => micro.add_rows(left, right, grid, accumulates),
                #[cfg(target_arch = "x86_64")]
                Right::Panels(right) if let Some(simd) = micro.avx512() => {
                    registers::multiply(simd, micro.height, &left, &right, &sums);
                }
                Right::Panels(right) => dispatch!(micro.level, simd => {
                    below_avx512(simd, micro.height, &left, &right, &sums);
                }),
            }
        }
    }
}

/// Spares the build a second copy of the tiles for AVX-512, which would never run.
///
/// # Safety
/// As for [`TileKernel::multiply`].
#[inline(always)]
unsafe fn below_avx512<S: Simd>(
    simd: S,
    height: usize,
    left: &Lines,
    right: &PanelBlock<f32>,
    sums: &Sums,
) {
    if const { S::f32s::LEN < 16 } {
        // SAFETY: the caller's promise is passed on.
        return unsafe { registers::multiply(simd, height, left, right, sums) };
    }
    unreachable!("AVX-512 has vectors of its own");
}

impl TileKernel for f64 {
    type Operand = Self;
    type Sum = Self;

    unsafe fn multiply(micro: Micro, left: Lines<Self>, right: Right<Self>, sums: Sums<Self>) {
        let Right::Panels(right) = right else { unreachable!("its one recipe makes panels") };
        // SAFETY: the caller's promise is passed on.
        dispatch!(micro.level, simd => unsafe {
            registers::multiply(simd, micro.height, &left, &right, &sums);
        });
    }
}
