//! The parameters of a schedule, their label, and the nest that they give.

use std::fmt::Write;

use pleach_graph::Dim;
use pleach_kernel::{Axis, Extent, Form, Kernel, Role};

use crate::loop_nest::{Blocks, LoopNest};
use crate::render::Renderer;
use crate::vector_ir::GROUP;

/// A lane axis that may be longer than this is cut into blocks, for threads to share.
const LONGEST_WHOLE: i64 = 16384;
/// The length of those blocks.
const LANE_BLOCK: i64 = 4096;
/// The side of the tiles of a transposing map: a tile of each operand stays in the first cache.
const TILE: i64 = 64;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LoopPlan {
    pub(super) renderer: Renderer,
    /// What kind of schedule it is, for people.
    pub(super) family: &'static str,
    pub(super) lane: Option<Axis>,
    /// The vectors that a turn of the lane axis's loop takes.
    pub(super) unroll: usize,
    /// The positions that a turn of the next loop takes.
    pub(super) rows: usize,
    /// See [`LoopNest::prefetches`].
    pub(super) prefetches: bool,
    /// See [`LoopNest::streams`].
    pub(super) streams: bool,
    /// Whether threads share it, if that is not left to an estimate of its time.
    pub(super) shared: Option<bool>,
    /// An axis along which some operand is contiguous, to be tiled together with the lane axis.
    pub(super) tiled: Option<Axis>,
    /// A reduced axis that is split among tasks, and how much of it each takes.
    pub(super) chunk: Option<(Axis, i64)>,
    /// Whether the split's lanes run over the rows and the short reduced axis within them, as one.
    pub(super) interleaves: bool,
}

impl LoopPlan {
    /// One with nothing unrolled, tiled or split.
    pub(super) fn new(renderer: Renderer, family: &'static str, lane: Option<Axis>) -> Self {
        Self {
            renderer,
            family,
            lane,
            unroll: 1,
            rows: 1,
            prefetches: false,
            streams: false,
            shared: None,
            tiled: None,
            chunk: None,
            interleaves: false,
        }
    }

    /// Its group and the rest of its name, as in `jit/split/a1/x4/c0-32/p`: `a` gives the lane axis,
    /// `x` the unrolling, `r` the rows, `t` the tiled axis and `c` the chunk; `p` prefetches, `s`
    /// streams, `i` is inline and `m` is multithreaded.
    pub(crate) fn label(&self) -> (String, String) {
        let mut group = format!("{}/{}", self.renderer, self.family);
        self.lane.inspect(|lane| _ = write!(group, "/a{}", lane.0));
        let mut name = format!("/x{}", self.unroll);
        if self.rows > 1 {
            _ = write!(name, "/r{}", self.rows);
        }
        self.tiled.inspect(|axis| _ = write!(name, "/t{}", axis.0));
        self.chunk.inspect(|(axis, size)| _ = write!(name, "/c{}-{size}", axis.0));
        name.extend(
            [
                ("/p", self.prefetches),
                ("/s", self.streams),
                ("/i", self.shared == Some(false)),
                ("/m", self.shared == Some(true)),
            ]
            .map(|(flag, is_set)| if is_set { flag } else { "" }),
        );
        (group, name)
    }

    /// Whether it is safe to run `kernel` by it, though it may have been offered for another.
    pub(super) fn suits(&self, kernel: &Kernel) -> bool {
        let has_role = |axis: Axis, role| kernel.axes_of(role).contains(axis);
        matches!(kernel.form, Form::MapReduce | Form::Serial)
            && self.lane.is_none_or(|lane| lane_axes(kernel).any(|axis| axis == lane))
            && self.tiled.is_none_or(|axis| has_role(axis, Role::Parallel))
            && self.chunk.is_none_or(|(axis, _)| has_role(axis, Role::Reduced))
            && (!self.interleaves || {
                let named = self.chunk.map(|(axis, _)| axis).into_iter().chain(self.lane);
                kernel.axes_of(Role::Reduced).iter().eq(named)
            })
    }

