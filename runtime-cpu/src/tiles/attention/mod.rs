//! Attention, without storing the scores.
//!
//! A task is some queries of one batch. It takes the keys and values a *block* at a time, and takes
//! its queries through each block in *bands*, whose scores stay in the nearest cache from the first
//! product, through the [`softmax`], to the second. Both products run on the inner loops of
//! [`contraction`](crate::tiles::contraction).
//!
//! `attention/panels` suits many queries, and `attention/dots`, which reads the keys as they lie,
//! suits decoding. Query heads that share their keys are one taller product. With too few queries for
//! the threads, each thread takes a share of the keys. A block that is [masked](mask) skips both
//! products, unless it holds an infinity or a NaN. The division by the weights' sum comes last;
//! queries whose sums overflow before it are done again, dividing first.

mod mask;
mod softmax;
mod stream;

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Form, Inst, Kernel, Role, Ty};

use self::softmax::{ROW_UNIT, Seen};
use self::stream::{Splits, Stream};
use crate::launch::{Launcher, Prepared, misfit};
use crate::machine::Machine;
use crate::tiles::contraction::FEW_ROWS;
use crate::tiles::contraction::access::Roles;
use crate::tiles::contraction::factor::{Along, Factor};
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::parts::Parts;
use crate::tiles::contraction::reader::Wanted;
use crate::tiles::contraction::scratch::Scratch;
use crate::tiles::map::TileMap;

const QUERIES: Roles = Roles { line: Role::Row, depth: Role::Depth };
const KEYS: Roles = Roles { line: Role::Key, depth: Role::Depth };
const VALUES: Roles = Roles { line: Role::Column, depth: Role::Key };

/// The keys in a block, the best guess first.
const BLOCKS: [usize; 3] = [256, 128, 512];

/// The queries in a band.
const BAND: usize = 24;

/// The most queries in a task. Each task packs all the keys and values, so more is cheaper.
const MAX_QUERIES: usize = 288;

/// Packing a key and its value takes as long as attending to them for this many queries.
const PACKING_COST: usize = 6;

/// The multiply-adds below which a task is not worth another thread.
const TASK_WORK: usize = 1 << 15;

/// One way to run attention.
#[derive(Clone, Copy)]
pub(crate) struct Recipe {
    /// Whether the scores are dot products with keys as they lie, which suits a few queries.
    dots: bool,
    micro: Micro,
    block: usize,
}

impl Recipe {
    fn all(machine: &Machine, dots: bool) -> impl Iterator<Item = Self> {
        let micros = move || Micro::choices(machine).take(if dots { 1 } else { usize::MAX });
        BLOCKS
            .into_iter()
            .flat_map(move |block| micros().map(move |micro| Self { dots, micro, block }))
    }

    /// Its group, and the rest of its name.
    pub fn label(self) -> (String, String) {
        let Self { dots, micro: Micro { height, width, .. }, block } = self;
        let group = format!("attention/{}", if dots { "dots" } else { "panels" });
        (group, format!("/{height}x{width}x{block}"))
    }
}

/// Those worth trying at `sizes`, the most promising first.
pub(crate) fn recipes(
    machine: &Machine,
    kernel: &Kernel,
    sizes: &Sizes,
) -> Result<Vec<Recipe>, DeviceError> {
    let Form::Attention { key, .. } = kernel.form else { return Err(misfit()) };
    let [queries, keys] = [Role::Row, Role::Key].map(|role| sizes.size(&kernel.extent(role)));
    let (dots, keys) =
        (queries? <= 2 * FEW_ROWS && Along::of(kernel, key, KEYS) == Along::Depth, keys?);
    let differs = |recipe: &Recipe| recipe.block == BLOCKS[0] || keys > recipe.block.min(BLOCKS[0]);
    let others = Recipe::all(machine, false).take(dots.into());
    Ok(Recipe::all(machine, dots).filter(differs).chain(others).collect())
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    recipe: Recipe,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let Form::Attention { query, key, score, value, safe, .. } = kernel.form else {
        return Err(misfit());
    };
    let (scores, product) = ([Role::Row, Role::Key], Some(Inst::Product(Ty::F32)));
    let is_plain = matches!(kernel.body[score], Inst::Product(_));
    Ok(Box::new(Attention {
        recipe,
        safe,
        may_hide: mask::may_hide(kernel, score),
        extents: [Role::Batch, Role::Row, Role::Key, Role::Depth, Role::Column]
            .map(|role| kernel.extent(role)),
        queries: Factor::by_lines(machine, kernel, query, QUERIES, recipe.dots)?,
        keys: if recipe.dots {
            Factor::by_dots(machine, kernel, key, KEYS)?
        } else {
            Factor::by_panels(machine, kernel, key, KEYS)?
        },
        values: Factor::by_panels(machine, kernel, value, VALUES)?,
        score: (!is_plain)
            .then(|| TileMap::new(machine, kernel, scores, product, Some(score)))
            .transpose()?,
        epilogue: TileMap::epilogue(
            machine,
            kernel,
            [Role::Row, Role::Column],
            Inst::Attended,
            usize::MAX,
        )?,
    }))
}

