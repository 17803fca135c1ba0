//! The journal, by which a write in place can be undone.
//!
//! Before a kernel writes part of a session's state, another saves the elements that it is about to
//! change, and where they are. If the step then fails, they are put back.

use pleach_graph::{DType, Tensor};
use pleach_kernel::{Form, Inst, Kernel, Operand, Role, Store, Ty};

use crate::{Data, DeviceData, RunError, Spares};

/// The kernel that saves what `writer`, a scatter or a slice update, is about to change. It reads
/// the writer's inputs and then the state, and writes the old elements, their positions and the flag.
pub fn journal_kernel(writer: &Kernel) -> Kernel {
    let (mut journal, state) = (writer.clone(), writer.outputs[0].clone());
    journal.axes.iter_mut().for_each(|axis| axis.role = Role::Parallel);
    let (axes, index) = (journal.axes_of(Role::Parallel), writer.stores[0].index.clone());
    let (ty, input, guard) = (Ty::of(state.dtype), writer.inputs.len(), Default::default());
    let old = journal.body.push(Inst::Load { ty, input, index: index.clone(), guard });
    let position = journal.body.push(Inst::Index(index));
    let (index, elements) = (journal.flat_index(axes), journal.positions(axes));
    let store = |(output, value)| Store { output, index: index.clone(), value, combine: None };
    journal.stores = [old, position].into_iter().enumerate().map(store).collect();
    let saved = |dtype| Operand { dtype, elements: elements.clone(), constant: false };
    journal.outputs.splice(..1, [state.dtype, DType::I32].map(saved));
    journal.fault_output = writer.fault_output.map(|output| output + 1);
    journal.inputs.push(state);
    Kernel { form: Form::MapReduce, ..journal }.with_simplest_axes()
}

/// What has been overwritten since the last commit.
#[derive(Default)]
pub struct Journal {
    /// The oldest is first.
    pub(crate) entries: Vec<Entry>,
    /// Whether state was renewed, or a device failed in a way that does not tell which launches took place.
    pub(crate) has_gaps: bool,
    /// Apart from those of results, so that each entry finds the buffers of the step before.
    pub(crate) spares: Spares,
    /// The most entries that there have been since the last trim.
    most: usize,
}

pub(crate) struct Entry {
    pub(crate) input: usize,
    pub(crate) old: DeviceData,
    pub(crate) positions: DeviceData,
}

impl Journal {
    /// Lets the writes stand.
    pub fn commit(&mut self) {
        (self.most, self.has_gaps) = (self.most.max(self.entries.len()), false);
        for Entry { old, positions, .. } in self.entries.drain(..) {
            [old, positions].into_iter().for_each(|data| self.spares.retire(Data::Device(data)));
        }
    }

    /// Takes over the entries of `other`, whose inputs are at these `positions` among its own.
    pub fn absorb(&mut self, other: Self, positions: &[usize]) {
        let entries = other.entries.into_iter();
        self.entries.extend(entries.map(|own| Entry { input: positions[own.input], ..own }));
        self.has_gaps |= other.has_gaps;
    }

    /// Gives back the buffers that the latest steps had no use for. No launch may be held back.
    pub fn trim(&mut self) {
        self.spares.keep_at_most(2 * std::mem::take(&mut self.most));
    }

    /// `state`, the value of `input`, as it was at the last commit; `None` if that cannot be known.
    pub fn undo(&self, input: usize, state: Data) -> Result<Option<Data>, RunError> {
        let entries = self.entries.iter().rev().filter(|entry| entry.input == input);
        if self.has_gaps || entries.clone().next().is_none() {
            return Ok((!self.has_gaps).then_some(state));
        }
        let written = state.unchecked().to_host()?;
        let (mut bytes, size) = (written.bytes().to_vec(), state.dtype().size());
        for entry in entries {
            let (old, positions) = (entry.old.download()?, entry.positions.download()?);
            for (old, &position) in old.bytes().chunks(size).zip(positions.as_slice::<i32>()?) {
                // An empty state has no element for a bad index to fall back on.
                let element = bytes.chunks_exact_mut(size).nth(position as usize);
                element.into_iter().for_each(|element| element.copy_from_slice(old));
            }
        }
        Ok(Some(Data::Host(Tensor::from_bytes(state.dtype(), state.shape(), &bytes)?)))
    }
}
