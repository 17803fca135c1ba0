//! Einstein summation, as matmuls from left to right. A *label* names an axis in the equation.

use std::collections::BTreeMap;

use super::{Graph, Value};
use crate::{Dim, ReduceOp, Shape};

/// Axes under an ellipsis sort first, as they do in an output that is left implicit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// The axis under an ellipsis with this offset from the ellipsis's end.
    Elided(isize),
    Letter(char),
}

/// A value with a label for each axis.
struct Term<'g> {
    value: Value<'g>,
    labels: Vec<Label>,
}

impl Graph {
    /// The sum of products that an `equation` in Einstein's notation describes, as in NumPy. The
    /// operands are multiplied from left to right.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let [q, k] = ["q", "k"].map(|name| g.input(name, DType::F32, shape!["n", 8, 64]));
    /// assert_eq!(g.einsum("ihd,jhd->hij", &[q, k]).shape(), shape![8, "n", "n"]);
    /// ```
    #[track_caller]
    pub fn einsum<'g>(&'g self, equation: &str, operands: &[Value<'g>]) -> Value<'g> {
        self.attempt("einsum", || einsum(&equation.replace(' ', ""), operands))
    }
}

fn einsum<'g>(equation: &str, operands: &[Value<'g>]) -> Result<Value<'g>, String> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(l, r)| (l, Some(r)));
    let texts = Vec::from_iter(left.split(','));
    require!(texts.len() == operands.len(), "{equation:?} is not for {} operands", operands.len());
    let mut terms = Vec::new();
    for (text, &value) in texts.into_iter().zip(operands) {
        let letters = text.chars().filter(char::is_ascii_alphabetic).count();
        let labels = labels(text, value.rank().saturating_sub(letters))?;
        require!(labels.len() == value.rank(), "{text:?} does not label {}", value.shape());
        terms.push(Term { value, labels });
    }

    let mut sizes = BTreeMap::new();
    for (label, size) in
        terms.iter().flat_map(|term| term.labels.iter().zip(term.value.shape().to_vec()))
    {
        let known = sizes.entry(label).or_insert(Dim::ONE);
        require!(
            [&Dim::ONE, &size].contains(&&*known) || size == Dim::ONE,
            "a label stands for both {known} and {size}"
        );
        if size != Dim::ONE {
            *known = size;
        }
    }

    let mut all: Vec<_> = terms.iter().flat_map(|term| term.labels.clone()).collect();
    all.sort();
    let is_elided = |label: &Label| matches!(label, Label::Elided(_));
    let runs = all.chunk_by(|a, b| a == b);
    let implicit = runs.filter(|run| run.len() == 1 || is_elided(&run[0])).map(|run| run[0]);
    let output = match right {
        Some(text) => labels(text, implicit.filter(is_elided).count())?,
        None => implicit.collect(),
    };
    let is_sound = |(at, label)| all.contains(label) && !output[..at].contains(label);
    require!(output.iter().enumerate().all(is_sound), "the output of {equation:?} is malformed");

    let mut rest = terms.into_iter().map(Term::diagonal).collect::<Result<Vec<_>, _>>()?;
    let mut result = rest.remove(0);
    while !rest.is_empty() {
        let next = rest.remove(0);
        let later = rest.iter().flat_map(|term| &term.labels);
        result = result.times(next, &Vec::from_iter(output.iter().chain(later).copied()));
    }
    Ok(result.summed_to(&output).ordered(&output))
}

