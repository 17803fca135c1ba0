//! Index maps: integer expressions over a kernel's axes, and guards made of them.
//!
//! An index is a sum of terms, each times a [`Dim`], plus an offset. Views compose into one index
//! per load. Only a reshape brings in division, and most of that simplifies away.

use std::fmt;
use std::ops::{Add, BitOr, Mul};

use pleach_graph::Dim;

use crate::{Extent, Value};

/// One of a kernel's axes: its position in [`Kernel::axes`](crate::Kernel::axes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axis(pub usize);

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(u64);

impl AxisSet {
    /// Whether `axis` is in it.
    pub fn contains(self, axis: Axis) -> bool {
        self.0 >> axis.0 & 1 == 1
    }

    /// Whether the two share an axis.
    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The axes that are not in `other`.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether it has no axes.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Its axes, outermost first.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Axis> + Clone {
        (0..(u64::BITS - self.0.leading_zeros()) as usize)
            .map(Axis)
            .filter(move |&a| self.contains(a))
    }
}

impl BitOr for AxisSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<Axis> for AxisSet {
    fn from_iter<I: IntoIterator<Item = Axis>>(axes: I) -> Self {
        Self(axes.into_iter().fold(0, |bits, axis| bits | 1 << axis.0))
    }
}

/// A variable of an [`Index`].
///
/// Wherever the guard of the access holds, a dividend is at least 0 and a divisor at least 1.
/// Elsewhere any result will do, but computing it must not trap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Term {
    /// The position along an axis.
    Axis(Axis),
    /// An `I32` of the body that is below the given limit: an
    /// [`Inst::Position`](crate::Inst::Position), or an index that is computed once for its readers.
    Value(Value, Dim),
    /// A quotient.
    Div(Box<Index>, Dim),
    /// A remainder.
    Mod(Box<Index>, Dim),
}

/// An integer expression over axes. Offsets into buffers count elements, not bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    /// Sorted by term, with no coefficient of 0.
    terms: Vec<(Term, Dim)>,
    offset: Dim,
}

impl Index {
    /// The index 0.
    pub const ZERO: Self = Self { terms: Vec::new(), offset: Dim::ZERO };

    /// The row-major position of `coordinates` in `shape`.
    pub fn flatten(coordinates: &[Self], shape: &[Dim]) -> Self {
        coordinates.iter().zip(shape).fold(Self::ZERO, |flat, (at, size)| flat * size + at.clone())
    }

    /// The coordinates in `shape` of this row-major position.
    pub fn unflatten(&self, shape: &[Dim], axes: &[Extent]) -> Vec<Self> {
        let mut coordinates = vec![Self::ZERO; shape.len()];
        let mut sized = shape.iter().enumerate().filter(|(_, size)| **size != Dim::ONE);
        let Some((outermost, _)) = sized.next() else { return coordinates };
        let mut rest = self.clone();
        for (axis, size) in sized.rev() {
            (rest, coordinates[axis]) = rest.div_mod(size, axes);
        }
        coordinates[outermost] = rest;
        coordinates
    }

    /// Its terms, with their coefficients.
    pub fn terms(&self) -> &[(Term, Dim)] {
        &self.terms
    }

    /// Its constant part.
    pub fn offset(&self) -> &Dim {
        &self.offset
    }

    /// The coefficient of `axis` as a term of its own, whatever other terms do with that axis.
    pub fn coefficient(&self, axis: Axis) -> Dim {
        let found = self.terms.iter().find(|(term, _)| *term == Term::Axis(axis));
        found.map_or(Dim::ZERO, |(_, coefficient)| coefficient.clone())
    }

    /// How much it grows with each step along `axis`, if that is the same everywhere.
    /// `dependence` is that of [`Kernel::dependence`](crate::Kernel::dependence).
    pub fn stride(&self, axis: Axis, dependence: &[AxisSet]) -> Option<Dim> {
        let bends =
            |term: &Term| !matches!(term, Term::Axis(_)) && term.axes(dependence).contains(axis);
        (!self.terms.iter().any(|(term, _)| bends(term))).then(|| self.coefficient(axis))
    }

