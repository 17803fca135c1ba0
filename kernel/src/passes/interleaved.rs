//! Split reductions over rows that are *interleaved*, as a norm's groups are among an image's channels.
//!
//! Such a kernel has two reduced axes: a long one, and a short one that lies within its rows. Each
//! position of the short one gets partial results of its own. So the rows and the short axis become
//! one long parallel axis, along which memory is read in order.

use pleach_graph::Dim;

use super::reduction::Stores;
use super::{MultiPass, Pass};
use crate::{Axis, Inst, Kernel, Role, Value};

impl Kernel {
    /// Like [`split_reduction`](Self::split_reduction) with early stores, where `short` is the later
    /// of two reduced axes. A chunked pass has axes of its own, of which one is reduced.
    pub fn split_interleaved(&self, chunks: &Dim, short: Axis) -> MultiPass {
        let mut split = self.split_beside(chunks, Stores::Early, Some(short));
        for mut pass in std::mem::take(&mut split.passes) {
            if pass.chunked {
                let spreading = split.spread_rows(&mut pass, short);
                split.passes.extend(spreading);
                pass.kernel = pass.kernel.with_simplest_axes();
            }
            split.passes.push(pass);
        }
        split
    }
}

impl MultiPass {
    /// A pass that computes what `pass` has for each row, and repeats it along the `short` axis.
    /// `pass` then loads that, and so has no index that keeps the two apart.
    fn spread_rows(&mut self, pass: &mut Pass, short: Axis) -> Option<Pass> {
        let kernel = pass.kernel.clone();
        let (dependence, stages) = (kernel.dependence(), kernel.stages());
        let parallel = kernel.axes_of(Role::Parallel);
        let rows = parallel.without([short].into_iter().collect());
        let is_of_rows = |value: Value| {
            let axes = dependence[value.index()];
            stages[value.index()] == 0 && !axes.is_empty() && axes.without(rows).is_empty()
        };
        let stored = kernel.stores.iter().map(|store| store.value);
        let outermost = kernel.body.needed_by(stored, is_of_rows);

        let mut spreading = pass.clone();
        (spreading.chunked, spreading.kernel.stores) = (false, Vec::new());
        for axis in spreading.kernel.axes.iter_mut().filter(|axis| axis.role != Role::Parallel) {
            (axis.size, axis.role) = (Dim::ONE, Role::Parallel);
        }
        let mut loads: Vec<Option<Inst>> = vec![None; kernel.body.len()];
        for value in outermost.into_iter().filter(|&value| is_of_rows(value)) {
            let array = self.add_array(kernel.body.ty(value), kernel.positions(parallel));
            spreading.write(&array, kernel.flat_index(parallel), value);
            loads[value.index()] = Some(pass.read(&array, kernel.flat_index(parallel)));
        }
        // With no dead code, the rewrite meets every value in order.
        let mut loads = loads.into_iter();
        pass.kernel =
            pass.kernel.rewrite(|body, inst| body.push(loads.next().flatten().unwrap_or(inst)));
        spreading.kernel = spreading.kernel.with_simplest_axes();
        (!spreading.kernel.stores.is_empty()).then_some(spreading)
    }
}
