//! What a program takes and gives, and the check of a run's inputs against that.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use indexmap::IndexMap;
use pleach_graph::{DType, Dag, Random, Sizes, Tensor, Type};
use pleach_plan::{Data, RunError};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::ranges::Ranges;
use crate::{Error, Input};

pub(crate) type Inputs = SmallVec<[Data; 4]>;
pub(crate) type Arranged<'a> = SmallVec<[Input<'a>; 4]>;

pub(crate) struct Interface {
    pub(crate) inputs: IndexMap<Arc<str>, Type, FxBuildHasher>,
    /// The position among the inputs of each state that has an update.
    pub(crate) states: Vec<usize>,
    /// The positions of the inputs whose elements no result depends on.
    pub(crate) unread: Vec<usize>,
    pub(crate) results: Arc<ResultNames>,
    /// Of the outputs, and then of the next values of the state.
    pub(crate) result_types: Vec<Type>,
    /// Sorted.
    pub(crate) dimensions: Vec<Arc<str>>,
    /// The dimensions whose sizes come from data.
    pub(crate) given: Vec<Arc<str>>,
    pub(crate) ranges: Ranges,
    /// Whether runs may work in borrowed memory. An opaque op's function could keep its operands,
    /// and control flow could pass them on as results.
    pub(crate) may_borrow: bool,
    pub(crate) has_opaque_ops: bool,
    random: Option<RandomCounters>,
}

/// The input called [`Random::STATE`].
struct RandomCounters {
    position: usize,
    /// Where its second counter starts.
    start: u32,
    runs: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct ResultNames {
    pub(crate) outputs: Vec<Arc<str>>,
    pub(crate) states: Vec<Arc<str>>,
}

impl Interface {
    pub(crate) fn of(dag: &Dag, ranges: Ranges) -> Self {
        let states = dag.state_positions().map(|input| dag.inputs().keys()[input].clone());
        let results = ResultNames {
            outputs: dag.outputs().keys().cloned().collect(),
            states: states.collect(),
        };
        let mut dimensions: Vec<_> = dag.dimension_names().into_iter().collect();
        dimensions.sort();
        let (live, states) = (dag.live(), Vec::from_iter(dag.state_positions()));
        let is_unread = |input: &usize| !live[dag.inputs()[*input]] && !states.contains(input);
        let random = dag.inputs().get_full(Random::STATE);
        let random = random.filter(|(.., id)| dag[**id].ty == Type::new(DType::U32, [2]));
        Self {
            random: random.map(|(position, ..)| RandomCounters {
                position,
                start: RandomState::new().hash_one(position) as u32,
                runs: AtomicU32::new(0),
            }),
            inputs: dag
                .inputs()
                .iter()
                .map(|(name, &id)| (name.clone(), dag[id].ty.clone()))
                .collect(),
            unread: (0..dag.inputs().len()).filter(is_unread).collect(),
            states,
            results: Arc::new(results),
            result_types: dag.results().map(|id| dag[id].ty.clone()).collect(),
            dimensions,
            given: dag.with_nested().into_iter().flat_map(Dag::given_names).cloned().collect(),
            ranges,
            has_opaque_ops: dag.has_opaque_ops(),
            may_borrow: !dag.has_opaque_ops() && !dag.has_control_flow(),
        }
    }

    /// The position of its [random state](Random::STATE), and a new value, unless it `is_given`.
    pub(crate) fn next_random_state(
        &self,
        is_given: impl Fn(usize) -> bool,
    ) -> Option<(usize, Tensor)> {
        let RandomCounters { position, start, runs } =
            self.random.as_ref().filter(|own| !is_given(own.position))?;
        let run = runs.fetch_add(1, Relaxed);
        Some((*position, vec![run, start.wrapping_add(run)].into()))
    }

    /// The position of the input called `name`.
    pub(crate) fn position(&self, name: &str) -> Result<usize, Error> {
        self.inputs.get_index_of(name).ok_or_else(|| Error::UnknownInput {
            name: name.into(),
            inputs: self.inputs.keys().map(ToString::to_string).collect(),
        })
    }

    /// The position of the output called `name`.
    pub(crate) fn output_position(&self, name: &str) -> Result<usize, Error> {
        let outputs = &self.results.outputs;
        outputs.iter().position(|own| **own == *name).ok_or_else(|| Error::UnknownOutput {
            name: name.into(),
            outputs: outputs.iter().map(ToString::to_string).collect(),
        })
    }

    /// The position of the output called `name`, or else of that state's next value.
    pub(crate) fn result_position(&self, name: &str) -> Result<usize, Error> {
        let ResultNames { outputs, states } = &*self.results;
        let position = outputs.iter().chain(states).position(|own| **own == *name);
        position.map_or_else(|| self.output_position(name), Ok)
    }

    /// The error for the lack of the inputs at `positions`, if there are any.
    pub(crate) fn refuse_missing(
        &self,
        positions: impl Iterator<Item = usize>,
    ) -> Result<(), Error> {
        let mut missing =
            positions.map(|i| (self.inputs.keys()[i].to_string(), self.inputs[i].clone()));
        let Some((name, ty)) = missing.next() else { return Ok(()) };
        Err(Error::MissingInput { name, ty: Box::new(ty), others: missing.collect() })
    }

