//! Matrix products and convolutions.
//!
//! The left-hand factor is read as [lines](super::layout), through a table of addresses, so a convolution's
//! windows are never copied. The right-hand one is read as panels, which constants are packed into
//! once. [`partition`] cuts the result into patches; [`product`] sums each in the cache and hands it to the
//! epilogue. There are three inner loops: tiles in [`registers`], and for a few rows, [`dot`]
//! products with a factor that is contiguous in depth and sums of the [`rows`] of one that is not.
//! Each type of product has its own, as one of the [`kernels`]. Batches of [`small`] matrices need
//! none of this.
//!
//! | schedule | what it does | suits |
//! | --- | --- | --- |
//! | `packed/6x16x1024` | register tiles of 6 rows by 16 columns, over slices of 1024 of packed weights | constant `f32` weights, in any layout |
//! | `panels/6x16x256` | the same, with the right-hand factor read in place or copied during the run | other operands |
//! | `dots` | dot products along four lines at a time | a few rows against a transposed matrix or 16-bit weights |
//! | `rows` | sums of the right-hand factor's rows | a few rows against a row-major `f32` matrix |
//! | `small` | register tiles over both factors as they lie | batches of matrices with up to 64 on a side, and a fixed number of columns from 8 up |
//! | `f64` | as `panels`, with tiles of 6 rows by two vectors | `f64`, from 6 rows and 6 columns up |
//! | `...-swapped` | computes the transpose | few columns; up to 48 rows against a transposed matrix |
//!
//! With AVX-512 a tile is 6 rows by 64 columns (`6x32`, two panels at a time) or 12 by 32. On Arm it
//! is 6 by 16 or 12 by 8. A panel that is left by itself always takes 12 rows. A few rows against a
//! small matrix, a depth of up to 8, and integers of more than 8 bits run as map-reduces.
//!
//! There is no Winograd convolution: it would turn one infinity into NaNs in neighbouring results,
//! and err beyond the bound of a plain sum.

pub(crate) mod access;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod dot;
mod element;
pub(crate) mod factor;
pub(crate) mod footprint;
pub(crate) mod kernels;
pub(crate) mod lanes;
pub(crate) mod micro;
mod pack;
mod partition;
pub(crate) mod parts;
mod product;
pub(crate) mod reader;
mod recipe;
mod registers;
mod rows;
pub(crate) mod scratch;
pub(crate) mod small;
pub(crate) mod vector;
mod weights;

use std::marker::PhantomData;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Kernel, ProductTypes};

use self::access::Affine;
use self::factor::Factor;
use self::footprint::{Footprint, bare_output};
use self::kernels::TileKernel;
pub(crate) use self::partition::Extents;
use self::partition::{Limits, Partition};
use self::product::Product;
use self::reader::Wanted;
pub(crate) use self::recipe::Recipe;
use self::recipe::{Method, Sides, is_in_rows};
use self::scratch::Scratch;
use self::weights::Weights;
use crate::launch::{Launcher, Packing, Prepared, misfit};
use crate::machine::Machine;
use crate::tiles::map::TileMap;

/// With this many rows or fewer, a product's time is that of reading its right-hand factor.
pub(crate) const FEW_ROWS: usize = 6;

/// The most rows that go through a slice together. They stay in the second-level cache meanwhile.
const BAND: usize = 144;

/// From this depth on, sums are so seldom touched that they may leave that cache.
const LONG_DEPTH: usize = 512;

/// The sums that [`rows`] keeps at once. Rows that are read whole come much faster from memory.
const ROW_SUMS: usize = 1 << 15;

type Built = Result<Box<dyn Launcher>, DeviceError>;
type Driver = fn(&Machine, &Kernel, Recipe) -> Built;

/// The tiles that the CPU has, each with the driver for its kernel.
const KERNELS: [(ProductTypes, Driver); 2] =
    [(ProductTypes::F32, drive::<f32>), (ProductTypes::F64, drive::<f64>)];

pub(crate) fn tiles() -> [ProductTypes; KERNELS.len()] {
    KERNELS.map(|(types, _)| types)
}

pub(crate) fn compile(machine: &Machine, kernel: &Kernel, recipe: Recipe) -> Built {
    let fits = kernel.product_types().is_some_and(|types| types.fit(recipe.types));
    let found = KERNELS.iter().find(|(types, _)| fits && *types == recipe.types);
    found.ok_or_else(misfit)?.1(machine, kernel, recipe)
}

