//! Positions along a kernel's axes, and the indices that follow from them.

use pleach_graph::Dim;
use pleach_kernel::{Axis, AxisSet, Bound, Index, Kernel, Term, Value};

use super::Shader;

/// A sum of named `u32`s, each times a dimension, plus an offset. The form shows what it is a
/// multiple of, and which of its kind are neighbours.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Linear {
    pub terms: Vec<(String, Dim)>,
    pub offset: Dim,
}

impl Linear {
    pub const ZERO: Self = Self { terms: Vec::new(), offset: Dim::ZERO };

    /// `name * scale`. The name must not be that of a variable: see [`Shader::snapshot`].
    pub fn scaled(name: String, scale: impl Into<Dim>) -> Self {
        Self { terms: vec![(name, scale.into())], offset: Dim::ZERO }
    }

    pub fn add(&mut self, other: &Self, factor: &Dim) {
        self.terms.extend(other.terms.iter().map(|(name, scale)| (name.clone(), scale * factor)));
        self.offset = &self.offset + &other.offset * factor;
    }

    /// The part that is not a number, and the number.
    pub(super) fn split(mut self) -> (Self, i64) {
        let number = self.offset.evaluate_with(&mut |_| Some(0)).unwrap_or(0);
        self.offset = self.offset - number;
        (self, number)
    }

    /// The quotient, if there is never a remainder.
    pub(super) fn exact_div(&self, divisor: i64) -> Option<Self> {
        let divide = |dim: &Dim| dim.exact_div(&divisor.into());
        let terms = self.terms.iter().map(|(name, scale)| Some((name.clone(), divide(scale)?)));
        Some(Self { terms: terms.collect::<Option<_>>()?, offset: divide(&self.offset)? })
    }
}

/// A position along each axis, and the values there that the schedule computes itself: reductions
/// and products. It must lie within the axes, because loads are not checked.
#[derive(Clone, Debug)]
pub(crate) struct Point {
    pub coordinates: Vec<Linear>,
    pub(super) given: Vec<(Value, String)>,
}

impl Point {
    /// The start of every axis.
    pub fn origin(kernel: &Kernel) -> Self {
        Self { coordinates: vec![Linear::ZERO; kernel.axes.len()], given: Vec::new() }
    }

    /// This point and the `count - 1` after it along `axis`.
    pub fn lanes(&self, axis: Option<Axis>, count: u32) -> Vec<Self> {
        let lane = |step: u32| {
            let mut point = self.clone();
            if let Some(Axis(axis)) = axis {
                point.coordinates[axis].offset = &self.coordinates[axis].offset + i64::from(step);
            }
            point
        };
        (0..count).map(lane).collect()
    }

    pub(super) fn find(&self, value: Value) -> Option<&String> {
        self.given.iter().rev().find(|(given, _)| *given == value).map(|(_, name)| name)
    }
}

