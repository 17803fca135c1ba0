//! Constant right-hand factors, which are packed once and for all: `f32`s into panels, and 16-bit
//! floats into contiguous lines for dot products.

use std::sync::OnceLock;

use pleach_graph::{DType, Dim, Sizes, Tensor};
use pleach_kernel::{Buffer, DeviceError, Inst, Kernel, Role, Value};

use super::access::{Access, Affine, Roles, Window};
use super::factor::Factor;
use super::micro::Micro;
use super::pack::Pack;
use super::parts::Parts;
use crate::launch::{Packing, check_weights};
use crate::machine::Machine;
use crate::memory::table;
use crate::tiles::layout::Lines;

/// How many times larger padding may make a factor, beyond a few pages.
const MAX_GROWTH: usize = 2;
const FREE_ELEMENTS: usize = 1 << 14;

/// The lines that one task packs. Together they make reads of a row-major matrix long enough.
const LINES_PER_TASK: usize = 128;

/// A constant factor, and where its elements are.
pub(super) struct Weights {
    access: Access<isize>,
    is_in_rows: bool,
    /// How it is read once it is packed into lines. Panels have no index.
    as_lines: Option<Access<Dim>>,
    micro: Micro,
    elements: usize,
    batches: usize,
    lines: usize,
    depth: usize,
}

impl Weights {
    /// `value` as panels, if it is a plain load of constant `f32`s.
    pub fn in_panels(kernel: &Kernel, value: Value, roles: Roles, micro: Micro) -> Option<Self> {
        let access = Access::of(kernel, value, roles).filter(|access| access.bounds.is_empty())?;
        Self::of(kernel, value, &access, roles, micro)
    }

    /// `value` as lines, if it is a plain load of constant 16-bit floats that are not so already.
    pub fn in_lines(kernel: &Kernel, value: Value, roles: Roles, micro: Micro) -> Option<Self> {
        let access =
            Access::of_halves(kernel, value, roles).filter(|access| !access.is_in_lines())?;
        let packed = kernel.flat_index_over(&[Role::Batch, roles.line, roles.depth]);
        let index = Affine::of(kernel, &packed, roles)?;
        let weights = Self::of(kernel, value, &access, roles, micro)?;
        Some(Self {
            as_lines: Some(Some(Access { index, ..access }).filter(Access::is_in_lines)?),
            ..weights
        })
    }

    /// None if anything else in the kernel reads the same input.
    fn of(
        kernel: &Kernel,
        value: Value,
        access: &Access<Dim>,
        roles: Roles,
        micro: Micro,
    ) -> Option<Self> {
        let operand = &kernel.inputs[access.input];
        let is_other_use = |(other, inst): (Value, &Inst)| {
            inst.operands().contains(&value)
                || (other != value
                    && matches!(inst, Inst::Load { input, .. } if *input == access.input))
        };
        let is_shared = kernel.body.iter().any(is_other_use)
            || kernel.stores.iter().any(|store| store.value == value)
            || kernel.form.values().iter().filter(|&&named| named == value).count() > 1;
        let known = |role| Some(kernel.extent(role).known()? as usize);
        let weights = Self {
            is_in_rows: access.is_in_rows(),
            access: access.bind(&Sizes::default()).ok()?,
            as_lines: None,
            micro,
            elements: operand.elements.known()? as usize,
            batches: known(Role::Batch)?,
            lines: known(roles.line)?,
            depth: known(roles.depth)?,
        };
        let fits = (1..=weights.elements * MAX_GROWTH + FREE_ELEMENTS)
            .contains(&weights.packed_elements());
        (operand.constant && !is_shared && fits).then_some(weights)
    }

    pub fn input(&self) -> usize {
        self.access.input
    }

    pub fn factor(&self) -> Factor {
        match &self.as_lines {
            Some(access) => Factor::Halves(access.clone().into()),
            None => Factor::Packed { input: self.input(), lines: self.lines, depth: self.depth },
        }
    }

