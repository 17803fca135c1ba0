//! Split products. The sum of a contraction, or the keys of attention, are shared out in *parts*.
//!
//! A chunked pass leaves each part's results in scratch arrays. A map then combines them in a fixed
//! order, and does the epilogue.

use pleach_graph::Dim;

use super::{MultiPass, Pass};
use crate::{Axis, Body, Extent, Form, Index, Inst, Kernel, Role, Value};

impl Kernel {
    /// This contraction or attention in so many `parts`, along a new parallel axis.
    ///
    /// The first pass has a store of the result to each of so many `arrays`; its schedule says what
    /// each really holds. `combine` makes the result from each array's values, part by part.
    pub fn split_product(
        &self,
        parts: u32,
        arrays: usize,
        combine: impl Fn(&mut Body, &[Vec<Value>]) -> Value,
    ) -> MultiPass {
        let result = match self.form {
            Form::Contraction { types, .. } => Inst::Product(types.accumulator),
            _ => Inst::Attended,
        };
        let (parts, axes) = (i64::from(parts), self.result_axes());
        let elements = self.positions(axes);
        let index = |part: Index| self.flat_index(axes) + part * &elements;

        let (mut split, mut first) = (MultiPass::default(), Pass::from(self.clone()));
        let value = first.kernel.body.push(result.clone());
        let ty = first.kernel.body.ty(value);
        let arrays = Vec::from_iter((0..arrays).map(|_| split.add_array(ty, &elements * parts)));
        first.kernel.axes.push(Extent { size: parts.into(), role: Role::Parallel });
        first.kernel.stores.clear();
        for array in &arrays {
            first.write(array, index(Axis(self.axes.len()).into()), value);
        }

        let mut second = Pass::from(Self { form: Form::MapReduce, ..self.clone() });
        let loads = Vec::from_iter(arrays.iter().map(|array| {
            Vec::from_iter((0..parts).map(|part| second.read(array, index(Dim::from(part).into()))))
        }));
        let map = second.kernel.rewrite(|body, inst| {
            if inst != result {
                return body.push(inst);
            }
            let push =
                |loads: &Vec<Inst>| loads.iter().map(|load| body.push(load.clone())).collect();
            let values = Vec::from_iter(loads.iter().map(push));
            combine(body, &values)
        });
        let kept =
            axes.iter().map(|axis| Extent { role: Role::Parallel, ..self.axes[axis.0].clone() });
        let position = |old| {
            axes.iter().position(|axis| axis == old).map_or(Index::ZERO, |new| Axis(new).into())
        };
        second.kernel =
            map.rewrite_axes(kept.collect(), &position, Body::push).with_simplest_axes();

        split.passes = vec![Pass { chunked: true, ..first }, second];
        split
    }
}
