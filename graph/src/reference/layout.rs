//! Where each op finds its operands' elements. A *position* counts elements in row-major order.

use smallvec::{SmallVec, smallvec};

use crate::{Dim, Op};

/// The sizes of a value's axes.
pub(super) type Extents = SmallVec<[usize; 6]>;

/// A walk over some of a tensor's elements: an offset, and a size and a stride for each axis.
#[derive(Clone, Debug)]
pub(super) struct Strided {
    offset: isize,
    axes: SmallVec<[(usize, isize); 6]>,
}

impl Strided {
    /// Every element of `shape`, in order.
    pub(super) fn dense(shape: &[usize]) -> Self {
        let mut axes: SmallVec<[_; 6]> = shape.iter().map(|&size| (size, 0)).collect();
        let mut step = 1;
        for (size, stride) in axes.iter_mut().rev() {
            *stride = step;
            step *= *size as isize;
        }
        Self { offset: 0, axes }
    }

    /// The elements of `from`, repeated to `to`.
    pub(super) fn broadcast(from: &[usize], to: &[usize]) -> Self {
        Self::dense(from).repeated(to)
    }

    fn repeated(&self, to: &[usize]) -> Self {
        let mut axes: SmallVec<[_; 6]> = to.iter().map(|&size| (size, 0)).collect();
        for (axis, &(size, stride)) in axes.iter_mut().rev().zip(self.axes.iter().rev()) {
            axis.1 = if size == 1 { 0 } else { stride };
        }
        Self { offset: self.offset, axes }
    }

    /// The view `op`, of shape `to`, of the walk's elements, if it is itself a walk. For a dense
    /// walk, that is every view that only picks elements.
    pub(super) fn view(self, op: &Op, to: &[usize]) -> Option<Self> {
        let mut walk = self;
        match *op {
            Op::Reshape(_) if walk.is_dense() => walk.axes = Self::dense(to).axes,
            Op::WithGradient => {}
            Op::Broadcast(_) => walk = walk.repeated(to),
            Op::Permute(ref order) => walk.axes = order.iter().map(|&i| walk.axes[i]).collect(),
            // A stride that overflows is never taken: the axis then has at most one element.
            Op::Slice { axis, ref start, step, .. } => {
                let stride = walk.axes[axis].1;
                walk.offset =
                    walk.offset.wrapping_add((number(start) as isize).wrapping_mul(stride));
                walk.axes[axis] = (to[axis], stride.wrapping_mul(step as isize));
            }
            Op::Window { axis, size, stride: step, dilation } => {
                let stride = walk.axes[axis].1;
                walk.axes[axis] = (to[axis], stride.wrapping_mul(step as isize));
                walk.axes.insert(axis + 1, (size, stride.wrapping_mul(dilation as isize)));
            }
            _ => return None,
        }
        Some(walk)
    }

    /// For a reduction of `shape` over `axes`: the first element of each group, and a group's
    /// elements counted from its first.
    pub(super) fn reduction(shape: &[usize], axes: &[usize]) -> (Self, Self) {
        let [mut firsts, mut group] = [(); 2].map(|()| Self { offset: 0, axes: smallvec![] });
        for (axis, step) in Self::dense(shape).axes.into_iter().enumerate() {
            if axes.contains(&axis) { &mut group } else { &mut firsts }.axes.push(step);
        }
        (firsts, group)
    }

    fn is_dense(&self) -> bool {
        let shape: Extents = self.axes.iter().map(|&(size, _)| size).collect();
        self.axes == Self::dense(&shape).axes
    }

    /// The positions along the axis `from_end` before the last, from the walk's `nth` element on.
    pub(super) fn line(&self, nth: usize, from_end: usize) -> impl Iterator<Item = usize> + use<> {
        let (size, stride) = self.axes[self.axes.len() - 1 - from_end];
        let start = if size == 0 { 0 } else { self.at(nth) };
        (0..size as isize).map(move |step| start.wrapping_add_signed(step * stride))
    }

