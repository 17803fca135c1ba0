//! How a kernel moves through memory.

use pleach_graph::Dim;
use pleach_kernel::{Axis, AxisSet, Index, Inst, Kernel, Role};

/// What a named dimension is taken for when only the kernel is known.
const NOMINAL_SIZE: i64 = 1024;

/// Loads that are more rows apart than this share nothing within a tile.
const REACH: i64 = 3;

pub(super) struct Traffic<'a> {
    kernel: &'a Kernel,
    dependence: Vec<AxisSet>,
    loads: Vec<MemoryAccess<'a>>,
    stores: Vec<MemoryAccess<'a>>,
}

/// One load or store.
struct MemoryAccess<'a> {
    operand: usize,
    index: &'a Index,
    axes: AxisSet,
    element_bytes: usize,
    /// The size of the operand.
    bytes: f64,
}

pub(super) fn nominal(dim: &Dim) -> i64 {
    dim.evaluate_with(&mut |_| Some(NOMINAL_SIZE)).unwrap_or(i64::MAX)
}

impl<'a> Traffic<'a> {
    pub fn of(kernel: &'a Kernel) -> Self {
        let dependence = kernel.dependence();
        let access = |operands: &[pleach_kernel::Operand], operand: usize, index: &'a Index| {
            let element_bytes = operands[operand].dtype.size();
            let bytes = nominal(&operands[operand].elements) as f64 * element_bytes as f64;
            MemoryAccess { operand, index, axes: index.axes(&dependence), element_bytes, bytes }
        };
        let loads = kernel.body.iter().filter_map(|(_, inst)| match inst {
            Inst::Load { input, index, .. } => Some(access(&kernel.inputs, *input, index)),
            _ => None,
        });
        let stores =
            kernel.stores.iter().map(|store| access(&kernel.outputs, store.output, &store.index));
        let (loads, stores) = (loads.collect(), stores.collect());
        Self { kernel, dependence, loads, stores }
    }

    /// The bytes of the operands whose neighbours along `axis` are neighbours in memory.
    pub fn contiguous_bytes(&self, axis: Option<Axis>) -> f64 {
        let accesses = self.loads.iter().chain(&self.stores);
        accesses
            .filter(|access| axis.is_some_and(|axis| self.is_near(access, axis)))
            .map(|access| access.bytes)
            .sum()
    }

    /// Whether the largest load has these `strides` along these axes.
    pub fn has_strides(&self, strides: [(Axis, i64); 2]) -> bool {
        let largest = self.loads.iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes));
        largest
            .is_some_and(|load| strides.iter().all(|&(axis, n)| self.stride(load, axis) == Some(n)))
    }

    /// The lanes along `axis` that make an access of the largest operand 16 bytes wide, at least 4.
    pub fn lanes(&self, axis: Option<Axis>) -> u32 {
        let accesses = self.loads.iter().chain(&self.stores);
        let varying = accesses.filter(|access| axis.is_some_and(|axis| access.axes.contains(axis)));
        let largest = varying.max_by(|a, b| a.bytes.total_cmp(&b.bytes));
        largest.map_or(4, |access| (16 / access.element_bytes).max(4) as u32)
    }

    /// Whether every load along the reduced axes is the same for all positions along `axis`.
    pub fn is_shared_along(&self, axis: Axis) -> bool {
        let reduced = self.kernel.axes_of(Role::Reduced);
        let accesses = self.loads.iter().chain(&self.stores);
        accesses
            .filter(|access| access.axes.meets(reduced))
            .all(|access| !access.axes.contains(axis))
    }

    /// Whether neighbours along `axis` have at least half of their input in common.
    pub fn is_half_shared_along(&self, axis: Axis) -> bool {
        2.0 * self.shared_bytes(axis) >= self.loads.iter().map(|load| load.bytes).sum()
    }

    /// The axis of a map along which a large input is contiguous, if that is not the innermost.
    pub fn transposed_axis(&self) -> Option<Axis> {
        let mut outer = self.kernel.axes_of(Role::Parallel).iter().rev();
        let inner = outer.next()?;
        let written: f64 = self
            .stores
            .iter()
            .map(|store| store.bytes / store.element_bytes as f64)
            .fold(0.0, f64::max);
        let is_strided = |load: &&MemoryAccess| {
            load.axes.contains(inner) && !self.is_near(load, inner) && load.bytes >= written
        };
        outer.find(|&axis| {
            self.loads.iter().filter(is_strided).any(|load| self.stride(load, axis) == Some(1))
        })
    }

    /// The axis along which the rows of a map's tile have most in common.
    pub fn second_axis(&self) -> Option<Axis> {
        let mut outer = self.kernel.axes_of(Role::Parallel).iter();
        outer.next_back();
        let long = outer.filter(|axis| nominal(&self.kernel.axes[axis.0].size) >= 4);
        let most_shared =
            long.map(|axis| (self.shared_bytes(axis), axis)).max_by(|a, b| a.0.total_cmp(&b.0));
        self.transposed_axis().or(most_shared.map(|(_, axis)| axis))
    }

    /// The sizes of the operands, once for each load that a neighbour along `axis` also makes.
    pub fn shared_bytes(&self, axis: Axis) -> f64 {
        let is_shared = |load: &&MemoryAccess| {
            let step = load.index.coefficient(axis);
            let is_next = |other: &MemoryAccess| {
                let gap = other.index.offset() - load.index.offset();
                other.operand == load.operand
                    && other.index.terms() == load.index.terms()
                    && (1..=REACH).any(|rows| gap == &step * rows)
            };
            !load.axes.contains(axis) || (step != Dim::ZERO && self.loads.iter().any(is_next))
        };
        self.loads.iter().filter(is_shared).map(|load| load.bytes).sum()
    }

    fn stride(&self, access: &MemoryAccess, axis: Axis) -> Option<i64> {
        access.index.stride(axis, &self.dependence).map(|stride| nominal(&stride).abs())
    }

    fn is_near(&self, access: &MemoryAccess, axis: Axis) -> bool {
        matches!(self.stride(access, axis), Some(1..=4))
    }
}
