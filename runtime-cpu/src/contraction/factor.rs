//! One operand of a product, and how blocks of it reach the inner loops.
//!
//! A plain load is read where it lies. Anything else (a narrow dtype, dequantisation, a gather) is
//! computed by a tile map, a block at a time, along whichever direction reads memory in order.

use std::slice;

use pleach_graph::{DType, Dim, Sizes, bf16, f16};
use pleach_kernel::{Inst, Kernel, Role, RuntimeError, Value};

use super::FEW_ROWS;
use super::access::{Access, Roles, Window};
use super::layout::{Grid, Lines, Panels};
use super::micro::{Block, Micro};
use super::scratch::{Room, Scratch};
use crate::launch::{Call, Worker, count};
use crate::machine::Machine;
use crate::tile::{BoundTileMap, Tile, TileMap, TileSpec};

/// Runs this short are read in place whatever their step, as their cache lines are soon reused.
const SHORT_RUN: i64 = 4;

/// The direction in which neighbouring elements are neighbours in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Along {
    Depth,
    Lines,
}

/// The form in which the inner loops are to get a factor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Lines,
    /// Panels that are read many times, and so are worth a copy.
    Panels,
    /// Panels that are read once or twice.
    PanelsOnce,
}

/// Where a factor's elements come from.
pub(crate) enum Factor {
    Loaded(Box<Access<Dim>>),
    Computed(TileMap, Along),
    /// Contiguous lines of 16-bit floats, which dot products widen as they go.
    Halves(Box<Access<Dim>>),
    /// The input holds whole panels, for each batch in turn.
    Packed {
        input: usize,
        lines: usize,
        depth: usize,
    },
}

enum Source {
    /// With the run of zeros that stands for those out of bounds.
    Lines(Access<isize>, Vec<f32>),
    Rows(Access<isize>),
    Halves(Access<isize>),
    Computed(BoundTileMap, Along),
    Packed {
        input: usize,
        lines: usize,
        depth: usize,
    },
}

/// A factor at known sizes, with its share of the scratch memory.
pub(crate) struct Reader {
    source: Source,
    micro: Micro,
    wanted: Wanted,
    table: Room,
    values: Room,
    panels: Room,
}

