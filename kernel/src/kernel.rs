//! A kernel: axes, a body and stores, in one of six forms.

use std::fmt;

use indexmap::IndexSet;
use pleach_graph::{DType, Dim, ReduceOp};

use crate::{Axis, AxisSet, Body, Extent, Index, Inst, ProductTypes, Role, Term, Value};

/// The greatest size of a graph's axis, and the most elements of a buffer, that kernels handle.
/// Indices therefore fit 32 bits. The product of a kernel's axes may still be larger.
pub const MAX_INDEX: i64 = i32::MAX as i64;

/// A buffer that a kernel reads or writes, contiguous from its start.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// How its elements are stored.
    pub dtype: DType,
    /// How many there are.
    pub elements: Dim,
    /// Whether it is an input that never changes, and so may be [packed](crate::Compiled::pack).
    pub constant: bool,
}

impl Operand {
    /// Its size.
    pub fn bytes(&self) -> Dim {
        &self.elements * self.dtype.size()
    }
}

/// A write to an output, narrowed to its dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// Which output.
    pub output: usize,
    /// Which element.
    pub index: Index,
    /// What is written.
    pub value: Value,
    /// In a serial kernel only: how it is combined with what is there.
    pub combine: Option<ReduceOp>,
}

/// How a kernel's axes and body fit together.
///
/// In a map-reduce, a contraction and attention, the stores write every element of every output
/// exactly once, and each store's index is affine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Form {
    /// Parallel and reduced axes; with no reduced axis, a map. A store whose index has no reduced
    /// axis happens once per parallel position. Reductions may feed one another: see
    /// [`Kernel::stages`].
    MapReduce,
    /// [`Inst::Product`] is the sum over depth of `left * right`. `left` varies with batch, row and
    /// depth; `right` with batch, depth and column; the stores with batch, row and column.
    /// Both have the accumulator's type, and may be rounded to their dtypes in `types`.
    Contraction { left: Value, right: Value, types: ProductTypes },
    /// [`Inst::Product`] is the sum over depth of `query * key`. `score` is a function of it, varying
    /// with batch, row and key. [`Inst::Attended`] is the sum over keys of `softmax(score) * value`,
    /// so a row with a NaN or `+inf` score, or with all scores `-inf`, is NaN, and no keys give 0.
    /// `query` varies with batch, row and depth; `key` with batch, key and depth; `value` with batch,
    /// key and column; the stores with batch, row and column. Depth and column sizes are numbers.
    /// The operands of both products may be rounded to `precision`. If `safe`, the weights of a row
    /// that would be NaN are all 0 instead; they still multiply the values, so `0 * inf` is NaN.
    Attention { query: Value, key: Value, score: Value, value: Value, precision: DType, safe: bool },
    /// Parallel and serial axes: scans, scatters and slice updates. Different parallel positions
    /// write different elements; a store's index may depend on data, and the elements that no store
    /// reaches keep what they held. Stores that combine may do so in any order.
    Serial,
    /// Each row is a line of `key`s along the depth, which are `I32` or `I64`. There are no stores:
    /// column `c` of that row of the first output is the `i64` position of its `c`th least key, where
    /// equal keys keep their order.
    Sort { key: Value },
    /// Each row is a line of complex numbers along the depth, with these real and imaginary `parts`.
    /// There are no stores: that row of the first output is its Fourier transform, in pairs of parts.
    Fourier { parts: [Value; 2] },
}

/// What a region computes, without a loop order.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The buffers that it reads. None of them is also an output.
    pub inputs: Vec<Operand>,
    /// The buffers that it writes.
    pub outputs: Vec<Operand>,
    /// The output, a single `u32`, to which an [`Inst::Position`] reports an index out of range.
    pub fault_output: Option<usize>,
    /// Its axes. Within a role, the outermost come first.
    pub axes: Vec<Extent>,
    /// The scalar program.
    pub body: Body,
    /// The writes.
    pub stores: Vec<Store>,
    /// How those fit together.
    pub form: Form,
}

impl Form {
    /// The values of the body that it names.
    pub fn values(self) -> Vec<Value> {
        match self {
            Self::MapReduce | Self::Serial => Vec::new(),
            Self::Sort { key } => vec![key],
            Self::Fourier { parts } => parts.into(),
            Self::Contraction { left, right, .. } => vec![left, right],
            Self::Attention { query, key, score, value, .. } => vec![query, key, score, value],
        }
    }
}

impl Kernel {
    /// A map-reduce over `axes` that has no operands yet, and does nothing.
    pub fn empty(axes: Vec<Extent>) -> Self {
        let (inputs, outputs, body, stores) = Default::default();
        Self { inputs, outputs, fault_output: None, axes, body, stores, form: Form::MapReduce }
    }

    /// The axes that have `role`.
    pub fn axes_of(&self, role: Role) -> AxisSet {
        (0..self.axes.len()).filter(|&axis| self.axes[axis].role == role).map(Axis).collect()
    }

    /// The types of its product, if it is a contraction.
    pub fn product_types(&self) -> Option<ProductTypes> {
        if let Form::Contraction { types, .. } = self.form { Some(types) } else { None }
    }

    /// The axes of the result of a contraction, or of attention.
    pub fn result_axes(&self) -> AxisSet {
        self.axes_of(Role::Batch) | self.axes_of(Role::Row) | self.axes_of(Role::Column)
    }

