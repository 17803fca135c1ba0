//! Products of operands that are narrower than their sums: codes of up to 8 bits, and 16-bit floats.
//!
//! The instructions for these take 32-bit *words*, each of which holds several neighbouring depths.
//! The right-hand factor is packed into [`planes`], as *panels* with a row of words for each step
//! along the depth. The left-hand one is copied by [`staging`]. A [`mod@unit`] multiplies the two a
//! [`mod@slice`] at a time, in [`registers`] or on a matrix unit, and the epilogue applies the scales
//! and zero points that [`factors`] found. Scales that vary along the depth cut it into *blocks*,
//! whose integer sums the tiles themselves scale.
//!
//! Two `f16` factors are multiplied as [`halves`], and only on a matrix unit. AVX-512's own `f16`
//! instructions would also sum in `f16`, and four of its `bf16` products take longer than one of `f32`s.

#[cfg(target_arch = "x86_64")]
mod amx;
mod cut;
mod depthwise;
mod dequantise;
mod factors;
mod halves;
mod levels;
#[cfg(target_arch = "aarch64")]
mod neon;
mod planes;
mod product;
mod registers;
mod slice;
mod staging;
mod unit;
mod unpack;
mod windows;
mod words;
#[cfg(target_arch = "x86_64")]
mod x64;

use std::sync::Arc;

use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{AxisSet, DeviceError, Inst, Kernel, Role};

use self::cut::Cut;
use self::depthwise::Taps;
use self::factors::{DEPTH_UNIT, Factors, Method};
use self::levels::Levels;
use self::planes::{PACKING_BYTES, Packed, Plane, inputs_of};
use self::product::{Left, Place, Placed, Product};
use self::slice::WORD_UNIT;
use self::staging::Staging;
use self::unit::Unit;
use self::windows::{ROWS, Windows};
use crate::launch::{Launcher, Needs, Packing, Prepared, misfit};
use crate::machine::Machine;
use crate::tiles::contraction::Extents;
use crate::tiles::contraction::access::Roles;
use crate::tiles::contraction::footprint::Footprint;
use crate::tiles::contraction::micro::Micro;
use crate::tiles::contraction::scratch::Scratch;
use crate::tiles::map::TileMap;

const COLUMNS: Roles = Roles { line: Role::Column, depth: Role::Depth };

/// The codes in a word of bytes.
const PER_WORD: usize = DEPTH_UNIT / 2;
/// A product with fewer columns would leave too much of its panel empty.
const FEW_COLUMNS: usize = 8;
/// With fewer rows, packing the right-hand factor at each run takes longer than other ways do.
const PACKING_ROWS: usize = 16;
/// With fewer rows, a matrix unit is no faster than vectors.
const MATRIX_ROWS: usize = 8;
/// With fewer rows, splitting `f16` weights takes longer than a matrix unit saves. With four times
/// as many it is likely to pay.
const SPLITTING_ROWS: usize = 32;
/// A longer row is too much to stage, and as `bf16`s to sum in one go.
const MAX_DEPTH: usize = 1 << 17;

/// One way to run a narrow product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    method: Method,
    unit: Unit,
}

impl Recipe {
    /// Those worth trying at `sizes`, the best first, and whether they are likely to beat all else.
    pub fn ranked(
        machine: &Machine,
        kernel: &Kernel,
        sizes: &Sizes,
    ) -> Result<(Vec<Self>, bool), DeviceError> {
        let methods: &[_] = match kernel.product_types() {
            None => &[Method::Depthwise],
            Some(types)
                if types.operands == [DType::BF16; 2]
                    || (machine.reduced_precision && types.operands == [DType::F32; 2]) =>
            {
                &[Method::Integers, Method::Dequantised, Method::Bf16]
            }
            Some(types) if types.operands == [DType::F16; 2] => {
                &[Method::Integers, Method::Dequantised, Method::F16]
            }
            Some(_) => &[Method::Integers, Method::Dequantised],
        };
        for &method in methods {
            let Some(factors) = Factors::of(kernel, method) else { continue };
            let roles = [Role::Row, Role::Column];
            let Extents { rows, columns, depth, .. } =
                Extents::at(&Extents::of(&factors.kernel, roles), sizes)?;
            let sources = inputs_of(&factors.kernel, [factors.right.0]);
            let is_packed_once = matches!(sources[..], [only] if kernel.inputs[only].constant);
            let mut units = match method {
                _ if columns < FEW_COLUMNS || depth > MAX_DEPTH => continue,
                Method::Depthwise if depthwise::access(&factors).is_none() => continue,
                Method::Dequantised if !is_packed_once || depth % DEPTH_UNIT != 0 => continue,
                Method::F16 if rows < SPLITTING_ROWS => continue,
                Method::Bf16 | Method::F16 => Unit::for_bf16(machine),
                _ => Unit::for_integers(machine),
            };
            if matches!(method, Method::Integers | Method::Bf16 | Method::F16) {
                let block =
                    factors.blocks.and_then(|blocks| blocks.length).map(|length| length / PER_WORD);
                let matrices = units.first().and_then(|unit| unit.in_matrices(block));
                let at = if rows < MATRIX_ROWS { units.len() } else { 0 };
                units.splice(at..at, matrices);
            }
            let is_emulated = |unit: &Unit| matches!(unit, Unit::PortableBf16);
            // Four products of parts for each of `f16`s pay only on a matrix unit.
            units.retain(|unit| method != Method::F16 || unit.is_matrix() || is_emulated(unit));
            let is_likely = match method {
                _ if units.first().is_some_and(is_emulated) => false,
                Method::F16 => is_packed_once && rows >= 4 * SPLITTING_ROWS,
                _ => is_packed_once || rows >= PACKING_ROWS,
            };
            return Ok((units.into_iter().map(|unit| Self { method, unit }).collect(), is_likely));
        }
        Ok((Vec::new(), false))
    }

