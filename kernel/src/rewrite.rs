//! Making one kernel from another.

use std::borrow::Cow;

use pleach_graph::{BinaryOp, ReduceOp};

use crate::{Axis, Body, Extent, Form, Index, Inst, Kernel, ProductTypes, Role, Store, Value};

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
        // The factors may stand after the product, so they are copied first.
        let (mut body, mut moved) = (Body::default(), vec![None; self.body.len()]);
        let factors = self.body.needed_by([left, right], |_| false);
        let stored = self.body.needed_by(self.stores.iter().map(|store| store.value), |_| false);
        for old in factors.into_iter().chain(stored) {
            let find = |old: Value| moved[old.index()].expect("operands first");
            moved[old.index()] = Some(if self.body[old] == *product {
                let term = body.binary(BinaryOp::Mul, find(left), find(right));
                body.push(Inst::Reduce(ReduceOp::Sum, term))
            } else {
                let index = |index: &Index| index.substitute(&Index::from, &find, &self.axes);
                body.push(self.body[old].map(&find, &index))
            });
        }
        let store = |store: &Store| Store {
            value: moved[store.value.index()].expect("every stored value has moved"),
            ..store.clone()
        };
        let stores = self.stores.iter().map(store).collect();
        Self { body, stores, form: Form::MapReduce, ..self.clone() }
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
