//! Matrix products and convolutions.
//!
//! The left-hand factor is read as [lines](layout), through a table of addresses, so a convolution's
//! windows are never copied. The right-hand one is read as panels, which constants are packed into
//! once. [`plan`] cuts the result into patches; [`product`] sums each in the cache and hands it to the
//! epilogue. There are two inner loops: [`micro`]'s register tiles, and [`dot`] products for a few
//! rows against a factor that is contiguous in depth.

pub(crate) mod access;
mod dot;
pub(crate) mod factor;
pub(crate) mod layout;
pub(crate) mod micro;
mod pack;
pub(crate) mod parts;
mod plan;
mod product;
mod recipe;
pub(crate) mod scratch;
mod streams;
mod weights;

use pleach_graph::{Dim, Sizes, Tensor};
use pleach_kernel::{Buffer, Inst, Kernel, Role, RuntimeError, Schedule};

use self::access::Roles;
use self::factor::{Factor, Wanted};
use self::plan::{Extents, Limits, Plan};
use self::product::Product;
use self::recipe::{Method, Recipe, Sides};
use self::scratch::Scratch;
use self::streams::Stream;
use self::weights::Weights;
use crate::launch::{Launcher, Prepared, count};
use crate::machine::Machine;
use crate::tile::{TileMap, TileSpec};

/// With this many rows or fewer, a product's time is that of reading its right-hand factor.
pub(crate) const FEW_ROWS: usize = 6;

pub(crate) fn schedules(machine: &Machine, kernel: &Kernel, sizes: &Sizes) -> Vec<Schedule> {
    Recipe::ranked(machine.level, kernel, sizes).iter().map(Recipe::schedule).collect()
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    schedule: &Schedule,
) -> Result<Box<dyn Launcher>, RuntimeError> {
    let unknown = || RuntimeError::Compile(format!("{} is no schedule for it", schedule.name));
    let recipe = Recipe::named(machine.level, &schedule.name).ok_or_else(unknown)?;
    let Sides { left, right, rows, columns } =
        Sides::of(kernel, recipe.swapped).ok_or_else(unknown)?;
    let is_dots = recipe.method == Method::Dots;
    let weights = Weights::of(kernel, right, columns, recipe.micro)
        .filter(|_| recipe.method == Method::Packed);
    let given =
        kernel.body.iter().find(|(_, inst)| **inst == Inst::Product).map(|(value, _)| value);
    let epilogue = TileSpec { rows: rows.line, columns: columns.line, given, yields: None };
    Ok(Box::new(Contraction {
        recipe,
        extents: [Role::Batch, rows.line, columns.line, Role::Depth]
            .map(|role| kernel.extent(role)),
        threads: machine.threads,
        left: Factor::by_lines(machine, kernel, left, rows, is_dots)?,
        right: match &weights {
            Some(weights) => weights.factor(),
            None if is_dots => Factor::by_lines(machine, kernel, right, columns, true)?,
            None => Factor::by_panels(machine, kernel, right, columns)?,
        },
        weights,
        streams: Stream::all_of(kernel, Roles { line: rows.line, depth: columns.line }),
        epilogue: TileMap::new(machine, kernel, epilogue)?,
    }))
}

struct Contraction {
    recipe: Recipe,
    /// Batches, rows, columns and depth.
    extents: [Dim; 4],
    threads: usize,
    left: Factor,
    right: Factor,
    weights: Option<Weights>,
    streams: Vec<Stream<Dim>>,
    epilogue: TileMap,
}

impl Contraction {
    fn weights_at(&self, input: usize) -> Option<&Weights> {
        self.weights.as_ref().filter(|weights| weights.input() == input)
    }

    fn limits(&self, rows: usize) -> Limits {
        let Recipe { micro, slice, method, .. } = self.recipe;
        let usual = Limits {
            rows: 144,
            columns: 256,
            depth: slice,
            row_unit: micro.height,
            column_unit: micro.width,
        };
        match &self.right {
            // Four streams of lines, which a computed factor must keep in the nearest cache.
            Factor::Loaded(_) if method == Method::Dots => Limits { depth: 4096, ..usual },
            _ if method == Method::Dots => Limits { columns: 16, depth: 1024, ..usual },
            _ if rows > FEW_ROWS => usual,
            Factor::Packed { .. } => Limits { depth: 2048, ..usual },
            // A few long rows at a time, which the processor prefetches well.
            right if right.is_in_rows() => {
                Limits { columns: 4096 / rows.max(1), depth: 16, ..usual }
            }
            _ => Limits { columns: 32, ..usual },
        }
    }
}

impl Launcher for Contraction {
    fn code(&self) -> String {
        [self.left.code(), self.right.code(), self.epilogue.code()].concat()
    }

    fn packing(&self, input: usize) -> Option<String> {
        self.weights_at(input).map(Weights::packing)
    }

    fn packed_bytes(&self, input: usize) -> Option<usize> {
        self.weights_at(input).map(Weights::packed_bytes)
    }

    fn pack(
        &self,
        machine: &Machine,
        input: usize,
        tensor: &Tensor,
    ) -> Result<Buffer, RuntimeError> {
        let weights = self.weights_at(input);
        let unpacked = || RuntimeError::Unsupported(format!("input {input} has no packed layout"));
        weights.ok_or_else(unpacked)?.pack(machine, tensor)
    }

    fn prepare(&self, sizes: &Sizes) -> Result<Box<dyn Prepared>, RuntimeError> {
        let [batches, rows, columns, depth] = self.extents.each_ref().map(|dim| count(dim, sizes));
        let extents = Extents { batches: batches?, rows: rows?, columns: columns?, depth: depth? };
        let plan =
            Plan::new(extents, self.left.run(sizes)?, self.limits(extents.rows), self.threads);
        let (rows, columns, depth) =
            (plan.rows.largest(), plan.columns.largest(), plan.slices.largest());
        let wanted = match self.recipe.method {
            Method::Dots => Wanted::Lines,
            _ => Wanted::panels_for(rows),
        };
        let (micro, mut scratch) = (self.recipe.micro, Scratch::default());
        Ok(Box::new(Product {
            micro,
            plan,
            sums: scratch.reserve_grid(rows, columns.next_multiple_of(micro.width)),
            left: self.left.reader(sizes, micro, Wanted::Lines, (rows, depth), &mut scratch)?,
            right: self.right.reader(sizes, micro, wanted, (columns, depth), &mut scratch)?,
            streams: self
                .streams
                .iter()
                .filter(|_| rows > FEW_ROWS)
                .map(|stream| stream.bind(sizes))
                .collect::<Result<_, _>>()?,
            epilogue: self.epilogue.bind(sizes)?,
            scratch_bytes: scratch.bytes,
        }))
    }
}
