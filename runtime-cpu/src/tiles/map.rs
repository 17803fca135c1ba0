//! Tile maps: the scalar parts of a contraction or of attention, over a tile that the caller holds.

use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Form, Index, Inst, Kernel, Role, Store, Value};
use smallvec::SmallVec;

use super::layout::{Grid, Patch};
use crate::boxes::for_each_box;
use crate::extremes::Extremes;
use crate::launch::{Call, Worker};
use crate::loop_nest::{LOCALS, Local, LoopNest, TileUse};
use crate::machine::Machine;
use crate::render::{Rendered, Renderer, unrolling, with_locals};
use crate::watch::Watch;

/// From this many columns on, tiles are wide enough for the evaluator to fill longer vectors.
const LONG_ROW: i64 = 1024;

/// Part of a kernel's body, built to run over tiles.
pub(crate) struct TileMap {
    rendered: Arc<Rendered>,
    /// The sizes of the axes of the batch, the rows and the columns.
    shapes: [Vec<Dim>; 3],
}

/// A [`TileMap`] at given sizes.
pub(crate) struct BoundTileMap {
    rendered: Arc<Rendered>,
    dimensions: Vec<i64>,
    shapes: [SmallVec<[usize; 6]>; 3],
    watch: Option<Watch>,
}

impl TileMap {
    /// A map over tiles with these `roles` as their rows and columns, which hold the result of the
    /// instruction that is `given`. It writes the value that it `yields` to the tile, or with none,
    /// makes the kernel's stores.
    pub(crate) fn new(
        machine: &Machine,
        kernel: &Kernel,
        roles: [Role; 2],
        given: Option<Inst>,
        yields: Option<Value>,
    ) -> Result<Self, DeviceError> {
        Self::build(machine, kernel, roles, given, yields, false)
    }

    /// One that makes the stores, for patches whose columns start at multiples of a `unit`. Where there
    /// are no more than that, they need no loop of their own, and what they load is kept for all rows.
    pub(crate) fn epilogue(
        machine: &Machine,
        kernel: &Kernel,
        roles: [Role; 2],
        given: Inst,
        unit: usize,
    ) -> Result<Self, DeviceError> {
        let is_whole = kernel.extent(roles[1]).known().is_some_and(|all| all as usize <= unit);
        Self::build(machine, kernel, roles, Some(given), None, is_whole)
    }

    fn build(
        machine: &Machine,
        kernel: &Kernel,
        roles: [Role; 2],
        given: Option<Inst>,
        yields: Option<Value>,
        has_whole_rows: bool,
    ) -> Result<Self, DeviceError> {
        let given = kernel.body.iter().find(|(_, inst)| Some(*inst) == given.as_ref());
        let (kernel, [given, yields]) = expanded(kernel, [given.map(|(value, _)| value), yields]);
        let axes = [Role::Batch, roles[0], roles[1]]
            .map(|role| Vec::from_iter(kernel.axes_of(role).iter()));
        let shapes = axes
            .each_ref()
            .map(|axes| Vec::from_iter(axes.iter().map(|axis| kernel.axes[axis.0].size.clone())));
        let [row, column] = roles.map(|role| kernel.flat_index_over(&[role]));
        let lane: Option<Axis> = axes[2].last().copied();
        let is_long = lane.and_then(|lane| kernel.axes[lane.0].size.known()) >= Some(LONG_ROW);
        let portable = Renderer::Portable(if is_long { 128 } else { 64 });
        let renderer = if machine.jit { Renderer::Jit } else { portable };
        let outer = axes.concat();
        let nest = LoopNest {
            ranged: outer.len() - if has_whole_rows { axes[2].len() } else { 0 },
            outer,
            lane,
            unrolled: Vec::from_iter(
                lane.map(|lane| (lane, unrolling(machine, &kernel, renderer))),
            ),
            tile: Some(TileUse { row, column, given, yields }),
            ..LoopNest::default()
        };
        Ok(Self { rendered: Rendered::new(machine, &kernel, &nest, renderer)?.into(), shapes })
    }

    pub(crate) fn code(&self) -> String {
        self.rendered.code()
    }

    pub(crate) fn bind(&self, sizes: &Sizes) -> Result<BoundTileMap, DeviceError> {
        let [batch, rows, columns] = self.shapes.each_ref().map(|shape| sizes.shape(shape));
        Ok(BoundTileMap {
            rendered: self.rendered.clone(),
            dimensions: self.rendered.dimensions(sizes)?,
            shapes: [batch?, rows?, columns?],
            watch: None,
        })
    }
}

/// The part of `kernel` that the map runs, over its own simplest axes and with its math expanded, and
/// what became of the values that it is given and yields. They ride through the rewrite as stores.
fn expanded(kernel: &Kernel, [given, yields]: [Option<Value>; 2]) -> (Kernel, [Option<Value>; 2]) {
    let mut kernel = Kernel { form: Form::MapReduce, ..kernel.clone() };
    if yields.is_some() {
        kernel.stores.clear();
    }
    let rider = |value| Store { output: 0, index: Index::ZERO, value, combine: None };
    kernel.stores.extend(yields.into_iter().chain(given).map(rider));
    kernel = kernel.with_simplest_axes().expand_math(&|inst, _| inst.is_exact());
    let values = [given, yields].map(|old| old.and_then(|_| Some(kernel.stores.pop()?.value)));
    (kernel, values)
}

impl BoundTileMap {
    /// What [`Needs::workspace`](crate::launch::Needs::workspace) must be at least.
    pub(crate) fn workspace(&self) -> usize {
        self.rendered.workspace()
    }

    /// See [`Prepared::watch`](crate::launch::Prepared::watch).
    pub(crate) fn watch(&mut self, output: usize, sizes: &Sizes, extremes: &Arc<Extremes>) -> bool {
        self.watch = self.rendered.watch(output, sizes, extremes);
        self.watch.is_some()
    }

    /// Runs the map over `patch`, whose values are in `tile`, on this thread.
    ///
    /// # Safety
    /// `call` must be one of this kernel at these sizes, and `worker` this thread's. The patch must
    /// lie within the axes, and the tile have its values' type. No other thread may use what is written.
    pub(crate) unsafe fn run<T>(&self, call: &Call, worker: &Worker, patch: Patch, tile: Grid<T>) {
        let [batch, rows, columns] = &self.shapes;
        let origin = tile.start.wrapping_sub(patch.rows.start * tile.stride + patch.columns.start);
        let (rows_at, columns_at) =
            (LOCALS + 2 * batch.len(), LOCALS + 2 * (batch.len() + rows.len()));
        with_locals(origin.cast(), batch.len() + rows.len() + columns.len(), |locals| {
            locals[Local::RowStride as usize] = tile.stride as i64;
            for_each_box(batch, patch.batch..patch.batch + 1, locals, LOCALS, |_| {});
            for_each_box(rows, patch.rows, locals, rows_at, |locals| {
                for_each_box(columns, patch.columns.clone(), locals, columns_at, |locals| {
                    // SAFETY: the box is part of the tile, which the caller vouches for.
                    unsafe {
                        self.rendered.run(call, &self.dimensions, locals, worker);
                        self.watch.iter().for_each(|watch| watch.see(call, locals));
                    }
                });
            });
        });
    }
}
