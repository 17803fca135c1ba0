//! Loads that need no code of their own: an element at an affine index, under affine bounds.

use std::fmt;
use std::ops::Range;

use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Index, Inst, Kernel, Role, Term, Value};
use smallvec::SmallVec;

use crate::launch::evaluate;
use crate::tiles::layout::{Grid, Rows};

/// The roles along which a matrix extends, within one batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Roles {
    pub line: Role,
    pub depth: Role,
}

/// A size and a stride for each axis of one role, outermost first.
#[derive(Clone, Debug)]
pub(crate) struct Walk<T>(SmallVec<[(T, T); 3]>);

/// An index as a sum of parts that each follow one role.
#[derive(Clone, Debug)]
pub(crate) struct Affine<T> {
    offset: T,
    batch: Walk<T>,
    pub line: Walk<T>,
    pub depth: Walk<T>,
}

/// A load, in [`Dim`]s or, once the sizes are known, in numbers.
#[derive(Clone, Debug)]
pub(crate) struct Access<T> {
    pub input: usize,
    pub dtype: DType,
    pub index: Affine<T>,
    /// The element is 0 unless each of these is at least 0 and below its limit.
    pub bounds: Vec<(Affine<T>, T)>,
}

fn number(dim: &Dim, sizes: &Sizes) -> Result<isize, DeviceError> {
    Ok(evaluate(dim, sizes)? as isize)
}

impl<T> Walk<T> {
    /// The size and stride of the innermost axis.
    #[inline]
    pub fn inner(&self) -> &(T, T) {
        self.0.last().expect("a walk has an axis")
    }

    /// Whether its positions are evenly spaced.
    #[inline]
    pub fn is_even(&self) -> bool {
        self.0.len() == 1
    }
}

impl Walk<Dim> {
    fn of(kernel: &Kernel, index: &Index, role: Role) -> Self {
        let step = |axis: Axis| (kernel.axes[axis.0].size.clone(), index.coefficient(axis));
        let mut axes: SmallVec<_> = kernel.axes_of(role).iter().map(step).collect();
        if axes.is_empty() {
            axes.push((Dim::ONE, Dim::ONE));
        }
        Self(axes)
    }

    /// Whether neighbours along the innermost axis are neighbours in memory.
    pub fn is_dense(&self) -> bool {
        self.inner().1 == Dim::ONE
    }

    fn bind(&self, sizes: &Sizes) -> Result<Walk<isize>, DeviceError> {
        let axis = |(size, stride): &_| Ok((number(size, sizes)?, number(stride, sizes)?));
        self.0.iter().map(axis).collect::<Result<_, _>>().map(Walk)
    }
}

impl Walk<isize> {
    /// The offset of the `nth` position.
    #[inline]
    pub fn at(&self, nth: usize) -> isize {
        let (mut rest, mut offset) = (nth as isize, 0);
        for &(size, stride) in self.0[1..].iter().rev() {
            offset += rest % size * stride;
            rest /= size;
        }
        offset + rest * self.0[0].1
    }

    /// The greatest offset of any position.
    fn reach(&self) -> isize {
        self.0.iter().map(|(size, stride)| ((size - 1) * stride).max(0)).sum()
    }

    /// Writes the offsets of its positions, from the `first`.
    pub fn list(&self, first: usize, offsets: &mut [isize]) {
        let stride = self.inner().1;
        self.stretches(first, offsets, |stretch, mut at| {
            for offset in stretch {
                (*offset, at) = (at, at + stride);
            }
        });
    }

    /// Matches `items` to its positions from the `first`. `visit` is given each stretch of them along
    /// the innermost axis, with the offset at which the stretch starts.
    #[inline]
    fn stretches<I>(&self, first: usize, items: &mut [I], mut visit: impl FnMut(&mut [I], isize)) {
        let size = self.inner().0 as usize;
        let (mut nth, mut rest) = (first, items);
        while !rest.is_empty() {
            let length = if self.is_even() { rest.len() } else { size - nth % size };
            let (stretch, later) = rest.split_at_mut(length.min(rest.len()));
            visit(stretch, self.at(nth));
            (nth, rest) = (nth + length, later);
        }
    }
}

impl Affine<Dim> {
    pub fn of(kernel: &Kernel, index: &Index, roles: Roles) -> Option<Self> {
        index.terms().iter().all(|(term, _)| matches!(term, Term::Axis(_))).then(|| Self {
            offset: index.offset().clone(),
            batch: Walk::of(kernel, index, Role::Batch),
            line: Walk::of(kernel, index, roles.line),
            depth: Walk::of(kernel, index, roles.depth),
        })
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Affine<isize>, DeviceError> {
        Ok(Affine {
            offset: number(&self.offset, sizes)?,
            batch: self.batch.bind(sizes)?,
            line: self.line.bind(sizes)?,
            depth: self.depth.bind(sizes)?,
        })
    }
}

impl Affine<isize> {
    /// Its value at the start of a batch.
    pub fn origin(&self, batch: usize) -> isize {
        self.offset + self.batch.at(batch)
    }

    /// The matrix in the buffer at `base`, from one element on. Its depths must lie side by side.
    #[inline]
    pub fn grid<T>(&self, base: *mut T, [batch, line, depth]: [usize; 3]) -> Grid<T> {
        let start = base.wrapping_offset(self.at(batch, depth) + self.line.at(line));
        Grid { start, stride: self.line.inner().1 as usize }
    }

    /// Its greatest value.
    pub fn reach(&self) -> isize {
        self.offset + self.batch.reach() + self.line.reach() + self.depth.reach()
    }

