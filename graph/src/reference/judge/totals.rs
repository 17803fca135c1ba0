//! The ranges of sums and products whose terms may be taken in any order.

use super::elementwise::{binary, corners, narrow_rounding};
use super::estimate::{Carrier, Estimate};
use crate::reference::scalar;
use crate::{BinaryOp, DType, ReduceOp, Scalar};

/// Up to this many terms, a sum is allowed its worst case: every rounding in one direction.
const WORST_CASE_TERMS: f64 = 64.0;

/// Long sums are blocked, so their error stops growing at this many roundings.
const MOST_ROUNDINGS: f64 = 512.0;

/// The roundings that a sum of products may spend on its products and on scales folded into them.
const PRODUCT_ROUNDINGS: f64 = 8.0;

/// The running result of a reduction, scan or matmul.
#[derive(Clone)]
pub(super) enum Total {
    Sum(Sum),
    Product(Product),
    /// One whose order does not matter.
    Fold(BinaryOp, DType, Estimate),
}

impl Total {
    pub(super) fn new(op: ReduceOp, dtype: DType) -> Self {
        let identity = Estimate::exact(op.identity(dtype));
        match op {
            ReduceOp::Sum if dtype.is_float() => Self::Sum(Sum::new(dtype)),
            ReduceOp::Product if dtype.is_float() => {
                Self::Product(Product { dtype, range: identity, count: 0.0, rise: 1.0, fall: 1.0 })
            }
            _ => Self::Fold(op.binary(), dtype, identity),
        }
    }

    /// One that may add its terms one by one however many they are, as a scatter does.
    pub(super) fn unblocked(op: ReduceOp, dtype: DType) -> Self {
        match Self::new(op, dtype) {
            Self::Sum(sum) => Self::Sum(Sum { is_blocked: false, ..sum }),
            other => other,
        }
    }

    pub(super) fn add(&mut self, term: Estimate) {
        match self {
            Self::Sum(sum) => sum.add(term),
            Self::Product(product) => product.multiply(term),
            Self::Fold(op, dtype, total) => *total = binary(*op, *dtype, *total, term),
        }
    }

    /// Adds `a * b` to a sum.
    #[inline]
    pub(super) fn add_product(&mut self, dtype: DType, a: Estimate, b: Estimate) {
        match self {
            Self::Sum(sum) => sum.add_product(a, b),
            _ => self.add(binary(BinaryOp::Mul, dtype, a, b)),
        }
    }

    /// Adds the product of two elements in memory to a sum. The inner loop of judging a matmul.
    #[inline]
    pub(super) fn add_stored_product(&mut self, dtype: DType, a: Scalar, b: Scalar) {
        if let (Self::Sum(sum), Scalar::Float(a), Scalar::Float(b)) = (&mut *self, a, b) {
            let (product, least) = (a * b, sum.carrier.least_normal);
            let may_flush = |x: f64| x != 0.0 && x.abs() < least;
            if !may_flush(a) && !may_flush(b) && product.is_finite() {
                sum.has_products = true;
                sum.value += product;
                return sum.add_finite(product, product);
            }
        }
        self.add_product(dtype, Estimate::stored(dtype, a), Estimate::stored(dtype, b));
    }

    /// Allows for the scales of a sum's terms being applied to the whole of it.
    pub(super) fn regroup_scales(&mut self) {
        if let Self::Sum(sum) = self {
            sum.has_products = true;
        }
    }

    /// Allows for a sum's products having had their factors rounded to `dtype`.
    pub(super) fn round_factors(&mut self, dtype: DType) {
        if let (Self::Sum(sum), Some(error)) = (self, narrow_rounding(dtype)) {
            sum.term_error = (1.0 + error).powi(2) - 1.0;
        }
    }

    pub(super) fn result(&self) -> Estimate {
        match self {
            Self::Sum(sum) => sum.result(),
            Self::Product(product) => product.result(),
            Self::Fold(.., total) => *total,
        }
    }
}

/// Whether some term may have a special value, and whether one certainly does.
#[derive(Clone, Copy, Default)]
struct Special {
    may: bool,
    must: bool,
}

impl Special {
    fn note(&mut self, may: bool, must: bool) {
        *self = Self { may: self.may || may, must: self.must || must };
    }
}

/// A sum of floats. Beyond [`WORST_CASE_TERMS`], rounding errors are taken to add up as a random
/// walk does, except those of equal terms in a row. The worst case would hide a dropped term.
#[derive(Clone)]
pub(super) struct Sum {
    dtype: DType,
    carrier: Carrier,
    value: f64,
    /// The sums of the terms' finite ends.
    low: f64,
    high: f64,
    /// What rounding has taken from `low` and `high`, which only a sum of `f64`s can notice.
    lost: [f64; 2],
    /// The greatest and least finite sums of any of the terms.
    gains: f64,
    losses: f64,
    nonzero_terms: f64,
    repeats: f64,
    previous: f64,
    is_blocked: bool,
    /// How far each term may be off, relative to its size.
    term_error: f64,
    has_products: bool,
    has_fractions: bool,
    nan: Special,
    above: Special,
    below: Special,
}

impl Sum {
    fn new(dtype: DType) -> Self {
        Self {
            dtype,
            carrier: Carrier::of(dtype),
            value: 0.0,
            low: 0.0,
            high: 0.0,
            lost: [0.0; 2],
            gains: 0.0,
            losses: 0.0,
            nonzero_terms: 0.0,
            repeats: 0.0,
            previous: 0.0,
            is_blocked: true,
            term_error: 0.0,
            has_products: false,
            has_fractions: false,
            nan: Special::default(),
            above: Special::default(),
            below: Special::default(),
        }
    }

