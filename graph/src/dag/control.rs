//! Control flow: the ops whose nested graphs run as data says, and those that take sizes from data.
//!
//! A nested graph is a *body*. Its inputs are given by position, and it may use every named dimension
//! that has a value around it. A control op may *give* names their values, for the nodes after it.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;

use crate::{DType, Dag, Dim, Shape, Sizes, Type};

/// One of two bodies, which take the same operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct If {
    /// The one for a true condition, and the other.
    pub branches: [Dag; 2],
    /// For each axis of each result in turn, a name if its size depends on what has run.
    pub sizes: Vec<Option<Arc<str>>>,
}

/// A body that runs again and again.
///
/// The operands are the first values of what is carried, then the sequences, then anything else that
/// the body reads. Its inputs are the same, with one row of each sequence. Its outputs are the next
/// values of what is carried, and then rows, which the results have stacked along a new first axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// When it ends.
    pub trips: Trips,
    /// How many values pass from each trip to the next.
    pub carried: usize,
    /// How many sequences it goes through.
    pub sequences: usize,
    /// Names for the axes of carried values whose sizes change from trip to trip.
    pub varying: Vec<Arc<str>>,
    /// One trip.
    pub body: Dag,
}

/// How many trips a [`Loop`] takes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Trips {
    /// This many.
    Counted(Dim),
    /// It goes on while its first carried value is true, and then gives this name the count.
    While(Arc<str>),
}

/// Names for the elements of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bind {
    /// One for each element.
    pub names: Vec<Arc<str>>,
    /// The most that any may be.
    pub at_most: Option<Dim>,
}

impl If {
    /// The one of `branches`, with a name from `new_name` for each size that needs one.
    pub fn new(branches: [Dag; 2], mut new_name: impl FnMut() -> Arc<str>) -> Self {
        let (local, mut names) = (Self::local_names(&branches), HashMap::new());
        let sizes = Self::axes(&branches).map(|[a, b]| {
            let is_open = a != b || mentions(a, &local);
            is_open.then(|| names.entry([a, b]).or_insert_with(&mut new_name).clone())
        });
        Self { sizes: sizes.collect(), branches }
    }

    /// What its names stand for once the branch at `position` has run.
    pub fn sizes_after(&self, position: usize) -> Vec<(Arc<str>, Dim)> {
        let axes = self.sizes.iter().zip(Self::axes(&self.branches));
        let named = axes.filter_map(|(name, pair)| Some((name.clone()?, pair[position].clone())));
        named.collect::<IndexSet<_>>().into_iter().collect()
    }

    /// The size of each axis of each result, as each branch has it.
    fn axes(branches: &[Dag; 2]) -> impl Iterator<Item = [&Dim; 2]> {
        let [a, b] = branches.each_ref().map(|own| own.output_types().flat_map(|ty| &*ty.shape));
        a.zip(b).map(<[_; 2]>::from)
    }

    fn local_names(branches: &[Dag; 2]) -> IndexSet<&Arc<str>> {
        branches.iter().flat_map(Dag::given_names).collect()
    }

    pub(super) fn check(&self, operands: &[&Type]) -> Result<(), String> {
        let Some((condition, operands)) = operands.split_first() else {
            return Err("it has no condition".into());
        };
        is_condition(condition)?;
        self.branches.iter().try_for_each(|branch| branch.takes(operands))?;
        let [a, b] = self.branches.each_ref().map(|own| Vec::from_iter(own.output_types()));
        require!(a.len() == b.len(), "its branches give {} and {} values", a.len(), b.len());
        for (a, b) in a.iter().zip(b) {
            let is_alike = (a.dtype, a.shape.len()) == (b.dtype, b.shape.len());
            require!(is_alike, "one branch gives {a}, and the other {b}");
        }
        let count = Self::axes(&self.branches).count();
        require!(count == self.sizes.len(), "its results have {count} axes in all");
        let (local, mut meanings) = (Self::local_names(&self.branches), HashMap::new());
        for (name, pair @ [a, b]) in self.sizes.iter().zip(Self::axes(&self.branches)) {
            let fits = match name {
                Some(name) => *meanings.entry(name).or_insert(pair) == pair,
                None => a == b && !mentions(a, &local),
            };
            require!(fits, "a size that is {a} or else {b} needs a name of its own");
        }
        Ok(())
    }

    /// The type of a result.
    pub fn result(&self, position: usize) -> Option<Type> {
        let mut types = self.branches[0].output_types();
        let earlier: usize = types.by_ref().take(position).map(|ty| ty.shape.len()).sum();
        let ty = types.next()?;
        let axes = ty.shape.iter().zip(&self.sizes[earlier..]);
        let sizes = axes.map(|(size, name)| name.as_deref().map_or(size.clone(), Dim::named));
        Some(Type::new(ty.dtype, sizes.collect::<Shape>()))
    }
}

