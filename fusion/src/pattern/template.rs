//! A pattern at one dtype, checked and prepared for the matcher.

use std::sync::Arc;

use pleach_graph::{Dag, Dim, GraphError, NodeId, Op, OpClass, Table, Type};

use super::scalars::{combine, fixed_scalars};
use super::terms::{Head, Term, parts};
use super::{MAX_PATTERN_NODES, PatternError};
use crate::simplify::canonicalise;
use crate::subgraph::beneath_reshapes;

/// How many ops of a template the index looks at. Few templates agree on more.
const MAX_SPINE: usize = 8;

/// One op of a spine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SpineOp {
    pub(super) head: Head,
    /// What the fixed scalars of a sum or product come to, if a site must have some too.
    pub(super) constant: Option<f64>,
}

/// Whether two constants are near enough in size for the matcher to compare them, in any dtype.
pub(super) fn resembles(a: f64, b: f64) -> bool {
    (a.abs() - b.abs()).abs() <= 0.05 * b.abs()
}

/// A pattern at one dtype.
#[derive(Debug)]
pub struct Template {
    dag: Dag,
    names: Vec<Arc<str>>,
    /// The outputs, beneath any reshapes: a kernel writes the same bytes with or without them.
    pub(super) roots: Vec<NodeId>,
    /// Which nodes are scalars that depend on no hole.
    pub(super) is_scalar: Table<bool>,
    /// Which nodes must have a counterpart at a site, however sums and products are grouped there.
    pub(super) is_shared: Table<bool>,
    /// The ops on the longest path down from the [anchor](Self::anchor).
    pub(super) spine: Vec<SpineOp>,
}

impl Template {
    pub(crate) fn new(written: &Dag) -> Result<Self, PatternError> {
        if written.outputs().is_empty() {
            return Err(GraphError::NoOutputs.into());
        } else if !written.updates().is_empty() || !written.has_only_primitives() {
            return Err(PatternError::NotPrimitives);
        } else if written.len() > MAX_PATTERN_NODES {
            return Err(PatternError::TooLarge(written.len()));
        }
        let dag = canonicalise(written)?;
        let (live, is_scalar) = (dag.live(), fixed_scalars(&dag));
        if let Some((name, _)) = dag.inputs().iter().find(|(_, hole)| !live[**hole]) {
            return Err(PatternError::UnusedHole(name.to_string()));
        }
        let mut roots = Vec::new();
        for (name, &output) in dag.outputs() {
            let root = beneath_reshapes(&dag, output);
            if dag[root].op.class() == OpClass::Source || is_scalar[root] || roots.contains(&root) {
                return Err(PatternError::IdleOutput(name.to_string()));
            }
            roots.push(root);
        }
        let names: Vec<_> = dag.dimension_names().into_iter().collect();
        let axes = || dag.nodes().flat_map(|(_, node)| node.ty.shape.iter());
        if let Some(name) = names.iter().find(|name| !axes().any(|d| d.as_name() == Some(name))) {
            return Err(PatternError::UnboundDimension(name.to_string()));
        }
        let (mut is_used, mut is_shared) = (dag.table(false), dag.table(false));
        for &id in dag.nodes().flat_map(|(_, node)| &node.args).chain(&roots) {
            is_shared[id] = std::mem::replace(&mut is_used[id], true);
        }
        let mut template = Self { dag, names, roots, is_scalar, is_shared, spine: Vec::new() };
        template.spine = template.longest_path();
        Ok(template)
    }

    /// Its graph, whose inputs are the holes.
    pub fn dag(&self) -> &Dag {
        &self.dag
    }

    /// The names of its dimensions.
    pub fn names(&self) -> &[Arc<str>] {
        &self.names
    }

    /// What gives each of its names the size at that name's position in `sizes`.
    pub fn sized<'a>(&'a self, sizes: &'a [Dim]) -> impl Fn(&str) -> Option<Dim> + 'a {
        |name| Some(sizes[self.names.iter().position(|own| **own == *name)?].clone())
    }

    /// The name and type of each hole.
    pub fn holes(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.dag.inputs().iter().map(|(name, &id)| (&**name, &self.dag[id].ty))
    }

    /// The name and type of each output.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &Type)> {
        self.dag.outputs().iter().map(|(name, &id)| (&**name, &self.dag[id].ty))
    }

    /// The output at which matching starts.
    pub(super) fn anchor(&self) -> NodeId {
        *self.roots.iter().max().expect("a template has an output")
    }

    pub(super) fn is_hole(&self, id: NodeId) -> bool {
        matches!(self.dag[id].op, Op::Input { .. })
    }

    /// Whether `id` is a hole that a scalar constant can fill.
    pub(super) fn is_capture(&self, id: NodeId) -> bool {
        self.is_hole(id) && self.dag[id].ty.shape.iter().all(|dim| *dim == Dim::ONE)
    }

    /// Whether `id` is only a part of the sum or product whose head is `group`.
    pub(super) fn dissolves_in(&self, id: NodeId, group: Head) -> bool {
        !self.is_shared[id] && !self.is_scalar[id] && Head::of(&self.dag[id]) == group
    }

    /// The terms of the sum or product `id`, from left to right.
    pub(super) fn terms(&self, id: NodeId) -> Vec<Term> {
        let group = Head::of(&self.dag[id]);
        let mut pending: Vec<_> = parts(&self.dag, Term::plain(id)).rev().collect();
        let mut terms = Vec::new();
        while let Some(term) = pending.pop() {
            if self.dissolves_in(term.node, group) {
                pending.extend(parts(&self.dag, term).rev());
            } else {
                terms.push(term);
            }
        }
        terms
    }

    /// What the fixed scalars of the sum or product `id` come to, if a site must have some too.
    fn constant_of(&self, id: NodeId) -> Option<f64> {
        let group = Some(Head::of(&self.dag[id])).filter(|head| head.is_group())?;
        let mut scalars = self.terms(id);
        scalars.retain(|term| self.is_scalar[term.node]);
        let total = combine(&self.dag, group, &scalars, &Default::default())?.to_f64();
        let is_idle = resembles(total, if group == Head::Sum { 0.0 } else { 1.0 });
        (self.dag[id].ty.dtype.is_float() && total.is_normal() && !is_idle).then_some(total)
    }

    fn longest_path(&self) -> Vec<SpineOp> {
        let mut paths: Table<Vec<SpineOp>> = self.dag.table(Vec::new());
        for (id, node) in self.dag.nodes() {
            if self.is_hole(id) || self.is_scalar[id] {
                continue;
            }
            let head = Head::of(node);
            let below = |&arg: &NodeId| {
                &paths[arg][usize::from(head.is_group() && self.dissolves_in(arg, head))..]
            };
            let longest = node.args.iter().map(below).max_by_key(|path| path.len());
            let own = SpineOp { head, constant: self.constant_of(id) };
            let path = [own].into_iter().chain(longest.unwrap_or_default().iter().copied());
            paths[id] = path.take(MAX_SPINE).collect();
        }
        std::mem::take(&mut paths[self.anchor()])
    }
}
