//! The schedules of a product, and which is likely to be best.

use pleach_kernel::{DeviceError, Form, Inst, Kernel, ProductTypes, Role, Value};

use super::FEW_ROWS;
use super::access::{Access, Roles};
use super::factor::Along;
use super::micro::Micro;
use super::partition::Extents;
use super::weights::Weights;
use crate::machine::Machine;
use crate::tiles::map::TileMap;

/// The depths in a slice. Panels that are made during the run must share the cache with the sums,
/// and so do best with the shallow one.
const DEEP: usize = 1024;
const SHALLOW: usize = 256;
/// With this many rows or fewer, copying the right-hand factor into panels may not pay.
const SEVERAL_ROWS: usize = 4 * FEW_ROWS;
/// A depth this short takes less time than setting up a register tile.
const SHORT_DEPTH: usize = 8;
/// The sums of rows this short are better kept in registers.
const SHORT_ROW: usize = 256;

/// How the right-hand factor is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// As panels that were packed ahead.
    Packed,
    /// As panels that are found or made during the run.
    Panels,
    /// As lines.
    Dots,
    /// As rows, where they lie.
    Rows,
}

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    /// Those of its tile kernel.
    pub types: ProductTypes,
    pub method: Method,
    /// Whether it computes the transpose, with the factors changing sides.
    pub swapped: bool,
    pub micro: Micro,
    pub slice: usize,
}

/// A kernel's factors, on the sides that a recipe puts them.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    pub left: Value,
    pub right: Value,
    pub rows: Roles,
    pub columns: Roles,
}

impl Sides {
    pub fn of(kernel: &Kernel, swapped: bool) -> Option<Self> {
        let Form::Contraction { left, right, .. } = kernel.form else { return None };
        let [rows, columns] =
            [Role::Row, Role::Column].map(|line| Roles { line, depth: Role::Depth });
        Some(if swapped {
            Self { left: right, right: left, rows: columns, columns: rows }
        } else {
            Self { left, right, rows, columns }
        })
    }

    /// What takes a tile of sums through the rest of `kernel`. Its columns are cut in this `unit`.
    pub fn epilogue(
        &self,
        machine: &Machine,
        kernel: &Kernel,
        unit: usize,
    ) -> Result<TileMap, DeviceError> {
        let product = Inst::Product(kernel.body.ty(self.left));
        TileMap::epilogue(machine, kernel, [self.rows.line, self.columns.line], product, unit)
    }
}

/// Whether `value` is a plain load whose lines lie side by side.
pub(super) fn is_in_rows(kernel: &Kernel, value: Value, roles: Roles) -> bool {
    Access::of(kernel, value, roles).is_some_and(|access| access.is_in_rows())
}

impl Recipe {
    /// Those worth trying at these `extents`, the most promising first.
    pub fn ranked(machine: &Machine, kernel: &Kernel, extents: Extents) -> Vec<Self> {
        let Extents { rows, columns, depth, .. } = extents;
        if kernel.product_types() == Some(ProductTypes::F64) {
            let (micro, method) = (Micro::plain::<f64>(machine.level), Method::Panels);
            let recipe = Self {
                types: ProductTypes::F64,
                method,
                swapped: false,
                micro,
                slice: SHALLOW / 2,
            };
            return Vec::from_iter((rows.min(columns) >= micro.height).then_some(recipe));
        }
        let [plain, swapped] =
            [false, true].map(|swapped| Self::for_sides(machine, kernel, swapped, extents));
        // Against several rows, a large factor that lies in lines need not be copied if it goes left.
        let spares_a_copy = (FEW_ROWS + 1..=2 * SEVERAL_ROWS).contains(&rows)
            && plain.iter().all(|recipe| recipe.method != Method::Packed)
            && Sides::of(kernel, false)
                .is_some_and(|sides| Along::of(kernel, sides.right, sides.columns) == Along::Depth);
        // As in a convolution's gradient: lines that lie side by side are copied quickest into panels.
        let left_suits_panels = depth >= rows
            && Sides::of(kernel, false)
                .is_some_and(|sides| Along::of(kernel, sides.left, sides.rows) == Along::Lines);
        // Few columns leave most of a panel empty.
        match Micro::choices(machine).next() {
            _ if rows <= columns && spares_a_copy => [plain, swapped].concat(),
            _ if rows <= columns => plain,
            _ if columns <= FEW_ROWS / 2 => [swapped, plain].concat(),
            Some(micro) if left_suits_panels && columns <= micro.width => [swapped, plain].concat(),
            Some(micro) if left_suits_panels && columns <= 2 * micro.width => {
                [plain, swapped].concat()
            }
            Some(micro) if columns < micro.width => [plain, swapped].concat(),
            _ => plain,
        }
    }