impl Shader<'_> {
    /// `point` moved to the row-major position `flat` over `axes`. That counts runs of `lanes` along
    /// the innermost of them, whose size must be a multiple of `lanes`.
    pub fn locate(&mut self, point: &Point, axes: AxisSet, flat: &str, lanes: u32) -> Point {
        let mut point = point.clone();
        let mut scale = i64::from(lanes);
        let counts: Vec<_> = (axes.iter().rev())
            .map(|axis| self.kernel().axes[axis.0].size.floor_div(std::mem::replace(&mut scale, 1)))
            .collect();
        scale = lanes.into();
        for (axis, digit) in axes.iter().rev().zip(self.digits(flat, &counts)) {
            point.coordinates[axis.0] = Linear::scaled(digit, std::mem::replace(&mut scale, 1));
        }
        point
    }

    /// The digits of `flat` in the mixed radix `counts`, least significant first.
    pub fn digits(&mut self, flat: &str, counts: &[Dim]) -> Vec<String> {
        let Some((_, inner)) = counts.split_last() else { return Vec::new() };
        let is_bound = flat.strip_prefix('v').is_some_and(|rest| rest.parse::<u32>().is_ok());
        let mut rest = if is_bound { flat.to_owned() } else { self.snapshot(flat) };
        let mut digits = Vec::with_capacity(counts.len());
        for count in inner {
            let count = self.divisor(count);
            let quotient = self.bind(format!("{rest} / {count}"));
            digits.push(self.bind(format!("{rest} - {quotient} * {count}")));
            rest = quotient;
        }
        digits.push(rest);
        digits
    }

    /// Makes the present value of `expression` that of `value` at `point`.
    pub fn give(&mut self, point: &mut Point, value: Value, expression: &str) {
        point.given.push((value, self.snapshot(expression)));
    }

    /// `linear` as a `u32`.
    pub fn sum(&mut self, linear: &Linear) -> String {
        let (varying, number) = linear.clone().split();
        let mut parts = Vec::with_capacity(varying.terms.len() + 1);
        for (name, scale) in &varying.terms {
            let is_one = *scale == Dim::ONE;
            parts.push(if is_one { name.clone() } else { format!("{name} * {}", self.dim(scale)) });
        }
        if varying.offset != Dim::ZERO {
            parts.push(self.dim(&varying.offset));
        }
        let varying = match &parts[..] {
            [] => return self.dim(&number.into()),
            [name] if !name.contains(' ') => name.clone(),
            _ => self.bind(parts.join(" + ")),
        };
        match number {
            0 => varying,
            ..0 => self.bind(format!("{varying} - {}u", number.unsigned_abs() as u32)),
            _ => self.bind(format!("{varying} + {}u", number as u32)),
        }
    }

    /// `index` at `point`, as a `u32`. It must read no value.
    pub fn index(&mut self, index: &Index, point: &Point) -> String {
        let linear = self.linear(index, point, &[]);
        self.sum(&linear)
    }

    /// `index` at `point`. `known` gives the values that it reads.
    pub(super) fn linear(&mut self, index: &Index, point: &Point, known: &[String]) -> Linear {
        let mut linear = Linear { terms: Vec::new(), offset: index.offset().clone() };
        for (term, coefficient) in index.terms() {
            let expression = match term {
                Term::Axis(axis) => {
                    linear.add(&point.coordinates[axis.0], coefficient);
                    continue;
                }
                Term::Value(value, _) => format!("u32({})", known[value.index()]),
                Term::Div(inner, divisor) | Term::Mod(inner, divisor) => {
                    let inner = self.linear(inner, point, known);
                    let (coarse, within) = coarsen(inner, divisor);
                    let is_quotient = matches!(term, Term::Div(..));
                    let step = coarse.step;
                    // The lanes of an exact division stay neighbours.
                    if coarse.limit == Dim::ONE {
                        match is_quotient {
                            true => linear.add(&coarse.index, coefficient),
                            false => linear.offset = &linear.offset + coefficient * within,
                        }
                        continue;
                    }
                    let (dividend, divisor) =
                        (self.sum(&coarse.index), self.divisor(&coarse.limit));
                    if !is_quotient {
                        let remainder = self.bind(format!("{dividend} % {divisor}"));
                        linear.terms.push((remainder, coefficient * step));
                        linear.offset = &linear.offset + coefficient * within;
                        continue;
                    }
                    format!("{dividend} / {divisor}")
                }
            };
            linear.terms.push((self.bind(expression), coefficient.clone()));
        }
        linear
    }

    /// Whether all of `bounds` hold at `point`, if there are any.
    pub(super) fn holds(
        &mut self,
        bounds: &[Bound],
        point: &Point,
        known: &[String],
    ) -> Option<String> {
        let mut tests = Vec::with_capacity(bounds.len());
        for bound in bounds {
            let (coarse, _) = coarsen(self.linear(&bound.index, point, known), &bound.limit);
            tests.push(format!("({} < {})", self.sum(&coarse.index), self.dim(&coarse.limit)));
        }
        (!tests.is_empty()).then(|| self.bind(tests.join(" & ")))
    }

    /// A literal 0 would not compile, and nothing reads a quotient by 0.
    fn divisor(&mut self, divisor: &Dim) -> String {
        self.dim(if *divisor == Dim::ZERO { &Dim::ONE } else { divisor })
    }
}

/// An index and a limit or divisor, both counted in steps.
struct Coarse {
    index: Linear,
    limit: Dim,
    step: i64,
}

/// Counts in the largest step of up to 16 that divides `limit` and the varying part of `index`, so
/// that neighbouring lanes share one comparison or division. Also gives what that leaves of `index`.
fn coarsen(index: Linear, limit: &Dim) -> (Coarse, i64) {
    let (varying, number) = index.split();
    let in_steps = |step: i64| {
        let (mut index, limit) = (varying.exact_div(step)?, limit.exact_div(&step.into())?);
        index.offset = index.offset + number.div_euclid(step);
        Some((Coarse { index, limit, step }, number.rem_euclid(step)))
    };
    [16, 8, 4, 2, 1].into_iter().find_map(in_steps).expect("1 divides everything")
}
