//! Made-up inputs, for trying a kernel before its real inputs are known.

use std::ops::RangeInclusive;

use pleach_fusion::flow::Signature;
use pleach_graph::{DType, Dag, Element, Op, OpClass, Scalar, Sizes, Table, Tensor, with_element};
use pleach_kernel::DeviceError;

use crate::threads::in_parallel;
use crate::{Interrupt, PlanningError, UserKernel};

/// The elements that one generator fills. The result does not depend on the number of threads.
const CHUNK: usize = 1 << 18;

const SPECIAL: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];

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
}

impl Values {
    /// What an error says of them, after the shapes.
    pub(super) fn remark(self) -> &'static str {
        match self {
            Self::Unit | Self::Signed | Self::Positive | Self::Small => "",
            Self::Large => ", with large values (a domain can rule them out)",
            Self::Special => ", with NaNs, infinities and zeros (a domain can rule them out)",
        }
    }

    fn domain(self, dtype: DType, index_limit: Option<i64>) -> Domain {
        let integers = index_limit.map_or((-9, 9), |limit| (0, (limit - 1).max(0)));
        let whole = dtype.integer_range().filter(|_| index_limit.is_none());
        let (floats, integers) = match self {
            Self::Unit => ((-1.0, 1.0), integers),
            Self::Signed | Self::Special => ((-3.0, 3.0), integers),
            Self::Positive => ((0.5, 1.5), (0, 1)),
            Self::Small => ((0.01, 0.5), (0, 0)),
            Self::Large => ((-120.0, 120.0), whole.unwrap_or(integers)),
        };
        Domain { floats, integers }
    }
}

/// The least and the greatest of the floats, and of the integers, that elements are drawn from.
#[derive(Clone, Copy)]
struct Domain {
    floats: (f32, f32),
    integers: (i64, i64),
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
        let input = |(position, (&id, known)): (usize, (_, &Option<Tensor>))| {
            let pleach_graph::Node { ty, .. } = &body[id];
            let shape = sizes.shape(&ty.shape)?;
            if let Some(tensor) = known {
                return Ok(tensor.reshape(&shape)?);
            }
            let declared = self.declared_domain(position);
            let domain = declared.map_or(values.domain(ty.dtype, limits[id]), domain_of);
            let special = match declared {
                _ if values != Values::Special || !ty.dtype.is_float() => &[][..],
                Some(range) => &[*range.start(), *range.end()],
                None => &SPECIAL,
            };
            with_element!(ty.dtype, T => {
                let mut elements = self.draw::<T>(shape.iter().product(), domain, position)?;
                sprinkle(&mut elements, special, position);
                Ok(Tensor::new(&shape, elements)?)
            })
        };
        body.inputs().values().zip(self.known).enumerate().map(input).collect()
    }

    fn declared_domain(&self, input: usize) -> Option<&RangeInclusive<f64>> {
        let (domains, holes) =
            (&self.adopted?.recipe.domains, self.adopted?.wiring(self.signature));
        domains.iter().rfind(|(hole, _)| holes.inputs[*hole] == input).map(|(_, range)| range)
    }

    fn draw<T: Element>(
        &self,
        count: usize,
        Domain { floats: (low, high), integers: (least, most) }: Domain,
        seed: usize,
    ) -> Result<Vec<T>, PlanningError> {
        let (mut elements, bytes) = (Vec::new(), (count * size_of::<T>()) as u64);
        elements.try_reserve_exact(count).map_err(|_| DeviceError::OutOfMemory { bytes })?;
        elements.resize(count, T::from_scalar(Scalar::Int(0)));
        in_parallel(self.threads, elements.chunks_mut(CHUNK).enumerate(), |(number, chunk)| {
            let mut random = fastrand::Rng::with_seed((seed as u64) << 32 | number as u64);
            let mut next = || match T::DTYPE {
                DType::Bool => Scalar::Int(random.bool().into()),
                own if own.is_float() => Scalar::Float((low + (high - low) * random.f32()).into()),
                _ => Scalar::Int(random.i64(least..=most)),
            };
            if self.interrupt.check().is_ok() {
                chunk.fill_with(|| T::from_scalar(next()));
            }
        });
        self.interrupt.check().map(|()| elements)
    }
}

fn domain_of(range: &RangeInclusive<f64>) -> Domain {
    let (least, most) = (range.start().ceil() as i64, range.end().floor() as i64);
    Domain {
        floats: (*range.start() as f32, *range.end() as f32),
        integers: (least, most.max(least)),
    }
}

/// Puts `special` values near the start and at the end. Too few elements to keep most get fewer.
fn sprinkle<T: Element>(elements: &mut [T], special: &[f64], seed: usize) {
    let (length, mut random) = (elements.len(), fastrand::Rng::with_seed(seed as u64));
    let values = special.iter().cycle().skip(seed).take(special.len().min(length / 3));
    for (turn, &value) in values.enumerate() {
        let position = if turn == seed { length - 1 } else { random.usize(..length.min(4096)) };
        elements[position] = T::from_scalar(Scalar::Float(value));
    }
}

/// For each value that an index is made from, how many positions there are to choose from.
fn index_limits(dag: &Dag, sizes: &Sizes) -> Table<Option<i64>> {
    let mut limits = dag.table(None::<i64>);
    for (id, node) in dag.nodes().rev() {
        let size = |arg: usize, axis: usize| dag[node.args[arg]].ty.shape[axis].evaluate(sizes);
        let (indices, limit) = match node.op {
            Op::Gather { axis } => (&node.args[1..], size(0, axis)),
            Op::Scatter { .. } => (&node.args[1..2], size(0, 0)),
            Op::UpdateSlice { axis } => (
                &node.args[2..],
                size(0, axis).zip(size(1, axis)).map(|(room, used)| room - used + 1),
            ),
            ref op if op.class() == OpClass::View || !node.ty.dtype.is_float() => {
                (&node.args[..], limits[id])
            }
            _ => continue,
        };
        indices.iter().for_each(|&arg| limits[arg] = limits[arg].into_iter().chain(limit).min());
    }
    limits
}
