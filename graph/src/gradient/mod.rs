//! Gradients, by reverse accumulation.
//!
//! The *targets* are the values that gradients are wanted for. A value is *active* if it is a float
//! that depends on one, and its *cotangent* is the gradient with respect to it. The sweep takes the
//! active values from the last to the first. A *rule* splits each one's cotangent into *shares* for
//! earlier values, and writes them with the builder, so a gradient is a graph like any other.
//!
//! Every primitive has a rule. Layers have better ones, which are tried first. They know a layer by
//! its primitives, so it does not matter whether it was built, imported or read from text.

mod attention;
mod control;
mod convolution;
mod elementwise;
mod layers;
mod movement;
mod primitives;
mod recompute;
mod reductions;
mod step;

use std::collections::BTreeMap;

use self::step::{Activity, Cotangents, Shares, Step, sum_to, zeros_like};
use crate::{Dim, Graph, NodeId, Op, Value};

/// Gives the shares of a layer that ends at the step's value, if it knows one.
type LayerRule = for<'g> fn(&Step<'_, 'g>) -> Option<Shares<'g>>;

const LAYERS: [LayerRule; 8] = [
    layers::sigmoid,
    layers::softplus,
    layers::softmax,
    layers::log_softmax,
    layers::norm,
    convolution::convolution,
    attention::attention,
    recompute::activation,
];

impl Graph {
    /// The gradient of `loss`, which has one element, with respect to each of `targets`.
    ///
    /// A target is any float value: an input, a constant or a result on the way. If the loss does
    /// not depend on it, its gradient is zeros.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, shape!["batch", 8]);
    /// let w = g.state("w", DType::F32, [8, 1]);
    /// let error = x.matmul(w) - g.input("y", DType::F32, shape!["batch", 1]);
    /// let gradients = g.gradients((error * error).mean_all(), &[w]);
    /// g.update(w, w - 0.1 * gradients[0]);
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn gradients<'g>(&'g self, loss: Value<'g>, targets: &[Value<'g>]) -> Vec<Value<'g>> {
        if loss.shape().elements() != Dim::ONE {
            let problem = format!("the loss is {}, not a scalar; sum it, or use `vjp`", loss.ty());
            _ = self.fail("gradient", problem);
        }
        self.vjp(&[(loss, loss.scalar_like(1).broadcast(loss.shape()))], targets)
    }

    /// The vector-Jacobian product. Each of `seeds` is a value and the gradient with respect to it,
    /// of the same type. Those are carried back to each of `targets`, and summed.
    #[track_caller]
    pub fn vjp<'g>(
        &'g self,
        seeds: &[(Value<'g>, Value<'g>)],
        targets: &[Value<'g>],
    ) -> Vec<Value<'g>> {
        let values = seeds.iter().flat_map(|&(value, seed)| [value, seed]);
        let is_sound = self.owns("gradient", &Vec::from_iter(values.chain(targets.to_vec())));
        let mut found = Vec::new();
        if is_sound && self.check().is_ok() {
            match check(seeds, targets).and_then(|()| sweep(self, seeds, targets)) {
                Ok(cotangents) => found = cotangents,
                Err(problem) => _ = self.fail("gradient", problem),
            }
        }
        let or_zeros = |(position, &target)| {
            found.get(position).copied().flatten().unwrap_or_else(|| zeros_like(target))
        };
        targets.iter().enumerate().map(or_zeros).collect()
    }
}

impl<'g> Value<'g> {
    /// The gradient of this scalar with respect to `target`. For several, [`Graph::gradients`]
    /// builds less.
    #[track_caller]
    pub fn gradient(self, target: Self) -> Self {
        self.graph().gradients(self, &[target])[0]
    }

    /// The same value, through which no gradient passes.
    #[track_caller]
    pub fn stop_gradient(self) -> Self {
        self.graph().apply(Op::WithGradient, &[self])
    }

