//! Multi-pass kernels: plain kernels that run in order, with scratch arrays between them.
//!
//! Each file here rewrites one kernel as several. A runtime then gives each pass a schedule.

mod fourier;
mod interleaved;
mod plain;
mod product;
mod reduction;

use pleach_graph::Dim;

pub use self::reduction::Stores;
use crate::{Index, Inst, Kernel, Operand, Store, Ty, Value};

/// Passes that together do the work of one kernel, each seeing what those before it wrote.
#[derive(Clone, Debug, Default)]
pub struct MultiPass {
    /// The arrays between them, which start with any contents.
    pub scratch: Vec<Operand>,
    /// The passes, in order.
    pub passes: Vec<Pass>,
}

/// A kernel within a [`MultiPass`].
#[derive(Clone, Debug)]
pub struct Pass {
    /// What it computes.
    pub kernel: Kernel,
    /// Where each of its inputs is.
    pub inputs: Vec<Slot>,
    /// Where each of its outputs is.
    pub outputs: Vec<Slot>,
    /// Whether its last axis selects a chunk of what it sums over. Its schedule says which positions
    /// each chunk takes. Any other pass is an ordinary kernel.
    pub chunked: bool,
}

/// A buffer of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    /// An input of the whole kernel.
    Input(usize),
    /// An output of the whole kernel.
    Output(usize),
    /// One of [`MultiPass::scratch`].
    Scratch(usize),
}

/// A scratch array.
#[derive(Clone)]
struct Array {
    slot: Slot,
    operand: Operand,
}

impl MultiPass {
    fn add_array(&mut self, ty: Ty, elements: Dim) -> Array {
        let operand = Operand { dtype: ty.dtype(), elements, constant: false };
        self.scratch.push(operand.clone());
        Array { slot: Slot::Scratch(self.scratch.len() - 1), operand }
    }
}

impl From<Kernel> for MultiPass {
    fn from(kernel: Kernel) -> Self {
        Self { scratch: Vec::new(), passes: vec![kernel.into()] }
    }
}

impl From<Kernel> for Pass {
    /// `kernel`, on the launch's own inputs and outputs.
    fn from(kernel: Kernel) -> Self {
        let inputs = (0..kernel.inputs.len()).map(Slot::Input).collect();
        let outputs = (0..kernel.outputs.len()).map(Slot::Output).collect();
        Self { kernel, inputs, outputs, chunked: false }
    }
}

impl Pass {
    /// Makes `array` an input, and gives the load of its element at `index`.
    fn read(&mut self, array: &Array, index: Index) -> Inst {
        let input = self.inputs.iter().position(|&slot| slot == array.slot).unwrap_or_else(|| {
            self.inputs.push(array.slot);
            self.kernel.inputs.push(array.operand.clone());
            self.inputs.len() - 1
        });
        Inst::Load { ty: Ty::of(array.operand.dtype), input, index, guard: Vec::new() }
    }

    /// Makes `array` an output, and stores `value` to its element at `index`.
    fn write(&mut self, array: &Array, index: Index, value: Value) {
        let output =
            self.outputs.iter().position(|&slot| slot == array.slot).unwrap_or_else(|| {
                self.outputs.push(array.slot);
                self.kernel.outputs.push(array.operand.clone());
                self.outputs.len() - 1
            });
        self.kernel.stores.push(Store { output, index, value, combine: None });
    }
}
