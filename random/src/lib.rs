//! Random graphs, with inputs for them.
//!
//! A [`Recipe`] is a list of *moves*, each of which adds an op or a layer to the values made so far.
//! A move has a seed of its own and suits itself to whatever values there are, so every recipe is a
//! valid graph, and stays one when shrinking removes moves.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod amplified;
mod control;
mod data;
mod layers;
mod lines;
mod minimise;
mod panel;
mod primitives;
mod quantised;
mod trial;

use std::collections::HashMap;
use std::fmt;

use fastrand::Rng;
use pleach_graph::{DType, Dag, Dim, Graph, Op, Scalar, Shape, Sizes, Tensor, Value};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use data::Fill;
pub use minimise::minimised;
pub use panel::{Failure, Outcome, Panel};
pub use pleach_graph::reference::Report;
pub use trial::{lacks_f64, try_graph};

/// The named dimensions that a graph may use.
const NAMES: [&str; 2] = ["n", "m"];

/// Sizes on either side of the vector widths and tiles, and primes.
const SIZES: [usize; 44] = [
    1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 15, 16, 16, 17, 23, 24, 31, 32, 33, 47,
    48, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257, 511, 768, 1025, 2048, 4099, 70_001,
];

/// Gives a new value made from an old one, or nothing if the old one does not suit it.
type Action = for<'g> fn(&mut Draft<'g>, Value<'g>) -> Option<Value<'g>>;

/// How to make one [`Case`].
#[derive(Clone)]
pub struct Recipe {
    seed: u64,
    /// The most elements in a value.
    room: usize,
    moves: Vec<Move>,
    /// How deep control flow may nest.
    nesting: usize,
}

#[derive(Clone, Copy, Debug)]
struct Move {
    seed: u64,
    /// How many values before the latest its first operand is.
    back: usize,
    is_output: bool,
}

/// A graph, and what to run it on.
#[derive(Clone)]
pub struct Case {
    /// The graph.
    pub dag: Dag,
    /// One, or two at different sizes.
    pub runs: Vec<Run>,
}

/// Values for a graph's named dimensions and its inputs.
#[derive(Clone)]
pub struct Run {
    /// Those of its named dimensions.
    pub sizes: Sizes,
    /// In the order of [`Dag::inputs`].
    pub inputs: Vec<Tensor>,
}

/// Mostly small graphs, and a few with values large enough for threads and split reductions.
pub fn recipes() -> impl Strategy<Value = Recipe> {
    let seed = || any::<u64>().no_shrink();
    let back = prop_oneof![3 => Just(0), 1 => 0..6_usize];
    let moves = (seed(), back, prop::bool::weighted(0.1))
        .prop_map(|(seed, back, is_output)| Move { seed, back, is_output });
    let room =
        prop_oneof![50 => Just(200), 40 => Just(1500), 9 => Just(12_000), 1 => Just(150_000)];
    (seed(), room, prop::collection::vec(moves, 1..12)).prop_map(|(seed, room, moves)| Recipe {
        seed,
        room,
        moves,
        nesting: 0,
    })
}

impl Recipe {
    /// One of an endless series.
    pub fn numbered(number: u64) -> Self {
        let config = Config { rng_seed: RngSeed::Fixed(number), ..Config::default() };
        recipes().new_tree(&mut TestRunner::new(config)).expect("none is rejected").current()
    }

    /// The same, with control flow that may nest this deep.
    pub fn nested(self, nesting: usize) -> Self {
        Self { nesting, ..self }
    }

    /// The graph that it makes, with its inputs.
    pub fn case(&self) -> Case {
        let graph = Graph::new();
        let mut draft = Draft::new(&graph, self);
        let mut outputs = Vec::new();
        for step in &self.moves {
            draft.random = Rng::with_seed(step.seed);
            let x = draft.values[draft.values.len().saturating_sub(1 + step.back)];
            let made = (0..8).find_map(|_| draft.try_action(x));
            draft.values.extend(made);
            outputs.extend(made.filter(|_| step.is_output));
        }
        draft.random = Rng::with_seed(!self.seed);
        draft.finish(outputs)
    }
}

/// A graph being made.
struct Draft<'g> {
    graph: &'g Graph,
    random: Rng,
    room: usize,
    nesting: usize,
    /// The dtype that fresh values usually have.
    dtype: DType,
    /// Whether inputs hold NaN, infinities and other extremes.
    has_specials: bool,
    uses_names: bool,
    /// Whether the action under way has asked for an operand that does not fit.
    overflowed: bool,
    sizes: [Sizes; 2],
    values: Vec<Value<'g>>,
    /// Inputs that could be state.
    inputs: Vec<Value<'g>>,
    fills: HashMap<String, (Fill, u64)>,
}

