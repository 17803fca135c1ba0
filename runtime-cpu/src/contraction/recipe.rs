//! The schedules of a product, and which is likely to be best.

use fearless_simd::Level;
use pleach_graph::Sizes;
use pleach_kernel::{Form, Inst, Kernel, Role, Schedule, Value};

use super::FEW_ROWS;
use super::access::{Access, Roles};
use super::factor::Along;
use super::micro::Micro;
use super::weights::Weights;

/// The depths in a slice. Panels that are made during the run must share the cache with the sums,
/// and so do best with the shallow one.
const SLICES: [usize; 2] = [DEEP, SHALLOW];
const DEEP: usize = 1024;
const SHALLOW: usize = 256;

/// How the right-hand factor is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// As panels that were packed ahead.
    Packed,
    /// As panels that are found or made during the run.
    Panels,
    /// As lines.
    Dots,
}

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recipe {
    pub method: Method,
    /// Whether it computes the transpose, with the factors changing sides.
    pub swapped: bool,
    pub micro: Micro,
    pub slice: usize,
}

/// A kernel's factors, on the sides that a recipe puts them.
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
}

impl Recipe {
    /// Those worth trying at `sizes`, the most promising first.
    pub fn ranked(level: Level, kernel: &Kernel, sizes: &Sizes) -> Vec<Self> {
        let size = |role| kernel.extent(role).evaluate(sizes).unwrap_or(0) as usize;
        let (rows, columns) = (size(Role::Row), size(Role::Column));
        let [plain, swapped] =
            [false, true].map(|swapped| Self::for_sides(level, kernel, swapped, &size));
        // Few columns leave most of a panel empty.
        match Micro::choices(level).next() {
            _ if rows <= columns => plain,
            _ if columns <= FEW_ROWS / 2 => [swapped, plain].concat(),
            Some(micro) if columns < micro.width => [plain, swapped].concat(),
            _ => plain,
        }
    }

    fn for_sides(
        level: Level,
        kernel: &Kernel,
        swapped: bool,
        size: &dyn Fn(Role) -> usize,
    ) -> Vec<Self> {
        let (Some(sides), Some(micro)) = (Sides::of(kernel, swapped), Micro::choices(level).next())
        else {
            return Vec::new();
        };
        let can_pack = Weights::in_panels(kernel, sides.right, sides.columns, micro).is_some();
        let (method, slice, other_slice) = if can_pack {
            (Method::Packed, DEEP, SHALLOW)
        } else {
            (Method::Panels, SHALLOW, DEEP)
        };
        let (usual, depth) = (Self { method, swapped, micro, slice }, size(Role::Depth));
        if size(sides.rows.line) > FEW_ROWS {
            let slices = [slice].into_iter().chain((depth > SHALLOW).then_some(other_slice));
            let tiles =
                |slice| Micro::choices(level).map(move |micro| Self { micro, slice, ..usual });
            return slices.flat_map(tiles).collect();
        }
        let has_lines = Along::of(kernel, sides.right, sides.columns) == Along::Depth
            || Weights::in_lines(kernel, sides.right, sides.columns, micro).is_some();
        if has_lines && depth >= micro.width {
            vec![Self { method: Method::Dots, ..usual }, usual]
        } else if can_pack {
            vec![usual, Self { method: Method::Panels, ..usual }]
        } else {
            vec![usual]
        }
    }

    /// Whether a sweep may beat it, and if so whether that is likely. A sweep computes a factor in
    /// the registers in which it is summed, and leaves no lanes empty.
    pub fn yields_to_a_sweep(&self, kernel: &Kernel, sizes: &Sizes) -> Option<bool> {
        let Sides { left, right, rows, columns } = Sides::of(kernel, self.swapped)?;
        let size = |role| kernel.extent(role).evaluate(sizes).unwrap_or(0) as usize;
        let is_read_directly = Access::of(kernel, right, columns).is_some()
            || (self.method == Method::Dots && Access::of_halves(kernel, right, columns).is_some());
        let is_thin = size(rows.line) <= FEW_ROWS && !is_read_directly;
        let is_narrow = 2 * size(columns.line) < self.micro.width;
        let is_likely =
            is_thin && size(rows.line) == 1 && matches!(kernel.body[left], Inst::Load { .. });
        (is_thin || is_narrow).then_some(is_likely)
    }

    /// The recipe of a schedule.
    pub fn named(level: Level, name: &str) -> Option<Self> {
        let methods = [Method::Packed, Method::Panels, Method::Dots].into_iter();
        let ways = methods.flat_map(|method| [(method, false), (method, true)]);
        let mut recipes = ways.flat_map(|(method, swapped)| {
            Micro::choices(level)
                .flat_map(move |micro| SLICES.map(|slice| Self { method, swapped, micro, slice }))
        });
        recipes.find(|recipe| recipe.schedule().name == name)
    }

    pub fn schedule(&self) -> Schedule {
        let Self { method, swapped, micro: Micro { height, width, .. }, slice } = *self;
        let tile = format!("/{height}x{width}x{slice}");
        let (method, tile) = match method {
            Method::Packed => ("packed", tile),
            Method::Panels => ("panels", tile),
            Method::Dots => ("dots", String::new()),
        };
        let group = format!("contraction/{method}{}", if swapped { "-swapped" } else { "" });
        Schedule { name: format!("{group}{tile}"), group, generic: false }
    }
}
