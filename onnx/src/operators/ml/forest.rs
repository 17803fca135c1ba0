//! Decision trees as tables, and their evaluation: every sample steps down every tree at once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use pleach_graph::{DType, Graph, ReduceOp, Scalar, Tensor, Value};

use crate::Node;
use crate::known::Assuming;
use crate::operators::{Output, positions};

/// Deeper trees are descended in a loop, which bounds the size of the graph.
const MAX_FUSED_STEPS: usize = 8;

/// A node of a tree, which compares a feature with a threshold.
#[derive(Clone, Copy)]
pub struct Split {
    pub feature: usize,
    pub threshold: f64,
    /// Where a sample goes if its feature is less, equal, greater or NaN.
    pub next: [usize; 4],
}

/// What a leaf adds to a target, which is a column of the result.
pub struct Vote {
    pub leaf: usize,
    pub target: usize,
    pub weight: f64,
}

#[derive(Default)]
pub struct Forest {
    pub splits: Vec<Split>,
    pub roots: Vec<usize>,
    pub votes: Vec<Vote>,
}

/// What lies below a node.
#[derive(Clone)]
struct Subtree {
    depth: usize,
    /// A range of nodes that has all of its leaves.
    leaves: Range<usize>,
}

impl Split {
    /// The leaf that is node `at`. A sample that has reached it stays there.
    pub fn leaf(at: usize) -> Self {
        Self { feature: 0, threshold: 0.0, next: [at; 4] }
    }
}

impl Forest {
    /// Adds nodes that search the sorted `members` for the feature of `outcomes`, and gives the first.
    /// A member goes where that sends an equal feature, and any other number where it sends a lesser.
    pub fn add_search(&mut self, members: &[f64], outcomes: Split) -> usize {
        let (less, [threshold, greater @ ..]) = members.split_at(members.len() / 2) else {
            return outcomes.next[0];
        };
        let [less, greater] = [less, greater].map(|half| self.add_search(half, outcomes));
        let next = [less, outcomes.next[1], greater, outcomes.next[3]];
        self.splits.push(Split { threshold: *threshold, next, ..outcomes });
        self.splits.len() - 1
    }

