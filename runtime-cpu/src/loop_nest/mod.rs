//! Loop nests: the order and shape of a kernel's loops, and how they are written in the vector IR.
//!
//! The *outer* loops run over the kernel's independent positions, and the *inner* loops over its
//! reduced or serial axes. One axis is spread over the lanes of the vectors. If it is an inner
//! axis the nest works *along* rows, and otherwise *across* several rows at once.
//!
//! Long float sums are taken in blocks, whose totals are then added up, and a long running sum of
//! `f32`s is kept in `f64`. Both keep the error from growing with the length.

mod access;
mod passes;
mod saturation;
mod streams;
mod transpose;
mod uses;
mod values;
mod walk;
mod weave;

use indexmap::IndexSet;
use pleach_graph::Dim;
use pleach_kernel::{Axis, AxisSet, Index, Kernel, Value};
use rustc_hash::FxHashMap;

use self::uses::Uses;
pub(crate) use self::weave::TUPLE;
use crate::vector_ir::{Accumulator, Builder, Function, Target};

/// The first words of a function's locals. The start and end of each ranged axis follow them.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    /// The worker's scratch memory, or where a tile's element `(0, 0)` would be.
    Memory,
    /// The elements between two rows of a tile.
    RowStride,
    /// The address of [`ZERO_BYTES`] zeros, which a load reads when its guard fails.
    Zeros,
}

/// The number of [`Local`]s.
pub(crate) const LOCALS: usize = 3;

/// Enough for the evaluator's usual vectors, with a displacement.
pub(crate) const ZERO_BYTES: usize = 8192;

/// The loops of a kernel.
#[derive(Clone, Debug, Default)]
pub(crate) struct LoopNest {
    /// Outermost first.
    pub(crate) outer: Vec<Axis>,
    /// How many of the outer axes, from the first, have their range given by each call.
    pub(crate) ranged: usize,
    /// Outermost first.
    pub(crate) inner: Vec<Axis>,
    /// The axis that is spread over the lanes. With none, all lanes do the same.
    pub(crate) lane: Option<Axis>,
    /// Axes of which a turn of the loop takes several steps, side by side.
    pub(crate) unrolled: Vec<(Axis, usize)>,
    pub(crate) blocks: Vec<Blocks>,
    pub(crate) tile: Option<TileUse>,
    /// Whether large operands are fetched ahead.
    pub(crate) prefetches: bool,
    /// Whether outputs are written past the caches.
    pub(crate) streams: bool,
}

/// An axis that is cut into blocks. Its loop covers only the one that an outer axis selects.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub(crate) axis: Axis,
    pub(crate) selector: Axis,
    pub(crate) size: i64,
}

impl Blocks {
    /// How many cover the axis.
    pub(crate) fn count(self, kernel: &Kernel) -> Dim {
        (&kernel.axes[self.axis.0].size + (self.size - 1)).floor_div(self.size)
    }
}

/// A matrix that the caller holds, and what it has to do with the body.
#[derive(Clone, Debug)]
pub(crate) struct TileUse {
    pub(crate) row: Index,
    pub(crate) column: Index,
    /// The value that is read from it.
    pub(crate) given: Option<Value>,
    /// The value that is written to it, in place of the kernel's stores.
    pub(crate) yields: Option<Value>,
}

/// A function, and what it must be called with.
pub(crate) struct Written {
    pub(crate) function: Function,
    /// Its table of dimensions.
    pub(crate) dimensions: Vec<Dim>,
    /// The bytes of scratch memory that it uses.
    pub(crate) scratch: Dim,
}

struct Writer<'a> {
    kernel: &'a Kernel,
    nest: &'a LoopNest,
    code: Builder,
    dependence: Vec<AxisSet>,
    uses: Uses,
    /// For each axis, where its loop is cut so that guards are decided within each piece.
    cuts: Vec<Vec<i64>>,
    dimensions: IndexSet<Dim>,
    scratch: Dim,
    /// The values that an earlier pass left in scratch memory, and where.
    kept: FxHashMap<Value, Dim>,
    /// How many positions of the outer loops are being worked on side by side.
    rows: usize,
    /// For each scan, what it has gathered at each point.
    carries: FxHashMap<Value, Vec<Accumulator>>,
}

impl LoopNest {
    /// The function for `kernel`, whose math functions have been expanded.
    pub(crate) fn write(&self, kernel: &Kernel, target: Target) -> Written {
        let dependence = kernel.dependence();
        let mut writer = Writer {
            kernel,
            nest: self,
            code: Builder::new(target),
            uses: Uses::of(kernel, self, &dependence),
            cuts: walk::cuts(kernel, self),
            dependence,
            dimensions: IndexSet::new(),
            scratch: Dim::ZERO,
            kept: FxHashMap::default(),
            rows: 1,
            carries: FxHashMap::default(),
        };
        writer.outer_loops(&self.outer, &[walk::Point::origin(kernel, target)]);
        Written {
            function: writer.code.finish(),
            dimensions: writer.dimensions.into_iter().collect(),
            scratch: writer.scratch,
        }
    }

    /// The steps that a turn of the loop over `axis` takes.
    pub(crate) fn unrolling(&self, axis: Axis) -> usize {
        self.unrolled.iter().find(|(unrolled, _)| *unrolled == axis).map_or(1, |&(_, steps)| steps)
    }

    fn works_along_rows(&self) -> bool {
        self.lane.is_some_and(|lane| self.inner.contains(&lane))
    }
}