    /// Whether it is a multiple of `factor` at the start of `axis`, wherever the other axes are.
    pub fn is_aligned(&self, axis: Axis, factor: i64) -> bool {
        let others = self.terms.iter().filter(|(term, _)| *term != Term::Axis(axis));
        others.map(|(_, dim)| dim).chain([&self.offset]).all(|dim| dim.is_multiple_of(factor))
    }

    /// The axes that it varies with.
    pub fn axes(&self, dependence: &[AxisSet]) -> AxisSet {
        self.terms.iter().fold(AxisSet::default(), |all, (term, _)| all | term.axes(dependence))
    }

    /// Calls `visit` on it and on every index nested in it.
    pub fn visit(&self, visit: &mut dyn FnMut(&Self)) {
        visit(self);
        for (term, _) in &self.terms {
            if let Term::Div(inner, _) | Term::Mod(inner, _) = term {
                inner.visit(visit);
            }
        }
    }

    /// How many terms it has, the nested ones too.
    pub fn size(&self) -> usize {
        let mut size = 0;
        self.visit(&mut |part| size += part.terms.len());
        size
    }

    /// Limits on its value: the least and the greatest.
    pub fn range(&self, axes: &[Extent]) -> (Dim, Dim) {
        let (mut least, mut greatest) = (self.offset.clone(), self.offset.clone());
        for (term, coefficient) in &self.terms {
            let reach = term.greatest(axes) * coefficient;
            match is_positive(coefficient, axes) {
                Some(true) => greatest = greatest + reach,
                Some(false) => least = least + reach,
                None => {
                    (least, greatest) = (least + reach.at_most(0), greatest + reach.at_least(0))
                }
            }
        }
        (least, greatest)
    }

    /// The quotient and remainder by `divisor`, as simple as the ranges of `axes` allow.
    pub fn div_mod(&self, divisor: &Dim, axes: &[Extent]) -> (Self, Self) {
        let (mut whole, mut rest) = (Self::ZERO, Self::ZERO);
        for (term, coefficient) in &self.terms {
            match coefficient.exact_div(divisor) {
                Some(quotient) => whole.terms.push((term.clone(), quotient)),
                None => rest.terms.push((term.clone(), coefficient.clone())),
            }
        }
        whole.offset = match (self.offset.known(), divisor.known()) {
            (Some(_), Some(_)) => self.offset.floor_div(divisor),
            _ => self.offset.exact_div(divisor).unwrap_or(Dim::ZERO),
        };
        rest.offset = &self.offset - &whole.offset * divisor;

        let (least, greatest) = rest.range(axes);
        if !least.is_never_negative() {
            (whole, rest) = (Self::ZERO, self.clone());
        } else if rest == Self::ZERO || (divisor - greatest - 1).is_never_negative() {
            return (whole, rest);
        }
        let divided = |term: fn(Box<Self>, Dim) -> Term| term(rest.clone().into(), divisor.clone());
        (whole + divided(Term::Div).into(), divided(Term::Mod).into())
    }

    /// The index with its axes and values replaced, and simplified for the new `axes`.
    pub fn substitute(
        &self,
        axis: &dyn Fn(Axis) -> Self,
        value: &dyn Fn(Value) -> Value,
        axes: &[Extent],
    ) -> Self {
        self.terms.iter().fold(Self::from(self.offset.clone()), |sum, (term, coefficient)| {
            let replaced = match term {
                Term::Axis(old) => axis(*old),
                Term::Value(old, limit) => Term::Value(value(*old), limit.clone()).into(),
                Term::Div(inner, by) => inner.substitute(axis, value, axes).div_mod(by, axes).0,
                Term::Mod(inner, by) => inner.substitute(axis, value, axes).div_mod(by, axes).1,
            };
            sum + replaced * coefficient
        })
    }