struct Attention {
    recipe: Recipe,
    safe: bool,
    may_hide: bool,
    /// Batches, queries, keys, depth and columns.
    extents: [Dim; 5],
    queries: Factor,
    keys: Factor,
    values: Factor,
    score: Option<TileMap>,
    epilogue: TileMap,
}

impl Attention {
    /// The cut of one batch's queries that lets the last thread finish soonest.
    fn cut(&self, batches: usize, queries: usize, threads: usize) -> Parts {
        let unit = if self.recipe.dots { 1 } else { self.recipe.micro.height };
        let fewest = Parts::of_at_most(queries, MAX_QUERIES, unit).count;
        let cuts = (fewest..=fewest + threads).map(|count| Parts::new(queries, count, unit));
        let time =
            |cut: &Parts| (batches * cut.count).div_ceil(threads) * (cut.largest() + PACKING_COST);
        cuts.min_by_key(time).expect("the range is not empty")
    }
}

/// Among how many threads the keys of each batch are shared. Its queries then stay together.
fn count_splits([batches, queries, keys, depth, columns]: [usize; 5], threads: usize) -> usize {
    let work = (queries + PACKING_COST).saturating_mul(keys).saturating_mul(depth + columns);
    if !(1..=BAND).contains(&queries) || columns == 0 || !(1..4 * threads).contains(&batches) {
        return 1;
    }
    let even = (1..=threads).find(|splits| (batches * splits).is_multiple_of(threads));
    even.unwrap_or(1).min(work / (4 * TASK_WORK))
}

impl Launcher for Attention {
    fn code(&self) -> String {
        let factors = [&self.queries, &self.keys, &self.values].map(Factor::code);
        factors
            .into_iter()
            .chain(self.score.iter().chain([&self.epilogue]).map(TileMap::code))
            .collect()
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let mut extents = [0; 5];
        for (extent, dim) in extents.iter_mut().zip(&self.extents) {
            *extent = sizes.size(dim)?;
        }
        let [batches, queries, keys, depth, columns] = extents;
        let Recipe { dots, micro, block } = self.recipe;
        let blocks = Parts::of_at_most(keys, block, ROW_UNIT);
        let splits = Parts::new(blocks.count, count_splits(extents, machine.threads), 1);
        let cut = match splits.count {
            0 | 1 => self.cut(batches, queries, machine.threads),
            _ => Parts::new(queries, 1, 1),
        };
        let (rows, block, pieces) = (cut.largest(), blocks.largest(), batches * cut.count);
        let (band, panels) = (rows.min(BAND), Wanted::panels_for(rows));
        let work = [rows + PACKING_COST, keys, depth + columns]
            .into_iter()
            .fold(pieces, usize::saturating_mul);
        let (mut scratch, mut shared) = (Scratch::default(), Scratch::default());
        let padded = columns.next_multiple_of(micro.width);
        let splits = (splits.count > 1).then(|| Splits {
            blocks: splits,
            weighted: shared.reserve_grid::<f32>(pieces * splits.count * rows, padded),
            seen: shared.reserve_grid::<Seen>(pieces * splits.count, rows),
            bytes: shared.bytes,
        });
        Ok(Box::new(Stream {
            micro,
            safe: self.safe,
            may_hide: self.may_hide,
            splits,
            depth,
            columns,
            cut,
            blocks,
            tasks: Parts::new(if columns == 0 { 0 } else { pieces }, work / TASK_WORK, 1),
            queries: self.queries.reader(
                sizes,
                micro,
                Wanted::Lines,
                (band, depth),
                &mut scratch,
            )?,
            keys: self.keys.reader(
                sizes,
                micro,
                if dots { Wanted::Lines } else { panels },
                (block, depth),
                &mut scratch,
            )?,
            values: self.values.reader(sizes, micro, panels, (columns, block), &mut scratch)?,
            score: self.score.as_ref().map(|map| map.bind(sizes)).transpose()?,
            epilogue: self.epilogue.bind(sizes)?,
            scores: scratch.reserve_grid::<f32>(band, block.next_multiple_of(ROW_UNIT)),
            weighted: scratch.reserve_grid::<f32>(rows, padded),
            seen: scratch.reserve::<Seen>(rows),
            scratch_bytes: scratch.bytes,
        }))
    }
}