    /// `data`, as the result at `position` is shaped. In memory it may have had another shape.
    pub(crate) fn shaped(
        &self,
        position: usize,
        data: &Data,
        sizes: &Sizes,
    ) -> Result<Data, RunError> {
        data.reshape(&sizes.shape(&self.result_types[position].shape)?)
    }

    /// `given` in the order of the graph's inputs.
    pub(crate) fn arrange<'a>(
        &self,
        given: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Arranged<'a>, Error> {
        let mut arranged: SmallVec<[Option<Input>; 4]> = self.inputs.iter().map(|_| None).collect();
        for (name, input) in given {
            if arranged[self.position(name.as_ref())?].replace(input.into()).is_some() {
                return Err(Error::RepeatedInput(name.as_ref().into()));
            }
        }
        if let Some((position, state)) = self.next_random_state(|own| arranged[own].is_some()) {
            arranged[position] = Some(state.into());
        }
        self.refuse_missing((0..arranged.len()).filter(|&input| arranged[input].is_none()))?;
        Ok(arranged.into_iter().flatten().collect())
    }

    /// Like [`arrange`](Self::arrange), with copies of the borrowed ones.
    pub(crate) fn arrange_owned<'a>(
        &self,
        given: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> Result<Inputs, Error> {
        self.arrange(given)?.into_iter().map(|input| Ok(input.into_data()?)).collect()
    }

    /// The values that `inputs` give to the named dimensions, if they have the right types.
    pub(crate) fn sizes<'a>(
        &self,
        inputs: impl Iterator<Item = Option<&'a Data>> + Clone,
    ) -> Result<Sizes, Error> {
        self.sizes_beside(&Sizes::default(), inputs)
    }

    /// Like [`sizes`](Self::sizes), where some are `known` already.
    pub(crate) fn sizes_beside<'a>(
        &self,
        known: &Sizes,
        inputs: impl Iterator<Item = Option<&'a Data>> + Clone,
    ) -> Result<Sizes, Error> {
        let mut sizes = known.clone();
        let pairs =
            || self.inputs.iter().zip(inputs.clone()).filter_map(|(own, data)| Some((own, data?)));
        for ((_, ty), input) in
            pairs().filter(|((_, ty), input)| ty.shape.len() == input.shape().len())
        {
            for (dim, &size) in ty.shape.iter().zip(input.shape()) {
                if let Some(name) = dim.as_shared_name().filter(|name| sizes.get(name).is_none()) {
                    sizes.set(name.clone(), i64::try_from(size).unwrap_or(i64::MAX));
                }
            }
        }
        for ((name, ty), input) in pairs() {
            // A name without a value is one that an input of the wrong rank would have given.
            let mut dims = ty.shape.iter().zip(input.shape());
            let fits = dims.all(|(dim, &size)| {
                dim.evaluate(&sizes).is_none_or(|needed| needed as u64 == size as u64)
            });
            if !fits || ty.dtype != input.dtype() || ty.shape.len() != input.shape().len() {
                let found = Type::new(input.dtype(), input.shape()).to_string();
                return Err(Error::InputType {
                    name: name.to_string(),
                    expected: with_values(ty, &sizes),
                    found,
                });
            }
        }
        self.ranges.check(&sizes).map(|()| sizes)
    }

    /// `given` as the sizes of a run, if it has every named dimension, and no other but those that
    /// come from data.
    pub(crate) fn named_sizes(&self, given: &[(&str, usize)]) -> Result<Sizes, Error> {
        let mut sizes = Sizes::default();
        for &(name, size) in given {
            self.refuse_unknown(name, &self.given)?;
            sizes.set(name, i64::try_from(size).unwrap_or(i64::MAX));
        }
        match self.dimensions.iter().find(|name| sizes.get(name).is_none()) {
            Some(name) => {
                Err(Error::Dimension { name: name.to_string(), problem: "needs a value".into() })
            }
            None => self.ranges.check(&sizes).map(|()| sizes),
        }
    }

    /// The error for a `name` that is neither one of its dimensions nor among `others`.
    pub(crate) fn refuse_unknown(&self, name: &str, others: &[Arc<str>]) -> Result<(), Error> {
        if self.dimensions.iter().chain(others).any(|own| **own == *name) {
            return Ok(());
        }
        let problem = format!("is not one of the graph's: {:?}", self.dimensions);
        Err(Error::Dimension { name: name.into(), problem })
    }
}

/// `f32[batch, 4] with batch = 2`.
fn with_values(ty: &Type, sizes: &Sizes) -> String {
    let is_used = |name: &Arc<str>| ty.shape.iter().any(|dim| dim.names().contains(name));
    let values = sizes.iter().filter(|(name, _)| is_used(name));
    let values: Vec<String> = values.map(|(name, size)| format!("{name} = {size}")).collect();
    if values.is_empty() { ty.to_string() } else { format!("{ty} with {}", values.join(", ")) }
}