    fn for_sides(machine: &Machine, kernel: &Kernel, swapped: bool, extents: Extents) -> Vec<Self> {
        let Extents { rows, columns, depth, .. } = extents.swapped_if(swapped);
        let (Some(sides), Some(micro)) =
            (Sides::of(kernel, swapped), Micro::choices(machine).next())
        else {
            return Vec::new();
        };
        let can_pack = Weights::in_panels(kernel, sides.right, sides.columns, micro).is_some();
        let (method, slice, other_slice) = if can_pack {
            (Method::Packed, DEEP, SHALLOW)
        } else {
            (Method::Panels, SHALLOW, DEEP)
        };
        let usual = Self { types: ProductTypes::F32, method, swapped, micro, slice };
        let has_lines = Along::of(kernel, sides.right, sides.columns) == Along::Depth
            || Weights::in_lines(kernel, sides.right, sides.columns, micro).is_some();
        let has_rows = is_in_rows(kernel, sides.right, sides.columns);
        let without_panels = if has_lines && depth >= micro.width {
            Some(Self { method: Method::Dots, ..usual })
        } else {
            let is_wide = columns >= micro.width;
            (has_rows && is_wide).then_some(Self { method: Method::Rows, slice: SHALLOW, ..usual })
        };
        if rows > FEW_ROWS {
            let slices = [slice].into_iter().chain((depth > SHALLOW).then_some(other_slice));
            let tiles =
                |slice| Micro::choices(machine).map(move |micro| Self { micro, slice, ..usual });
            let other = without_panels.filter(|_| rows <= SEVERAL_ROWS && !can_pack);
            let (first, last) = match other {
                Some(dots) if dots.method == Method::Dots && depth >= SHALLOW => (other, None),
                _ => (None, other),
            };
            return first.into_iter().chain(slices.flat_map(tiles)).chain(last).collect();
        }
        match without_panels {
            Some(other) if can_pack && other.method == Method::Rows => vec![usual, other],
            Some(other) => vec![other, usual],
            None => vec![usual],
        }
    }

    /// Others with its method, for a search. No slice is deeper than usual, so sums stay as accurate.
    pub fn variations(self, machine: &Machine) -> impl Iterator<Item = Self> + use<> {
        let has_panels = matches!(self.method, Method::Packed | Method::Panels);
        let micros =
            Micro::choices(machine).filter(move |_| has_panels && self.types == ProductTypes::F32);
        micros.flat_map(move |micro| {
            [64, 128, SHALLOW, 384, 512, 768, DEEP].map(|slice| Self { micro, slice, ..self })
        })
    }

    /// Whether a map-reduce may beat it, and if so whether that is likely. That computes a factor in
    /// the registers in which it is summed, and leaves no lanes empty.
    pub fn yields_to_a_map_reduce(&self, kernel: &Kernel, extents: Extents) -> Option<bool> {
        let Sides { left, right, columns: roles, .. } = Sides::of(kernel, self.swapped)?;
        let Extents { batches, rows, columns, depth } = extents.swapped_if(self.swapped);
        let is_read_directly = Access::of(kernel, right, roles).is_some()
            || (self.method == Method::Dots && Access::of_halves(kernel, right, roles).is_some());
        let has_short_rows = self.method == Method::Rows && columns <= SHORT_ROW;
        let is_thin = rows <= FEW_ROWS && (!is_read_directly || has_short_rows);
        let is_narrow = 2 * columns < self.micro.width;
        let is_vector = rows == 1 && matches!(kernel.body[left], Inst::Load { .. });
        let are_tiny = batches > 1 && rows.max(columns).max(depth) <= SHORT_DEPTH;
        let is_likely = (is_thin && is_vector) || are_tiny;
        (is_thin || is_narrow || depth <= SHORT_DEPTH).then_some(is_likely)
    }

    /// Its group, and the rest of its name.
    pub fn label(&self) -> (String, String) {
        let Self { types, method, swapped, micro: Micro { height, width, .. }, slice } = *self;
        let tile = format!("/{height}x{width}x{slice}");
        let (method, tile) = match method {
            _ if types == ProductTypes::F64 => ("f64", String::new()),
            Method::Packed => ("packed", tile),
            Method::Panels => ("panels", tile),
            Method::Dots => ("dots", String::new()),
            Method::Rows => ("rows", String::new()),
        };
        (format!("contraction/{method}{}", if swapped { "-swapped" } else { "" }), tile)
    }
}
