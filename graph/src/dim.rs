//! Dimensions: numbers, or expressions over names.
//!
//! A dimension is kept as a polynomial in one canonical form, so two spellings of a size are equal
//! as values. Its variables, the *atoms*, are names and the few operations that a polynomial cannot
//! express. Arithmetic saturates; a saturated size is refused when it meets [`crate::MAX_ELEMENTS`].

use std::fmt;
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::Arc;

use crate::Sizes;

/// The most symbols in one dimension, multiplied out. Real ones have a handful, and the limit keeps
/// a few products of sums from filling memory.
pub(crate) const MAX_DIM_SYMBOLS: usize = 256;

/// The size of an axis: a number, or an expression over names such as `past + 1`. `/` rounds down.
///
/// ```
/// # use pleach_graph::Dim;
/// let total = Dim::named("past") + 1;
/// assert_eq!((&total * 2).to_string(), "2 * past + 2");
/// assert_eq!((total - "past").known(), Some(1));
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Known(i64),
    /// Sorted by descending degree, with no zero term and at least one atom.
    Sum(Arc<[Term]>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    atoms: Vec<Atom>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Name(Arc<str>),
    Quotient(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

impl Dim {
    /// The number 0.
    pub const ZERO: Self = Self(Repr::Known(0));
    /// The number 1.
    pub const ONE: Self = Self(Repr::Known(1));

    /// A size that is given when the program runs.
    pub fn named(name: &str) -> Self {
        Self::atom(Atom::Name(name.into()))
    }

    /// Its value, if it is a number.
    pub fn known(&self) -> Option<i64> {
        match self.0 {
            Repr::Known(value) => Some(value),
            Repr::Sum(_) => None,
        }
    }

    /// Its name, if it is a name and nothing more.
    pub fn as_name(&self) -> Option<&str> {
        self.as_shared_name().map(|name| &**name)
    }

    /// Like [`as_name`](Self::as_name), for a caller that keeps the name without copying it.
    #[doc(hidden)]
    pub fn as_shared_name(&self) -> Option<&Arc<str>> {
        match &self.0 {
            Repr::Sum(terms) => match &terms[..] {
                [Term { atoms, coefficient: 1 }] => match &atoms[..] {
                    [Atom::Name(name)] => Some(name),
                    _ => None,
                },
                _ => None,
            },
            Repr::Known(_) => None,
        }
    }

    /// The names in it, each once, in order of appearance.
    #[doc(hidden)]
    pub fn names(&self) -> Vec<Arc<str>> {
        let mut names = Vec::new();
        self.evaluate_with(&mut |name| {
            if !names.contains(name) {
                names.push(name.clone());
            }
            Some(1)
        });
        names
    }

    /// Its value, if `sizes` gives every name in it.
    #[doc(hidden)]
    pub fn evaluate(&self, sizes: &Sizes) -> Option<i64> {
        self.evaluate_with(&mut |name| sizes.get(name))
    }

    /// Its value, with each name looked up by `size`.
    #[doc(hidden)]
    pub fn evaluate_with(&self, size: &mut dyn FnMut(&Arc<str>) -> Option<i64>) -> Option<i64> {
        let terms = match &self.0 {
            Repr::Known(value) => return Some(*value),
            Repr::Sum(terms) => terms,
        };
        terms.iter().try_fold(0, |sum: i64, term| {
            let product = term.atoms.iter().try_fold(term.coefficient, |product, atom| {
                Some(product.saturating_mul(match atom {
                    Atom::Name(name) => size(name)?,
                    Atom::Quotient(a, b) => {
                        floor_div(a.evaluate_with(size)?, b.evaluate_with(size)?)
                    }
                    Atom::Min(a, b) => a.evaluate_with(size)?.min(b.evaluate_with(size)?),
                    Atom::Max(a, b) => a.evaluate_with(size)?.max(b.evaluate_with(size)?),
                }))
            })?;
            Some(sum.saturating_add(product))
        })
    }

    /// The expression with names replaced where `replacement` gives one.
    #[doc(hidden)]
    pub fn substitute(&self, replacement: &dyn Fn(&str) -> Option<Self>) -> Self {
        let Repr::Sum(terms) = &self.0 else { return self.clone() };
        let atom = |atom: &Atom| match atom {
            Atom::Name(name) => replacement(name).unwrap_or_else(|| Self::atom(atom.clone())),
            Atom::Quotient(a, b) => a.substitute(replacement).floor_div(b.substitute(replacement)),
            Atom::Min(a, b) => a.substitute(replacement).at_most(b.substitute(replacement)),
            Atom::Max(a, b) => a.substitute(replacement).at_least(b.substitute(replacement)),
        };
        terms
            .iter()
            .map(|term| term.atoms.iter().map(atom).product::<Self>() * term.coefficient)
            .sum()
    }

    /// The quotient, if `divisor` divides it whatever the names stand for.
    #[doc(hidden)]
    pub fn exact_div(&self, divisor: &Self) -> Option<Self> {
        if let (Some(a), Some(b)) = (self.known(), divisor.known()) {
            return (a.checked_rem(b)? == 0).then(|| Self::from(a / b));
        }
        let leading = divisor.terms().into_iter().next()?;
        let (mut quotient, mut rest) = (Self::ZERO, self.clone());
        // A short dividend can have a quotient, and a rest, of millions of terms.
        for _ in 0..=MAX_DIM_SYMBOLS {
            let Some(Term { mut atoms, coefficient }) = rest.terms().into_iter().next() else {
                return Some(quotient);
            };
            for atom in &leading.atoms {
                atoms.remove(atoms.iter().position(|other| other == atom)?);
            }
            if coefficient.checked_rem(leading.coefficient)? != 0 {
                return None;
            }
            let coefficient = coefficient / leading.coefficient;
            let step = Self::from_terms(vec![Term { atoms, coefficient }]);
            rest = rest - &step * divisor;
            quotient = quotient + step;
        }
        None
    }

    /// The quotient, rounded down. Division by zero gives 0.
    pub fn floor_div(&self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        match (self.known(), divisor.known()) {
            (Some(a), Some(b)) => floor_div(a, b).into(),
            (None, Some(number @ 2..)) => self.floor_div_by(number),
            _ => self
                .exact_div(&divisor)
                .unwrap_or_else(|| Self::atom(Atom::Quotient(self.clone(), divisor))),
        }
    }

    /// The quotient by a positive number. Whole multiples are taken out and a quotient of a quotient
    /// becomes one, so that a chain of strides has one form however it was worked out.
    fn floor_div_by(&self, divisor: i64) -> Self {
        let part = |split: fn(i64, i64) -> i64| {
            let term = |term: Term| Term { coefficient: split(term.coefficient, divisor), ..term };
            Self::from_terms(self.terms().into_iter().map(term).collect())
        };
        let (whole, rest) = (part(i64::div_euclid), part(i64::rem_euclid));
        if rest.known().is_some() {
            return whole;
        }
        for term in rest.terms().iter().filter(|term| term.coefficient == 1) {
            if let [atom @ Atom::Quotient(dividend, inner)] = &term.atoms[..]
                && let Some(both @ 1..) = inner.known().and_then(|n| n.checked_mul(divisor))
            {
                let others = &rest - Self::atom(atom.clone());
                return whole + (dividend + others * inner).floor_div(both);
            }
        }
        whole + Self::atom(Atom::Quotient(rest, divisor.into()))
    }

    /// The lesser of the two.
    pub fn at_most(&self, other: impl Into<Self>) -> Self {
        match self.sorted(other.into()) {
            Ok((lesser, _)) => lesser,
            Err((a, b)) => Self::atom(Atom::Min(a, b)),
        }
    }

    /// The greater of the two.
    pub fn at_least(&self, other: impl Into<Self>) -> Self {
        match self.sorted(other.into()) {
            Ok((_, greater)) => greater,
            Err((a, b)) => Self::atom(Atom::Max(a, b)),
        }
    }

    /// Whether it is at least 0 whatever the names stand for. `false` may mean "cannot tell".
    #[doc(hidden)]
    pub fn is_never_negative(&self) -> bool {
        let atom = |atom: &Atom| match atom {
            Atom::Name(_) => true,
            Atom::Quotient(a, b) | Atom::Min(a, b) => {
                a.is_never_negative() && b.is_never_negative()
            }
            Atom::Max(a, b) => a.is_never_negative() || b.is_never_negative(),
        };
        match &self.0 {
            Repr::Known(value) => *value >= 0,
            Repr::Sum(terms) => {
                terms.iter().all(|term| term.coefficient >= 0 && term.atoms.iter().all(atom))
            }
        }
    }

    /// Whether it has a quotient among its terms.
    pub(crate) fn has_quotient(&self) -> bool {
        let is_quotient = |atom: &Atom| matches!(atom, Atom::Quotient(..));
        self.terms().iter().any(|term| term.atoms.iter().any(is_quotient))
    }

    /// The terms that are subtracted, and those that are added.
    pub(crate) fn sides(&self) -> (Self, Self) {
        let (less, more) = self.terms().into_iter().partition(|term| term.coefficient < 0);
        (-Self::from_terms(less), Self::from_terms(more))
    }

    /// Whether it is a multiple of `factor` whatever the names stand for.
    #[doc(hidden)]
    pub fn is_multiple_of(&self, factor: i64) -> bool {
        self.exact_div(&factor.into()).is_some()
    }

    /// Whether the expression is short enough to go on building with.
    #[doc(hidden)]
    pub fn is_short(&self) -> bool {
        self.symbols() <= MAX_DIM_SYMBOLS
    }

    /// The length of the expression: its terms and atoms, nested ones too.
    pub(crate) fn symbols(&self) -> usize {
        let Repr::Sum(terms) = &self.0 else { return 1 };
        let atom = |atom: &Atom| match atom {
            Atom::Name(_) => 1,
            Atom::Quotient(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => a.symbols() + b.symbols(),
        };
        terms.iter().map(|term| 1 + term.atoms.iter().map(atom).sum::<usize>()).sum()
    }

    /// The greatest magnitude among its terms' numbers.
    pub(crate) fn greatest_coefficient(&self) -> u64 {
        match &self.0 {
            Repr::Known(value) => value.unsigned_abs(),
            Repr::Sum(terms) => {
                terms.iter().map(|term| term.coefficient.unsigned_abs()).fold(0, u64::max)
            }
        }
    }

    /// How many terms are added in it.
    pub(crate) fn term_count(&self) -> usize {
        if let Repr::Sum(terms) = &self.0 { terms.len() } else { 1 }
    }

    /// The two by size if that can be told, and otherwise in canonical order.
    fn sorted(&self, other: Self) -> Result<(Self, Self), (Self, Self)> {
        let this = self.clone();
        if (&other - &this).is_never_negative() {
            Ok((this, other))
        } else if (&this - &other).is_never_negative() {
            Ok((other, this))
        } else {
            Err(if this < other { (this, other) } else { (other, this) })
        }
    }

    fn atom(atom: Atom) -> Self {
        Self(Repr::Sum([Term { atoms: vec![atom], coefficient: 1 }].into()))
    }

    fn terms(&self) -> Vec<Term> {
        match &self.0 {
            Repr::Known(0) => Vec::new(),
            Repr::Known(value) => vec![Term { atoms: Vec::new(), coefficient: *value }],
            Repr::Sum(terms) => terms.to_vec(),
        }
    }

    fn from_terms(mut terms: Vec<Term>) -> Self {
        terms.sort_by(|a, b| b.atoms.len().cmp(&a.atoms.len()).then_with(|| a.atoms.cmp(&b.atoms)));
        terms.dedup_by(|later, kept| {
            let alike = later.atoms == kept.atoms;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(later.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match &terms[..] {
            [] => Self::ZERO,
            [only] if only.atoms.is_empty() => only.coefficient.into(),
            _ => Self(Repr::Sum(terms.into())),
        }
    }

    fn plus(&self, other: &Self) -> Self {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            (Some(0), _) => other.clone(),
            (_, Some(0)) => self.clone(),
            _ => Self::from_terms([self.terms(), other.terms()].concat()),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&-other.clone())
    }

    fn times(&self, other: &Self) -> Self {
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => return a.saturating_mul(b).into(),
            (Some(1), _) => return other.clone(),
            (_, Some(1)) => return self.clone(),
            _ => {}
        }
        let (mut products, others) = (Vec::new(), other.terms());
        for a in self.terms() {
            for b in &others {
                let mut atoms = [&a.atoms[..], &b.atoms].concat();
                atoms.sort();
                products
                    .push(Term { atoms, coefficient: a.coefficient.saturating_mul(b.coefficient) });
            }
        }
        Self::from_terms(products)
    }
}

fn floor_div(a: i64, b: i64) -> i64 {
    a.checked_div(b).map_or(0, |quotient| quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

macro_rules! operators {
    ($($trait:ident $method:ident $inner:ident;)*) => {$(
        impl<T: Into<Dim>> $trait<T> for Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$inner(&other.into())
            }
        }

        impl<T: Into<Dim>> $trait<T> for &Dim {
            type Output = Dim;

            fn $method(self, other: T) -> Dim {
                self.$inner(&other.into())
            }
        }
    )*};
}

operators! { Add add plus; Sub sub minus; Mul mul times; Div div floor_div; }

impl Neg for Dim {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1
    }
}

impl<T: Into<Dim>> std::iter::Sum<T> for Dim {
    fn sum<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ZERO, |sum, dim| sum + dim)
    }
}

impl<T: Into<Dim>> std::iter::Product<T> for Dim {
    fn product<I: Iterator<Item = T>>(dims: I) -> Self {
        dims.fold(Self::ONE, |product, dim| product * dim)
    }
}

macro_rules! from_integers {
    ($($integer:ty)*) => {$(
        impl From<$integer> for Dim {
            fn from(value: $integer) -> Self {
                Self(Repr::Known(i64::try_from(i128::from(value)).unwrap_or(i64::MAX)))
            }
        }
    )*};
}

from_integers!(i32 u32 i64 u64);

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        (value as u64).into()
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match &self.0 {
            Repr::Known(value) => return write!(f, "{value}"),
            Repr::Sum(terms) => terms,
        };
        for (position, term) in terms.iter().enumerate() {
            f.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = term.coefficient.unsigned_abs();
            let number = (magnitude != 1 || term.atoms.is_empty()).then(|| magnitude.to_string());
            let factors: Vec<_> =
                number.into_iter().chain(term.atoms.iter().map(Atom::to_string)).collect();
            f.write_str(&factors.join(" * "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) if is_identifier(name) => f.write_str(name),
            Self::Name(name) => write!(f, "{name:?}"),
            Self::Quotient(a, b) => write!(f, "div({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Whether `name` can be printed without quotes.
pub(crate) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_size_are_equal() {
        let (batch, past) = (Dim::named("batch"), Dim::named("past"));
        assert_eq!((&past + 1) * &batch, &batch + &past * &batch);
        assert_eq!(&past + 1 - &past, Dim::ONE);
        assert_eq!(((&past + 1) * &batch * 2).to_string(), "2 * batch * past + 2 * batch");
    }

    #[test]
    fn division_is_exact_only_when_it_always_is() {
        let (batch, length) = (Dim::named("batch"), Dim::named("past") + 1);
        assert_eq!((&batch * &length * 64).exact_div(&(&length * 4)), Some(&batch * 16));
        assert_eq!((&batch * 6).exact_div(&4.into()), None);
        assert_eq!(length.exact_div(&batch), None);
        assert_eq!(batch.exact_div(&Dim::ZERO), None);
    }

    #[test]
    fn quotients_round_down() {
        let windows = (Dim::named("n") - 3).floor_div(2) + 1;
        let at = |n| windows.evaluate(&[("n", n)].into_iter().collect());
        assert_eq!([at(2), at(3), at(8)], [Some(0), Some(1), Some(3)]);
        assert!(!windows.is_never_negative());
    }

    #[test]
    fn a_chain_of_strides_has_one_form() {
        let n = Dim::named("n");
        let stepwise = ((&n - 10).floor_div(5) - 2).floor_div(2) + 1;
        assert_eq!(stepwise, n.floor_div(10) - 1);
        let mixed = (n.floor_div(3) - &n * 5 + 4).floor_div(2);
        for n in 0..40_i64 {
            let expected = (n / 3 - n * 5 + 4).div_euclid(2);
            assert_eq!(mixed.evaluate(&[("n", n)].into_iter().collect()), Some(expected));
        }
    }
}