    /// The votes for each of `targets` on each of `samples`, combined by `op`. With no vote it is 0.
    pub fn evaluate<'g>(
        &self,
        node: &Node,
        samples: Value<'g>,
        targets: usize,
        op: ReduceOp,
    ) -> Output<'g> {
        let needed = self.splits.iter().map(|split| split.feature + 1).max().unwrap_or(0);
        require!(
            node.sizes().holds(&(samples.dim(1) - needed), Assuming::Little),
            "its trees read {needed} features, and its input has {}",
            samples.dim(1)
        );
        require!(
            self.votes.iter().all(|vote| vote.target < targets),
            "a leaf votes for none of its {targets} targets"
        );
        let trees = self.trees()?;
        let leaves = self.descend(samples, trees.iter().map(|tree| tree.depth).max().unwrap_or(0));
        self.tally(leaves, &trees, targets, samples.dtype(), op)
    }

    /// What lies below each root.
    fn trees(&self) -> Result<Vec<Subtree>, String> {
        let mut below: Vec<Option<Subtree>> = vec![None; self.splits.len()];
        let (mut is_open, mut pending) = (vec![false; below.len()], self.roots.clone());
        while let Some(&at) = pending.last() {
            let next = self.splits[at].next;
            if next == [at; 4] {
                below[at] = Some(Subtree { depth: 0, leaves: at..at + 1 });
            } else if let Some(&child) = next.iter().find(|&&child| below[child].is_none()) {
                is_open[at] = true;
                require!(!is_open[child], "one of its trees has a cycle");
                pending.push(child);
                continue;
            } else {
                let children = next.iter().filter_map(|&child| below[child].clone());
                let all = children.reduce(|a, b| Subtree {
                    depth: a.depth.max(b.depth),
                    leaves: a.leaves.start.min(b.leaves.start)..a.leaves.end.max(b.leaves.end),
                });
                below[at] = all.map(|all| Subtree { depth: all.depth + 1, ..all });
            }
            pending.pop();
        }
        Ok(self.roots.iter().filter_map(|&root| below[root].clone()).collect())
    }

    /// The leaf that each sample reaches in each tree.
    fn descend<'g>(&self, samples: Value<'g>, depth: usize) -> Value<'g> {
        let (graph, splits) = (samples.graph(), &self.splits);
        let features = indices(graph, splits.iter().map(|split| split.feature as i64));
        let next = indices(graph, splits.iter().flat_map(|split| split.next.map(|at| at as i64)));
        let thresholds = reals(
            graph,
            samples.dtype(),
            &Vec::from_iter(splits.iter().map(|split| split.threshold)),
        );
        let rows = (positions(samples, 0) * graph.size(samples.dim(1))).cast(DType::I32);
        let elements = samples.flattened();
        let step = |at: Value<'g>| {
            let x = elements.gather(0, rows + features.gather(0, at));
            let threshold = thresholds.gather(0, at);
            let [reaches, passes] = [x.greater_equal(threshold), x.greater(threshold)];
            let outcome = x.is_nan().select(3, reaches.cast(DType::I32) + passes.cast(DType::I32));
            next.gather(0, at * 4 + outcome)
        };
        let roots = indices(graph, self.roots.iter().map(|&root| root as i64));
        let start = roots.broadcast([samples.dim(0), roots.dim(0)]);
        // Steps that are written out fuse into one kernel.
        let steps = |at, count: usize| (0..count).fold(at, |at, _| step(at));
        if depth <= MAX_FUSED_STEPS {
            return steps(start, depth);
        }
        let trips = depth.div_ceil(MAX_FUSED_STEPS);
        graph.repeat(trips, start, |_, at| steps(at, depth.div_ceil(trips)))
    }

    /// A boosted tree votes for one target, and a forest's tree for all. So each target has its own
    /// list of trees, and each of those a block of weights, by leaf.
    fn tally<'g>(
        &self,
        leaves: Value<'g>,
        trees: &[Subtree],
        targets: usize,
        dtype: DType,
        op: ReduceOp,
    ) -> Output<'g> {
        let (graph, nothing) = (leaves.graph(), op.identity(dtype).to_f64());
        let mut by_leaf = vec![Vec::new(); self.splits.len()];
        self.votes.iter().for_each(|vote| by_leaf[vote.leaf].push(vote));
        // The first block has no votes, and pads the shorter lists.
        let first = trees.first().ok_or("it has no trees")?.leaves.clone();
        let (mut weights, padding) = (vec![nothing; first.len()], (0, -(first.start as i64)));
        let mut lists: BTreeMap<usize, Vec<(i64, i64)>> = BTreeMap::new();
        for (tree, Subtree { leaves, .. }) in trees.iter().enumerate() {
            let mut blocks = BTreeMap::new();
            for vote in by_leaf[leaves.clone()].iter().flatten() {
                let start = *blocks.entry(vote.target).or_insert_with(|| {
                    let start = weights.len();
                    lists
                        .entry(vote.target)
                        .or_default()
                        .push((tree as i64, start as i64 - leaves.start as i64));
                    weights.resize(start + leaves.len(), nothing);
                    start
                });
                let weight = &mut weights[start + vote.leaf - leaves.start];
                *weight = match op {
                    ReduceOp::Max => weight.max(vote.weight),
                    ReduceOp::Min => weight.min(vote.weight),
                    _ => *weight + vote.weight,
                };
            }
        }
        let longest = lists.values().map(Vec::len).max().unwrap_or(1);
        let padded = || {
            lists.values().flat_map(|list| (0..longest).map(|at| *list.get(at).unwrap_or(&padding)))
        };
        let trees = indices(graph, padded().map(|entry| entry.0)).reshape([lists.len(), longest]);
        let offsets = indices(graph, padded().map(|entry| entry.1)).reshape(trees.shape());
        let votes = reals(graph, dtype, &weights).gather(0, leaves.gather(1, trees) + offsets);
        let mut scores = votes.reduce(op, &[2]).squeeze(2);
        if op != ReduceOp::Sum {
            scores = scores.equal(nothing).select(0, scores);
        }
        if lists.len() == targets {
            return Ok(scores);
        }
        let zeros = scores.scalar_like(0).broadcast([targets.into(), scores.dim(0)]);
        let voted = indices(graph, lists.keys().map(|&target| target as i64));
        Ok(zeros.scatter(voted, scores.transpose(0, 1), None).transpose(0, 1))
    }

    /// The targets that have a vote.
    pub fn voted(&self) -> BTreeSet<usize> {
        self.votes.iter().map(|vote| vote.target).collect()
    }
}

fn indices(graph: &Graph, numbers: impl Iterator<Item = i64>) -> Value<'_> {
    graph.constant(Vec::from_iter(numbers.map(|number| number as i32)))
}

pub fn reals<'g>(graph: &'g Graph, dtype: DType, numbers: &[f64]) -> Value<'g> {
    graph.constant(Tensor::from_scalars(dtype, &[numbers.len()], |at| Scalar::Float(numbers[at])))
}
