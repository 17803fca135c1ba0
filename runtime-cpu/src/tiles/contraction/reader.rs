//! How blocks of a factor reach the inner loops: where they lie, or through a worker's scratch memory.

use std::slice;

use pleach_graph::{DType, Sizes};
use pleach_kernel::DeviceError;

use super::FEW_ROWS;
use super::access::{Access, Window};
use super::factor::{Along, Factor};
use super::micro::Micro;
use super::pack::Pack;
use super::scratch::{Room, Scratch};
use super::vector::per_line;
use crate::launch::{Call, Worker};
use crate::memory::table;
use crate::tiles::layout::{Grid, Lines, PanelBlock, Panels, Patch, Right};
use crate::tiles::map::BoundTileMap;

/// A block that spans no more elements than this stays in the nearest cache as it lies.
const NEAR: usize = 4096;

/// The form in which the inner loops are to get a factor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Lines,
    /// Rows, for a plain load that lies so.
    Rows,
    /// Panels that are read many times, and so are worth a copy.
    Panels,
    /// Panels that are not worth a copy, if they can be had without one.
    PanelsInPlace,
}

enum Supply<T> {
    /// With the run of zeros that stands for those out of bounds.
    Lines(Access<isize>, Vec<T>),
    /// With the offset of the last element that any window has.
    Rows(Access<isize>, isize),
    Transposed(Access<isize>),
    Halves(Access<isize>),
    Computed(BoundTileMap, Along),
    Packed {
        input: usize,
        lines: usize,
        depth: usize,
    },
}

/// A factor at known sizes, with its share of the scratch memory.
pub(crate) struct Reader<T = f32> {
    supply: Supply<T>,
    micro: Micro,
    wanted: Wanted,
    table: Room,
    values: Room,
    panels: Room,
}

impl Wanted {
    /// Panels, to be multiplied by so many rows.
    pub fn panels_for(rows: usize) -> Self {
        if rows <= 2 * FEW_ROWS { Self::PanelsInPlace } else { Self::Panels }
    }
}

impl Factor {
    /// What reads it, in windows of at most so many lines and depths.
    pub fn reader<T: Pack>(
        &self,
        sizes: &Sizes,
        micro: Micro,
        mut wanted: Wanted,
        (lines, depths): (usize, usize),
        scratch: &mut Scratch,
    ) -> Result<Reader<T>, DeviceError> {
        let padded = lines.next_multiple_of(micro.width);
        let (mut runs, mut values) = (1, Room::default());
        let supply = match self {
            Self::Loaded(access) if wanted != Wanted::Lines && access.is_in_rows() => {
                let access = access.bind(sizes)?;
                if wanted == Wanted::Panels && access.step().unsigned_abs() * depths <= NEAR {
                    wanted = Wanted::PanelsInPlace;
                }
                let reach = access.index.reach();
                Supply::Rows(access, reach)
            }
            Self::Loaded(access) => {
                let access = access.bind(sizes)?;
                runs = depths.div_ceil(access.run().max(1));
                let reach =
                    access.run().min(depths).saturating_sub(1) * access.step().unsigned_abs();
                let zeros =
                    table(T::default(), if access.bounds.is_empty() { 0 } else { reach + 1 })?;
                Supply::Lines(access, zeros)
            }
            Self::Transposed(access) => {
                values = scratch.reserve_grid::<T>(lines, depths);
                Supply::Transposed(access.bind(sizes)?)
            }
            Self::Halves(access) => Supply::Halves(access.bind(sizes)?),
            Self::Computed(map, along) => {
                values = match along {
                    Along::Depth => scratch.reserve_grid::<T>(lines, depths),
                    Along::Lines => scratch.reserve_grid::<T>(depths, padded),
                };
                Supply::Computed(map.bind(sizes)?, *along)
            }
            &Self::Packed { input, lines, depth } => Supply::Packed { input, lines, depth },
        };
        let is_copied = matches!(wanted, Wanted::Panels | Wanted::PanelsInPlace)
            && !matches!(supply, Supply::Packed { .. } | Supply::Computed(_, Along::Lines));
        let table = scratch.reserve::<*const T>(lines * runs);
        let copied = if is_copied { padded / micro.width } else { 0 };
        let panels = scratch.reserve::<T>(copied * gap::<T>(micro, depths));
        Ok(Reader { supply, micro, wanted, table, values, panels })
    }
}

/// From one copied panel to the next. The spare line keeps them from meeting in one set of a cache.
fn gap<T>(micro: Micro, depth: usize) -> usize {
    micro.width * depth + per_line::<T>()
}

impl<T: Pack> Reader<T> {
    /// The bytes of workspace that its tile map needs.
    pub fn workspace(&self) -> usize {
        match &self.supply {
            Supply::Computed(map, _) => map.workspace(),
            _ => 0,
        }
    }

