//! Copying a block of a factor into panels. The last panel is filled up with zeros.

use fearless_simd::{dispatch, f32x4, prelude::*};

use super::layout::{Lines, Panels};
use super::micro::{Micro, load, store};

impl Micro {
    /// Panels that lie one after another from `start`, each over `depth`.
    pub fn packed(self, start: *const f32, depth: usize) -> Panels {
        Panels { start, step: self.width as isize, gap: (self.width * depth) as isize }
    }

    /// Packs `lines`, whatever their layout.
    ///
    /// # Safety
    /// They must be readable, and `to` writable over whole panels that are `gap` apart.
    pub unsafe fn pack_lines(self, lines: Lines, to: *mut f32, gap: usize) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { transpose(simd, lines, to, gap) });
    }

    /// Packs `count` lines that lie side by side from `from`, with `step` from one depth to the next.
    ///
    /// # Safety
    /// They must be readable over `depth`, and `to` writable over whole panels that are `gap` apart.
    pub unsafe fn pack_rows(
        self,
        (from, step): (*const f32, isize),
        (count, depth): (usize, usize),
        to: *mut f32,
        gap: usize,
    ) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(self.level, simd => unsafe { cut(simd, (from, step), (count, depth), to, gap) });
    }
}

/// # Safety
/// As for [`Micro::pack_rows`].
#[inline(always)]
unsafe fn cut<S: Simd>(
    simd: S,
    (from, step): (*const f32, isize),
    (count, depth): (usize, usize),
    to: *mut f32,
    gap: usize,
) {
    // Panels are often a power of two apart, so each gets a few depths at a time before the next
    // pushes it out of the cache.
    const DEPTHS_TOGETHER: usize = 8;
    let (lanes, width) = (S::f32s::LEN, 2 * S::f32s::LEN);
    for first in (0..depth).step_by(DEPTHS_TOGETHER) {
        for panel in 0..count.div_ceil(width) {
            let lines = count - panel * width;
            for at in first..depth.min(first + DEPTHS_TOGETHER) {
                // SAFETY: only the lines that exist are read, and one depth of a panel is written.
                unsafe {
                    let from = from.offset(at as isize * step).add(panel * width);
                    let to = to.add(panel * gap + at * width);
                    if lines >= width {
                        store::<S>(load(simd, from), to);
                        store::<S>(load(simd, from.add(lanes)), to.add(lanes));
                    } else {
                        to.write_bytes(0, width);
                        to.copy_from_nonoverlapping(from, lines);
                    }
                }
            }
        }
    }
}

/// # Safety
/// As for [`Micro::pack_lines`].
#[inline(always)]
unsafe fn transpose<S: Simd>(simd: S, lines: Lines, to: *mut f32, gap: usize) {
    let width = 2 * S::f32s::LEN;
    for first in (0..lines.count.next_multiple_of(width)).step_by(4) {
        let mut to = to.wrapping_add(first / width * gap + first % width);
        for starts in lines.starts.chunks_exact(lines.count) {
            let starts = starts.get(first..).unwrap_or_default();
            let mut at = 0;
            while let ([a, b, c, d, ..], 1, true) = (starts, lines.step, at + 4 <= lines.run) {
                // SAFETY: four depths of four lines are read, and written to their panel.
                unsafe {
                    let four = |line: &*const f32| line.add(at).cast::<[f32; 4]>().read();
                    let [a, b, c, d] = [four(a), four(b), four(c), four(d)];
                    let (low, high) = f32x4::load_array(simd, a).interleave(c);
                    let (other_low, other_high) = f32x4::load_array(simd, b).interleave(d);
                    let ((w, x), (y, z)) = (low.interleave(other_low), high.interleave(other_high));
                    let place = |depth: usize| to.add((at + depth) * width).cast::<[f32; 4]>();
                    place(0).write(w.to_array());
                    place(1).write(x.to_array());
                    place(2).write(y.to_array());
                    place(3).write(z.to_array());
                }
                at += 4;
            }
            for at in at..lines.run {
                for line in 0..4 {
                    // SAFETY: an element of a line that exists is read, and written to its panel.
                    unsafe {
                        let read = |start: &*const f32| *start.offset(at as isize * lines.step);
                        *to.add(at * width + line) = starts.get(line).map_or(0.0, read);
                    }
                }
            }
            to = to.wrapping_add(lines.run * width);
        }
    }
}