    /// Its group, and the rest of its name.
    pub fn label(&self) -> (String, String) {
        let method = match self.method {
            Method::Integers => "integers",
            Method::Depthwise => "depthwise",
            Method::Dequantised => "dequantised",
            Method::Bf16 => "bf16",
            Method::F16 => "f16",
        };
        (format!("contraction/{method}"), format!("/{}", self.unit.name()))
    }

    /// The most words in a slice. One of codes stays in the nearest cache while all rows use it.
    fn slice_words(&self, rows: usize) -> usize {
        match self.method {
            Method::Dequantised if rows == 1 => 256,
            Method::Dequantised if rows <= PACKING_ROWS => 1024 / self.unit.width(),
            Method::Dequantised => 64,
            Method::F16 => 256,
            _ if self.unit.is_matrix() => 512,
            _ => (6144 / self.unit.width()).min(256),
        }
    }
}

pub(crate) fn compile(
    machine: &Machine,
    kernel: &Kernel,
    recipe: Recipe,
) -> Result<Box<dyn Launcher>, DeviceError> {
    let Recipe { method, unit } = recipe;
    let factors = Factors::of(kernel, method).ok_or_else(misfit)?;
    let Factors { kernel, left, blocks, epilogue, .. } = &factors;
    let plane = |values, within| Plane::new(machine, kernel, values, within, unit.width());
    let mut codes = plane(factors.right, AxisSet::default())?.with_sums(factors.column_weight);
    let levels = factors.table.map(|table| Levels::new(machine, kernel, table)).transpose()?;
    let mut floats = [None, None, None];
    if let Some(blocks) = blocks {
        for (own, values) in
            floats.iter_mut().zip([Some(blocks.scale), blocks.shifts, blocks.offset])
        {
            *own = values.map(|values| plane(values, blocks.axes)).transpose()?;
        }
    }
    let zero = left.quantised.as_ref().map(|left| left.zero);
    let staged = [Some(left.value), zero, blocks.as_ref().map(|blocks| blocks.left_scale)];
    let stored = inputs_of(epilogue, epilogue.stores.iter().map(|store| store.value));
    let shared = [inputs_of(kernel, staged.into_iter().flatten()), stored].concat();
    let mut planes = Vec::from_iter(floats.iter_mut().flatten().chain([&mut codes]));
    let packed = Packed::house(kernel, &mut planes, &shared);
    let (roles, sums) = ([Role::Row, Role::Column], Inst::Product(factors.sums));
    Ok(Box::new(Narrow {
        recipe,
        extents: Extents::of(kernel, roles),
        left: match depthwise::access(&factors).filter(|_| method == Method::Depthwise) {
            Some(access) => Source::Taps(Windows::new(machine, &factors, access)?),
            None => Source::Rows(Staging::new(machine, &factors, method, unit)?),
        },
        codes,
        levels: levels.map(Arc::new),
        floats,
        packed,
        block: blocks.as_ref().map(|blocks| (blocks.length, blocks.shift)),
        epilogue: TileMap::epilogue(machine, epilogue, roles, sums, unit.width())?,
        footprint: Footprint::of(kernel, ROWS, COLUMNS),
    }))
}

enum Source {
    Rows(Staging),
    Taps(Windows),
}

