//! Reasoning about named dimensions.
//!
//! A model often relies on more than it declares: that a sequence fits its table of positions, or
//! that two names stand for one size. The first is an *assumption*, the second an *equation*. Both
//! are checked at each run, so sizes that break one are refused, never answered wrongly.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use pleach_graph::{Dim, Graph, Shape};

use super::sequence::{Join, Place};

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
    /// Equations that hold in one branch, or for a size that comes from data.
    pub equations: Vec<Equation>,
    pub loops: Loops,
    /// What is done about a size that does not follow from named dimensions.
    pub resort: Resort,
}

impl Assumptions {
    /// Adds `new`, unless its name has an equation there. Tells whether it did.
    pub fn equate(&mut self, new: Equation) -> bool {
        let is_new =
            self.equations.iter().all(|old| (&old.name, old.branch) != (&new.name, new.branch));
        self.equations.extend(is_new.then_some(new));
        is_new
    }
}

/// A name, and what it stands for.
#[derive(Clone)]
pub struct Equation {
    pub name: Arc<str>,
    pub size: Dim,
    /// The number of the branch that it holds in; 0 for the whole model.
    pub branch: usize,
}

impl Equation {
    /// Whether it is one between the sizes of inputs, which holds in every run.
    pub fn is_of_inputs(&self) -> bool {
        self.branch == 0 && origin(&self.name).is_none()
    }
}

/// Each is tried if those before it have failed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Resort {
    /// A run computes it if it comes from data.
    #[default]
    ComputeFromData,
    /// Also if it comes from sizes by more than whole-number arithmetic.
    ComputeAll,
    /// The inputs that it comes from become constants.
    Freeze,
}

/// The ways in which loops have turned out to be less than simple. Each is named by its node's address.
#[derive(Clone, Default)]
pub struct Loops {
    /// Those that their bodies may end.
    pub conditional: HashSet<usize>,
    /// The axes of carried values whose sizes change. Those with one number change alike.
    pub varying: HashMap<(Place, usize), usize>,
    /// The sequences that must be one tensor, since they are read or their length is open.
    pub read: HashSet<Place>,
    /// The sequences whose elements have changing sizes, and how each is joined in the end.
    pub joined: HashMap<Place, Join>,
}

impl Loops {
    /// Takes in `other`, and tells whether any of it is new.
    pub fn learn(&mut self, other: Self) -> bool {
        let count = |own: &Self| {
            own.conditional.len() + own.varying.len() + own.read.len() + own.joined.len()
        };
        let before = count(self);
        self.conditional.extend(other.conditional);
        self.varying.extend(other.varying);
        self.read.extend(other.read);
        self.joined.extend(other.joined);
        count(self) > before
    }
}

/// Where `name` gets its value, if that comes from data. Later places are greater.
fn origin(name: &str) -> Option<u64> {
    name.strip_prefix("size#").or(name.strip_prefix("trips#"))?.parse().ok()
}

/// Whether only a run can tell `size`, even from the shapes of the inputs.
pub fn comes_from_data(size: &Dim) -> bool {
    size.names().iter().any(|name| origin(name).is_some())
}

/// Whether `size` comes from data later than the name `mark` was made.
pub fn comes_after(size: &Dim, mark: &str) -> bool {
    size.names().iter().any(|name| origin(name) > origin(mark))
}

/// What one translation learnt that could make the next a better one.
#[derive(Default)]
pub struct Findings {
    /// The inputs whose values were asked for.
    pub wanted_inputs: Vec<Arc<str>>,
    /// The least that would have to be assumed to make some size simpler.
    pub wanted_level: Option<Assuming>,
    /// One that would make two shapes agree.
    pub equation: Option<Equation>,
    pub loops: Loops,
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
    /// The numbers of the branches that it is in, and how many it has entered.
    branches: RefCell<Vec<usize>>,
    entered: Cell<usize>,
}

impl<'g> Reasoner<'g> {
    pub fn new(graph: &'g Graph, assumptions: Assumptions) -> Self {
        let (sizes, assumed, findings, entered) = Default::default();
        Self { graph, assumptions, sizes, assumed, findings, branches: vec![0].into(), entered }
    }

    pub fn findings(&self) -> RefMut<'_, Findings> {
        self.findings.borrow_mut()
    }

    pub fn loops(&self) -> &Loops {
        &self.assumptions.loops
    }

    pub(super) fn resort(&self) -> Resort {
        self.assumptions.resort
    }

    /// Calls `translate` for a body. What is checked there is not known outside.
    pub(super) fn in_body<T>(&self, translate: impl FnOnce() -> T) -> T {
        let around = (self.sizes.borrow().clone(), self.assumed.borrow().clone());
        let outcome = translate();
        (*self.sizes.borrow_mut(), *self.assumed.borrow_mut()) = around;
        outcome
    }

    /// Calls `translate` for a branch, which may have equations of its own.
    pub fn in_branch<T>(&self, translate: impl FnOnce() -> T) -> T {
        self.branches.borrow_mut().push(self.entered.replace(self.entered.get() + 1) + 1);
        let outcome = translate();
        self.branches.borrow_mut().pop();
        outcome
    }

    /// `dim` in the terms that the equations here prefer. Every run checks those that it takes.
    pub fn resolved(&self, dim: &Dim) -> Dim {
        let branches = self.branches.borrow();
        let equations =
            self.assumptions.equations.iter().filter(|own| branches.contains(&own.branch));
        equations.fold(dim.clone(), |dim, Equation { name, size, .. }| {
            if dim.names().contains(name) {
                self.assume_equal(&Dim::named(name), size);
            }
            dim.substitute(&|other| (other == &**name).then(|| size.clone()))
        })
    }

    /// Has every run refuse the sizes at which the two differ.
    pub fn assume_equal(&self, a: &Dim, b: &Dim) {
        self.assume(&(a - b));
        self.assume(&(b - a));
    }

    /// Whether what is seldom false may be taken to be true.
    pub fn may_assume(&self, level: Assuming) -> bool {
        if level > self.assumptions.level {
            let wanted = &mut self.findings().wanted_level;
            *wanted = wanted.iter().copied().chain([level]).min();
        }
        level <= self.assumptions.level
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
        let Assumptions { reversed, withdrawn, .. } = &self.assumptions;
        if self.is_never_negative(&(-dim.clone() - 1))
            || reversed.contains(dim)
            || withdrawn.contains(dim)
            || !self.may_assume(level)
        {
            return false;
        }
        if level == Assuming::AllBounds {
            self.findings().assumed_bounds.push(dim.clone());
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
        let branch = self.branches.borrow().last().copied().unwrap_or(0);
        // A name can stand only for what has its value earlier.
        let solve = |name: &Dim, size: Dim| {
            let name = name.as_shared_name()?.clone();
            let is_earlier = |other: &Arc<str>| *other != name && origin(other) <= origin(&name);
            size.names().iter().all(is_earlier).then_some(Equation { name, size, branch })
        };
        let difference = a - b;
        let names = difference.names().into_iter().map(|name| Dim::named(&name));
        let mut terms = names.filter(|name| branch > 0 || comes_from_data(name));
        let by_term = |name: Dim| {
            let rest =
                difference.substitute(&|own| (Some(own) == name.as_name()).then_some(Dim::ZERO));
            let factor =
                (&difference - &rest).exact_div(&name).filter(|own| own.known().is_some())?;
            solve(&name, (-rest).exact_div(&factor)?)
        };
        let found = solve(b, a.clone()).or(solve(a, b.clone())).or_else(|| terms.find_map(by_term));
        if found.is_some() {
            self.findings().equation = found;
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
