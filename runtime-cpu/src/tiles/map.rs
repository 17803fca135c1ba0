//! Tile maps: the scalar parts of a contraction or of attention, over a tile that the caller holds.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{Axis, DeviceError, Form, Index, Kernel, Role, Store, Value};
use smallvec::SmallVec;

use crate::boxes::for_each_box;
use crate::launch::{Call, Worker};
use crate::loop_nest::{LOCALS, Local, LoopNest, TileUse};
use crate::machine::Machine;
use crate::render::{Rendered, Renderer, unrolling, with_locals};

/// The evaluator's lanes. Tiles are seldom wider.
const PORTABLE_LANES: usize = 64;

/// What a tile holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileSpec {
    pub(crate) rows: Role,
    pub(crate) columns: Role,
    /// The value that is read from the tile: the kernel's `Product` or `Attended`.
    pub(crate) given: Option<Value>,
    /// The value that is written to the tile. With none, the kernel's stores are made.
    pub(crate) yields: Option<Value>,
}

/// A matrix, and where it stands. Positions are row-major over the axes of a role.
#[derive(Clone, Debug)]
pub(crate) struct Tile<T = f32> {
    pub(crate) batch: usize,
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
    /// The first row's first element.
    pub(crate) data: *mut T,
    pub(crate) row_stride: usize,
}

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
}

impl TileMap {
    pub(crate) fn new(
        machine: &Machine,
        kernel: &Kernel,
        spec: TileSpec,
    ) -> Result<Self, DeviceError> {
        let axes = [Role::Batch, spec.rows, spec.columns]
            .map(|role| Vec::from_iter(kernel.axes_of(role).iter()));
        let shapes = axes
            .each_ref()
            .map(|axes| Vec::from_iter(axes.iter().map(|axis| kernel.axes[axis.0].size.clone())));
        let flat = |role: usize| {
            Index::flatten(
                &Vec::from_iter(axes[role].iter().copied().map(Index::from)),
                &shapes[role],
            )
        };
        let (kernel, given, yields) = expanded(kernel, spec);
        let lane: Option<Axis> = axes[2].last().copied();
        let renderer = if machine.jit { Renderer::Jit } else { Renderer::Portable(PORTABLE_LANES) };
        let outer = axes.concat();
        let nest = LoopNest {
            ranged: outer.len(),
            outer,
            lane,
            unrolled: Vec::from_iter(
                lane.map(|lane| (lane, unrolling(machine, &kernel, renderer))),
            ),
            tile: Some(TileUse { row: flat(1), column: flat(2), given, yields }),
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
        })
    }
}

/// The part of `kernel` that the map runs, with its math expanded, and what became of the values
/// that `spec` names. They ride through the rewrite as stores.
fn expanded(kernel: &Kernel, spec: TileSpec) -> (Kernel, Option<Value>, Option<Value>) {
    let mut kernel = kernel.clone();
    if spec.yields.is_some() {
        kernel.stores.clear();
    }
    let rider = |value| Store { output: 0, index: Index::ZERO, value, combine: None };
    kernel.stores.extend(spec.given.into_iter().chain(spec.yields).map(rider));
    kernel.form = Form::MapReduce;
    kernel = kernel.expand_math(&|inst, _| inst.is_exact());
    let mut alight = |_| kernel.stores.pop().map(|store| store.value);
    let (yields, given) = (spec.yields.and_then(&mut alight), spec.given.and_then(&mut alight));
    (kernel, given, yields)
}

impl BoundTileMap {
    /// What [`Needs::workspace`](crate::launch::Needs::workspace) must be at least.
    pub(crate) fn workspace(&self) -> usize {
        self.rendered.workspace()
    }

    /// Runs the map over `tile`, on this thread.
    ///
    /// # Safety
    /// `call` must be one of this kernel at these sizes, and `worker` this thread's. The tile must
    /// lie within the axes, and be valid memory for its values' type. No other thread may use what is written.
    pub(crate) unsafe fn run<T>(&self, call: &Call<'_>, worker: &Worker, tile: Tile<T>) {
        let [batch, rows, columns] = &self.shapes;
        let origin = tile.data.wrapping_sub(tile.rows.start * tile.row_stride + tile.columns.start);
        let (rows_at, columns_at) =
            (LOCALS + 2 * batch.len(), LOCALS + 2 * (batch.len() + rows.len()));
        with_locals(origin.cast(), batch.len() + rows.len() + columns.len(), |locals| {
            locals[Local::RowStride as usize] = tile.row_stride as i64;
            for_each_box(batch, tile.batch..tile.batch + 1, locals, LOCALS, |_| {});
            for_each_box(rows, tile.rows, locals, rows_at, |locals| {
                for_each_box(columns, tile.columns.clone(), locals, columns_at, |locals| {
                    // SAFETY: the box is part of the tile, which the caller vouches for.
                    unsafe { self.rendered.run(call, &self.dimensions, locals, worker) }
                });
            });
        });
    }
}