impl<'g> Draft<'g> {
    fn new(graph: &'g Graph, recipe: &Recipe) -> Self {
        let mut draft = Self {
            graph,
            random: Rng::with_seed(recipe.seed),
            room: recipe.room,
            nesting: recipe.nesting,
            dtype: DType::F32,
            has_specials: false,
            uses_names: false,
            overflowed: false,
            sizes: Default::default(),
            values: Vec::new(),
            inputs: Vec::new(),
            fills: HashMap::new(),
        };
        draft.has_specials = draft.one_in(6);
        draft.uses_names = draft.one_in(3);
        if draft.one_in(3) {
            draft.dtype = draft.pick(DType::ALL);
        }
        // Sizes near each other share a plan.
        let stays_near = draft.one_in(2);
        for name in NAMES {
            let [first, other] = [(); 2].map(|()| draft.size(recipe.room.isqrt()));
            let near = draft.random.usize(first * 3 / 4..=first * 5 / 4);
            draft.sizes[0].set(name, first as i64);
            draft.sizes[1].set(name, if stays_near { near } else { other } as i64);
        }
        let rank = draft.pick(&[0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5]);
        let shape = draft.shape(rank);
        let first = draft.input(draft.dtype, shape, Fill::Signed);
        draft.values.push(first);
        draft
    }

    /// The result of a random action on `x`, unless that does not suit it or makes a value too large.
    fn try_action(&mut self, x: Value<'g>) -> Option<Value<'g>> {
        self.overflowed = false;
        self.action()(self, x).filter(|y| self.fits(&y.shape()) && !self.overflowed)
    }

    fn action(&mut self) -> Action {
        let control = if self.nesting > 0 { control::ACTIONS } else { &[] };
        let tables = [
            primitives::ACTIONS,
            layers::ACTIONS,
            lines::ACTIONS,
            amplified::ACTIONS,
            quantised::ACTIONS,
            control,
        ];
        let actions = || tables.into_iter().flatten();
        let mut ticket = self.random.u32(..actions().map(|(weight, _)| weight).sum::<u32>());
        for &(weight, action) in actions() {
            match ticket.checked_sub(weight) {
                Some(rest) => ticket = rest,
                None => return action,
            }
        }
        unreachable!("the ticket is below the total weight")
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn axis(&mut self, x: Value<'g>) -> Option<isize> {
        let rank = x.rank() as isize;
        (rank > 0).then(|| self.random.isize(0..=rank).min(rank - 1))
    }

    fn size(&mut self, most: usize) -> usize {
        let fitting = &SIZES[..SIZES.partition_point(|&size| size <= most.max(1))];
        if self.one_in(60) { 0 } else { self.pick(fitting) }
    }

    /// A size that is never above `most`.
    fn dim(&mut self, most: usize) -> Dim {
        let name = Dim::named(self.pick(&NAMES));
        let named = self.pick(&[name.clone(), name.clone(), &name + 1, name * 2]);
        let is_named = self.uses_names && self.one_in(2) && self.greatest(&named) <= most;
        if is_named { named } else { self.size(most).into() }
    }

    /// A size by which `shape` can be multiplied, and stay within the room.
    fn dim_beside(&mut self, shape: &[Dim]) -> Dim {
        self.dim(self.room / self.greatest(&shape.iter().product()).max(1))
    }

    fn shape(&mut self, rank: usize) -> Shape {
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.push(self.dim_beside(&dims));
        }
        self.random.shuffle(&mut dims);
        dims.into()
    }

    fn extremes(&self, dim: &Dim) -> [usize; 2] {
        let [a, b] = self.sizes.each_ref().map(|sizes| dim.evaluate(sizes).unwrap() as usize);
        [a.min(b), a.max(b)]
    }

    fn least(&self, dim: &Dim) -> usize {
        self.extremes(dim)[0]
    }

    fn greatest(&self, dim: &Dim) -> usize {
        self.extremes(dim)[1]
    }

    fn fits(&self, shape: &Shape) -> bool {
        let extent: usize = shape.iter().map(|dim| self.greatest(dim).max(1)).product();
        shape.len() <= 6 && extent <= 3 * self.room
    }

    fn input(&mut self, dtype: DType, shape: Shape, fill: Fill) -> Value<'g> {
        let name = format!("x{}", self.fills.len());
        let (input, fill) = (self.graph.input(&name, dtype, shape), self.spiced(fill));
        if !matches!(fill, Fill::Indices(_) | Fill::UpTo(_)) {
            self.inputs.push(input);
        }
        self.fills.insert(name, (fill, self.random.u64(..)));
        input
    }

