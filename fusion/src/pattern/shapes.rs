//! Gives a template's names their values at a site, and checks that the shapes agree.
//!
//! Each axis of a template's node stands for a *span* of the site's axes. The first takes all the
//! leading ones. The last takes one, or as many as make the ops' axes line up: that is how
//! `[outer, n, inner]` matches a reduction along any axis. The others take one each.

use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use pleach_graph::{Dag, Dim, NodeId, Op, OpClass, Shape, Sizes, Table};

use super::Template;

/// What fills a hole.
#[derive(Clone, Debug)]
pub(crate) struct Filling {
    /// The site's value.
    pub(crate) node: NodeId,
    /// Its shape, or the one that it must be broadcast to.
    pub(crate) shape: Shape,
    /// For each axis of the hole, the axes of `shape` that it stands for.
    pub(crate) spans: Vec<Range<usize>>,
}

/// The site's node at fault, and the difference.
pub(super) type Misfit = (NodeId, String);

pub(super) struct Fit<'a> {
    template: &'a Template,
    site: &'a Dag,
    paired: &'a Table<Option<NodeId>>,
    /// How many of the site's axes the last axis of a template's node stands for.
    trailing: usize,
    /// The site's axes for each name.
    names: IndexMap<Arc<str>, Shape>,
}

impl<'a> Fit<'a> {
    pub(super) fn new(
        template: &'a Template,
        site: &'a Dag,
        paired: &'a Table<Option<NodeId>>,
    ) -> Result<Self, Misfit> {
        let mut fit = Self { template, site, paired, trailing: 1, names: IndexMap::new() };
        fit.trailing = fit.trailing_axes().unwrap_or(1);
        fit.pairs().try_for_each(|(wanted, offered)| fit.bind_names(wanted, offered))?;
        if let Some(name) = template.names().iter().find(|name| !fit.names.contains_key(*name)) {
            let anchor = paired[template.anchor()].expect("the anchor is paired first");
            return Err((anchor, format!("nothing gives {name:?} a value")));
        }
        for (wanted, offered) in fit.pairs() {
            let node = &template.dag()[wanted];
            if !matches!(node.op.class(), OpClass::Elementwise | OpClass::Source) {
                fit.check_attributes(wanted, offered)?;
                let operands = node.args.iter().zip(&site[offered].args);
                operands.into_iter().try_for_each(|(&a, &b)| fit.check_shape(a, b))?;
            } else if !template.roots.contains(&wanted) {
                continue;
            }
            fit.check_shape(wanted, offered)?;
        }
        Ok(fit)
    }

    /// The value of each of the template's names.
    pub(super) fn sizes(&self) -> Vec<Dim> {
        self.template.names().iter().map(|name| self.names[name].elements()).collect()
    }

    /// The site's axis for the first op that has one, or 0.
    pub(super) fn axis(&self) -> usize {
        let first = |(_, offered): (_, NodeId)| axes(&self.site[offered].op).first().copied();
        self.pairs().find_map(first).unwrap_or(0)
    }

    /// Values from `seed` upward for the site's names, and those of the template's that follow.
    pub(super) fn sample_sizes(&self, seed: i64) -> Option<(Sizes, Sizes)> {
        let (mut own, mut site) = (Sizes::default(), Sizes::default());
        for (position, name) in self.site.dimension_names().into_iter().enumerate() {
            site.set(name, seed + 6 * position as i64);
        }
        for (name, axes) in &self.names {
            own.set(name.clone(), axes.elements().evaluate(&site)?);
        }
        Some((own, site))
    }

    /// What fills each hole.
    pub(super) fn fillings(&self) -> Result<Vec<Filling>, Misfit> {
        let holes = self.pairs().filter(|&(wanted, _)| self.template.is_hole(wanted));
        holes.map(|(hole, node)| self.filling(hole, node)).collect()
    }

    fn filling(&self, hole: NodeId, node: NodeId) -> Result<Filling, Misfit> {
        let (wanted, mut shape) = (self.wanted(hole), self.site[node].ty.shape.clone());
        if let Err(misfit) = self.check_shape(hole, node) {
            let expand = |dim: &Dim| match dim.as_name() {
                Some(name) => self.names[name].to_vec(),
                None => vec![self.at_site(dim)],
            };
            let full = wanted.iter().flat_map(expand).skip_while(|dim| *dim == Dim::ONE).collect();
            shape =
                shape.broadcast(&full).filter(|shape| self.fits(wanted, shape)).ok_or(misfit)?;
        }
        Ok(Filling { node, spans: self.spans(wanted.len(), shape.len()), shape })
    }

