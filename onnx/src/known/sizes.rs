//! Reasoning about named dimensions.
//!
//! A model often relies on more than it declares: that a sequence fits its table of positions, or
//! that two names stand for one size. The first is an *assumption*, the second an *equation*. Both
//! are checked at each run, so sizes that break one are refused, never answered wrongly.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use pleach_graph::{Dim, Graph, Shape};

/// Which bounds of slices and ranges are assumed to be in range, rather than clamped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assuming {
    /// Those that ask only for an axis that is not empty.
    #[default]
    Little,
    /// Those that are computed from named dimensions too.
    NamedBounds,
    /// All of them.
    AllBounds,
}

/// What one translation may assume. An assumption is an expression that is not negative.
#[derive(Clone, Default)]
pub struct Assumptions {
    pub level: Assuming,
    /// Those whose opposite is assumed.
    pub reversed: HashSet<Dim>,
    /// Those that the model can do without.
    pub withdrawn: HashSet<Dim>,
}

/// What one translation learnt that could make the next a better one.
#[derive(Default)]
pub struct Findings {
    /// The inputs whose values were asked for.
    pub wanted_inputs: Vec<Arc<str>>,
    /// The least that would have to be assumed to make some size simpler.
    pub wanted_level: Option<Assuming>,
    /// A name, and the expression that it would have to stand for to make two shapes agree.
    pub equation: Option<(Arc<str>, Dim)>,
    /// An assumption whose opposite would make two shapes agree.
    pub mistaken: Option<Dim>,
    /// What was assumed for [`Assuming::AllBounds`], the most demanding first.
    pub assumed_bounds: Vec<Dim>,
}

pub struct Reasoner<'g> {
    graph: &'g Graph,
    assumptions: Assumptions,
    /// Expressions that are the size of some axis, so cannot be negative.
    sizes: RefCell<HashSet<Dim>>,
    assumed: RefCell<BTreeSet<Dim>>,
    pub(super) findings: RefCell<Findings>,
}

impl<'g> Reasoner<'g> {
    pub fn new(graph: &'g Graph, assumptions: Assumptions) -> Self {
        let (sizes, assumed, findings) = Default::default();
        Self { graph, assumptions, sizes, assumed, findings }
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
        let Assumptions { level: allowed, reversed, withdrawn } = &self.assumptions;
        if self.is_never_negative(&(-dim.clone() - 1))
            || reversed.contains(dim)
            || withdrawn.contains(dim)
        {
            return false;
        }
        let findings = &mut *self.findings.borrow_mut();
        if level > *allowed {
            findings.wanted_level = findings.wanted_level.into_iter().chain([level]).min();
            return false;
        }
        if level == Assuming::AllBounds {
            findings.assumed_bounds.push(dim.clone());
        }
        self.assume(dim);
        true
    }

    /// Has every run refuse the sizes that make `dim` negative.
    pub fn assume(&self, dim: &Dim) {
        if !self.is_never_negative(dim) {
            self.assumed.borrow_mut().insert(dim.clone());
            // The value is never used, but its length is checked like any other.
            let _ = self.graph.iota(dim);
        }
    }

    /// The lesser of the two, which is expected to be `usual`.
    pub fn lesser(&self, usual: &Dim, limit: &Dim, level: Assuming) -> Dim {
        self.either(usual, limit, limit - usual, level).unwrap_or_else(|| usual.at_most(limit))
    }

    /// The greater of the two, which is expected to be `usual`.
    pub fn greater(&self, usual: &Dim, limit: &Dim, level: Assuming) -> Dim {
        self.either(usual, limit, usual - limit, level).unwrap_or_else(|| usual.at_least(limit))
    }

    /// `usual` if `slack` is not negative, and `limit` if it is not positive, where one is assumed.
    fn either(&self, usual: &Dim, limit: &Dim, slack: Dim, level: Assuming) -> Option<Dim> {
        let excess = -slack.clone();
        if self.assumptions.reversed.contains(&slack) {
            self.assume(&excess);
        }
        if self.is_never_negative(&excess) {
            return Some(limit.clone());
        }
        self.holds(&slack, level).then(|| usual.clone())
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
            self.findings.borrow_mut().equation = Some(equation);
        }
        self.find_mistake(a, b);
    }

    /// Sizes that agree only where an assumption is tight show that its opposite was meant:
    /// `x[:512]` has the length of `x` if that is at most 512, and not if it is at least 512.
    pub fn find_mistake(&self, a: &Dim, b: &Dim) {
        if a != b {
            let assumed = self.assumed.borrow();
            let tight = assumed.iter().find(|dim| (a - b).exact_div(dim).is_some());
            self.findings.borrow_mut().mistaken = tight.cloned();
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