    /// A new input or constant.
    fn fresh(&mut self, dtype: DType, shape: impl Into<Shape>, fill: Fill) -> Value<'g> {
        let (shape, no_sizes) = (shape.into(), Sizes::default());
        if !self.fits(&shape) {
            self.overflowed = true;
            return self.graph.scalar(dtype, Scalar::Int(0)).broadcast(shape);
        }
        let is_fixed = match &fill {
            Fill::Indices(dim) | Fill::UpTo(dim) => dim.known().is_some(),
            _ => true,
        };
        match shape.evaluate(&no_sizes) {
            Some(numbers) if is_fixed && self.one_in(2) => {
                let (fill, seed) = (self.spiced(fill), self.random.u64(..));
                self.graph.constant(fill.tensor(dtype, &numbers, &no_sizes, seed))
            }
            _ => self.input(dtype, shape, fill),
        }
    }

    fn spiced(&mut self, fill: Fill) -> Fill {
        match fill {
            Fill::Signed if self.has_specials && self.one_in(2) => Fill::Special,
            Fill::Signed if self.one_in(10) => Fill::Whole,
            _ => fill,
        }
    }

    /// An earlier value that is `suitable`, more often than not if there is one.
    fn earlier(&mut self, suitable: impl Fn(&Self, Value<'g>) -> bool) -> Option<Value<'g>> {
        let found: Vec<_> = self.values.iter().copied().filter(|&y| suitable(self, y)).collect();
        self.random.choice(found).filter(|_| !self.one_in(3))
    }

    /// A value of `dtype` that broadcasts with `x`.
    fn partner(&mut self, x: Value<'g>, dtype: DType, fill: Fill) -> Value<'g> {
        let joins = |draft: &Self, y: Value<'g>| {
            y.dtype() == dtype && x.shape().broadcast(&y.shape()).is_some_and(|to| draft.fits(&to))
        };
        self.earlier(joins).unwrap_or_else(|| {
            let (skipped, odds) = (self.random.usize(..=2 * x.rank()).saturating_sub(x.rank()), 4);
            let kept = |dim: &Dim| if self.one_in(odds) { Dim::ONE } else { dim.clone() };
            let shape: Shape = x.shape()[skipped..].iter().map(kept).collect();
            self.fresh(dtype, shape, fill)
        })
    }

    /// A value with exactly this type.
    fn exactly(&mut self, dtype: DType, shape: Shape) -> Value<'g> {
        let earlier = self.earlier(|_, y| y.dtype() == dtype && y.shape() == shape);
        earlier.unwrap_or_else(|| self.fresh(dtype, shape, Fill::Signed))
    }

    /// Writes into part of an input, which a session does in place once nothing else will read it.
    fn write_into_state(&mut self) {
        let state = self.pick(&self.inputs.clone());
        let mut written = state;
        for _ in 0..self.pick(&[1, 1, 2]) {
            let write = self.pick(&[primitives::scatter as Action, primitives::update_slice]);
            written = write(self, written).unwrap_or(written);
        }
        self.values.push(written);
    }

    fn finish(mut self, mut outputs: Vec<Value<'g>>) -> Case {
        outputs.extend(self.values.last());
        for (position, &output) in outputs.iter().enumerate() {
            self.graph.output(&format!("y{position}"), output);
        }
        if self.one_in(4) {
            if self.one_in(3) {
                self.write_into_state();
            }
            for state in self.inputs.clone() {
                let pool = self.values.iter().chain(&self.inputs).copied();
                let nexts: Vec<_> = pool.filter(|next| next.ty() == state.ty()).collect();
                let made = self.values.iter().rfind(|next| next.ty() == state.ty()).copied();
                let next = made.filter(|_| self.one_in(2)).unwrap_or_else(|| self.pick(&nexts));
                if next.id() != state.id() || self.one_in(4) {
                    self.graph.update(state, next);
                }
            }
        }
        if self.uses_names {
            NAMES.into_iter().for_each(|name| _ = self.graph.input(name, DType::U8, [name]));
        }
        let dag = pruned(&self.graph.finish().expect("moves keep a graph valid"));
        let runs = self.sizes[..1 + usize::from(self.uses_names)].iter().map(|sizes| {
            let input = |(name, &id): (&std::sync::Arc<str>, _)| {
                let (fill, seed) = self.fills.get(&**name).cloned().unwrap_or((Fill::Whole, 0));
                let ty = &dag[id].ty;
                fill.tensor(ty.dtype, &ty.shape.evaluate(sizes).unwrap(), sizes, seed)
            };
            Run { sizes: sizes.clone(), inputs: dag.inputs().iter().map(input).collect() }
        });
        Case { runs: runs.collect(), dag }
    }
}

/// `dag` without dead code, and without dead inputs other than those that give a name its value.
fn pruned(dag: &Dag) -> Dag {
    let mut live = dag.live();
    dag.updates().iter().for_each(|update| live[update.state] = true);
    let (mut new, mut moved) = (Dag::default(), dag.table(None));
    for (id, node) in dag.nodes() {
        if live[id] || matches!(&node.op, Op::Input { name, .. } if NAMES.contains(&&**name)) {
            let args: Vec<_> = node.args.iter().filter_map(|&arg| moved[arg]).collect();
            moved[id] = Some(new.push_like(node, &args).unwrap());
        }
    }
    new.copy_results(dag, |id| moved[id].unwrap()).unwrap();
    new
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} moves from seed {}", self.moves.len(), self.seed)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.dag.abridged())?;
        for run in &self.runs {
            run.sizes
                .iter()
                .filter(|_| self.runs.len() > 1)
                .try_for_each(|(name, size)| write!(f, "# {name} = {size} "))?;
            writeln!(f, "# {:?}", run.inputs)?;
        }
        Ok(())
    }
}
