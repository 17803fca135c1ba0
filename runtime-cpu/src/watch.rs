//! Watching an output: each thread shows what it has just stored to the [`Extremes`], while that is
//! still in its cache. The loop nest that stores it stays as it is.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{DType, Dim, Sizes};
use pleach_kernel::{Axis, Form, Kernel, Store, Term};

use crate::extremes::Extremes;
use crate::launch::Call;
use crate::loop_nest::{LOCALS, LoopNest};

/// Where a nest stores an output of `f32`s.
pub(crate) struct Stored {
    pub(crate) output: usize,
    /// Its place among a call's operands.
    operand: usize,
    offset: Dim,
    steps: Vec<Step<Dim>>,
}

/// A [`Stored`] at given sizes. Its last step is along neighbouring elements.
pub(crate) struct Watch {
    operand: usize,
    offset: isize,
    steps: Vec<Step<isize>>,
    extremes: Arc<Extremes>,
}

/// An axis along which the output varies.
struct Step<T> {
    size: T,
    stride: T,
    /// Unless a call covers all of it: where the locals have its range, and in what unit.
    range: Option<(usize, isize)>,
}

impl Stored {
    /// The outputs of `kernel` that `nest` leaves in the cache.
    pub(crate) fn all(kernel: &Kernel, nest: &LoopNest) -> Vec<Self> {
        let suits = |store: &&Store| {
            kernel.form == Form::MapReduce
                && !nest.streams
                && kernel.outputs.get(store.output).is_some_and(|own| own.dtype == DType::F32)
        };
        let step = |(term, stride): &(Term, Dim)| {
            let &Term::Axis(axis) = term else { return None };
            let blocks = nest.blocks.iter().find(|blocks| blocks.axis == axis);
            let (ranged, unit): (Axis, _) =
                blocks.map_or((axis, 1), |own| (own.selector, own.size));
            let nth = nest.outer[..nest.ranged].iter().position(|&own| own == ranged);
            let range = nth.map(|nth| (LOCALS + 2 * nth, unit as isize));
            Some(Step { size: kernel.axes[axis.0].size.clone(), stride: stride.clone(), range })
        };
        let stored = |Store { output, index, .. }: &Store| {
            let steps = index.terms().iter().map(step).collect::<Option<_>>()?;
            let (operand, offset) = (kernel.inputs.len() + output, index.offset().clone());
            Some(Self { output: *output, operand, offset, steps })
        };
        kernel.stores.iter().filter(suits).filter_map(stored).collect()
    }

    pub(crate) fn watch(&self, sizes: &Sizes, extremes: &Arc<Extremes>) -> Option<Watch> {
        let number = |dim: &Dim| Some(dim.evaluate(sizes)? as isize);
        let bind = |Step { size, stride, range }: &Step<Dim>| {
            Some(Step { size: number(size)?, stride: number(stride)?, range: *range })
        };
        let mut steps: Vec<_> = self.steps.iter().map(bind).collect::<Option<_>>()?;
        steps.sort_by_key(|step| (-step.stride, step.size));
        let (operand, offset) = (self.operand, number(&self.offset)?);
        (steps.last()?.stride == 1).then(|| Watch {
            operand,
            offset,
            steps,
            extremes: Arc::clone(extremes),
        })
    }
}

impl Step<isize> {
    fn covered(&self, locals: &[i64]) -> Range<isize> {
        self.range.map_or(0..self.size, |(at, unit)| {
            locals[at] as isize * unit..self.size.min(locals[at + 1] as isize * unit)
        })
    }
}

impl Watch {
    /// # Safety
    /// This thread must just have run the nest, with this `call` and these `locals`.
    pub(crate) unsafe fn see(&self, call: &Call, locals: &[i64]) {
        let start = call.operands[self.operand].cast::<f32>().wrapping_offset(self.offset);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.see_along(&self.steps, start, locals) }
    }

    /// # Safety
    /// As for [`see`](Self::see), with `start` at a position of the steps before these.
    unsafe fn see_along(&self, steps: &[Step<isize>], start: *const f32, locals: &[i64]) {
        let (step, covered) = (&steps[0], steps[0].covered(locals));
        let at = |position: isize| start.wrapping_offset(position * step.stride);
        // SAFETY: these are the elements that the nest stored.
        unsafe {
            match &steps[1..] {
                [] => self.extremes.see(at(covered.start), [1, covered.len()], 0),
                [last] => {
                    let row = last.covered(locals);
                    let corner = at(covered.start).wrapping_offset(row.start);
                    self.extremes.see(corner, [covered.len(), row.len()], step.stride);
                }
                rest => covered.for_each(|position| self.see_along(rest, at(position), locals)),
            }
        }
    }
}
