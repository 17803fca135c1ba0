//! The matrices that an epilogue loads and stores, so that they can be prefetched.
//!
//! After a shallow product the epilogue would wait for memory about as long as the sums took. Asking
//! for its cache lines while the sums are made hides that.

use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{Inst, Kernel, RuntimeError};

use super::access::{Affine, Roles};
use super::layout::Grid;
use super::plan::Patch;
use crate::launch::Call;

/// More streams than this would push the factors out of the cache.
pub(super) const MAX_STREAMS: usize = 3;

/// An `f32` operand with an element for each of the result's, contiguous along the columns.
pub(super) struct Stream<T> {
    /// Its position among the inputs and then the outputs.
    operand: usize,
    index: Affine<T>,
}

impl Stream<Dim> {
    /// `roles` are those of the result's rows and columns.
    pub fn all_of(kernel: &Kernel, roles: Roles) -> Vec<Self> {
        let dependence = kernel.dependence();
        let stores = kernel.stores.iter().map(|store| {
            (kernel.inputs.len() + store.output, kernel.outputs[store.output].dtype, &store.index)
        });
        let loads = kernel.body.iter().filter_map(|(_, inst)| match inst {
            Inst::Load { input, index, .. } => Some((*input, kernel.inputs[*input].dtype, index)),
            _ => None,
        });
        let streams = stores.chain(loads).filter_map(|(operand, dtype, index)| {
            let varies_with = |role| index.axes(&dependence).meets(kernel.axes_of(role));
            let is_matrix =
                dtype == DType::F32 && varies_with(roles.line) && varies_with(roles.depth);
            let index = Affine::of(kernel, index, roles)?;
            (is_matrix && index.depth.is_dense()).then_some(Self { operand, index })
        });
        streams.take(MAX_STREAMS).collect()
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Stream<isize>, RuntimeError> {
        Ok(Stream { operand: self.operand, index: self.index.bind(sizes)? })
    }
}

impl Stream<isize> {
    /// Where `patch` is if its rows are evenly spaced. A wrong guess only wastes the prefetches.
    pub fn guess(&self, call: &Call, patch: &Patch) -> Grid {
        let at =
            self.index.at(patch.batch, patch.columns.start) + self.index.line.at(patch.rows.start);
        let start = call.operands[self.operand].cast::<f32>().wrapping_offset(at);
        Grid { start, stride: self.index.line.inner().1.unsigned_abs() }
    }
}
