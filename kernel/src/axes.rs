//! Choosing a kernel's axes so that its indices are as plain as they can be.
//!
//! An axis that some index divides is split at the divisor, which removes the division. Then
//! neighbours that every index treats as one are merged, which makes the loops long.

use pleach_graph::Dim;

use crate::{Axis, Body, Extent, Form, Index, Inst, Kernel, Role, Term};

/// Splitting stops here, well within the 64 axes that an [`AxisSet`](crate::AxisSet) holds.
const MAX_AXES: usize = 48;

impl Kernel {
    /// The same computation over the simplest axes, without dead code.
    pub fn with_simplest_axes(&self) -> Self {
        let mut kernel = self.over(self.axes.clone(), &Index::from);
        while let Some((axis, factor)) = kernel.next_split() {
            kernel = kernel.split(axis, &factor);
        }
        kernel.turn_shared_batches_into_rows();
        while let Some((outer, inner)) = kernel.next_merge() {
            kernel = kernel.merged(outer, inner);
        }
        kernel
    }

    /// The kernel with `axis` as two, of which the inner has `factor` positions. `factor` must
    /// divide the axis's size.
    pub fn split(&self, axis: Axis, factor: &Dim) -> Self {
        let mut axes = self.axes.clone();
        axes[axis.0].size = axes[axis.0].size.floor_div(factor);
        axes.insert(axis.0 + 1, Extent { size: factor.clone(), role: axes[axis.0].role });
        self.over(axes, &|old| match old {
            _ if old == axis => Index::from(axis) * factor + Axis(axis.0 + 1).into(),
            _ => Axis(old.0 + usize::from(old > axis)).into(),
        })
    }

    fn merged(&self, outer: Axis, inner: Axis) -> Self {
        let mut axes = self.axes.clone();
        axes[inner.0].size = &axes[inner.0].size * &axes[outer.0].size;
        axes.remove(outer.0);
        self.over(axes, &|old| match old {
            _ if old == outer => Index::ZERO,
            _ => Axis(old.0 - usize::from(old > outer)).into(),
        })
    }

    /// The kernel over new axes, without the bounds that those make sure of.
    fn over(&self, axes: Vec<Extent>, position: &dyn Fn(Axis) -> Index) -> Self {
        self.rewrite_axes(axes.clone(), position, |body: &mut Body, mut inst| {
            if let Inst::Load { guard, .. } | Inst::Position { guard, .. } = &mut inst {
                guard.retain(|bound| bound.decide(&axes) != Some(true));
            }
            body.push(inst)
        })
    }

    fn next_split(&self) -> Option<(Axis, Dim)> {
        let mut found = None;
        self.visit_indices(&mut |index| {
            for (term, _) in index.terms() {
                let (Term::Div(inner, divisor) | Term::Mod(inner, divisor)) = term else {
                    continue;
                };
                found = found.take().or_else(|| {
                    inner.terms().iter().find_map(|(term, coefficient)| {
                        let Term::Axis(axis) = *term else { return None };
                        let factor = divisor.exact_div(coefficient)?;
                        let outer = self.axes[axis.0].size.exact_div(&factor)?;
                        let is_proper = |size: &Dim| *size != Dim::ONE && *size != Dim::ZERO;
                        (factor.is_never_negative() && is_proper(&factor) && is_proper(&outer))
                            .then_some((axis, factor))
                    })
                });
            }
        });
        found.filter(|_| self.axes.len() < MAX_AXES)
    }

    fn next_merge(&self) -> Option<(Axis, Axis)> {
        (0..self.axes.len()).map(Axis).find_map(|outer| {
            let inner = self.axes_of(self.axes[outer.0].role).iter().find(|&axis| axis > outer)?;
            let mut contiguous = true;
            self.visit_indices(&mut |index| {
                contiguous &=
                    index.coefficient(outer) == index.coefficient(inner) * &self.axes[inner.0].size;
            });
            contiguous.then_some((outer, inner))
        })
    }

    /// Products that share their right-hand side are one taller product.
    fn turn_shared_batches_into_rows(&mut self) {
        let dependence = self.dependence();
        let right_hand = match self.form {
            Form::Contraction { right, .. } => dependence[right.index()],
            Form::Attention { key, value, .. } => {
                dependence[key.index()] | dependence[value.index()]
            }
            _ => return,
        };
        for axis in self.axes_of(Role::Batch).without(right_hand).iter() {
            self.axes[axis.0].role = Role::Row;
        }
    }
}
