//! Constant right-hand factors, which are packed into panels once and for all.

use pleach_graph::{Sizes, Tensor};
use pleach_kernel::{Buffer, Inst, Kernel, Role, RuntimeError, Value};

use super::access::{Access, Roles, Window};
use super::factor::Factor;
use super::layout::Lines;
use super::micro::Micro;
use super::parts::Parts;
use crate::machine::Machine;

/// How many times larger padding may make a factor, beyond a few pages.
const MAX_GROWTH: usize = 2;
const FREE_ELEMENTS: usize = 1 << 14;

/// The lines that one task packs. Together they make reads of a row-major matrix long enough.
const LINES_PER_TASK: usize = 128;

/// A constant factor, and where its elements are.
pub(super) struct Weights {
    access: Access<isize>,
    is_in_rows: bool,
    micro: Micro,
    elements: usize,
    batches: usize,
    lines: usize,
    depth: usize,
}

impl Weights {
    /// `value` as weights, if it is a plain load of a constant that nothing else in the kernel reads.
    pub fn of(kernel: &Kernel, value: Value, roles: Roles, micro: Micro) -> Option<Self> {
        let access = Access::of(kernel, value, roles).filter(|access| access.bounds.is_empty())?;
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
        Factor::Packed { input: self.input(), lines: self.lines, depth: self.depth }
    }

    /// A name for the layout, which says where each element comes from.
    pub fn packing(&self) -> String {
        format!("panels of {} from {}", self.micro.width, self.access.index)
    }

    pub fn packed_bytes(&self) -> usize {
        self.packed_elements() * size_of::<f32>()
    }

    fn packed_elements(&self) -> usize {
        let per_batch = self.lines.next_multiple_of(self.micro.width).saturating_mul(self.depth);
        per_batch.saturating_mul(self.batches)
    }

    pub fn pack(&self, machine: &Machine, tensor: &Tensor) -> Result<Buffer, RuntimeError> {
        let values = tensor.as_slice::<f32>().ok().filter(|values| values.len() >= self.elements);
        let values = values.ok_or_else(|| {
            RuntimeError::Validation(format!(
                "{} is not {} weights of f32",
                tensor.ty(),
                self.elements
            ))
        })?;
        let packed = machine.pool.allocate(self.packed_bytes())?;
        let (padded, gap) =
            (self.lines.next_multiple_of(self.micro.width), self.micro.width * self.depth);
        let parts = Parts::of_at_most(self.lines, LINES_PER_TASK, self.micro.width);
        machine.team.parallel(self.batches * parts.count, &|task, _| {
            let (batch, lines) = (task / parts.count, parts.get(task % parts.count));
            let to = packed
                .as_mut_ptr()
                .cast::<f32>()
                .wrapping_add((batch * padded + lines.start) * self.depth);
            let (count, step) = (lines.len(), self.access.step());
            let window = Window { batch, lines, depths: 0..self.depth };
            if self.is_in_rows {
                let corner = self.access.corner(values.as_ptr(), &window);
                // SAFETY: the load stays within the tensor, and these panels are this task's own.
                unsafe { self.micro.pack_rows((corner, step), (count, self.depth), to, gap) };
            } else {
                let run = self.access.run();
                let mut starts = vec![values.as_ptr(); count * self.depth / run];
                self.access.locate(values.as_ptr(), values.as_ptr(), &window, &mut starts);
                // SAFETY: as above.
                unsafe {
                    self.micro.pack_lines(Lines { starts: &starts, count, run, step }, to, gap)
                };
            }
        });
        Ok(packed.into())
    }
}