    /// Turns `x / d * (d * c) + x % d * c` back into `x * c`.
    fn recombined(mut self) -> Self {
        let pair = self.terms.iter().enumerate().find_map(|(remainder, (term, coefficient))| {
            let Term::Mod(inner, divisor) = term else { return None };
            let partner = (Term::Div(inner.clone(), divisor.clone()), coefficient * divisor);
            let quotient = self.terms.iter().position(|other| *other == partner)?;
            Some((quotient, remainder, (**inner).clone() * coefficient))
        });
        let Some((quotient, remainder, whole)) = pair else { return self };
        // Remainders sort after quotients.
        self.terms.remove(remainder);
        self.terms.remove(quotient);
        self + whole
    }
}

/// The sign of `coefficient`, if it can be told. A size such as `n - 2` does not show its own, but
/// that of an axis is positive wherever a kernel runs.
fn is_positive(coefficient: &Dim, axes: &[Extent]) -> Option<bool> {
    let mut sizes = axes.iter().map(|axis| &axis.size).filter(|size| !size.is_never_negative());
    let mut rest = coefficient.clone();
    loop {
        if rest.is_never_negative() {
            return Some(true);
        } else if (-rest.clone()).is_never_negative() {
            return Some(false);
        }
        rest = sizes.find_map(|size| rest.exact_div(size))?;
    }
}

impl Term {
    fn axes(&self, dependence: &[AxisSet]) -> AxisSet {
        match self {
            Self::Axis(axis) => [*axis].into_iter().collect(),
            Self::Value(value, _) => dependence[value.index()],
            Self::Div(inner, _) | Self::Mod(inner, _) => inner.axes(dependence),
        }
    }

    fn greatest(&self, axes: &[Extent]) -> Dim {
        match self {
            Self::Axis(axis) => &axes[axis.0].size - 1,
            Self::Value(_, limit) | Self::Mod(_, limit) => limit - 1,
            Self::Div(inner, divisor) => {
                let greatest = inner.range(axes).1;
                (&greatest + 1).exact_div(divisor).map_or(greatest.floor_div(divisor), |n| n - 1)
            }
        }
    }
}

impl From<Term> for Index {
    fn from(term: Term) -> Self {
        Self { terms: vec![(term, Dim::ONE)], offset: Dim::ZERO }
    }
}

impl From<Axis> for Index {
    fn from(axis: Axis) -> Self {
        Term::Axis(axis).into()
    }
}

impl From<Dim> for Index {
    fn from(offset: Dim) -> Self {
        Self { terms: Vec::new(), offset }
    }
}

impl Add for Index {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self.offset = self.offset + other.offset;
        for (term, coefficient) in other.terms {
            match self.terms.binary_search_by(|(kept, _)| kept.cmp(&term)) {
                Ok(at) => self.terms[at].1 = &self.terms[at].1 + coefficient,
                Err(at) => self.terms.insert(at, (term, coefficient)),
            }
        }
        self.terms.retain(|(_, coefficient)| *coefficient != Dim::ZERO);
        self.recombined()
    }
}

impl<D: Into<Dim>> Mul<D> for Index {
    type Output = Self;

    fn mul(mut self, factor: D) -> Self {
        let factor = factor.into();
        if factor == Dim::ZERO {
            return Self::ZERO;
        }
        self.terms.iter_mut().for_each(|(_, coefficient)| *coefficient = &*coefficient * &factor);
        self.offset = self.offset * factor;
        self
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let factor = |dim: &Dim| dim.known().map_or(format!("({dim})"), |n| n.to_string());
        let terms = self.terms.iter().map(|(term, coefficient)| {
            let term = match term {
                Term::Axis(axis) => format!("a{}", axis.0),
                Term::Value(value, _) => value.to_string(),
                Term::Div(inner, divisor) => format!("({inner}) / {}", factor(divisor)),
                Term::Mod(inner, divisor) => format!("({inner}) % {}", factor(divisor)),
            };
            if *coefficient == Dim::ONE {
                term
            } else {
                format!("{term} * {}", factor(coefficient))
            }
        });
        let offset = self.offset != Dim::ZERO || self.terms.is_empty();
        let parts: Vec<_> = terms.chain(offset.then(|| self.offset.to_string())).collect();
        f.write_str(&parts.join(" + "))
    }
}

