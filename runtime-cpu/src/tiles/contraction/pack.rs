//! Copying a block of a factor into the layout that register tiles read. The last panel is filled
//! up with zeros. The processor does not foresee these reads, so each is asked for ahead.

use fearless_simd::{dispatch, f32x4, prelude::*};

use super::micro::Micro;
use super::vector::{Float, load, per_line, prefetch, store};
use crate::tiles::layout::{Grid, Lines, Rows};

/// How many rows or lines ahead of the copy its source is asked for.
const AHEAD: usize = 8;

/// An element of a factor, with the copies that lay it out for its tile kernel.
pub(crate) trait Pack: Copy + Default + Send + Sync + 'static {
    /// Packs `lines`, whatever their layout.
    ///
    /// # Safety
    /// They must be readable, and `to` writable over whole panels that are `gap` apart.
    unsafe fn pack_lines(micro: Micro, lines: Lines<Self>, to: *mut Self, gap: usize);

    /// Packs `rows`.
    ///
    /// # Safety
    /// They must be readable, with all that lies between them, and `to` writable over whole panels
    /// that are `gap` apart.
    unsafe fn pack_rows(micro: Micro, rows: Rows<Self>, to: *mut Self, gap: usize);

    /// Copies each line of `rows` to a row of `to`.
    ///
    /// # Safety
    /// They must be readable, and `to` must be this thread's own, with room for them.
    unsafe fn unravel(micro: Micro, rows: Rows<Self>, to: Grid<Self>);
}

impl<T: Float> Pack for T {
    unsafe fn pack_lines(micro: Micro, lines: Lines<T>, to: *mut T, gap: usize) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(micro.level, simd => unsafe { interleave(simd, lines, to, [micro.width, gap]) });
    }

    unsafe fn pack_rows(micro: Micro, rows: Rows<T>, to: *mut T, gap: usize) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(micro.level, simd => unsafe { cut(simd, rows, to, [micro.width, gap]) });
    }

    unsafe fn unravel(micro: Micro, rows: Rows<T>, to: Grid<T>) {
        // SAFETY: the caller's promise is passed on.
        dispatch!(micro.level, simd => unsafe { unravel(simd, rows, to) });
    }
}

/// Where a line starts among panels, whose `width` is a power of two.
#[inline(always)]
fn offset_of(line: usize, width: usize, gap: usize) -> usize {
    (line >> width.trailing_zeros()) * gap + (line & (width - 1))
}

/// Copies a *strip* of two vectors at a time, which is a panel or half of one.
///
/// # Safety
/// As for [`Pack::pack_rows`].
#[inline(always)]
unsafe fn cut<S: Simd, T: Float>(simd: S, rows: Rows<T>, to: *mut T, [width, gap]: [usize; 2]) {
    // Panels may be a power of two apart, so each gets a few depths at a time before the next
    // pushes it out of the cache.
    const DEPTHS_TOGETHER: usize = 4;
    let (lanes, strip) = (T::Native::<S>::LEN, 2 * T::Native::<S>::LEN);
    let (whole, rest) = (rows.count / strip * strip, rows.count % strip);
    let padded = rows.count.next_multiple_of(width);
    let end = rows.at(rows.depth.saturating_sub(1), rows.count);
    let number = |lane: usize| T::from(lane as u8);
    let (zero, numbers) =
        (T::Native::<S>::splat(simd, number(0)), T::Native::<S>::from_fn(simd, number));
    let exist = [numbers.simd_lt(number(rest)), (numbers + number(lanes)).simd_lt(number(rest))];
    for first in (0..rows.depth).step_by(DEPTHS_TOGETHER) {
        for start in (0..padded).step_by(strip) {
            let to = to.wrapping_add(offset_of(start, width, gap));
            for at in first..rows.depth.min(first + DEPTHS_TOGETHER) {
                for line in (0..strip).step_by(per_line::<T>()) {
                    prefetch(rows.at(at + AHEAD, start + line));
                }
                let from = rows.at(at, start);
                // SAFETY: nothing past the last row's end is read, and one depth of a strip is written.
                unsafe {
                    let to = to.add(at * width);
                    if start < whole {
                        store::<S, _>(load(simd, from), to);
                        store::<S, _>(load(simd, from.add(lanes)), to.add(lanes));
                    } else if start >= rows.count {
                        to.write_bytes(0, strip);
                    } else if from.wrapping_add(strip) <= end {
                        store::<S, _>(exist[0].select(load(simd, from), zero), to);
                        store::<S, _>(
                            exist[1].select(load(simd, from.add(lanes)), zero),
                            to.add(lanes),
                        );
                    } else {
                        to.write_bytes(0, strip);
                        to.copy_from_nonoverlapping(from, rest);
                    }
                }
            }
        }
    }
}