/// A block of a right-hand factor.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    Lines(Lines<'a>),
    F16(Lines<'a, f16>),
    Bf16(Lines<'a, bf16>),
    Panels { panels: Panels, count: usize, next: *const f32 },
}

impl Wanted {
    /// Panels, to be multiplied by so many rows.
    pub fn panels_for(rows: usize) -> Self {
        if rows <= 2 * FEW_ROWS { Self::PanelsOnce } else { Self::Panels }
    }
}

impl Along {
    /// The direction in which most of the loads beneath `value` are dense.
    pub fn of(kernel: &Kernel, value: Value, roles: Roles) -> Self {
        let dependence = kernel.dependence();
        let dense_loads = |role: Role, across: Role| {
            let Some(axis) = kernel.axes_of(role).iter().next_back() else { return 0 };
            let is_dense = |load: &Value| match &kernel.body[*load] {
                Inst::Load { index, .. } => index.stride(axis, &dependence) == Some(Dim::ONE),
                _ => false,
            };
            let loads = kernel.body.needed_by([value], |_| false).into_iter().filter(is_dense);
            // A matrix outweighs the vectors that scale it.
            loads
                .map(
                    |load| {
                        if dependence[load.index()].meets(kernel.axes_of(across)) { 8 } else { 1 }
                    },
                )
                .sum::<usize>()
        };
        let is_short = kernel.axes_of(roles.depth).iter().next_back().is_none_or(|axis| {
            kernel.axes[axis.0].size.known().is_some_and(|run| run <= SHORT_RUN)
        });
        let has_lines = !kernel.axes_of(roles.line).is_empty();
        let prefers_lines =
            dense_loads(roles.line, roles.depth) > dense_loads(roles.depth, roles.line);
        if has_lines && (is_short || prefers_lines) { Self::Lines } else { Self::Depth }
    }
}

impl Factor {
    /// A factor for the left-hand side, which for dot products must be `contiguous`.
    pub fn by_lines(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
        contiguous: bool,
    ) -> Result<Self, RuntimeError> {
        let suits = |access: &Access<Dim>| {
            if contiguous { access.is_in_lines() } else { has_close_runs(access) }
        };
        match Access::of(kernel, value, roles).filter(suits) {
            Some(access) => Ok(Self::Loaded(access.into())),
            None if contiguous => Self::computed(machine, kernel, value, roles, Along::Depth),
            None => Self::computed(machine, kernel, value, roles, Along::of(kernel, value, roles)),
        }
    }

    /// A factor for the right-hand side of dot products.
    pub fn by_dots(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
    ) -> Result<Self, RuntimeError> {
        match Access::of_halves(kernel, value, roles).filter(Access::is_in_lines) {
            Some(access) => Ok(Self::Halves(access.into())),
            None => Self::by_lines(machine, kernel, value, roles, true),
        }
    }

    /// A factor for the right-hand side of register tiles.
    pub fn by_panels(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
    ) -> Result<Self, RuntimeError> {
        let suits = |access: &Access<Dim>| access.is_in_rows() || access.is_in_lines();
        match Access::of(kernel, value, roles).filter(suits) {
            Some(access) => Ok(Self::Loaded(access.into())),
            None => Self::computed(machine, kernel, value, roles, Along::of(kernel, value, roles)),
        }
    }

    fn computed(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        Roles { line, depth }: Roles,
        along: Along,
    ) -> Result<Self, RuntimeError> {
        let (rows, columns) = if along == Along::Depth { (line, depth) } else { (depth, line) };
        let spec = TileSpec { rows, columns, given: None, yields: Some(value) };
        Ok(Self::Computed(TileMap::new(machine, kernel, spec)?, along))
    }

    /// Whether its lines lie side by side in memory.
    pub fn is_in_rows(&self) -> bool {
        match self {
            Self::Loaded(access) => access.is_in_rows(),
            Self::Computed(_, along) => *along == Along::Lines,
            Self::Halves(_) | Self::Packed { .. } => false,
        }
    }

    /// The length of its runs, if a window must respect them.
    pub fn run(&self, sizes: &Sizes) -> Result<Option<usize>, RuntimeError> {
        match self {
            Self::Loaded(access) if !access.index.depth.is_even() => {
                Ok(Some(count(&access.index.depth.inner().0, sizes)?))
            }
            _ => Ok(None),
        }
    }

    /// What reads it, in windows of at most so many lines and depths.
    pub fn reader(
        &self,
        sizes: &Sizes,
        micro: Micro,
        wanted: Wanted,
        (lines, depths): (usize, usize),
        scratch: &mut Scratch,
    ) -> Result<Reader, RuntimeError> {
        let padded = lines.next_multiple_of(micro.width);
        let (mut runs, mut values) = (1, Room::default());
        let source = match self {
            Self::Loaded(access) if wanted != Wanted::Lines && access.is_in_rows() => {
                Source::Rows(access.bind(sizes)?)
            }
            Self::Loaded(access) => {
                let access = access.bind(sizes)?;
                runs = depths.div_ceil(access.run().max(1));
                let reach =
                    access.run().min(depths).saturating_sub(1) * access.step().unsigned_abs();
                let zeros =
                    if access.bounds.is_empty() { Vec::new() } else { vec![0.0; reach + 1] };
                Source::Lines(access, zeros)
            }
            Self::Halves(access) => Source::Halves(access.bind(sizes)?),
            Self::Computed(map, along) => {
                values = match along {
                    Along::Depth => scratch.reserve_grid(lines, depths),
                    Along::Lines => scratch.reserve_grid(depths, padded),
                };
                Source::Computed(map.bind(sizes)?, *along)
            }
            &Self::Packed { input, lines, depth } => Source::Packed { input, lines, depth },
        };
        let is_copied = wanted != Wanted::Lines
            && !matches!(source, Source::Packed { .. } | Source::Computed(_, Along::Lines));
        let table = scratch.reserve::<*const f32>(lines * runs);
        let panels = scratch.reserve::<f32>(if is_copied { padded * depths } else { 0 });
        Ok(Reader { source, micro, wanted, table, values, panels })
    }

    /// The generated code, if it has any.
    pub fn code(&self) -> String {
        match self {
            Self::Computed(map, _) => map.code(),
            _ => String::new(),
        }
    }
}

fn has_close_runs(access: &Access<Dim>) -> bool {
    let (run, step) = access.index.depth.inner();
    *step == Dim::ONE || (step.is_never_negative() && run.known().is_some_and(|n| n <= SHORT_RUN))
}

impl Reader {
    /// The bytes of workspace that its tile map needs.
    pub fn workspace(&self) -> usize {
        match &self.source {
            Source::Computed(map, _) => map.workspace(),
            _ => 0,
        }
    }

    /// The lines of `window`, which last until it next reads on this worker.
    ///
    /// # Safety
    /// `window` must not be empty, and be within the factor and the limits given to
    /// [`Factor::reader`]. The call and the worker's scratch must be those of its launch.
    pub unsafe fn lines<'w>(&self, call: &Call, worker: &'w Worker, window: &Window) -> Lines<'w> {
        let (count, depth) = (window.lines.len(), window.depths.len());
        // SAFETY: the table is this reader's own, and has room for every run of a window.
        let table = |runs| unsafe {
            slice::from_raw_parts_mut(self.table.start(worker.scratch()), count * runs)
        };
        match &self.source {
            Source::Lines(access, zeros) => {
                let (run, base) = (access.run().min(depth), call.input(access.input).cast());
                let starts = table(depth / run);
                access.locate(base, zeros.as_ptr(), window, starts);
                Lines { starts, count, run, step: access.step() }
            }
            Source::Computed(map, along) => {
                // SAFETY: the caller's promise is passed on.
                let values = unsafe { self.compute(map, *along, call, worker, window) };
                let (apart, step) =
                    if *along == Along::Depth { (values.stride, 1) } else { (1, values.stride) };
                let starts = table(1);
                for (line, start) in starts.iter_mut().enumerate() {
                    *start = values.start.wrapping_add(line * apart);
                }
                Lines { starts, count, run: depth, step: step as isize }
            }
            _ => unreachable!("the others are only right-hand factors"),
        }
    }

    /// `window` in the form that was wanted. Panels must start at a multiple of their width.
    ///
    /// # Safety
    /// As for [`lines`](Self::lines).
    pub unsafe fn right<'w>(&self, call: &Call, worker: &'w Worker, window: &Window) -> Right<'w> {
        let (micro, lines, depth) = (self.micro, window.lines.len(), window.depths.len());
        let (width, count) = (micro.width as isize, lines.div_ceil(micro.width));
        let (copy, gap) = (self.panels.start(worker.scratch()), micro.width * depth);
        let panels = match &self.source {
            Source::Halves(access) => {
                // SAFETY: the caller's promise is passed on.
                return unsafe {
                    match access.dtype {
                        DType::F16 => Right::F16(self.halves(access, call, worker, window)),
                        _ => Right::Bf16(self.halves(access, call, worker, window)),
                    }
                };
            }
            _ if self.wanted == Wanted::Lines => {
                // SAFETY: the caller's promise is passed on.
                return Right::Lines(unsafe { self.lines(call, worker, window) });
            }
            &Source::Packed { input, lines, depth } => {
                let first =
                    window.batch * lines.div_ceil(micro.width) + window.lines.start / micro.width;
                let top = micro.packed(call.input(input).cast(), depth).skip(first);
                let at = |depth: usize| top.start.wrapping_add(depth * micro.width);
                let next = if window.depths.end < depth {
                    at(window.depths.end)
                } else {
                    top.skip(count).start
                };
                return Right::Panels {
                    panels: Panels { start: at(window.depths.start), ..top },
                    count,
                    next,
                };
            }
            Source::Rows(access) => {
                let start = access.corner(call.input(access.input).cast(), window);
                if self.wanted == Wanted::PanelsOnce && lines.is_multiple_of(micro.width) {
                    Panels { start, step: access.step(), gap: width }
                } else {
                    // SAFETY: the window is within the input, and the copy has room for it.
                    unsafe { micro.pack_rows((start, access.step()), (lines, depth), copy, gap) };
                    micro.packed(copy, depth)
                }
            }
            Source::Computed(map, Along::Lines) => {
                // SAFETY: the caller's promise is passed on.
                let values = unsafe { self.compute(map, Along::Lines, call, worker, window) };
                Panels { start: values.start, step: values.stride as isize, gap: width }
            }
            Source::Lines(..) | Source::Computed(_, Along::Depth) => {
                // SAFETY: the caller's promise is passed on, and the copy has room for the window.
                unsafe { micro.pack_lines(self.lines(call, worker, window), copy, gap) };
                micro.packed(copy, depth)
            }
        };
        Right::Panels { panels, count, next: panels.start }
    }

    /// # Safety
    /// As for [`lines`](Self::lines).
    unsafe fn halves<'w, T>(
        &self,
        access: &Access<isize>,
        call: &Call,
        worker: &'w Worker,
        window: &Window,
    ) -> Lines<'w, T> {
        let (count, base) = (window.lines.len(), call.input(access.input).cast());
        // SAFETY: the table is this reader's own, and has room for every line of a window.
        let starts =
            unsafe { slice::from_raw_parts_mut(self.table.start(worker.scratch()), count) };
        access.locate(base, base, window, starts);
        Lines { starts, count, run: window.depths.len(), step: 1 }
    }

    /// # Safety
    /// As for [`lines`](Self::lines).
    unsafe fn compute(
        &self,
        map: &BoundTileMap,
        along: Along,
        call: &Call,
        worker: &Worker,
        window: &Window,
    ) -> Grid {
        let Window { batch, lines, depths } = window.clone();
        let (rows, columns) = if along == Along::Depth { (lines, depths) } else { (depths, lines) };
        let values = self.values.grid(worker.scratch());
        let tile = Tile { batch, rows, columns, data: values.start, row_stride: values.stride };
        // SAFETY: the tile is within the factor, and the grid was reserved for the largest one.
        unsafe { map.run(call, worker, tile) };
        values
    }
}

impl Right<'_> {
    /// Writes the product of `left` with it to `sums`, or adds it.
    ///
    /// # Safety
    /// The two must be readable and have the same depth; beside lines, `left` must be contiguous.
    /// `sums` must be this thread's own, with room for whole panels.
    #[inline]
    pub unsafe fn multiply(self, micro: Micro, left: Lines, sums: Grid, accumulates: bool) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Lines(right) => micro.dots(left, right, sums, accumulates),
                Self::F16(right) => micro.dots(left, right, sums, accumulates),
                Self::Bf16(right) => micro.dots(left, right, sums, accumulates),
                Self::Panels { panels: right, count: panels, next } => {
                    micro.multiply(&Block { left, right, panels, sums, accumulates, next });
                }
            }
        }
    }
}
