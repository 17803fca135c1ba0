//! Broadcasting along an axis of which only a run knows whether its size is 1.

use pleach_graph::{Dim, Value};

use super::Known;

impl<'g> Known<'g> {
    /// Notes that each size of `result` that `operand` lacks may be 1, and then broadcast.
    pub fn note_stretchy(&self, result: Value<'g>, operand: Value<'g>) {
        let names = |value: Value| Vec::from_iter(value.shape().iter().flat_map(Dim::names));
        let old = names(operand);
        self.stretchy
            .borrow_mut()
            .extend(names(result).into_iter().filter(|own| !old.contains(own)));
    }

    /// `x` with the size `whole` along `axis`. A run in which it has neither that size nor 1 fails.
    pub fn stretched(&self, x: Value<'g>, axis: isize, whole: &Dim) -> Value<'g> {
        let last = x.dim(axis) - 1;
        self.sizes.assume_equal(&((whole - x.dim(axis)) * &last), &Dim::ZERO);
        x.gather(axis, self.graph.iota(whole).minimum(self.graph.size(last)))
    }

    /// Stretches `values`, which are about to be broadcast, along the axes that [may be 1](Self::note_stretchy).
    pub fn stretch_together(&self, values: &mut [Value<'g>]) {
        let is_stretchy =
            |size: &Dim| size.names().iter().any(|own| self.stretchy.borrow().contains(own));
        let rank = values.iter().map(|value| value.rank()).max().unwrap_or(0);
        for from_end in (1..=rank).filter(|_| !self.stretchy.borrow().is_empty()) {
            let axis = -(from_end as isize);
            let size = |value: &Value| (value.rank() >= from_end).then(|| value.dim(axis));
            let sizes = values.iter().filter_map(size).filter(|size| *size != Dim::ONE);
            let firm = sizes.clone().find(|size| !is_stretchy(size));
            let Some(whole) = firm.or_else(|| sizes.reduce(|a, b| a.at_least(b))) else { continue };
            for value in values.iter_mut() {
                if size(value).is_some_and(|size| size != whole && is_stretchy(&size)) {
                    *value = self.stretched(*value, axis, &whole);
                }
            }
        }
    }
}