    fn width(&self) -> usize {
        if self.as_lines.is_some() { 1 } else { self.micro.width }
    }

    fn packed_elements(&self) -> usize {
        let per_batch = self.lines.next_multiple_of(self.width()).saturating_mul(self.depth);
        per_batch.saturating_mul(self.batches)
    }

    /// # Safety
    /// `from` must be the load's input, and `to` writable over the window's panels.
    unsafe fn copy_to_panels(
        &self,
        from: *const f32,
        window: &Window,
        to: *mut f32,
    ) -> Result<(), DeviceError> {
        let Self { access, micro, depth, .. } = self;
        let (count, run, step) = (window.lines.len(), access.run(), access.step());
        let gap = micro.width * depth;
        if self.is_in_rows {
            // SAFETY: the caller's promise is passed on.
            unsafe { f32::pack_rows(*micro, access.rows(from, window), to, gap) };
            return Ok(());
        }
        let mut starts = table(from, count * depth / run)?;
        access.locate(from, from, window, &mut starts);
        // SAFETY: the caller's promise is passed on.
        unsafe { f32::pack_lines(*micro, Lines { starts: &starts, count, run, step }, to, gap) };
        Ok(())
    }

    /// # Safety
    /// `from` must be the load's input, and `to` writable over the window's lines.
    unsafe fn copy_to_lines(
        &self,
        from: *const u16,
        window: &Window,
        to: *mut u16,
    ) -> Result<(), DeviceError> {
        const DEPTHS_TOGETHER: usize = 16;
        let index = &self.access.index;
        let (mut lines, mut depths) = (table(0, window.lines.len())?, table(0, self.depth)?);
        index.line.list(window.lines.start, &mut lines);
        index.depth.list(0, &mut depths);
        let from = from.wrapping_offset(index.origin(window.batch));
        for (chunk, depths) in depths.chunks(DEPTHS_TOGETHER).enumerate() {
            for (nth, line) in lines.iter().enumerate() {
                let to = to.wrapping_add(nth * self.depth + chunk * DEPTHS_TOGETHER);
                for (at, depth) in depths.iter().enumerate() {
                    // SAFETY: it is an element of the window, on both sides.
                    unsafe { *to.add(at) = *from.wrapping_offset(line + depth) };
                }
            }
        }
        Ok(())
    }
}

impl Packing for Weights {
    /// A name for the layout, which says where each element comes from.
    fn name(&self) -> String {
        format!("{} lines side by side from {}", self.width(), self.access.index)
    }

    fn bytes(&self) -> usize {
        self.packed_elements().saturating_mul(self.access.dtype.size())
    }

    fn pack(&self, machine: &Machine, tensor: &Tensor) -> Result<Buffer, DeviceError> {
        let Self { access: Access { dtype, .. }, elements, .. } = *self;
        check_weights(tensor, dtype, elements)?;
        let packed = machine.pool.allocate(self.bytes())?;
        let padded = self.lines.next_multiple_of(self.width());
        let parts = Parts::of_at_most(self.lines, LINES_PER_TASK, self.width());
        let failure = OnceLock::new();
        machine.team.parallel(self.batches * parts.count, None, &|task, _| {
            let (batch, lines) = (task / parts.count, parts.get(task % parts.count));
            let at = (batch * padded + lines.start) * self.depth * dtype.size();
            let (from, to) = (tensor.bytes().as_ptr(), packed.as_mut_ptr().wrapping_add(at));
            let window = Window { batch, lines, depths: 0..self.depth };
            // SAFETY: the tensor is the load's whole input, and this part is the task's own.
            let copied = unsafe {
                match dtype {
                    DType::F32 => self.copy_to_panels(from.cast(), &window, to.cast()),
                    _ => self.copy_to_lines(from.cast(), &window, to.cast()),
                }
            };
            _ = copied.map_err(|error| failure.set(error));
        });
        failure.into_inner().map_or(Ok(packed.into()), Err)
    }
}
