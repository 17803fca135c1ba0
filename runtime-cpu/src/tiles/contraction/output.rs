//! The output of a product that has no epilogue. Its sums can be made where they are to lie.

use pleach_graph::{Dim, Sizes};
use pleach_kernel::{DeviceError, Inst, Kernel};

use super::access::{Affine, Roles};
use super::layout::Grid;
use crate::launch::Call;

/// Its index, whose lines are the result's rows and whose depths are its columns.
pub(super) struct Output<T>(Affine<T>);

impl Output<Dim> {
    /// That of `kernel`, if all it stores is the product itself, as a matrix of its sums.
    pub fn of(kernel: &Kernel, rows: Roles, columns: Roles) -> Option<Self> {
        let [store] = &kernel.stores[..] else { return None };
        let index =
            Affine::of(kernel, &store.index, Roles { line: rows.line, depth: columns.line })?;
        let is_bare = matches!(kernel.body[store.value], Inst::Product(ty)
            if (store.output, kernel.outputs[store.output].dtype) == (0, ty.dtype()));
        let is_matrix = index.line.is_even()
            && index.line.inner().1.is_never_negative()
            && index.depth.is_even()
            && index.depth.is_dense();
        (is_bare && is_matrix).then_some(Self(index))
    }

    pub fn bind(&self, sizes: &Sizes) -> Result<Output<isize>, DeviceError> {
        self.0.bind(sizes).map(Output)
    }
}

impl Output<isize> {
    /// The matrix from one batch, row and column on.
    #[inline]
    pub fn grid<T>(&self, call: &Call, corner: [usize; 3]) -> Grid<T> {
        self.0.grid(call.output(0).cast(), corner)
    }
}
