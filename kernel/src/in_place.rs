//! When a kernel's output can take the place of one of its inputs.

use crate::{Form, Inst, Kernel};

impl Kernel {
    /// Whether each element of `input` is read only to compute what is stored at the same position,
    /// so that `output` may be the same buffer. See [`Compiled::in_place`](crate::Compiled::in_place).
    pub fn may_overwrite(&self, input: usize, output: usize) -> bool {
        let (own, Some(store)) = (&self.inputs[input], self.stores.first()) else { return false };
        let summed = self.body.iter().filter_map(|(_, inst)| match *inst {
            Inst::Reduce(_, operand) => Some(operand),
            _ => None,
        });
        let summed = self.body.needed_by(summed.chain(self.form.values()), |_| false);
        let is_in_step = |(value, inst): (_, &Inst)| match inst {
            Inst::Load { input: read, index, guard, .. } if *read == input => {
                *index == store.index && guard.is_empty() && !summed.contains(&value)
            }
            _ => true,
        };
        matches!(self.form, Form::MapReduce | Form::Contraction { .. })
            && *own == self.outputs[output]
            // A GPU writes narrower elements as parts of words.
            && own.dtype.size() >= size_of::<u32>()
            && self.stores.iter().all(|other| other.index == store.index)
            && self.body.iter().all(is_in_step)
    }
}