impl Loop {
    /// The number of its trips.
    pub fn count(&self) -> Dim {
        match &self.trips {
            Trips::Counted(count) => count.clone(),
            Trips::While(name) => Dim::named(name),
        }
    }

    /// What the varying names stand for when the carried values have these `types`.
    pub fn sizes_of<'a>(&self, types: impl Iterator<Item = &'a Type>) -> Vec<(Arc<str>, Dim)> {
        let pairs = self.body.input_types().take(self.carried).zip(types);
        let axes: Vec<_> = pairs.flat_map(|(own, ty)| own.shape.iter().zip(&*ty.shape)).collect();
        let size = |name: &Arc<str>| {
            let (_, size) = axes.iter().find(|(own, _)| own.as_shared_name() == Some(name))?;
            Some((name.clone(), Dim::clone(size)))
        };
        self.varying.iter().filter_map(size).collect()
    }

    pub(super) fn check(&self, operands: &[&Type]) -> Result<(), String> {
        let [inputs, outputs]: [Vec<_>; 2] =
            [self.body.input_types().collect(), self.body.output_types().collect()];
        let (carried, stepped) = (self.carried, self.carried.saturating_add(self.sequences));
        require!(
            inputs.len() == operands.len(),
            "its body takes {} values, not {}",
            inputs.len(),
            operands.len()
        );
        require!(stepped <= operands.len(), "it has fewer than {stepped} operands");
        require!(
            carried <= outputs.len(),
            "it carries {carried} values, but its body gives {}",
            outputs.len()
        );
        if let Trips::While(_) = self.trips {
            require!(carried > 0, "it carries no condition");
            require!(self.sequences == 0, "only a counted loop has sequences");
            is_condition(inputs[0])?;
        }
        self.check_carried(&operands[..carried], "starts as")?;
        self.check_carried(&outputs[..carried], "becomes")?;
        for position in carried..operands.len() {
            let (own, given) = (inputs[position], operands[position]);
            let needed = if position < stepped { &self.stacked(own) } else { own };
            require!(needed == given, "operand {position} is {given}, not {needed}");
        }
        let local: IndexSet<_> = self.body.given_names().chain(&self.varying).collect();
        let changes = |ty: &&&Type| ty.shape.iter().any(|size| mentions(size, &local));
        match outputs[carried..].iter().find(changes) {
            Some(ty) => Err(format!("rows of {ty} cannot be stacked: their size may change")),
            None => Ok(()),
        }
    }

    fn check_carried(&self, types: &[&Type], verb: &str) -> Result<(), String> {
        let sizes = self.sizes_of(types.iter().copied());
        let size = |name: &str| sizes.iter().find(|own| *own.0 == *name).map(|own| own.1.clone());
        for (own, given) in self.body.input_types().zip(types) {
            let shape: Shape = own.shape.iter().map(|dim| dim.substitute(&size)).collect();
            let fits = **given == Type::new(own.dtype, shape);
            require!(fits, "a carried value is {own}, but it {verb} {given}");
        }
        require!(sizes.len() == self.varying.len(), "a varying name is no axis of a carried value");
        Ok(())
    }

    pub(super) fn result(&self, position: usize) -> Option<Type> {
        if position < self.carried {
            return self.body.input_types().nth(position).cloned();
        }
        self.body.output_types().nth(position).map(|row| self.stacked(row))
    }

    fn stacked(&self, row: &Type) -> Type {
        Type::new(row.dtype, [&self.count()].into_iter().chain(&*row.shape).collect::<Shape>())
    }
}

impl Bind {
    /// Gives each name its one of `elements`, if those are sizes that it allows.
    pub fn apply(
        &self,
        elements: impl Iterator<Item = i64>,
        sizes: &mut Sizes,
    ) -> Result<(), String> {
        let most = self.at_most.as_ref().and_then(|most| most.evaluate(sizes)).unwrap_or(i64::MAX);
        for (name, size) in self.names.iter().zip(elements) {
            require!(size >= 0, "a size that comes from data is negative: {size}");
            require!(size <= most, "a size that comes from data is {size}, past its bound {most}");
            sizes.set(name.clone(), size);
        }
        Ok(())
    }

    pub(super) fn check(&self, x: &Type) -> Result<(), String> {
        let count = self.names.len();
        let fits = x.dtype.is_integer() && x.shape.elements() == count.into();
        require!(fits, "it takes {count} integers, not {x}");
        Ok(())
    }
}

fn is_condition(ty: &Type) -> Result<(), String> {
    let fits = ty.dtype == DType::Bool && ty.shape.elements() == Dim::ONE;
    require!(fits, "the condition is {ty}, not one bool");
    Ok(())
}

fn mentions(dim: &Dim, names: &IndexSet<&Arc<str>>) -> bool {
    !names.is_empty() && dim.names().iter().any(|name| names.contains(name))
}