struct Narrow {
    recipe: Recipe,
    /// Batches, rows, columns and depth.
    extents: [Dim; 4],
    left: Source,
    codes: Plane,
    levels: Option<Arc<Levels>>,
    /// The scales, shifts and offsets.
    floats: [Option<Plane>; 3],
    packed: Vec<Packed>,
    /// With scales: the length of a block unless it is the whole depth, and the shift of all codes.
    block: Option<(Option<usize>, i32)>,
    epilogue: TileMap,
    footprint: Footprint<Dim>,
}

impl Launcher for Narrow {
    fn code(&self) -> String {
        let left =
            if let Source::Rows(staging) = &self.left { staging.code() } else { String::new() };
        let planes = self.floats.iter().flatten().chain([&self.codes]);
        let packing: String =
            planes.filter(|plane| plane.home.is_none()).map(Plane::code).collect();
        left + &packing + &self.epilogue.code()
    }

    fn packing(&self, input: usize) -> Option<&dyn Packing> {
        Some(self.packed.iter().find(|packed| packed.input == input)?)
    }

    fn prepare(&self, machine: &Machine, sizes: &Sizes) -> Result<Box<dyn Prepared>, DeviceError> {
        let (Recipe { method, unit }, extents) = (self.recipe, Extents::at(&self.extents, sizes)?);
        let micro = Micro::choices(machine).next().ok_or_else(misfit)?;
        let (mut own, mut shared, epilogue) =
            (Scratch::default(), Scratch::default(), self.epilogue.bind(sizes)?);
        let (mut workspace, mut packing) = (epilogue.workspace(), 0);
        let mut placed = |plane: &Plane| {
            let bound = plane.bind(sizes)?;
            let place = plane
                .home
                .map(|(input, offset)| Place::Input(input, offset))
                .unwrap_or_else(|| {
                    (workspace, packing) = (workspace.max(bound.map.workspace()), PACKING_BYTES);
                    Place::Shared(shared.reserve::<u8>(bound.bytes()))
                });
            Ok::<_, DeviceError>(Placed { plane: bound, place })
        };
        let codes = placed(&self.codes)?;
        let [scales, shifts, offsets] =
            self.floats.each_ref().map(|plane| plane.as_ref().map(&mut placed).transpose());

        let weights = codes.plane.bytes() / extents.batches.max(1);
        let cut = Cut::new(extents, method, unit, weights, machine.threads);
        let rows = cut.bands.largest();
        let left = match &self.left {
            Source::Taps(windows) => {
                Left::Taps(Taps::new(windows, sizes, Extents { rows, ..extents }, &mut own)?)
            }
            Source::Rows(staging) if let Some(access) = staging.in_place(extents.depth) => {
                Left::InPlace(access.bind(sizes)?)
            }
            Source::Rows(staging) => {
                let stager = staging.bind(sizes, extents.depth, micro, &mut own)?;
                let rooms = match cut.shared {
                    Some(_) => stager.reserve(extents.batches * extents.rows, &mut shared),
                    None => stager.reserve(rows, &mut own),
                };
                Left::Staged(stager, rooms)
            }
        };
        let (length, shift) = self.block.unwrap_or_default();
        let block = length.unwrap_or(extents.depth.next_multiple_of(DEPTH_UNIT)) / PER_WORD;
        // Integers are scaled a whole block at a time, and a matrix unit takes a cache line of a row.
        let step = if length.is_some() && method == Method::Integers { block } else { WORD_UNIT };
        let slices = product::slices(method, extents.depth, self.recipe.slice_words(rows), step);
        let wide = unit.width().max(micro.width);
        let copies = match method {
            Method::Dequantised => PER_WORD,
            Method::F16 => 2,
            _ => 1,
        };
        let spare = own.reserve::<u32>(slices.largest().next_multiple_of(step) * wide * copies);
        let columns = cut.columns.largest().next_multiple_of(unit.width()) + wide - unit.width();
        let sums = own.reserve_grid::<u32>(rows.next_multiple_of(unit.height()), columns);
        let needs = Needs {
            shared: shared.bytes,
            per_worker: own.bytes.max(packing),
            workspace: workspace.max(match &left {
                Left::Staged(stager, _) => stager.workspace(),
                Left::InPlace(_) => 0,
                Left::Taps(taps) => taps.workspace(),
            }),
        };
        Ok(Box::new(Product {
            method,
            unit,
            micro,
            extents,
            cut,
            slices,
            left,
            codes,
            levels: self.levels.clone(),
            floats: [scales?, shifts?, offsets?],
            block: (block, shift),
            epilogue,
            footprint: self.footprint.bind(sizes)?,
            sums,
            spare,
            needs,
        }))
    }
}