    /// The nest for `kernel`, which gains an axis for each one that is cut into blocks. If its
    /// reduced axis is already cut into `chunks`, their loop is the outermost.
    pub(super) fn nest(&self, kernel: &mut Kernel, chunks: Option<Blocks>) -> LoopNest {
        let parallel = kernel.axes_of(Role::Parallel);
        let selector = chunks.map(|chunks| chunks.selector);
        let row = self.row_axis(kernel, selector);
        let placed = [self.lane, self.tiled, selector];
        let mut outer = Vec::from_iter(selector);
        outer.extend(parallel.iter().filter(|&axis| !placed.contains(&Some(axis))));

        let mut blocks = Vec::from_iter(chunks);
        let innermost = Vec::from_iter(
            self.tiled.into_iter().chain(self.lane.filter(|&lane| parallel.contains(lane))),
        );
        for &axis in &innermost {
            if let Some(size) = self.block_size(kernel, axis) {
                let cut = cut_into_blocks(kernel, axis, size);
                outer.push(cut.selector);
                blocks.push(cut);
            }
        }
        let ranged = outer.len();
        outer.extend(innermost);
        let mut inner = Vec::from_iter(kernel.axes_of(Role::Reduced).iter());
        inner.sort_by_key(|&axis| Some(axis) == self.lane);
        inner.extend(kernel.axes_of(Role::Serial).iter());
        let unrolled = [self.lane.zip(Some(self.unroll)), row.zip(Some(self.rows))]
            .into_iter()
            .flatten()
            .collect();
        let prefetches = self.prefetches && self.can_prefetch();
        let streams = self.streams && self.can_stream(kernel);
        LoopNest {
            outer,
            ranged,
            inner,
            lane: self.lane,
            unrolled,
            blocks,
            tile: None,
            prefetches,
            streams,
        }
    }

    pub(super) fn can_prefetch(&self) -> bool {
        self.renderer == Renderer::Jit
    }

    pub(super) fn can_stream(&self, kernel: &Kernel) -> bool {
        self.renderer == Renderer::Jit && kernel.form == Form::MapReduce
    }

    /// The axis from which a turn takes [`rows`](Self::rows), in a kernel that may have been given a
    /// `selector` of chunks.
    pub(super) fn row_axis(&self, kernel: &Kernel, selector: Option<Axis>) -> Option<Axis> {
        let last = |role| {
            kernel.axes_of(role).iter().rfind(|&axis| ![self.lane, selector].contains(&Some(axis)))
        };
        let is_across = self.lane.is_some_and(|lane| kernel.axes[lane.0].role == Role::Parallel);
        self.tiled.or(last(Role::Parallel)).or(last(Role::Reduced).filter(|_| is_across))
    }

    /// The blocks into which the parallel `axis`, one of the two innermost, is cut.
    fn block_size(&self, kernel: &Kernel, axis: Axis) -> Option<i64> {
        let lanes = match self.renderer {
            Renderer::Jit => GROUP,
            Renderer::Portable(lanes) => lanes,
        };
        let turn = if Some(axis) == self.lane { (lanes * self.unroll) as i64 } else { 1 };
        let size = kernel.axes[axis.0].size.known().unwrap_or(i64::MAX);
        let inner = (kernel.extent(Role::Reduced) * kernel.extent(Role::Serial)).known();
        let inner = inner.unwrap_or(LANE_BLOCK).clamp(1, LANE_BLOCK);
        let others =
            kernel.positions(kernel.axes_of(Role::Parallel).without([axis].into_iter().collect()));
        // With few other positions to share, even a short axis must be cut.
        let has_many_others = others.known().is_none_or(|others| others >= 64);
        let length = match (self.tiled, self.chunk) {
            (Some(tiled), _) if tiled == axis => TILE,
            (Some(tiled), _) => {
                TILE * TILE
                    / inner
                    / kernel.axes[tiled.0].size.known().unwrap_or(TILE).clamp(1, TILE)
            }
            _ if size <= LONGEST_WHOLE && (has_many_others || self.chunk.is_some()) => return None,
            (_, Some(_)) => LANE_BLOCK,
            _ => LANE_BLOCK / inner,
        };
        Some((length / turn).max(1) * turn).filter(|&length| length < size)
    }
}

/// The axes that can be spread over lanes.
pub(super) fn lane_axes(kernel: &Kernel) -> impl Iterator<Item = Axis> {
    // A scatter's stores do not step along its serial axis, and two lanes could meet.
    let steps =
        |&axis: &Axis| kernel.stores.iter().all(|store| store.index.coefficient(axis) != Dim::ZERO);
    let scanned = kernel.axes_of(Role::Serial).iter().next_back().filter(steps);
    (kernel.axes_of(Role::Parallel) | kernel.axes_of(Role::Reduced)).iter().chain(scanned)
}

/// Gives `kernel` a parallel axis that selects a block of `size` positions of `axis`.
fn cut_into_blocks(kernel: &mut Kernel, axis: Axis, size: i64) -> Blocks {
    let blocks = Blocks { axis, selector: Axis(kernel.axes.len()), size };
    kernel.axes.push(Extent { size: blocks.count(kernel), role: Role::Parallel });
    blocks
}