    fn pairs(&self) -> impl Iterator<Item = (NodeId, NodeId)> + use<'a> {
        let paired = self.paired;
        self.template.dag().nodes().filter_map(|(id, _)| Some((id, paired[id]?)))
    }

    fn wanted(&self, id: NodeId) -> &'a Shape {
        &self.template.dag()[id].ty.shape
    }

    fn trailing_axes(&self) -> Option<usize> {
        let axes_after = |dag: &Dag, id: NodeId| {
            let last = *axes(&dag[id].op).last()?;
            Some(dag[dag[id].args[0]].ty.shape.len() - 1 - last)
        };
        let (wanted, offered) = self.pairs().find_map(|(wanted, offered)| {
            axes_after(self.template.dag(), wanted).zip(axes_after(self.site, offered))
        })?;
        (offered + 1).checked_sub(wanted).filter(|_| wanted > 0)
    }

    /// For each of `rank` axes of a template's node, which of `site_rank` axes it stands for.
    fn spans(&self, rank: usize, site_rank: usize) -> Vec<Range<usize>> {
        let start = |axis: usize| match axis {
            0 => 0,
            _ if axis == rank => site_rank,
            _ => site_rank.saturating_sub(self.trailing + rank - 1 - axis),
        };
        (0..rank).map(|axis| start(axis)..start(axis + 1)).collect()
    }

    fn bind_names(&mut self, wanted: NodeId, offered: NodeId) -> Result<(), Misfit> {
        let (dims, shape) = (self.wanted(wanted), &self.site[offered].ty.shape);
        for (dim, span) in dims.iter().zip(self.spans(dims.len(), shape.len())) {
            let Some(name) = dim.as_shared_name() else { continue };
            let (known, here) = (self.names.entry(name.clone()).or_default(), &shape[span]);
            let here = Shape::from(here);
            if let Some(both) = known.broadcast(&here) {
                *known = both;
            } else if known.elements() != here.elements() {
                return Err((offered, format!("{name:?} would stand for both {known} and {here}")));
            }
        }
        Ok(())
    }

    fn at_site(&self, dim: &Dim) -> Dim {
        dim.substitute(&|name| self.names.get(name).map(Shape::elements))
    }

    fn fits(&self, wanted: &Shape, shape: &Shape) -> bool {
        let spans = self.spans(wanted.len(), shape.len());
        let agrees = |(dim, span): (&Dim, Range<usize>)| {
            self.at_site(dim) == shape[span].iter().product::<Dim>()
        };
        wanted.iter().zip(spans).all(agrees) && (!wanted.is_empty() || shape.elements() == Dim::ONE)
    }

    fn check_shape(&self, wanted: NodeId, offered: NodeId) -> Result<(), Misfit> {
        let (wanted, shape) = (self.wanted(wanted), &self.site[offered].ty.shape);
        if self.fits(wanted, shape) {
            return Ok(());
        }
        Err((offered, format!("the pattern has the shape {wanted} and the graph has {shape}")))
    }

    /// Checks the axes and dimensions of an op that is not elementwise.
    fn check_attributes(&self, wanted: NodeId, offered: NodeId) -> Result<(), Misfit> {
        let (node, site) = (&self.template.dag()[wanted], &self.site[offered]);
        let (Some(&operand), Some(&site_operand)) = (node.args.first(), site.args.first()) else {
            return Ok(());
        };
        let shape = &self.site[site_operand].ty.shape;
        let spans = self.spans(self.wanted(operand).len(), shape.len());
        let spanned = |axes: &[usize]| -> Vec<usize> {
            axes.iter().flat_map(|&axis| spans[axis].clone()).collect()
        };
        let is_long = |axis: &&usize| shape[**axis] != Dim::ONE;
        let agree = match (&node.op, &site.op) {
            (Op::Permute(order), Op::Permute(site_order)) => {
                spanned(order).iter().filter(is_long).eq(site_order.iter().filter(is_long))
            }
            (Op::MatMul, _) => self.trailing == 1,
            (Op::Order { .. }, _) => spans.iter().rev().take(1).all(|span| span.len() == 1),
            (Op::Dft, _) => spans.iter().rev().take(2).all(|span| span.len() == 1),
            (Op::Slice { start: a, .. }, Op::Slice { start: b, .. })
            | (Op::Pad { before: a, .. }, Op::Pad { before: b, .. })
                if self.at_site(a) != *b =>
            {
                return Err((offered, format!("the pattern has the offset {a} and the graph {b}")));
            }
            (op, site_op) => {
                let (spanned, site_axes) = (spanned(axes(op)), axes(site_op));
                site_axes.iter().all(|axis| spanned.contains(axis))
                    && spanned.iter().filter(is_long).all(|axis| site_axes.contains(axis))
            }
        };
        let other_axes = || format!("the graph's {} is along other axes", site.op.name());
        if agree { Ok(()) } else { Err((offered, other_axes())) }
    }
}

/// The axes of its first operand along which `op` works.
pub(super) fn axes(op: &Op) -> &[usize] {
    match op {
        Op::Reduce { axes, .. } => axes,
        Op::Scatter { .. } => &[0],
        Op::Scan { axis, .. }
        | Op::Slice { axis, .. }
        | Op::Pad { axis, .. }
        | Op::Concat { axis }
        | Op::Window { axis, .. }
        | Op::Gather { axis }
        | Op::UpdateSlice { axis } => std::slice::from_ref(axis),
        _ => &[],
    }
}
