//! Reasoning about named dimensions.
//!
//! A model often relies on more than it declares: that a sequence fits its table of positions, or
//! that two names stand for one size. The first is an *assumption*, the second an *equation*. Both
//! are checked at each run, so sizes that break one are refused, never answered wrongly.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::sync::Arc;

use pleach_graph::{Dim, Graph, Shape};

/// Which bounds of slices and ranges are assumed to be in range, rather than clamped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assuming {
    /// Those that ask only for an axis that is not empty.
    Little,
    /// Those that are computed from named dimensions too.
    NamedBounds,
    /// All of them.
    AllBounds,
}

pub struct Reasoner<'g> {
    graph: &'g Graph,
    assuming: Assuming,
    /// Expressions that are the size of some axis, so cannot be negative.
    sizes: RefCell<HashSet<Dim>>,
    assumed: RefCell<HashSet<Dim>>,
    wanted_assuming: Cell<Option<Assuming>>,
    wanted_equation: RefCell<Option<(Arc<str>, Dim)>>,
}

impl<'g> Reasoner<'g> {
    pub fn new(graph: &'g Graph, assuming: Assuming) -> Self {
        Self {
            graph,
            assuming,
            sizes: RefCell::default(),
            assumed: RefCell::default(),
            wanted_assuming: Cell::new(None),
            wanted_equation: RefCell::default(),
        }
    }

    /// The least that would have to be assumed to make some size simpler.
    pub fn wanted_assuming(&self) -> Option<Assuming> {
        self.wanted_assuming.get()
    }

    /// A name, and the expression that it would have to stand for to make two shapes agree.
    pub fn wanted_equation(&self) -> Option<(Arc<str>, Dim)> {
        self.wanted_equation.take()
    }

    /// Notes that `dims` are the sizes of axes.
    pub fn note_sizes(&self, dims: &[Dim]) {
        self.sizes.borrow_mut().extend(dims.iter().filter(|d| !d.is_never_negative()).cloned());
    }

    pub fn is_never_negative(&self, dim: &Dim) -> bool {
        dim.is_never_negative()
            || self.sizes.borrow().contains(dim)
            || self.assumed.borrow().contains(dim)
    }

    /// Whether `dim` is at least 0, as can be shown or may be assumed at `level`.
    pub fn holds(&self, dim: &Dim, level: Assuming) -> bool {
        if self.is_never_negative(dim) {
            return true;
        }
        if self.is_never_negative(&(-dim.clone() - 1)) {
            return false;
        }
        if level > self.assuming {
            self.wanted_assuming.set(self.wanted_assuming().into_iter().chain([level]).min());
            return false;
        }
        self.assumed.borrow_mut().insert(dim.clone());
        self.graph.assume(dim);
        true
    }

    /// The lesser of the two, which is expected to be `usual`.
    pub fn lesser(&self, usual: &Dim, limit: &Dim, level: Assuming) -> Dim {
        let is_usual = !(usual - limit).is_never_negative() && self.holds(&(limit - usual), level);
        if is_usual { usual.clone() } else { usual.at_most(limit) }
    }

    /// The greater of the two, which is expected to be `usual`.
    pub fn greater(&self, usual: &Dim, limit: &Dim, level: Assuming) -> Dim {
        let is_usual = !(limit - usual).is_never_negative() && self.holds(&(usual - limit), level);
        if is_usual { usual.clone() } else { usual.at_least(limit) }
    }

    /// The quotient as integers divide: rounded towards 0.
    pub fn quotient(&self, a: &Dim, b: &Dim) -> Option<Dim> {
        if let (Some(a), Some(b)) = (a.known(), b.known()) {
            return Some(a.checked_div(b).unwrap_or(0).into());
        }
        a.exact_div(b).or_else(|| {
            let rounds_down = [a, b].iter().all(|dim| self.holds(dim, Assuming::NamedBounds));
            rounds_down.then(|| a.floor_div(b))
        })
    }

    /// Notes that the node about to be built fails unless `a` and `b` are one size.
    pub fn equate(&self, a: &Dim, b: &Dim) {
        let solve = |name: &Dim, other: &Dim| {
            let name = name.as_shared_name().filter(|name| !other.names().contains(name))?;
            Some((name.clone(), other.clone()))
        };
        if let Some(equation) = solve(b, a).or_else(|| solve(a, b)) {
            self.wanted_equation.replace(Some(equation));
        }
    }

    /// Notes that the node about to be built fails unless `shapes` broadcast.
    pub fn align(&self, shapes: &[Shape]) {
        let mut joint = Shape::default();
        for shape in shapes {
            let pairs = joint.iter().rev().zip(shape.iter().rev());
            for (a, b) in pairs.filter(|&(a, b)| a != b && ![a, b].contains(&&Dim::ONE)) {
                self.equate(a, b);
            }
            joint = joint.broadcast(shape).unwrap_or(joint);
        }
    }
}
