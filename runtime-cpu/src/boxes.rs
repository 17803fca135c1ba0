//! A range of row-major positions over several axes, as a few boxes: a range along each axis.

use std::ops::Range;

/// Calls `visit` for each of the boxes that together hold the positions `flat` of a grid of `sizes`.
/// It first writes the box to `bounds`, from position `at`: a start and an end for each axis.
#[inline]
pub(crate) fn for_each_box(
    sizes: &[usize],
    flat: Range<usize>,
    bounds: &mut [i64],
    at: usize,
    mut visit: impl FnMut(&mut [i64]),
) {
    let mut position = flat.start;
    while position < flat.end {
        // The box grows outwards for as long as it holds the whole of the axes within.
        let (mut rest, mut volume, mut is_growing) = (position, 1, true);
        for (axis, &size) in sizes.iter().enumerate().rev() {
            let start;
            (rest, start) = if axis == 0 { (0, rest) } else { (rest / size, rest % size) };
            let length = match flat.end - position {
                _ if !is_growing => 1,
                left if volume == 1 => left.min(size - start),
                left => (left / volume).min(size - start),
            };
            bounds[at + 2 * axis] = start as i64;
            bounds[at + 2 * axis + 1] = (start + length) as i64;
            volume *= length;
            is_growing &= length == size;
        }
        visit(bounds);
        position += volume;
    }
}

/// Where the `nth` of `count` nearly equal parts of `0..length` starts. In a browser, a `usize` would
/// not hold the product.
#[inline]
pub(crate) fn part_start(length: usize, nth: usize, count: usize) -> usize {
    (length as u64 * nth as u64 / count as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boxes_hold_each_position_once_in_order() {
        for (start, end) in (0..=60).flat_map(|start| (start..=60).map(move |end| (start, end))) {
            let (mut seen, mut boxes) = (Vec::new(), 0);
            for_each_box(&[3, 4, 5], start..end, &mut [0; 6], 0, |bounds| {
                boxes += 1;
                for i in bounds[0]..bounds[1] {
                    for j in bounds[2]..bounds[3] {
                        seen.extend((bounds[4]..bounds[5]).map(|k| (i * 20 + j * 5 + k) as usize));
                    }
                }
            });
            assert_eq!(seen, Vec::from_iter(start..end));
            assert!(boxes <= 5);
        }
    }
}