    /// The lines of `window`, which last until it next reads on this worker.
    ///
    /// # Safety
    /// `window` must not be empty, and be within the factor and the limits given to
    /// [`Factor::reader`]. The call and the worker's scratch must be those of its launch.
    pub unsafe fn lines<'w>(
        &self,
        call: &Call,
        worker: &'w Worker,
        window: &Window,
    ) -> Lines<'w, T> {
        let (count, depth) = (window.lines.len(), window.depths.len());
        // SAFETY: the table is this reader's own, and has room for every run of a window.
        let table = |runs| unsafe {
            slice::from_raw_parts_mut(self.table.start(worker.scratch), count * runs)
        };
        let (values, along) = match &self.supply {
            Supply::Lines(access, zeros) => {
                let (run, base) = (access.run().min(depth), call.input(access.input).cast());
                let starts = table(depth / run);
                access.locate(base, zeros.as_ptr(), window, starts);
                return Lines { starts, count, run, step: access.step() };
            }
            Supply::Transposed(access) => {
                let rows = access.rows(call.input(access.input).cast(), window);
                let values = self.values.grid(worker.scratch);
                // SAFETY: the window is within the input, and the grid was reserved for the largest.
                unsafe { T::unravel(self.micro, rows, values) };
                (values, Along::Depth)
            }
            Supply::Computed(map, along) => {
                // SAFETY: the caller's promise is passed on.
                (unsafe { self.compute(map, *along, call, worker, window) }, *along)
            }
            _ => unreachable!("the others are only right-hand factors"),
        };
        let (apart, step) =
            if along == Along::Depth { (values.stride, 1) } else { (1, values.stride) };
        let starts = table(1);
        for (line, start) in starts.iter_mut().enumerate() {
            *start = values.start.wrapping_add(line * apart);
        }
        Lines { starts, count, run: depth, step: step as isize }
    }

    /// `window` in the form that was wanted. Panels must start at a multiple of their width.
    ///
    /// # Safety
    /// As for [`lines`](Self::lines).
    pub unsafe fn right<'w>(
        &self,
        call: &Call,
        worker: &'w Worker,
        window: &Window,
    ) -> Right<'w, T> {
        let (micro, columns) = (self.micro, window.lines.len());
        let width = micro.width as isize;
        let (copy, gap) = (self.panels.start(worker.scratch), gap::<T>(micro, window.depths.len()));
        let packed = |start, gap: usize| Panels::<T> { start, step: width, gap: gap as isize };
        let panels = match &self.supply {
            Supply::Halves(access) => {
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
            &Supply::Packed { input, lines, depth } => {
                let first =
                    window.batch * lines.div_ceil(micro.width) + window.lines.start / micro.width;
                let top = packed(call.input(input).cast(), micro.width * depth).skip(first);
                let at = |depth: usize| top.start.wrapping_add(depth * micro.width);
                let next = if window.depths.end < depth {
                    at(window.depths.end)
                } else {
                    top.skip(columns.div_ceil(micro.width)).start
                };
                let panels = Panels { start: at(window.depths.start), ..top };
                return Right::Panels(PanelBlock { panels, columns, next });
            }
            Supply::Rows(access, reach) => {
                let base: *const T = call.input(access.input).cast();
                let rows = access.rows(base, window);
                // The last panel is filled up with whatever lies after its rows, and its sums dropped.
                let last = rows.at(0, 0).max(rows.at(rows.depth - 1, 0));
                let end = last.wrapping_add(columns.next_multiple_of(micro.width) - 1);
                match self.wanted {
                    Wanted::Rows => return Right::Rows(rows),
                    Wanted::PanelsInPlace if end <= base.wrapping_offset(*reach) => {
                        let panels = Panels { start: rows.start, step: rows.step, gap: width };
                        return Right::Panels(PanelBlock {
                            panels,
                            columns,
                            next: rows.at(rows.depth, 0),
                        });
                    }
                    _ => {
                        // SAFETY: the window is within the input, and the copy has room for it.
                        unsafe { T::pack_rows(micro, rows, copy, gap) };
                        packed(copy, gap)
                    }
                }
            }
            Supply::Computed(map, Along::Lines) => {
                // SAFETY: the caller's promise is passed on.
                let values = unsafe { self.compute(map, Along::Lines, call, worker, window) };
                Panels { start: values.start, step: values.stride as isize, gap: width }
            }
            Supply::Lines(..) | Supply::Transposed(_) | Supply::Computed(_, Along::Depth) => {
                // SAFETY: the caller's promise is passed on, and the copy has room for the window.
                unsafe { T::pack_lines(micro, self.lines(call, worker, window), copy, gap) };
                packed(copy, gap)
            }
        };
        Right::Panels(PanelBlock { panels, columns, next: panels.start })
    }

    /// # Safety
    /// As for [`lines`](Self::lines).
    unsafe fn halves<'w, Half>(
        &self,
        access: &Access<isize>,
        call: &Call,
        worker: &'w Worker,
        window: &Window,
    ) -> Lines<'w, Half> {
        let (count, base) = (window.lines.len(), call.input(access.input).cast());
        // SAFETY: the table is this reader's own, and has room for every line of a window.
        let starts = unsafe { slice::from_raw_parts_mut(self.table.start(worker.scratch), count) };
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
    ) -> Grid<T> {
        let Window { batch, lines, depths } = window.clone();
        let (rows, columns) = if along == Along::Depth { (lines, depths) } else { (depths, lines) };
        let values = self.values.grid(worker.scratch);
        // SAFETY: the tile is within the factor, and the grid was reserved for the largest one.
        unsafe { map.run(call, worker, Patch { batch, rows, columns }, values) };
        values
    }
}

impl Right<'_> {
    /// Whether it is panels that hold no NaN, and nothing larger than `limit`.
    ///
    /// # Safety
    /// It must be readable over `depth`.
    pub unsafe fn is_within(self, limit: f32, micro: Micro, depth: usize) -> bool {
        let Self::Panels(PanelBlock { panels, columns, .. }) = self else { return false };
        (0..columns).step_by(micro.width).all(|first| {
            let (panel, count) =
                (panels.skip(first / micro.width), micro.width.min(columns - first));
            (0..depth as isize).all(|at| {
                // SAFETY: these are the panel's lines at one depth.
                let values =
                    unsafe { slice::from_raw_parts(panel.start.offset(at * panel.step), count) };
                values.iter().fold(true, |all, value| all & (value.abs() <= limit))
            })
        })
    }
}
