//! Making one kernel from another.

use std::borrow::Cow;

use pleach_graph::{BinaryOp, ReduceOp};

use crate::{
    Axis, AxisSet, Body, Extent, Form, Index, Inst, Kernel, ProductTypes, Role, Store, Value,
};

impl Kernel {
    /// The kernel without the instructions that no store needs.
    pub fn pruned(&self) -> Self {
        self.rewrite(Body::push)
    }

    /// The kernel with each live instruction replaced by what `replace` adds to the new body.
    /// The instruction that it is given already reads values of the new body.
    pub fn rewrite(&self, replace: impl FnMut(&mut Body, Inst) -> Value) -> Self {
        self.rewrite_axes(self.axes.clone(), &Index::from, replace)
    }

    /// Like [`rewrite`](Self::rewrite), over new `axes`, in which `position` gives each old one.
    pub fn rewrite_axes(
        &self,
        axes: Vec<Extent>,
        position: &dyn Fn(Axis) -> Index,
        mut replace: impl FnMut(&mut Body, Inst) -> Value,
    ) -> Self {
        let stored = self.stores.iter().flat_map(|s| s.index.values().into_iter().chain([s.value]));
        let mut body = Body::default();
        let mut moved: Vec<Option<Value>> = vec![None; self.body.len()];
        let find =
            |moved: &[Option<Value>], old: Value| moved[old.index()].expect("operands first");
        for old in self.body.needed_by(stored.chain(self.form.values()), |_| false) {
            let value = |old| find(&moved, old);
            let inst =
                self.body[old].map(&value, &|index| index.substitute(position, &value, &axes));
            moved[old.index()] = Some(replace(&mut body, inst));
        }
        let value = |old| find(&moved, old);
        let stores = self.stores.iter().map(|store| Store {
            index: store.index.substitute(position, &value, &axes),
            value: value(store.value),
            ..store.clone()
        });
        Self {
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            fault_output: self.fault_output,
            stores: stores.collect(),
            form: self.form.map(&value),
            axes,
            body,
        }
    }

    /// The kernel for a device with these `tiles`. A product that fits none becomes a map-reduce.
    pub fn for_tiles(&self, tiles: &[ProductTypes]) -> Cow<'_, Self> {
        let lacks_tile = self.product_types().is_some_and(|own| !tiles.iter().any(|&t| own.fit(t)));
        let sum = lacks_tile.then(|| self.as_sum_of_products()).flatten();
        sum.map_or(Cow::Borrowed(self), |sum| Cow::Owned(sum.with_simplest_axes()))
    }

    /// The kernel as a map-reduce, if it is a contraction.
    pub fn as_sum_of_products(&self) -> Option<Self> {
        let Form::Contraction { left, right, types } = self.form else { return None };
        Some(self.summing(&Inst::Product(types.accumulator), left, right).reducing(Role::Depth))
    }

    /// The kernel with the axes of `role` reduced, and all others parallel.
    pub(crate) fn reducing(mut self, role: Role) -> Self {
        for axis in &mut self.axes {
            axis.role = if axis.role == role { Role::Reduced } else { Role::Parallel };
        }
        self
    }

    /// The kernel in the form of a map-reduce, with the sum of `left * right` in place of `product`.
    /// The caller gives the axes their new roles.
    pub(crate) fn summing(&self, product: &Inst, left: Value, right: Value) -> Self {
        let mut kernel = self.clone();
        let term = kernel.body.binary(BinaryOp::Mul, left, right);
        let sum = kernel.body.push(Inst::Reduce(ReduceOp::Sum, term));
        Self { form: Form::MapReduce, ..kernel }.replacing(product, sum)
    }

    /// The kernel with the value `new` wherever its stores read `old`, which `new` itself may read.
    pub fn replacing(&self, old: &Inst, new: Value) -> Self {
        // The new value may stand after the old, so it is copied first.
        let (mut body, mut moved) = (Body::default(), vec![None; self.body.len()]);
        let first = self.body.needed_by(self.form.values().into_iter().chain([new]), |_| false);
        let stored = self.body.needed_by(self.stores.iter().map(|store| store.value), |_| false);
        let mut copy = |moved: &mut [Option<Value>], value: Value| {
            let find = |value: Value| moved[value.index()].expect("operands first");
            let index = |index: &Index| index.substitute(&Index::from, &find, &self.axes);
            moved[value.index()] = Some(body.push(self.body[value].map(&find, &index)));
        };
        first.into_iter().for_each(|value| copy(&mut moved, value));
        let find = |value: Value| moved[value.index()].expect("it was copied");
        let (form, new) = (self.form.map(&find), find(new));
        for value in stored {
            match self.body[value] == *old {
                true => moved[value.index()] = Some(new),
                false => copy(&mut moved, value),
            }
        }
        let store = |store: &Store| Store {
            value: moved[store.value.index()].expect("every stored value has moved"),
            ..store.clone()
        };
        let stores = self.stores.iter().map(store).collect();
        Self { body, stores, form, ..self.clone() }
    }

    /// What computes `value` alone, and that value there. It lacks the `dropped` axes, with which
    /// `value` must not vary, and has the simplest that the others allow.
    pub fn projection(&self, value: Value, dropped: AxisSet) -> (Self, Value) {
        let kept =
            Vec::from_iter((0..self.axes.len()).filter(|&axis| !dropped.contains(Axis(axis))));
        let axes = kept.iter().map(|&axis| self.axes[axis].clone()).collect();
        let position =
            |old: Axis| kept.binary_search(&old.0).map_or(Index::ZERO, |new| Axis(new).into());
        let stores = vec![Store { output: 0, index: Index::ZERO, value, combine: None }];
        let alone = Self { stores, form: Form::MapReduce, ..self.clone() };
        let kernel = alone.rewrite_axes(axes, &position, Body::push).with_simplest_axes();
        let value = kernel.stores[0].value;
        (kernel, value)
    }
}

impl Form {
    fn map(mut self, new: &dyn Fn(Value) -> Value) -> Self {
        match &mut self {
            Self::MapReduce | Self::Serial => {}
            Self::Sort { key } => *key = new(*key),
            Self::Fourier { parts } => *parts = parts.map(new),
            Self::Contraction { left, right, .. } => [*left, *right] = [*left, *right].map(new),
            Self::Attention { query, key, score, value, .. } => {
                [*query, *key, *score, *value] = [*query, *key, *score, *value].map(new);
            }
        }
        self
    }
}