    pub(super) fn len(&self) -> usize {
        self.axes.iter().map(|&(size, _)| size).product()
    }

    /// The position of the walk's `nth` element.
    pub(super) fn at(&self, mut nth: usize) -> usize {
        let mut position = self.offset;
        for &(size, stride) in self.axes.iter().rev() {
            position += (nth % size) as isize * stride;
            nth /= size;
        }
        position as usize
    }

    /// The positions of all its elements.
    pub(super) fn positions(&self) -> Positions<'_> {
        let (run, stride) = self.axes.last().copied().unwrap_or((1, 0));
        Positions { walk: self, nth: 0, len: self.len(), run, stride, left: 0, position: 0 }
    }
}

/// Steps along a walk's innermost axis, and works out the others once for each run of it.
pub(super) struct Positions<'a> {
    walk: &'a Strided,
    nth: usize,
    len: usize,
    run: usize,
    stride: isize,
    left: usize,
    position: usize,
}

impl Iterator for Positions<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        if self.left > 0 {
            self.position = self.position.wrapping_add_signed(self.stride);
        } else if self.nth < self.len {
            (self.position, self.left) = (self.walk.at(self.nth), self.run);
            self.nth += self.run;
        } else {
            return None;
        }
        self.left -= 1;
        Some(self.position)
    }
}

/// A shape seen as three axes: those before one axis, that axis, and those after it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Around {
    pub(super) size: usize,
    pub(super) inner: usize,
}

impl Around {
    pub(super) fn axis(shape: &[usize], axis: usize) -> Self {
        Self { size: shape[axis], inner: shape[axis + 1..].iter().product() }
    }

    /// The inverse of [`position`](Self::position).
    pub(super) fn split(self, position: usize) -> (usize, usize, usize) {
        let line = position / self.inner;
        (line / self.size, line % self.size, position % self.inner)
    }

    pub(super) fn position(self, outer: usize, along: usize, inner: usize) -> usize {
        (outer * self.size + along) * self.inner + inner
    }
}

/// Where a matmul finds the row and the column for each of its elements.
#[derive(Clone, Debug)]
pub(super) struct Factors {
    /// The first element of the left operand's row, for each element of the result.
    pub(super) rows: Strided,
    /// The first element of the right operand's column, likewise.
    pub(super) columns: Strided,
    /// The length of both.
    pub(super) depth: usize,
    /// The distance between a column's elements.
    pub(super) width: usize,
}

impl Factors {
    pub(super) fn new(left: &[usize], right: &[usize], result: &[usize]) -> Self {
        let last = result.len() - 1;
        let (mut rows, mut columns) =
            (Strided::broadcast(left, result), Strided::broadcast(right, result));
        rows.axes[last].1 = 0;
        columns.axes[last - 1].1 = 0;
        Self { rows, columns, depth: left[left.len() - 1], width: result[last] }
    }
}

/// The element that `index` picks on an axis of `size`.
pub(super) fn picked(index: i64, size: usize) -> Result<usize, String> {
    let from_start = if index < 0 { index + size as i64 } else { index };
    usize::try_from(from_start)
        .ok()
        .filter(|&picked| picked < size)
        .ok_or_else(|| format!("the index {index} is out of range for an axis of size {size}"))
}

/// Where `length` elements from `start` begin on an axis of `size`. No elements fit anywhere.
pub(super) fn placed(start: i64, length: usize, size: usize) -> Result<usize, String> {
    let start = if length == 0 { 0 } else { start };
    usize::try_from(start).ok().filter(|&start| start <= size - length).ok_or_else(|| {
        format!("{length} elements from {start} are out of range for an axis of size {size}")
    })
}

/// The value of a dimension in an op that has been given numbers.
pub(super) fn number(dim: &Dim) -> i64 {
    dim.known().expect("ops are given numbers before they are applied")
}