/// # Safety
/// As for [`Pack::pack_lines`].
#[inline(always)]
unsafe fn interleave<S: Simd, T: Float>(
    simd: S,
    lines: Lines<T>,
    to: *mut T,
    [width, gap]: [usize; 2],
) {
    for first in (0..lines.count.next_multiple_of(width)).step_by(4) {
        let mut to = Grid { start: to.wrapping_add(offset_of(first, width, gap)), stride: width };
        for starts in lines.starts.chunks_exact(lines.count) {
            let starts = starts.get(first..).unwrap_or_default();
            let mut at = 0;
            if let (&[a, b, c, d, ..], 1) = (starts, lines.step) {
                let later = starts.get(AHEAD..AHEAD + 4).unwrap_or(&starts[..4]);
                while at + 4 <= lines.run {
                    prefetch(later[at / 4 % 4].wrapping_add(at));
                    // SAFETY: four depths of four lines are read, and written to their panel.
                    unsafe {
                        transpose(simd, [a.add(at), b.add(at), c.add(at), d.add(at)], to.at(at, 0));
                    }
                    at += 4;
                }
            }
            for at in at..lines.run {
                for line in 0..4 {
                    // SAFETY: an element of a line that exists is read, and written to its panel.
                    unsafe {
                        let read = |start: &*const T| *start.offset(at as isize * lines.step);
                        *to.at(at, line).start = starts.get(line).map_or(T::default(), read);
                    }
                }
            }
            to = to.at(lines.run, 0);
        }
    }
}

/// # Safety
/// As for [`Pack::unravel`].
#[inline(always)]
unsafe fn unravel<S: Simd, T: Float>(simd: S, rows: Rows<T>, to: Grid<T>) {
    let (Some(last_line), Some(last_depth)) =
        (rows.count.checked_sub(4), rows.depth.checked_sub(4))
    else {
        for line in 0..rows.count {
            for depth in 0..rows.depth {
                // SAFETY: it is an element of the block, on both sides.
                unsafe { *to.at(line, depth).start = *rows.at(depth, line) };
            }
        }
        return;
    };
    // The last square in each direction may overlap the one before.
    for depth in (0..rows.depth).step_by(4) {
        let depth = depth.min(last_depth);
        for line in (0..rows.count).step_by(4) {
            prefetch(rows.at(depth + AHEAD + line / 4 % 4, line));
            let line = line.min(last_line);
            let from = |nth| rows.at(depth + nth, line);
            // SAFETY: the square is within the block, on both sides.
            unsafe { transpose(simd, [from(0), from(1), from(2), from(3)], to.at(line, depth)) };
        }
    }
}

/// Writes the four elements at each of `from` to a column of `to`.
///
/// # Safety
/// They must be readable, and `to` writable over four rows and columns.
#[inline(always)]
unsafe fn transpose<S: Simd, T: Float>(simd: S, from: [*const T; 4], to: Grid<T>) {
    // SAFETY: the caller vouches for the square, and arrays are aligned like their elements.
    unsafe {
        if size_of::<T>() != size_of::<f32>() {
            let row = |at| [0, 1, 2, 3].map(|line| *from[line].add(at));
            return (0..4).for_each(|at| to.at(at, 0).start.cast::<[T; 4]>().write(row(at)));
        }
        let four = |line: usize| from[line].cast::<[f32; 4]>().read();
        let (low, high) = f32x4::load_array(simd, four(0)).interleave(four(2));
        let (other_low, other_high) = f32x4::load_array(simd, four(1)).interleave(four(3));
        let ((w, x), (y, z)) = (low.interleave(other_low), high.interleave(other_high));
        let place = |row: usize| to.at(row, 0).start.cast::<[f32; 4]>();
        place(0).write(w.to_array());
        place(1).write(x.to_array());
        place(2).write(y.to_array());
        place(3).write(z.to_array());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::Isa;

    /// On Skylake, AVX2 fills panels that are made for AVX-512.
    #[test]
    fn narrow_vectors_fill_wide_panels() {
        const DEPTH: usize = 7;
        let micro = Micro { level: Isa::detect(false).1, width: 32, height: 6 };
        let gap = (DEPTH + 1) * micro.width;
        for count in 1..=70_usize {
            let element = |depth: usize, line: usize| (1 + depth * count + line) as f32;
            let source: Vec<_> = (0..DEPTH * count).map(|at| element(0, at)).collect();
            let expected: Vec<_> = (0..count.div_ceil(micro.width) * gap)
                .map(|at| (at % gap / micro.width, at / gap * micro.width + at % micro.width))
                .map(|(depth, line)| match depth {
                    DEPTH => -1.0,
                    _ if line < count => element(depth, line),
                    _ => 0.0,
                })
                .collect();

            let (start, step) = (source.as_ptr(), count as isize);
            let starts: Vec<_> = (0..count).map(|line| start.wrapping_add(line)).collect();
            let lines = Lines { starts: &starts, count, run: DEPTH, step };
            let [mut from_rows, mut from_lines] = [(); 2].map(|()| vec![-1.0; expected.len()]);
            // SAFETY: both views are of `source`, and each target holds whole panels.
            unsafe {
                f32::pack_rows(
                    micro,
                    Rows { start, step, count, depth: DEPTH },
                    from_rows.as_mut_ptr(),
                    gap,
                );
                f32::pack_lines(micro, lines, from_lines.as_mut_ptr(), gap);
            }
            assert_eq!(from_rows, expected, "{count} lines in rows");
            assert_eq!(from_lines, expected, "{count} lines");
        }
    }
}