    /// The number of positions over all of `axes`.
    pub fn positions(&self, axes: AxisSet) -> Dim {
        axes.iter().map(|axis| &self.axes[axis.0].size).product()
    }

    /// The number of positions over the axes that have `role`.
    pub fn extent(&self, role: Role) -> Dim {
        self.positions(self.axes_of(role))
    }

    /// The row-major position over all of `axes`.
    pub fn flat_index(&self, axes: AxisSet) -> Index {
        axes.iter().fold(Index::ZERO, |flat, axis| flat * &self.axes[axis.0].size + axis.into())
    }

    /// The row-major position over the axes of `roles`, the first outermost.
    pub fn flat_index_over(&self, roles: &[Role]) -> Index {
        let within = |flat, &role| flat * self.extent(role) + self.flat_index(self.axes_of(role));
        roles.iter().fold(Index::ZERO, within)
    }

    /// For each value of the body, the axes that it varies with.
    pub fn dependence(&self) -> Vec<AxisSet> {
        let products = self.axes_of(Role::Batch) | self.axes_of(Role::Row);
        let mut dependence: Vec<AxisSet> = Vec::with_capacity(self.body.len());
        for (_, inst) in self.body.iter() {
            let operands = inst.operands().into_iter().map(|value| dependence[value.index()]);
            let indices = inst.indices().map(|index| index.axes(&dependence));
            let read = operands.chain(indices).fold(AxisSet::default(), |all, axes| all | axes);
            dependence.push(match (inst, self.form) {
                (Inst::Reduce(..), _) => read.without(self.axes_of(Role::Reduced)),
                (Inst::Running(..), _) => read | self.axes_of(Role::Serial),
                (Inst::Product(_), Form::Attention { .. }) => products | self.axes_of(Role::Key),
                (Inst::Product(_) | Inst::Attended, _) => products | self.axes_of(Role::Column),
                _ => read,
            });
        }
        dependence
    }

    /// For each value of the body, the passes over the reduced axes that must end before it is known.
    /// The [`Inst::Reduce`]s of one stage can share a pass.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.body.len());
        for (_, inst) in self.body.iter() {
            let latest = inst.operands().iter().map(|value| stages[value.index()]).max();
            stages.push(latest.unwrap_or(0) + usize::from(matches!(inst, Inst::Reduce(..))));
        }
        stages
    }

    /// Calls `visit` on every index, the nested ones too.
    pub fn visit_indices(&self, visit: &mut dyn FnMut(&Index)) {
        let stores = self.stores.iter().map(|store| &store.index);
        let body = self.body.iter().flat_map(|(_, inst)| inst.indices());
        body.chain(stores).for_each(|index| index.visit(visit));
    }

    /// For each index that is divided, the positions that it runs through. Those are of a reshaped
    /// value that need not be in memory, but they too must be within [`MAX_INDEX`].
    pub fn divided_positions(&self) -> Vec<Dim> {
        let mut positions = Vec::new();
        self.visit_indices(&mut |index| {
            for (term, _) in index.terms() {
                if let Term::Div(inner, _) | Term::Mod(inner, _) = term {
                    positions.push(inner.range(&self.axes).1 + 1);
                }
            }
        });
        positions
    }

    /// Every dimension in the axes, body and stores that is not a number: the launch's arguments.
    pub fn arguments(&self) -> IndexSet<Dim> {
        let mut dims: IndexSet<Dim> = self.axes.iter().map(|axis| axis.size.clone()).collect();
        for (_, inst) in self.body.iter() {
            dims.extend(inst.bounds().iter().map(|bound| bound.limit.clone()));
            if let Inst::Position { limit, .. } = inst {
                dims.insert(limit.clone());
            }
        }
        self.visit_indices(&mut |index| {
            dims.insert(index.offset().clone());
            for (term, coefficient) in index.terms() {
                dims.insert(coefficient.clone());
                if let Term::Div(_, divisor) | Term::Mod(_, divisor) = term {
                    dims.insert(divisor.clone());
                }
            }
        });
        dims.retain(|dim| dim.known().is_none());
        dims
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.form {
            Form::MapReduce => writeln!(f, "map-reduce"),
            Form::Serial => writeln!(f, "serial"),
            Form::Sort { key } => writeln!(f, "sort by {key}"),
            Form::Fourier { parts: [a, b] } => writeln!(f, "Fourier transform of {a} and {b}"),
            Form::Contraction { left, right, types } => {
                writeln!(f, "{types} contraction of {left} and {right}")
            }
            Form::Attention { query, key, score, value, precision, safe } => {
                let safe = if safe { "safe " } else { "" };
                writeln!(
                    f,
                    "{safe}{precision} attention of {query} and {key}, by {score}, to {value}"
                )
            }
        }?;
        for (position, Extent { size, role }) in self.axes.iter().enumerate() {
            writeln!(f, "  a{position}: {role:?} {size}")?;
        }
        for (value, inst) in self.body.iter() {
            writeln!(f, "  {value}: {} = {inst}", self.body.ty(value).dtype())?;
        }
        self.stores.iter().try_for_each(|Store { output, index, value, combine }| {
            writeln!(f, "  out{output}[{index}] {}= {value}", combine.map_or("", ReduceOp::name))
        })
    }
}