    fn add(&mut self, term: Estimate) {
        let Estimate { low, high, may_be_nan, .. } = term;
        self.value += term.value.to_f64();
        self.has_fractions |= low != high || low != (low as i64) as f64;
        self.nan.note(may_be_nan, !term.has_numbers());
        if term.has_numbers() {
            self.above.note(high == f64::INFINITY, low == f64::INFINITY);
            self.below.note(low == f64::NEG_INFINITY, high == f64::NEG_INFINITY);
            let finite = |end: f64| if end.is_finite() { end } else { 0.0 };
            self.add_finite(finite(low), finite(high));
        }
    }

    fn add_product(&mut self, a: Estimate, b: Estimate) {
        self.has_products = true;
        let value = Scalar::Float(a.value.to_f64() * b.value.to_f64());
        self.add(corners(BinaryOp::Mul, value, [a, b], &[0.0]));
    }

    #[inline]
    fn add_finite(&mut self, low: f64, high: f64) {
        if self.dtype == DType::F64 {
            self.lost[0] += rounding_of_sum(self.low, low);
            self.lost[1] += rounding_of_sum(self.high, high);
        }
        self.low += low;
        self.high += high;
        self.gains += high.max(0.0);
        self.losses += low.min(0.0);
        let is_nonzero = low != 0.0 || high != 0.0;
        self.nonzero_terms += f64::from(is_nonzero);
        self.repeats += f64::from(is_nonzero && high == self.previous);
        self.previous = high;
    }

    /// How far rounding may move the sum.
    fn error(&self) -> f64 {
        let (terms, size) = (self.nonzero_terms, self.gains - self.losses);
        let is_count = !self.has_fractions && size * self.carrier.epsilon <= 2.0;
        if terms == 0.0 || (!self.has_products && (is_count || terms == 1.0)) {
            return 0.0;
        }
        let likely = WORST_CASE_TERMS + 2.0 * terms.sqrt() + self.repeats;
        let extra = if self.has_products { PRODUCT_ROUNDINGS } else { 0.0 };
        let most = if self.is_blocked { likely.min(MOST_ROUNDINGS) } else { terms };
        let roundings = terms.min(most) + extra;
        // In `f64` the reference's own sum errs as much as a kernel's.
        let unit = self.carrier.epsilon / 2.0 + f64::EPSILON;
        let coarse = self.term_error * (likely / terms).min(1.0);
        (roundings * unit + coarse) * size + 2.0 * terms * self.carrier.least_normal
    }

    fn result(&self) -> Estimate {
        let value = Scalar::Float(self.value).cast(self.dtype);
        if self.nan.must || (self.above.must && self.below.must) {
            return Estimate::exact(value);
        }
        let error = self.error();
        if !error.is_finite() {
            return Estimate::anything(self.dtype, value);
        }
        let may_rise = self.above.may || self.gains + error > self.carrier.greatest;
        let may_fall = self.below.may || self.losses - error < -self.carrier.greatest;
        let (low, high) = match (self.above.must, self.below.must) {
            (true, _) => (f64::INFINITY, f64::INFINITY),
            (_, true) => (f64::NEG_INFINITY, f64::NEG_INFINITY),
            _ => (
                if may_fall { f64::NEG_INFINITY } else { self.low + self.lost[0].min(0.0) - error },
                if may_rise { f64::INFINITY } else { self.high + self.lost[1].max(0.0) + error },
            ),
        };
        // Terms of one sign cannot add up to the other.
        let low = if self.losses == 0.0 && !may_fall { low.max(0.0) } else { low };
        let high = if self.gains == 0.0 && !may_rise { high.min(0.0) } else { high };
        let may_be_nan = self.nan.may || (may_rise && may_fall);
        let range = Estimate { value, low, high, may_be_nan };
        let rounded = range.rounded(self.dtype);
        // A sum of one term is that term, which may be a product that a later addition fuses with.
        if self.nonzero_terms <= 1.0 { rounded.or(range) } else { rounded }
    }
}

/// The exact sum less the rounded one.
fn rounding_of_sum(a: f64, b: f64) -> f64 {
    let (larger, smaller) = if a.abs() < b.abs() { (b, a) } else { (a, b) };
    (larger - (a + b)) + smaller
}

/// A product of floats.
#[derive(Clone)]
pub(super) struct Product {
    dtype: DType,
    /// Its range before rounding.
    range: Estimate,
    count: f64,
    /// The greatest finite and least nonzero sizes that a product of any of the terms can have.
    rise: f64,
    fall: f64,
}

impl Product {
    fn multiply(&mut self, term: Estimate) {
        let value = scalar::binary(BinaryOp::Mul, self.dtype, self.range.value, term.value);
        self.range = corners(BinaryOp::Mul, value, [self.range, term], &[0.0]);
        self.count += 1.0;
        let sizes = [term.low, term.high].map(f64::abs);
        let ordinary = || sizes.into_iter().filter(|size| size.is_finite() && *size > 0.0);
        self.rise *= ordinary().fold(1.0, f64::max);
        self.fall *= ordinary().fold(1.0, f64::min);
    }

    fn result(&self) -> Estimate {
        let (carrier, value) = (Carrier::of(self.dtype), self.range.value.cast(self.dtype));
        let range = Estimate { value, ..self.range }.widened(self.count * carrier.epsilon, 0.0);
        let may_vanish = self.fall < 2.0 * carrier.least_normal;
        if self.rise > carrier.greatest / 2.0 || (may_vanish && range.magnitude().is_infinite()) {
            Estimate::anything(self.dtype, value)
        } else if may_vanish && range.has_numbers() {
            // A subnormal partial product keeps few of its bits, or none.
            range.widened(1.0, 0.0).with(0.0).rounded(self.dtype)
        } else {
            range.rounded(self.dtype)
        }
    }
}
