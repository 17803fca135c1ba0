//! One operand of a product, and where its elements come from.
//!
//! A plain load is read from its input. Anything else (a narrow dtype, dequantisation, a gather) is
//! computed by a tile map, a block at a time, along whichever direction reads memory in order.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Inst, Kernel, Role, Value};

use super::access::{Access, Roles};
use crate::machine::Machine;
use crate::tiles::map::TileMap;

/// Runs this short are read in place whatever their step, as their cache lines are soon reused.
const SHORT_RUN: i64 = 4;

/// The direction in which neighbouring elements are neighbours in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Along {
    Depth,
    Lines,
}

/// Where a factor's elements come from.
pub(crate) enum Factor {
    Loaded(Box<Access<Dim>>),
    /// A load whose lines lie side by side, and are copied out to be read as lines.
    Transposed(Box<Access<Dim>>),
    Computed(TileMap, Along),
    /// Contiguous lines of 16-bit floats, which dot products widen as they go.
    Halves(Box<Access<Dim>>),
    /// The input holds whole panels, for each batch in turn.
    Packed {
        input: usize,
        lines: usize,
        depth: usize,
    },
}

impl Along {
    /// The direction in which most of the loads beneath `value` are dense.
    pub fn of(kernel: &Kernel, value: Value, roles: Roles) -> Self {
        let dependence = kernel.dependence();
        let dense_loads = |role: Role, across: Role| {
            let Some(axis) = kernel.axes_of(role).iter().next_back() else { return 0 };
            let is_dense = |load: &Value| match &kernel.body[*load] {
                Inst::Load { index, .. } => index.stride(axis, &dependence) == Some(Dim::ONE),
                _ => false,
            };
            let loads = kernel.body.needed_by([value], |_| false).into_iter().filter(is_dense);
            // A matrix outweighs the vectors that scale it.
            loads
                .map(
                    |load| {
                        if dependence[load.index()].meets(kernel.axes_of(across)) { 8 } else { 1 }
                    },
                )
                .sum::<usize>()
        };
        let is_short = kernel.axes_of(roles.depth).iter().next_back().is_none_or(|axis| {
            kernel.axes[axis.0].size.known().is_some_and(|run| run <= SHORT_RUN)
        });
        let has_lines = !kernel.axes_of(roles.line).is_empty();
        let prefers_lines =
            dense_loads(roles.line, roles.depth) > dense_loads(roles.depth, roles.line);
        if has_lines && (is_short || prefers_lines) { Self::Lines } else { Self::Depth }
    }
}

impl Factor {
    /// A factor for the left-hand side, which for dot products must be `contiguous`.
    pub fn by_lines(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
        contiguous: bool,
    ) -> Result<Self, DeviceError> {
        let suits = |access: &Access<Dim>| {
            if contiguous { access.is_in_lines() } else { has_close_runs(access) }
        };
        match Access::of(kernel, value, roles) {
            Some(access) if suits(&access) => Ok(Self::Loaded(access.into())),
            Some(access) if access.is_in_rows() => Ok(Self::Transposed(access.into())),
            _ if contiguous => Self::computed(machine, kernel, value, roles, Along::Depth),
            _ => Self::computed(machine, kernel, value, roles, Along::of(kernel, value, roles)),
        }
    }

    /// A factor for the right-hand side of dot products.
    pub fn by_dots(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
    ) -> Result<Self, DeviceError> {
        match Access::of_halves(kernel, value, roles).filter(Access::is_in_lines) {
            Some(access) => Ok(Self::Halves(access.into())),
            None => Self::by_lines(machine, kernel, value, roles, true),
        }
    }

    /// A factor for the right-hand side of register tiles.
    pub fn by_panels(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        roles: Roles,
    ) -> Result<Self, DeviceError> {
        let suits = |access: &Access<Dim>| access.is_in_rows() || access.is_in_lines();
        match Access::of(kernel, value, roles).filter(suits) {
            Some(access) => Ok(Self::Loaded(access.into())),
            None => Self::computed(machine, kernel, value, roles, Along::of(kernel, value, roles)),
        }
    }

    fn computed(
        machine: &Machine,
        kernel: &Kernel,
        value: Value,
        Roles { line, depth }: Roles,
        along: Along,
    ) -> Result<Self, DeviceError> {
        let roles = if along == Along::Depth { [line, depth] } else { [depth, line] };
        Ok(Self::Computed(TileMap::new(machine, kernel, roles, None, Some(value))?, along))
    }

    /// Whether its lines lie side by side in memory.
    pub fn is_in_rows(&self) -> bool {
        match self {
            Self::Loaded(access) => access.is_in_rows(),
            Self::Computed(_, along) => *along == Along::Lines,
            Self::Transposed(_) | Self::Halves(_) | Self::Packed { .. } => false,
        }
    }

    /// The length of its runs, if a window must respect them.
    pub fn run(&self, sizes: &Sizes) -> Result<Option<usize>, DeviceError> {
        match self {
            Self::Loaded(access) if !access.index.depth.is_even() => {
                Ok(Some(sizes.size(&access.index.depth.inner().0)?))
            }
            _ => Ok(None),
        }
    }

    /// The generated code, if it has any.
    pub fn code(&self) -> String {
        match self {
            Self::Computed(map, _) => map.code(),
            _ => String::new(),
        }
    }
}

fn has_close_runs(access: &Access<Dim>) -> bool {
    let (run, step) = access.index.depth.inner();
    *step == Dim::ONE || (step.is_never_negative() && run.known().is_some_and(|n| n <= SHORT_RUN))
}
