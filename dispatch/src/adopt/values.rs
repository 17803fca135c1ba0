//! The inputs on which a kernel is tried.

use std::ops::RangeInclusive;

use pleach_graph::{DType, Dag, Element, Op, OpClass, Scalar, Sizes, Table, Tensor, with_element};

use super::recipe::UserKernel;
use crate::Error;
use crate::structure::Outline;
use crate::tune::{Domain, made_up};

const SPECIAL: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];

/// A kind of made-up values. An input with a declared domain keeps to it in all of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Values {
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
            Self::Signed | Self::Positive | Self::Small => "",
            Self::Large => ", with large values (a domain can rule them out)",
            Self::Special => ", with NaNs, infinities and zeros (a domain can rule them out)",
        }
    }

    fn domain(self, dtype: DType, index_limit: Option<i64>) -> Domain {
        let [signed, positive, small] = Domain::ladder(index_limit);
        match self {
            Self::Signed | Self::Special => Domain { floats: (-3.0, 3.0), ..signed },
            Self::Positive => positive,
            Self::Small => small,
            Self::Large => {
                let whole = dtype.integer_range().filter(|_| index_limit.is_none());
                Domain { floats: (-120.0, 120.0), integers: whole.unwrap_or(signed.integers) }
            }
        }
    }
}

impl UserKernel {
    /// Inputs for `site`, with the real ones where there are `constants`.
    pub(crate) fn make_up(
        &self,
        site: &Outline,
        constants: &[Option<Tensor>],
        sizes: &Sizes,
        values: Values,
    ) -> Result<Vec<Tensor>, Error> {
        let (limits, operands) = (index_limits(&site.body, sizes), self.operands(site));
        let input = |(position, (&id, constant)): (usize, (_, &Option<Tensor>))| {
            let pleach_graph::Node { ty, .. } = &site.body[id];
            let shape = ty.shape.evaluate(sizes).unwrap_or_default();
            if let Some(tensor) = constant {
                return Ok(tensor.reshape(&shape)?);
            }
            let declared =
                self.recipe.domains.iter().rfind(|(hole, _)| operands[*hole] == position);
            let declared = declared.map(|(_, range)| range);
            let domain = declared.map_or(values.domain(ty.dtype, limits[id]), domain_of);
            let tensor = made_up(ty.dtype, &shape, domain, position as u64)?;
            Ok(match declared {
                _ if values != Values::Special || !ty.dtype.is_float() => tensor,
                Some(range) => sprinkle(&tensor, &[*range.start(), *range.end()], position),
                None => sprinkle(&tensor, &SPECIAL, position),
            })
        };
        site.body.inputs().values().zip(constants).enumerate().map(input).collect()
    }
}

fn domain_of(range: &RangeInclusive<f64>) -> Domain {
    let (least, most) = (range.start().ceil() as i64, range.end().floor() as i64);
    Domain {
        floats: (*range.start() as f32, *range.end() as f32),
        integers: (least, most.max(least)),
    }
}

/// `tensor` with `special` values near its start and at its end.
/// A tensor too small to keep most of its own elements gets fewer.
fn sprinkle(tensor: &Tensor, special: &[f64], seed: usize) -> Tensor {
    let (length, mut random) = (tensor.len(), fastrand::Rng::with_seed(seed as u64));
    with_element!(tensor.dtype(), T => {
        let mut elements = tensor.as_slice::<T>().unwrap_or_default().to_vec();
        let values = special.iter().cycle().skip(seed).take(special.len().min(length / 3));
        for (turn, &value) in values.enumerate() {
            let position = if turn == seed { length - 1 } else { random.usize(..length.min(4096)) };
            elements[position] = T::from_scalar(Scalar::Float(value));
        }
        Tensor::new(tensor.shape(), elements).expect("as many elements as before")
    })
}

/// For each value that is used as an index, how many positions it may choose from.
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
            ref op if op.class() == OpClass::View || matches!(op, Op::Cast(_)) => {
                (&node.args[..], limits[id])
            }
            _ => continue,
        };
        indices.iter().for_each(|&arg| limits[arg] = limits[arg].into_iter().chain(limit).min());
    }
    limits
}
