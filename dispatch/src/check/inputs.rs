//! Made-up inputs, for trying a kernel before its real inputs are known.

use std::ops::RangeInclusive;

use fastrand::Rng;
use pleach_fusion::flow::Signature;
use pleach_graph::{DType, Dag, Element, OpClass, Scalar, Sizes, Table, Tensor, with_element};
use pleach_platform::in_parallel;

use super::pages::Pages;
use crate::{Interrupt, PlanningError, UserKernel};

/// The elements that one generator fills. The result does not depend on the number of threads.
const CHUNK: usize = 1 << 18;

/// NaNs come with both signs: x86 makes negative ones, which an order by bits puts first.
const SPECIAL: [f64; 6] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, -f64::NAN];

/// A kind of made-up values. An input with a declared domain keeps to it in all of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Values {
    /// Up to 1 in size, which keeps long chains of ops telling.
    Unit,
    Signed,
    /// For roots, logarithms and masks.
    Positive,
    /// For probabilities and computed indices.
    Small,
    /// Enough to overflow an exponential, and to fill a narrow integer.
    Large,
    /// A few NaNs, infinities and zeros among signed values; or the ends of a domain.
    Special,
    /// One infinity, in this input alone. Among other special values, a product would hide its effect.
    Infinite(usize),
    /// Mostly minus infinity, so that whole rows are.
    Masked,
    /// Near one another and far above 0, where a difference of sums cancels.
    High,
    /// The same far below 0, where an exponential underflows.
    Low,
    Huge,
    Tiny,
    /// A few whole numbers and halves, which make ties in rounding and among maxima.
    Halves,
    /// The scalars that the kernel compares with, and their negatives, among signed values.
    Constants,
    /// Indices that count from the end.
    FromEnd,
}

impl Values {
    /// The kinds that break kernels which are right on plain values.
    pub(super) fn breaking(signature: &Signature) -> impl Iterator<Item = Self> {
        use Values::*;
        let has_indices = signature.body().index_uses().any(|own| own.length.is_none());
        let kinds = [Large, Special, Masked, High, Low, Huge, Tiny, Halves, Constants];
        let body = signature.body();
        let has_product = body.nodes().any(|(_, node)| node.op.class() == OpClass::Contraction);
        let floats = signature.input_types().enumerate().filter(|(_, ty)| ty.dtype.is_float());
        let lone = floats.filter(move |_| has_product).map(|(input, _)| Infinite(input));
        kinds.into_iter().chain(has_indices.then_some(FromEnd)).chain(lone)
    }

    pub(super) fn is_plain(self) -> bool {
        self.remark().is_empty()
    }

    /// What an error says of them, after the shapes.
    pub(super) fn remark(self) -> String {
        let what = match self {
            Self::Unit | Self::Signed | Self::Positive | Self::Small => return String::new(),
            Self::Halves => return ", with whole numbers, halves and ties".into(),
            Self::Constants => return ", with values equal to its constants".into(),
            Self::Infinite(input) => &format!("one infinity in hole {input}"),
            Self::Large | Self::Huge => "large values",
            Self::Special => "NaNs, infinities and zeros",
            Self::Masked => "rows of minus infinity",
            Self::High => "values near 1000",
            Self::Low => "values near -200",
            Self::Tiny => "tiny values",
            Self::FromEnd => "negative indices",
        };
        format!(", with {what} (a domain can rule them out)")
    }

    /// `u` is from -1 to 1. 16-bit floats have less range.
    fn float(self, u: f64, is_half: bool, constants: &[f64]) -> f64 {
        match self {
            Self::Unit => u,
            Self::Positive => 1.0 + u / 2.0,
            Self::Small => 0.255 + 0.245 * u,
            Self::Large => 120.0 * u,
            Self::High => 1000.0 + u,
            Self::Low => u - 200.0,
            Self::Huge => u * if is_half { 1e3 } else { 1e7 },
            Self::Tiny => u * if is_half { 1e-2 } else { 1e-6 },
            Self::Halves => (8.0 * u).round() / 2.0,
            Self::Constants => {
                let turn = (u.abs() * 2.0 * constants.len() as f64) as usize;
                constants.get(turn).map_or(3.0 * u, |constant| constant * u.signum())
            }
            Self::Masked if u < 0.8 => f64::NEG_INFINITY,
            Self::Signed | Self::Special | Self::Infinite(_) | Self::Masked | Self::FromEnd => {
                3.0 * u
            }
        }
    }

    fn integers(self, dtype: DType, index_limit: Option<i64>) -> RangeInclusive<i64> {
        let (least, most) = match (self, index_limit) {
            (Self::Positive, _) => (0, 1),
            (Self::Small, _) => (0, 0),
            (Self::FromEnd, Some(limit)) if dtype.integer_range().is_some_and(|own| own.0 < 0) => {
                (-limit, (limit - 1).max(0))
            }
            (_, Some(limit)) => (0, (limit - 1).max(0)),
            (Self::Large, None) => dtype.integer_range().unwrap_or_default(),
            _ => (-9, 9),
        };
        least..=most
    }
}