/// The labels in `text`, with `elided` of them for its ellipsis.
fn labels(text: &str, elided: usize) -> Result<Vec<Label>, String> {
    let (before, after, elided) =
        text.split_once("...").map_or((text, "", 0), |(a, b)| (a, b, elided));
    let is_letters = |part: &str| part.chars().all(|c| c.is_ascii_alphabetic());
    require!(is_letters(before) && is_letters(after), "{text:?} is not a term of an equation");
    let middle = (-(elided as isize)..0).map(Label::Elided);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(middle)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

impl<'g> Term<'g> {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|other| other == label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        let axes = labels.iter().filter_map(|label| self.axis(label));
        axes.map(|axis| self.value.dim(axis as isize)).collect()
    }

    fn labels_where(&self, keep: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(keep).collect()
    }

    /// The value with its axes in the order of `labels`.
    fn ordered(&self, labels: &[Label]) -> Value<'g> {
        self.value.permute(&Vec::from_iter(labels.iter().filter_map(|label| self.axis(label))))
    }

    /// With each label once: the diagonal of the axes that share one.
    fn diagonal(mut self) -> Result<Self, String> {
        let repeat = |term: &Self| {
            let firsts = term.labels.iter().filter_map(|label| term.axis(label));
            firsts.enumerate().find(|(axis, first)| axis != first)
        };
        while let Some((second, first)) = repeat(&self) {
            let size = self.value.dim(first as isize);
            require!(size == self.value.dim(second as isize), "a label stands for two sizes");
            let mut order =
                Vec::from_iter((0..self.labels.len()).filter(|a| ![first, second].contains(a)));
            let others = order.iter().map(|&axis| self.value.dim(axis as isize));
            let flat: Shape = others.chain([&size * &size]).collect();
            self.labels = order.iter().chain([&first]).map(|&axis| self.labels[axis]).collect();
            order.extend([first, second]);
            let flat_square = self.value.permute(&order).reshape(flat);
            self.value = match size.known() {
                Some(number) => flat_square.strided_slice(-1, 0, size, number + 1),
                None => {
                    let graph = self.value.graph;
                    flat_square.gather(-1, graph.iota(&size) * graph.size(size + 1))
                }
            };
        }
        Ok(self)
    }

    /// Summed over the axes whose labels are not `needed`.
    fn summed_to(self, needed: &[Label]) -> Self {
        let dropped = (0..self.labels.len()).filter(|&axis| !needed.contains(&self.labels[axis]));
        let labels = self.labels_where(|label| needed.contains(label));
        let axes = Vec::from_iter(dropped.map(|axis| axis as isize));
        let sum =
            if axes.is_empty() { self.value } else { self.value.reduce(ReduceOp::Sum, &axes) };
        Self { value: sum.reshape(self.sizes(&labels)), labels }
    }

    /// The product, summed over the labels that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let a = self.summed_to(&[needed, &other.labels].concat());
        let b = other.summed_to(&[needed, &a.labels].concat());
        let batch = a.labels_where(|label| b.labels.contains(label) && needed.contains(label));
        let inner = a.labels_where(|label| b.labels.contains(label) && !needed.contains(label));
        let rows = a.labels_where(|label| !b.labels.contains(label));
        let columns = b.labels_where(|label| !a.labels.contains(label));

        let depth = Shape::from(a.sizes(&inner));
        let depth = depth.broadcast(&b.sizes(&inner).into()).unwrap_or(depth);
        let matrices = |term: &Self, labels: [&[Label]; 2], sizes: [&[Dim]; 2]| {
            let value = term.ordered(&[&batch, labels[0], labels[1]].concat());
            let outer = term.sizes(&batch);
            let flat = sizes.map(|sizes| sizes.iter().product());
            value
                .broadcast([&outer, sizes[0], sizes[1]].concat())
                .reshape([&outer[..], &flat].concat())
        };
        let (height, width) = (a.sizes(&rows), b.sizes(&columns));
        let left = matrices(&a, [&rows, &inner], [&height, &depth]);
        let right = matrices(&b, [&inner, &columns], [&depth, &width]);
        let product = if inner.is_empty() { left * right } else { left.matmul(right) };
        let outer = product.shape().iter().take(batch.len()).cloned().collect();
        Self {
            value: product.reshape([outer, height, width].concat()),
            labels: [batch, rows, columns].concat(),
        }
    }
}