/// The condition `0 <= index < limit`. The index may be negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bound {
    /// What is tested.
    pub index: Index,
    /// What it must stay below.
    pub limit: Dim,
}

impl Bound {
    /// Whether it holds, if that is the same everywhere.
    pub fn decide(&self, axes: &[Extent]) -> Option<bool> {
        let (least, greatest) = self.index.range(axes);
        let never = [&least - &self.limit, -greatest.clone() - 1, -self.limit.clone()];
        if never.iter().any(Dim::is_never_negative) {
            return Some(false);
        }
        (least.is_never_negative() && (&self.limit - greatest - 1).is_never_negative())
            .then_some(true)
    }
}

/// Bounds that must all hold. Pads and concats put them on the loads beneath them.
pub type Guard = Vec<Bound>;

#[cfg(test)]
mod tests {
    use pleach_graph::{Sizes, shape};
    use proptest::prelude::*;

    use super::*;
    use crate::Role;

    fn axes(sizes: &[Dim]) -> (Vec<Extent>, Vec<Index>) {
        let extents = sizes.iter().map(|size| Extent { size: size.clone(), role: Role::Parallel });
        (extents.collect(), (0..sizes.len()).map(|axis| Axis(axis).into()).collect())
    }

    fn evaluate(index: &Index, at: &[i64]) -> i64 {
        let number = |dim: &Dim| dim.evaluate(&Sizes::default()).unwrap();
        let term = |term: &Term| match term {
            Term::Axis(axis) => at[axis.0],
            Term::Div(inner, divisor) => evaluate(inner, at) / number(divisor),
            Term::Mod(inner, divisor) => evaluate(inner, at) % number(divisor),
            Term::Value(..) => unreachable!(),
        };
        number(&index.offset) + index.terms.iter().map(|(t, c)| term(t) * number(c)).sum::<i64>()
    }

    #[test]
    fn merging_named_axes_needs_no_division() {
        let split = shape!["batch", "length", 12, 32];
        let (extents, at) = axes(&split);
        let merged =
            Index::flatten(&at, &split).unflatten(&shape!["batch", "length", 384], &extents);
        assert_eq!(
            merged.iter().map(Index::to_string).collect::<Vec<_>>(),
            ["a0", "a1", "a2 * 32 + a3"]
        );
    }

    #[test]
    fn flattening_undoes_unflattening() {
        let (extents, at) = axes(&shape![60]);
        let target = shape![3, 4, 5];
        assert_eq!(Index::flatten(&at[0].unflatten(&target, &extents), &target), at[0]);
    }

    #[test]
    fn a_stride_that_hides_its_sign_decides_no_bound_wrongly() {
        let width = Dim::named("n") - 2;
        for columns in [width.clone(), Dim::ONE] {
            let (extents, at) = axes(&[3.into(), columns]);
            let flipped = Index::from(&width * 2) + at[0].clone() * -width.clone() + at[1].clone();
            assert_eq!(Bound { index: flipped, limit: &width * 2 }.decide(&extents), None);
        }
        let (extents, at) = axes(&[3.into(), width.clone()]);
        let flat = at[0].clone() * &width + at[1].clone();
        assert_eq!(Bound { index: flat, limit: width * 3 }.decide(&extents), Some(true));
    }

    proptest! {
        #[test]
        fn division_agrees_with_integers(
            strides in [-12..12_i64, -12..12_i64], offset in -9..60_i64, divisor in 1..13_i64,
        ) {
            let (extents, at) = axes(&shape![4, 3]);
            let index = at[0].clone() * strides[0] + at[1].clone() * strides[1] + Dim::from(offset).into();
            let (quotient, remainder) = index.div_mod(&divisor.into(), &extents);
            for at in (0..12).map(|n| [n / 3, n % 3]).filter(|at| evaluate(&index, at) >= 0) {
                prop_assert_eq!(evaluate(&quotient, &at), evaluate(&index, &at) / divisor);
                prop_assert_eq!(evaluate(&remainder, &at), evaluate(&index, &at) % divisor);
            }
        }
    }
}