/// Makes the inputs of one signature.
#[derive(Clone, Copy)]
pub(crate) struct InputMaker<'a> {
    pub(crate) signature: &'a Signature,
    /// For each input, its real value if that is to be used.
    pub(crate) known: &'a [Option<Tensor>],
    /// The kernel whose declared domains hold.
    pub(crate) adopted: Option<&'a UserKernel>,
    pub(crate) threads: usize,
    pub(crate) interrupt: Interrupt<'a>,
}

impl InputMaker<'_> {
    /// The same for the same arguments.
    pub(crate) fn make(&self, sizes: &Sizes, values: Values) -> Result<Vec<Tensor>, PlanningError> {
        let body = self.signature.body();
        let limits = index_limits(body, sizes);
        let domains = self.adopted.map(|own| own.domains(self.signature)).unwrap_or_default();
        let known_scalars =
            self.known.iter().flatten().filter(|own| own.len() == 1).map(|own| own.get(0));
        let scalars = body.nodes().filter_map(|(_, node)| node.as_scalar()).chain(known_scalars);
        let constants: Vec<f64> =
            scalars.map(Scalar::to_f64).filter(|own| own.is_finite()).collect();
        let input = |(position, (&id, known)): (usize, (_, &Option<Tensor>))| {
            let pleach_graph::Node { ty, .. } = &body[id];
            let shape = sizes.shape(&ty.shape)?;
            if let Some(tensor) = known {
                return Ok(tensor.reshape(&shape)?);
            }
            let domain = domains.iter().find(|(input, _)| *input == position).map(|own| own.1);
            let integers = values.integers(ty.dtype, limits[id]);
            let (is_float, is_half) = (ty.dtype.is_float(), ty.dtype.is_half());
            let next = |random: &mut Rng| {
                let u = 2.0 * f64::from(random.f32()) - 1.0;
                let value = match ty.dtype {
                    DType::Bool => Scalar::Int(random.bool().into()),
                    // A scale that keeps ties.
                    _ if is_float && values == Values::Halves && shape.is_empty() => {
                        Scalar::Float(2.0)
                    }
                    _ if is_float => Scalar::Float(values.float(u, is_half, &constants)),
                    _ => Scalar::Int(random.i64(integers.clone())),
                };
                let Some([least, most]) = domain else { return value };
                let is_inside = (least..=most).contains(&value.to_f64());
                // Plain values fill the whole domain.
                if is_inside && !matches!(values, Values::Unit | Values::Signed) {
                    return value;
                }
                let inside = least + (most - least) * random.f64();
                match is_float {
                    true if values == Values::Halves => {
                        Scalar::Float(inside.round().clamp(least, most))
                    }
                    true => Scalar::Float(inside),
                    false => Scalar::Int(inside.round().min(most.floor()).max(least.ceil()) as i64),
                }
            };
            let special = match &domain {
                None if values == Values::Infinite(position) => &[f64::INFINITY],
                _ if values != Values::Special || !is_float => &[][..],
                Some(ends) => ends,
                None => &SPECIAL[..],
            };
            with_element!(ty.dtype, T => {
                let mut pages = Pages::new::<T>(shape.iter().product(), position)?;
                let elements = pages.elements::<T>();
                self.draw(elements, position, &next)?;
                sprinkle(elements, special, position);
                Ok(pages.into_tensor::<T>(&shape)?)
            })
        };
        body.inputs().values().zip(self.known).enumerate().map(input).collect()
    }

    fn draw<T: Element>(
        &self,
        elements: &mut [T],
        seed: usize,
        next: &(impl Fn(&mut Rng) -> Scalar + Sync),
    ) -> Result<(), PlanningError> {
        in_parallel(self.threads, elements.chunks_mut(CHUNK).enumerate(), |(number, chunk)| {
            let mut random = Rng::with_seed((seed as u64) << 32 | number as u64);
            if self.interrupt.check_pace().is_ok() {
                chunk.fill_with(|| T::from_scalar(next(&mut random)));
            }
        });
        self.interrupt.check_pace()
    }
}

/// Puts `special` values near the start and at the end. Too few elements to keep most get fewer.
fn sprinkle<T: Element>(elements: &mut [T], special: &[f64], seed: usize) {
    let (length, mut random) = (elements.len(), Rng::with_seed(seed as u64));
    let values = special.iter().cycle().skip(seed).take(special.len().min(length / 3));
    for (turn, &value) in values.enumerate() {
        let position = if turn == seed { length - 1 } else { random.usize(..length.min(4096)) };
        elements[position] = T::from_scalar(Scalar::Float(value));
    }
}

/// For each value that an index is made from, how many positions there are to choose from.
fn index_limits(dag: &Dag, sizes: &Sizes) -> Table<Option<i64>> {
    let mut limits = dag.table(None::<i64>);
    let narrow = |limit: &mut Option<i64>, to| *limit = limit.iter().copied().chain(to).min();
    dag.index_uses()
        .for_each(|own| narrow(&mut limits[own.indices], own.range()[1].evaluate(sizes)));
    for (id, node) in dag.nodes().rev() {
        let limit =
            limits[id].filter(|_| node.op.class() == OpClass::View || !node.ty.dtype.is_float());
        node.args.iter().for_each(|&arg| narrow(&mut limits[arg], limit));
    }
    limits
}