fn drive<K: TileKernel>(machine: &Machine, kernel: &Kernel, recipe: Recipe) -> Built {
    let sides @ Sides { left, right, rows, columns } =
        Sides::of(kernel, recipe.swapped).ok_or_else(misfit)?;
    let is_dots = recipe.method == Method::Dots;
    let weights = match recipe.method {
        Method::Packed => Weights::in_panels(kernel, right, columns, recipe.micro),
        Method::Rows if !is_in_rows(kernel, right, columns) => return Err(misfit()),
        Method::Panels | Method::Rows => None,
        Method::Dots => Weights::in_lines(kernel, right, columns, recipe.micro),
    };
    Ok(Box::new(Contraction::<K> {
        kernel: PhantomData,
        recipe,
        extents: Extents::of(kernel, [rows.line, columns.line]),
        left: Factor::by_lines(
            machine,
            kernel,
            left,
            rows,
            is_dots || recipe.method == Method::Rows,
        )?,
        right: match &weights {
            Some(weights) => weights.factor(),
            None if is_dots => Factor::by_dots(machine, kernel, right, columns)?,
            None => Factor::by_panels(machine, kernel, right, columns)?,
        },
        weights,
        epilogue: sides.epilogue(machine, kernel, recipe.micro.width)?,
        footprint: Footprint::of(kernel, rows, columns),
        output: bare_output(kernel, rows, columns),
    }))
}

struct Contraction<K> {
    kernel: PhantomData<fn() -> K>,
    recipe: Recipe,
    /// Batches, rows, columns and depth.
    extents: [Dim; 4],
    left: Factor,
    right: Factor,
    weights: Option<Weights>,
    epilogue: TileMap,
    footprint: Footprint<Dim>,
    output: Option<Affine<Dim>>,
}

impl<K> Contraction<K> {
    fn limits(&self, Extents { rows, depth, .. }: Extents) -> Limits {
        let Recipe { micro, slice, method, types, .. } = self.recipe;
        let usual = Limits {
            rows: BAND,
            columns: 256,
            depth: slice,
            split: usize::MAX,
            row_unit: micro.height,
            column_unit: micro.width,
            takes_pairs: types == ProductTypes::F32
                && matches!(method, Method::Packed | Method::Panels)
                && registers::capacity::<f32>(micro.width / 2) >= 2 * micro.height,
            copies: [false; 2],
            reads_rows: self.right.is_in_rows(),
        };
        let (is_dots, is_in_rows) = (method == Method::Dots, self.right.is_in_rows());
        match self.right {
            // The computed lines must stay in the nearest cache.
            Factor::Computed(..) if is_dots => Limits { columns: 8, depth: 768, ..usual },
            _ if is_dots => Limits { depth: 4096, ..usual },
            // Its sums run on from slice to slice, so only splits keep a long one accurate.
            _ if method == Method::Rows => {
                Limits { columns: ROW_SUMS / rows.clamp(1, 32), depth: 128, split: 1024, ..usual }
            }
            // When reading a row-major factor is most of the work, it goes a few long rows at a time,
            // which the processor prefetches well. Very many slices would cost accuracy.
            _ if is_in_rows && rows <= FEW_ROWS => {
                let depth = (depth / 1024).next_power_of_two().clamp(16, 256);
                Limits { columns: 4096, depth, ..usual }
            }
            _ if is_in_rows && rows <= 8 * FEW_ROWS => Limits { columns: 1024, depth: 64, ..usual },
            Factor::Packed { .. } => usual,
            _ if rows <= FEW_ROWS => Limits { columns: 32, ..usual },
            // Larger patches copy each element less often.
            _ => {
                let copies = [!matches!(self.left, Factor::Loaded(_)), true];
                let [rows, columns] =
                    if depth >= LONG_DEPTH { [4 * BAND, 512] } else { [BAND, 256] };
                Limits { rows, columns, copies, ..usual }
            }
        }
    }
}

impl<K: TileKernel> Launcher for Contraction<K> {
    fn code(&self) -> String {
        [self.left.code(), self.right.code(), self.epilogue.code()].concat()
    }

    fn packing(&self, input: usize) -> Option<&dyn Packing> {
        Some(self.weights.as_ref().filter(|weights| weights.input() == input)?)
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let extents = Extents::at(&self.extents, sizes)?;
        let partition =
            Partition::new(extents, self.left.run(sizes)?, self.limits(extents), machine.threads);
        let (rows, columns, depth) =
            (partition.rows.largest(), partition.columns.largest(), partition.slices.largest());
        let wanted = match self.recipe.method {
            Method::Dots => Wanted::Lines,
            Method::Rows => Wanted::Rows,
            _ => Wanted::panels_for(rows),
        };
        // Sums that go on from slice to slice do better in scratch memory, which is aligned.
        let output = self.output.as_ref().filter(|_| partition.slices.count == 1);
        let (micro, mut scratch) = (self.recipe.micro, Scratch::default());
        Ok(Box::new(Product::<K> {
            micro,
            partition,
            sums: scratch.reserve_grid::<K::Sum>(rows, columns.next_multiple_of(micro.width)),
            left: self.left.reader(
                sizes,
                micro,
                Wanted::Lines,
                (rows.min(BAND), depth),
                &mut scratch,
            )?,
            right: self.right.reader(sizes, micro, wanted, (columns, depth), &mut scratch)?,
            epilogue: self.epilogue.bind(sizes)?,
            footprint: self.footprint.bind(sizes)?,
            output: output.map(|output| output.bind(sizes)).transpose()?,
            scratch_bytes: scratch.bytes,
        }))
    }
}