    /// Its value on the first line.
    #[inline]
    pub fn at(&self, batch: usize, depth: usize) -> isize {
        self.origin(batch) + self.depth.at(depth)
    }
}

impl fmt::Display for Affine<isize> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, batch, line, depth } = self;
        write!(f, "{offset} by {:?}, {:?}, {:?}", batch.0, line.0, depth.0)
    }
}

impl Access<Dim> {
    /// The load that `value` is, if its elements need no widening.
    pub fn of(kernel: &Kernel, value: Value, roles: Roles) -> Option<Self> {
        let dtype = kernel.body.ty(value).dtype();
        Self::of_any(kernel, value, roles).filter(|access| access.dtype == dtype)
    }

    /// The unguarded load from 16-bit floats that `value` is.
    pub fn of_halves(kernel: &Kernel, value: Value, roles: Roles) -> Option<Self> {
        let is_half = |access: &Self| matches!(access.dtype, DType::F16 | DType::BF16);
        Self::of_any(kernel, value, roles)
            .filter(|access| is_half(access) && access.bounds.is_empty())
    }

    /// The load that `value` is, if its runs are whole.
    fn of_any(kernel: &Kernel, value: Value, roles: Roles) -> Option<Self> {
        Self::of_load(kernel, value, roles).filter(Self::has_whole_runs)
    }

    /// The load that `value` is.
    pub fn of_load(kernel: &Kernel, value: Value, roles: Roles) -> Option<Self> {
        let Inst::Load { input, index, guard, .. } = &kernel.body[value] else { return None };
        let index = Affine::of(kernel, index, roles)?;
        let bounds = guard
            .iter()
            .map(|bound| Some((Affine::of(kernel, &bound.index, roles)?, bound.limit.clone())));
        let bounds = bounds.collect::<Option<_>>()?;
        Some(Self { input: *input, dtype: kernel.inputs[*input].dtype, index, bounds })
    }

    /// Whether each of its runs is wholly in or wholly out of bounds.
    pub fn has_whole_runs(&self) -> bool {
        let mut inner = self.bounds.iter().map(|(tested, _)| tested.depth.inner());
        inner.all(|(run, step)| *run == Dim::ONE || *step == Dim::ZERO)
    }

    /// Whether each of its lines is one contiguous run.
    pub fn is_in_lines(&self) -> bool {
        self.index.depth.is_dense() && self.index.depth.is_even()
    }

    /// Whether its lines and its depths are evenly spaced, and all in bounds.
    pub fn is_matrix(&self) -> bool {
        self.bounds.is_empty() && self.index.line.is_even() && self.index.depth.is_even()
    }

    /// Whether it is a matrix with its lines side by side.
    pub fn is_in_rows(&self) -> bool {
        self.is_matrix() && self.index.line.is_dense()
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Access<isize>, DeviceError> {
        let bound =
            |(tested, limit): &(Affine<Dim>, _)| Ok((tested.bind(sizes)?, number(limit, sizes)?));
        let bounds = self.bounds.iter().map(bound).collect::<Result<_, DeviceError>>()?;
        Ok(Access { input: self.input, dtype: self.dtype, index: self.index.bind(sizes)?, bounds })
    }
}

/// A block of one batch's matrix. Its depth is whole runs, or lies within one.
#[derive(Clone)]
pub(crate) struct Window {
    pub batch: usize,
    pub lines: Range<usize>,
    pub depths: Range<usize>,
}

impl Access<isize> {
    /// The length of its runs.
    #[inline]
    pub fn run(&self) -> usize {
        self.index.depth.inner().0 as usize
    }

    /// From one element of a run to the next.
    #[inline]
    pub fn step(&self) -> isize {
        self.index.depth.inner().1
    }

    /// A window of a matrix that [is in rows](Access::is_in_rows), in the buffer at `base`.
    pub fn rows<T>(&self, base: *const T, Window { batch, lines, depths }: &Window) -> Rows<T> {
        let corner = self.index.at(*batch, depths.start) + self.index.line.at(lines.start);
        let start = base.wrapping_offset(corner);
        Rows { start, step: self.step(), count: lines.len(), depth: depths.len() }
    }

    /// Fills `table` with the start of each run of each line, or with `zeros` if it is out of bounds.
    pub fn locate<T>(
        &self,
        base: *const T,
        zeros: *const T,
        Window { batch, lines, depths }: &Window,
        table: &mut [*const T],
    ) {
        let mut depth = depths.start;
        for starts in table.chunks_mut(lines.len()) {
            let base = base.wrapping_offset(self.index.at(*batch, depth));
            let stride = self.index.line.inner().1;
            self.index.line.stretches(lines.start, starts, |stretch, at| {
                let mut address = base.wrapping_offset(at);
                for start in stretch {
                    (*start, address) = (address, address.wrapping_offset(stride));
                }
            });
            for (tested, limit) in &self.bounds {
                let (from, stride) = (tested.at(*batch, depth), tested.line.inner().1);
                tested.line.stretches(lines.start, starts, |stretch, at| {
                    // What is out of bounds lies at the ends of a stretch.
                    let is_out =
                        |n: usize| !(0..*limit).contains(&(from + at + n as isize * stride));
                    let (mut first, mut end) = (0, stretch.len());
                    while first < end && is_out(first) {
                        (stretch[first], first) = (zeros, first + 1);
                    }
                    while first < end && is_out(end - 1) {
                        (stretch[end - 1], end) = (zeros, end - 1);
                    }
                });
            }
            depth += self.run();
        }
    }
}