    /// The same value, with a gradient of your own in place of that of its ops.
    ///
    /// `rule` is given the gradient with respect to this value. It gives each earlier value that
    /// the gradient passes to, with the gradient with respect to that. It is called once, now, and
    /// what it builds is kept in the graph, and in its text.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph};
    /// let g = Graph::new();
    /// let x = g.input("x", DType::F32, [8]);
    /// let rounded = x.round().with_gradient(|dy| [(x, dy)]);
    /// g.output("slope", (rounded * rounded).sum_all().gradient(x));
    /// assert_eq!(g.check(), Ok(()));
    /// ```
    #[track_caller]
    pub fn with_gradient<I>(self, rule: impl FnOnce(Self) -> I) -> Self
    where
        I: IntoIterator<Item = (Self, Self)>,
    {
        let graph = self.graph();
        let stand_in = graph.apply(Op::Broadcast(self.shape()), &[self.scalar_like(0)]);
        let pairs = rule(stand_in).into_iter().flat_map(|(value, share)| [value, share]);
        graph.apply(Op::WithGradient, &Vec::from_iter([self, stand_in].into_iter().chain(pairs)))
    }
}

fn check(seeds: &[(Value, Value)], targets: &[Value]) -> Result<(), String> {
    if let Some((value, seed)) = seeds.iter().find(|(value, seed)| value.ty() != seed.ty()) {
        return Err(format!("{} is no gradient for a value of {}", seed.ty(), value.ty()));
    }
    let mut values = seeds.iter().map(|(value, _)| value).chain(targets);
    values.find(|value| !value.dtype().is_float()).map_or(Ok(()), |value| {
        Err(format!("{} is {}, and only floats have gradients", value.described(), value.ty()))
    })
}

/// The cotangent of each of `targets`, or `None` if no seed depends on it.
fn sweep<'g>(
    graph: &'g Graph,
    seeds: &[(Value<'g>, Value<'g>)],
    targets: &[Value<'g>],
) -> Result<Vec<Option<Value<'g>>>, String> {
    let activity = Activity::new(graph, targets);
    let (mut pending, mut found) = (BTreeMap::<NodeId, Cotangents>::new(), BTreeMap::new());
    let give = |pending: &mut BTreeMap<_, Cotangents<'g>>,
                (value, share): (Value<'g>, Value<'g>)| {
        if activity.is_active(value) {
            accumulate(pending.entry(value.id()).or_default(), 0, sum_to(share, &value.shape()));
        }
    };
    seeds.iter().for_each(|&seed| give(&mut pending, seed));
    // After a rule has failed, cotangents no longer have the types of their values.
    while let Some((id, cotangents)) = pending.pop_last().filter(|_| graph.check().is_ok()) {
        let y = graph.value(id);
        found.extend(cotangents.get(&0).filter(|_| activity.is_target(y)).map(|&dy| (id, dy)));
        if !activity.passes_on(y) {
            continue;
        }
        let _origin = graph.write_at(y.origin());
        let shares = match (y.definition(), cotangents.get(&0)) {
            ((Op::Output(position), operands), Some(&dy)) => {
                accumulate(pending.entry(operands[0].id()).or_default(), position, dy);
                continue;
            }
            ((op, _), Some(&dy)) if op.nested().is_empty() && cotangents.len() == 1 => {
                let step = Step { activity: &activity, y, dy };
                let shares = LAYERS.iter().find_map(|rule| rule(&step));
                shares.map_or_else(|| primitives::shares(&step), Ok)?
            }
            _ => control::shares(&activity, y, &cotangents)?,
        };
        shares.into_iter().for_each(|share| give(&mut pending, share));
    }
    Ok(targets.iter().map(|target| found.get(&target.id()).copied()).collect())
}

fn accumulate<'g>(cotangents: &mut Cotangents<'g>, position: usize, share: Value<'g>) {
    cotangents.entry(position).and_modify(|sum| *sum += share).or_insert(share);
}
