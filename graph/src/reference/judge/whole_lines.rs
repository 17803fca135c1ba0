//! Sorts and Fourier transforms. Each element needs a whole line, so the whole result is remembered.

use super::demand::{Attempt, ELEMENT_WORK, Halt, if_certain};
use super::estimate::{Carrier, Estimate};
use super::primitives::{Primitive, PrimitiveId};
use crate::reference::{fourier, order};
use crate::{DType, Scalar};

/// How far each part of a transform may be off, in units in the last place of the sum of the sizes
/// of its line.
const TRANSFORM_ULPS: f64 = 64.0;

/// The work of one product of complex numbers in the reference's transform.
const PRODUCT_WORK: u64 = 8;

/// The work of sorting, for each element.
const SORTING_WORK: u64 = 8 * ELEMENT_WORK;

impl Attempt<'_> {
    pub(super) fn order(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        let primitive = &self.primitives[id];
        let count = primitive.shape[primitive.shape.len() - 1];
        let line = position / count;
        if !self.memo.sorted.contains_key(&(id, line)) {
            let sorted = self.sorted_line(primitive.args[0], line, count)?;
            self.memo.sorted.insert((id, line), sorted);
        }
        let (at, is_certain) = self.memo.sorted[&(id, line)][position % count];
        Ok(if_certain(primitive, Estimate::exact(Scalar::Int(at as i64)), is_certain))
    }

    /// The positions of the `count` least elements in a line of `x`. Each is certain if no elements
    /// could change places across either side of it.
    fn sorted_line(
        &mut self,
        x: PrimitiveId,
        line: usize,
        count: usize,
    ) -> Result<Vec<(usize, bool)>, Halt> {
        let Primitive { dtype, ref shape, .. } = self.primitives[x];
        let length = shape[shape.len() - 1];
        self.afford(length, SORTING_WORK)?;
        let elements = self.stretch(x, line * length, length)?;
        self.spend(length, SORTING_WORK)?;
        let sorted = order::positions(dtype, length, |at| elements[at].value);
        let is_firm = firm_gaps(dtype, &Vec::from_iter(sorted.iter().map(|&at| elements[at])));
        Ok((0..count).map(|nth| (sorted[nth], is_firm[nth] && is_firm[nth + 1])).collect())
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
