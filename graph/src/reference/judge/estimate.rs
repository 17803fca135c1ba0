//! A reference value together with every other value that a correct kernel may give.

use std::fmt;

use smallvec::SmallVec;

use crate::{DType, Scalar};

/// Up to here every integer is an `f64`.
const EXACT_INTEGERS: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// An element's reference value, and the range that the allowed freedoms give it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// What the reference interpreter gives.
    pub value: Scalar,
    /// The least number allowed. It is above `high` if only NaN is allowed.
    pub low: f64,
    /// The greatest number allowed.
    pub high: f64,
    /// Whether NaN is allowed.
    pub may_be_nan: bool,
}

/// The format in which arithmetic on a float dtype is done.
#[derive(Clone, Copy)]
pub(super) struct Carrier {
    pub(super) dtype: DType,
    /// The gap above 1, which is at least a unit in the last place of any number, relative to it.
    pub(super) epsilon: f64,
    pub(super) least_normal: f64,
    pub(super) greatest: f64,
}

impl Carrier {
    pub(super) fn of(dtype: DType) -> Self {
        let (dtype, [epsilon, least_normal, greatest]) = match dtype {
            DType::F64 => (dtype, [f64::EPSILON, f64::MIN_POSITIVE, f64::MAX]),
            _ => (DType::F32, [f32::EPSILON, f32::MIN_POSITIVE, f32::MAX].map(f64::from)),
        };
        Self { dtype, epsilon, least_normal, greatest }
    }
}

pub(super) fn nearest(dtype: DType, number: f64) -> f64 {
    Scalar::Float(number).cast(dtype).to_f64()
}

impl Estimate {
    /// Allows nothing yet, not even `value`.
    pub(super) fn empty(value: Scalar) -> Self {
        Self { value, low: f64::INFINITY, high: f64::NEG_INFINITY, may_be_nan: false }
    }

    pub(super) fn exact(value: Scalar) -> Self {
        Self::empty(value).with(value.to_f64())
    }

    /// An element in memory, which a device may read as 0 if it is subnormal.
    pub(super) fn stored(dtype: DType, value: Scalar) -> Self {
        Self::exact(value).flushed(dtype)
    }

    /// Allows every value of `dtype`. The range of a `u64` is that of its bits, as an `i64`.
    pub(super) fn anything(dtype: DType, value: Scalar) -> Self {
        let dtype = if dtype == DType::U64 { DType::I64 } else { dtype };
        let (low, high) = dtype
            .integer_range()
            .map_or((f64::NEG_INFINITY, f64::INFINITY), |(low, high)| (low as f64, high as f64));
        Self { value, low, high, may_be_nan: dtype.is_float() }
    }

    /// Whether it allows one value only.
    pub fn is_exact(&self) -> bool {
        if self.may_be_nan { !self.has_numbers() } else { self.low == self.high }
    }

    /// Whether a correct kernel may give `got`.
    pub fn allows(&self, got: Scalar) -> bool {
        match got {
            Scalar::Int(_) if self.is_exact() => got == self.value,
            Scalar::Float(got) if got.is_nan() => self.may_be_nan,
            _ => self.spans(got.to_f64()),
        }
    }

    pub(super) fn has_numbers(&self) -> bool {
        self.low <= self.high
    }

    pub(super) fn spans(&self, number: f64) -> bool {
        self.low <= number && number <= self.high
    }

    /// The greatest absolute value allowed, or 0 if only NaN is.
    pub(super) fn magnitude(&self) -> f64 {
        self.high.max(-self.low).max(0.0)
    }

    /// Also allows `number`, and whatever lies between it and the rest.
    pub(super) fn with(self, number: f64) -> Self {
        let may_be_nan = self.may_be_nan || number.is_nan();
        Self { low: self.low.min(number), high: self.high.max(number), may_be_nan, ..self }
    }

    /// Also allows all that `other` does.
    pub(super) fn or(self, other: Self) -> Self {
        let (low, high) = (self.low.min(other.low), self.high.max(other.high));
        let both = Self { low, high, may_be_nan: self.may_be_nan || other.may_be_nan, ..self };
        let hides_a_difference = both.magnitude() >= EXACT_INTEGERS && self.value != other.value;
        match self.value {
            Scalar::Int(_) if hides_a_difference => both.with(low.next_down()),
            _ => both,
        }
    }

    /// The values at which a function takes its extremes over this range, if it is monotonic
    /// between its `turns`. A turn at 0 is tried with both signs.
    pub(super) fn probes(&self, turns: &[f64]) -> SmallVec<[f64; 6]> {
        let mut probes = SmallVec::new();
        if self.has_numbers() {
            probes.push(self.low);
            probes.extend((self.low < self.high).then_some(self.high));
        }
        for &turn in turns.iter().filter(|&&turn| self.spans(turn)) {
            probes.push(turn);
            probes.extend((turn == 0.0).then_some(-0.0));
        }
        probes.extend(self.may_be_nan.then_some(f64::NAN));
        probes
    }

    /// With each finite end moved outwards by `relative` times its size, and by `absolute`.
    pub(super) fn widened(self, relative: f64, absolute: f64) -> Self {
        let margin = |end: f64| if end.is_finite() { end.abs() * relative + absolute } else { 0.0 };
        Self { low: self.low - margin(self.low), high: self.high + margin(self.high), ..self }
    }

    /// With both ends put through a `function` that never falls.
    pub(super) fn mapped(self, function: impl Fn(f64) -> f64) -> Self {
        if !self.has_numbers() {
            return self;
        }
        Self { low: function(self.low), high: function(self.high), ..self }
    }

    /// The range of an arithmetic result of the float `dtype`, from its range before rounding. A
    /// 16-bit result may be rounded or stay in `f32`.
    pub(super) fn rounded(self, dtype: DType) -> Self {
        let carried = self.mapped(|end| nearest(Carrier::of(dtype).dtype, end));
        let narrowed = carried.mapped(|end| nearest(dtype, end));
        carried.or(narrowed).with(self.value.to_f64()).flushed(dtype)
    }

    /// The range of a result that is certain to be rounded to the float `dtype`.
    pub(super) fn narrowed(self, dtype: DType) -> Self {
        let carried = self.mapped(|end| nearest(Carrier::of(dtype).dtype, end));
        carried.mapped(|end| nearest(dtype, end)).flushed(dtype)
    }

    /// Whether it is a range with 0 in it, as that of a subnormal number is.
    pub(super) fn may_be_tiny(&self) -> bool {
        self.low < self.high && self.spans(0.0)
    }

    /// Also allows 0 if it allows a subnormal number.
    pub(super) fn flushed(self, dtype: DType) -> Self {
        let least = Carrier::of(dtype).least_normal;
        if self.low < least && self.high > -least { self.with(0.0) } else { self }
    }

    /// The range of an integer result, from its range before wrapping.
    pub(super) fn wrapped(self, dtype: DType) -> Self {
        let whole = Self::anything(dtype, self.value);
        let fits = whole.spans(self.low) && whole.spans(self.high);
        if fits && self.magnitude() < EXACT_INTEGERS { self } else { whole }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_exact() {
            return write!(f, "exactly {}", self.value);
        }
        let [low, high] = [self.low, self.high].map(Scalar::Float);
        let or_nan = if self.may_be_nan { ", or NaN" } else { "" };
        write!(f, "{} (from {low} to {high}{or_nan})", self.value)
    }
}
