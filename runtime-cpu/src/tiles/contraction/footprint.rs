//! The matrices that an epilogue reads and writes. It would wait for them, having little to
//! compute, so the register tiles before it ask for each part as they sum it.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Inst, Kernel};
use smallvec::SmallVec;

use super::access::{Affine, Roles};
use crate::launch::Call;
use crate::tiles::layout::Touched;

/// More would push the factors out of the cache.
const MAX_MATRICES: usize = 3;

/// Each matrix's position among the launch's operands, and its index. The lines are the result's
/// rows, and the depths its columns.
pub(crate) struct Footprint<T>(Vec<(usize, Affine<T>)>);

/// The index of `kernel`'s output, if all it stores is the product itself, as a matrix. The sums can
/// then be made where they are to lie.
pub(super) fn bare_output(kernel: &Kernel, rows: Roles, columns: Roles) -> Option<Affine<Dim>> {
    let [store] = &kernel.stores[..] else { return None };
    let index = Affine::of(kernel, &store.index, Roles { line: rows.line, depth: columns.line })?;
    let is_bare = matches!(kernel.body[store.value], Inst::Product(ty)
            if (store.output, kernel.outputs[store.output].dtype) == (0, ty.dtype()));
    let is_matrix = index.line.is_even()
        && index.line.inner().1.is_never_negative()
        && index.depth.is_even()
        && index.depth.is_dense();
    (is_bare && is_matrix).then_some(index)
}

impl Footprint<Dim> {
    /// Those of 32-bit elements whose columns lie side by side.
    pub fn of(kernel: &Kernel, rows: Roles, columns: Roles) -> Self {
        let stored = kernel.stores.iter().map(|store| store.value);
        let loads = kernel.body.needed_by(stored, |_| false).into_iter().filter_map(|value| {
            let Inst::Load { input, index, .. } = &kernel.body[value] else { return None };
            Some((*input, kernel.inputs[*input].dtype, index))
        });
        let stores = kernel.stores.iter().map(|store| {
            (kernel.inputs.len() + store.output, kernel.outputs[store.output].dtype, &store.index)
        });
        let matrices = loads.chain(stores).filter_map(|(operand, dtype, index)| {
            let index = Affine::of(kernel, index, Roles { line: rows.line, depth: columns.line })?;
            let (_, row_stride) = index.line.inner();
            let descends = *row_stride != Dim::ZERO && row_stride.is_never_negative();
            (dtype.size() == size_of::<f32>() && index.depth.is_dense() && descends)
                .then_some((operand, index))
        });
        Self(matrices.take(MAX_MATRICES).collect())
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Footprint<isize>, DeviceError> {
        let bound = self.0.iter().map(|(operand, index)| Ok((*operand, index.bind(sizes)?)));
        bound.collect::<Result<_, _>>().map(Footprint)
    }
}

impl Footprint<isize> {
    /// The matrices from one element on.
    pub fn from(&self, call: &Call, corner: [usize; 3]) -> SmallVec<[Touched; MAX_MATRICES]> {
        let touched = |(operand, index): &(usize, Affine<isize>)| {
            let grid = index.grid(call.operands[*operand].cast(), corner);
            Touched { grid, is_written: *operand >= call.inputs }
        };
        self.0.iter().map(touched).collect()
    }
}
