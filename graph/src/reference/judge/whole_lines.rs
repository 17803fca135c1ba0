//! Sorts and Fourier transforms. Each element needs a whole line, so the whole result is remembered.

use super::demand::{Attempt, ELEMENT_WORK, Halt, if_certain};
use super::estimate::{Carrier, Estimate};
use super::primitives::PrimitiveId;
use crate::reference::{fourier, order};
use crate::{DType, Scalar};

/// How far each part of a transform may be off, in units in the last place of the sum of the sizes
/// of its line.
const TRANSFORM_ULPS: f64 = 64.0;

/// The work of one product of complex numbers in the reference's transform.
const PRODUCT_WORK: u64 = 8;

impl Attempt<'_> {
    /// A position is certain if no elements could change places across either side of it.
    pub(super) fn order(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        let primitive = &self.primitives[id];
        let (x, last) = (&self.primitives[primitive.args[0]], primitive.shape.len() - 1);
        let (length, count) = (x.shape[last], primitive.shape[last]);
        let line = position / count;
        let elements =
            self.need_all(primitive.args[0], length, line * length..(line + 1) * length)?;
        self.spend(length, 8 * ELEMENT_WORK)?;
        let sorted = order::positions(x.dtype, length, |at| elements[at].value);
        let is_firm = firm_gaps(x.dtype, &Vec::from_iter(sorted.iter().map(|&at| elements[at])));
        for (nth, &at) in sorted[..count].iter().enumerate() {
            let at = Estimate::exact(Scalar::Int(at as i64));
            let is_certain = is_firm[nth] && is_firm[nth + 1];
            self.remember(id, line * count + nth, if_certain(primitive, at, is_certain));
        }
        self.need(id, position)
    }

    pub(super) fn transform(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        let primitive = &self.primitives[id];
        let (dtype, length) = (primitive.dtype, primitive.shape[primitive.shape.len() - 2]);
        let first = position - position % (2 * length);
        let parts = self.need_all(primitive.args[0], 2 * length, first..first + 2 * length)?;
        self.spend(length, PRODUCT_WORK * fourier::products_for_each(length) as u64)?;
        let (carrier, size) =
            (Carrier::of(dtype), parts.iter().map(Estimate::magnitude).sum::<f64>());
        let doubt: f64 = parts.iter().map(|part| part.high - part.low).sum();
        let underflow = length as f64 * carrier.least_normal / carrier.epsilon;
        let margin = doubt + TRANSFORM_ULPS * carrier.epsilon * (size + underflow);
        // A transform by way of a convolution has sums that are so much larger than its results.
        let is_finite = size * (16 * length) as f64 <= carrier.greatest
            && !parts.iter().any(|part| part.may_be_nan);
        let values = Vec::from_iter(parts.iter().map(|part| part.value.to_f64()));
        for (at, value) in (first..).zip(fourier::transform(&values)) {
            let range = Estimate::exact(Scalar::Float(value).cast(dtype)).widened(0.0, margin);
            self.remember(id, at, if_certain(primitive, range.rounded(dtype), is_finite));
        }
        self.need(id, position)
    }
}

/// For each gap in `sorted`, from before the first to after the last: whether no element can cross
/// it. Two exact ones never change places.
fn firm_gaps(dtype: DType, sorted: &[Estimate]) -> Vec<bool> {
    if dtype == DType::U64 {
        return vec![sorted.iter().all(Estimate::is_exact); sorted.len() + 1];
    }
    // How far the elements on one side reach towards the other: all of them, and the inexact ones.
    let reaches = |side: &mut dyn Iterator<Item = (&Estimate, f64)>| {
        let mut reaches = vec![[None; 2]];
        for (element, end) in side {
            let further = |reach: Option<f64>| Some(reach.map_or(end, |reach| reach.max(end)));
            let [all, inexact] = reaches[reaches.len() - 1];
            reaches
                .push([further(all), if element.is_exact() { inexact } else { further(inexact) }]);
        }
        reaches
    };
    let high = |x: &Estimate| if x.may_be_nan { f64::INFINITY } else { x.high };
    let rising = reaches(&mut sorted.iter().map(|x| (x, high(x))));
    let falling = reaches(&mut sorted.iter().rev().map(|x| (x, -x.low)));
    let is_apart = |up: Option<f64>, down: Option<f64>| up.zip(down).is_none_or(|(a, b)| a < -b);
    let sides = rising.into_iter().zip(falling.into_iter().rev());
    sides.map(|(up, down)| is_apart(up[0], down[1]) && is_apart(up[1], down[0])).collect()
}
