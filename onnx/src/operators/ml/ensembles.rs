//! Tree ensembles: ONNX's two encodings of them, each read into a [`Forest`].

use std::collections::{HashMap, HashSet};

use pleach_graph::{DType, ReduceOp, Scalar};

use super::forest::{Forest, Split, Vote, reals};
use super::samples;
use super::scores::{classified, classified_in_two, labels, regressed, transform};
use crate::Node;
use crate::operators::Expansion::{Many, One};
use crate::operators::{Output, Outputs, Table, floating, number};

pub const OPERATORS: Table = &[
    ("ai.onnx.ml.TreeEnsemble", One(ensemble)),
    ("ai.onnx.ml.TreeEnsembleClassifier", Many(classifier)),
    ("ai.onnx.ml.TreeEnsembleRegressor", One(regressor)),
];

// The names that the older operators use, in the order in which TreeEnsemble numbers them.
const AGGREGATES: [&str; 4] = ["AVERAGE", "SUM", "MIN", "MAX"];
const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];
const MODES: [&str; 7] = [
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
];

fn ensemble<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let aggregate = named(&AGGREGATES, node.int("aggregate_function").unwrap_or(1))?;
    let transform = named(&TRANSFORMS, node.int("post_transform").unwrap_or(0))?;
    let scores = scores(node, &by_position(node)?, node.required_int("n_targets")?, aggregate)?;
    Ok(regressed(scores, transform)?.cast(node.input(0)?.dtype()))
}

fn regressor<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let aggregate = node.string("aggregate_function").unwrap_or("SUM");
    let scores = scores(node, &by_id(node, "target")?, node.required_int("n_targets")?, aggregate)?;
    Ok(regressed(scores, transform(node))?.cast(DType::F32))
}

fn classifier<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (labels, forest) = (labels(node, "classlabels_int64s")?, by_id(node, "class")?);
    let classes = number(&labels.dim(0))?;
    let scores = scores(node, &forest, classes, "SUM")?;
    let (2, &[voted]) = (classes, &Vec::from_iter(forest.voted())[..]) else {
        return classified(node, scores, labels);
    };
    // Exporters give two classes one score. If no weight is negative, it is a probability.
    let score = scores.slice(1, voted, 1);
    if forest.votes.iter().all(|vote| vote.weight >= 0.0) {
        classified_in_two(node, [1.0 - score, score], 0.5, labels)
    } else {
        classified_in_two(node, [-score, score], 0.0, labels)
    }
}

fn scores<'g>(node: &Node<'_, 'g>, forest: &Forest, targets: i64, aggregate: &str) -> Output<'g> {
    let op = match aggregate {
        "SUM" | "AVERAGE" => ReduceOp::Sum,
        "MIN" => ReduceOp::Min,
        "MAX" => ReduceOp::Max,
        other => return Err(format!("the aggregate_function {other:?} is not supported")),
    };
    let mut scores =
        forest.evaluate(node, floating(samples(node)?), targets.max(0) as usize, op)?;
    if aggregate == "AVERAGE" {
        scores /= forest.roots.len();
    }
    Ok(match &numbers(node, "base_values")[..] {
        [] => scores,
        bases => scores + reals(node.graph(), scores.dtype(), bases),
    })
}

fn named(names: &[&'static str], code: i64) -> Result<&'static str, String> {
    let name = usize::try_from(code).ok().and_then(|code| names.get(code));
    name.copied().ok_or_else(|| format!("{code} stands for none of {names:?}"))
}

/// The tensor attribute `name`, as numbers.
fn elements(node: &Node, name: &str) -> Option<Vec<f64>> {
    node.tensor(name).map(|tensor| tensor.scalars().map(Scalar::to_f64).collect())
}

/// An attribute of the older operators, which lists floats or has a tensor in its place.
fn numbers(node: &Node, name: &str) -> Vec<f64> {
    let listed = || node.floats(name).unwrap_or_default().iter().map(|&x| x.into()).collect();
    elements(node, &format!("{name}_as_tensor")).unwrap_or_else(listed)
}

/// The lists `PREFIX_NAME`, which must have `count` integers each.
fn columns<'a, const N: usize>(
    node: &Node<'a, '_>,
    prefix: &str,
    names: [&str; N],
    count: usize,
) -> Result<[&'a [i64]; N], String> {
    let lists = names.map(|name| node.ints(&format!("{prefix}_{name}")).unwrap_or_default());
    require!(
        lists.iter().all(|list| list.len() == count),
        "its {prefix}_* attributes differ in length"
    );
    Ok(lists)
}

fn index(number: i64, count: usize) -> Result<usize, String> {
    usize::try_from(number)
        .ok()
        .filter(|&index| index < count)
        .ok_or_else(|| format!("the index {number} is out of range"))
}

/// The split that is node `at` of the file, with the children `yes` and `no`.
fn split(
    node: &Node,
    at: usize,
    mode: &str,
    threshold: f64,
    [yes, no]: [usize; 2],
) -> Result<Split, String> {
    let entry = |name| node.ints(name).and_then(|list| list.get(at).copied());
    let missing = if entry("nodes_missing_value_tracks_true").unwrap_or(0) == 0 { no } else { yes };
    let next = match mode {
        "BRANCH_LEQ" => [yes, yes, no, missing],
        "BRANCH_LT" => [yes, no, no, missing],
        "BRANCH_GTE" => [no, yes, yes, missing],
        "BRANCH_GT" => [no, no, yes, missing],
        "BRANCH_EQ" | "BRANCH_MEMBER" => [no, yes, no, missing],
        "BRANCH_NEQ" => [yes, no, yes, yes],
        other => return Err(format!("the mode {other:?} is not supported")),
    };
    // A threshold of NaN is neither less than, equal to nor greater than any number.
    let unordered = if mode == "BRANCH_NEQ" { yes } else { no };
    let next = if threshold.is_nan() { [unordered, unordered, unordered, next[3]] } else { next };
    let feature = entry("nodes_featureids").ok_or("a node has no feature")?;
    Ok(Split { feature: index(feature, i32::MAX as usize)?, threshold, next })
}

/// The older encoding, in which a node has the id of its tree and an id within that.
fn by_id(node: &Node, votes: &str) -> Result<Forest, String> {
    let (modes, thresholds) =
        (node.strings("nodes_modes").unwrap_or_default(), numbers(node, "nodes_values"));
    let names = ["treeids", "nodeids", "truenodeids", "falsenodeids"];
    let [trees, ids, yes, no] = columns(node, "nodes", names, modes.len())?;
    require!(thresholds.len() == modes.len(), "its nodes_* attributes differ in length");
    let places: HashMap<_, _> = trees.iter().copied().zip(ids.iter().copied()).zip(0..).collect();
    let find = |tree: i64, id: i64| {
        places.get(&(tree, id)).copied().ok_or_else(|| format!("its tree {tree} has no node {id}"))
    };
    let (mut forest, mut seen) = (Forest::default(), HashSet::new());
    for (at, (&tree, &mode)) in trees.iter().zip(&modes).enumerate() {
        forest.roots.extend(seen.insert(tree).then_some(at));
        forest.splits.push(match mode {
            "LEAF" => Split::leaf(at),
            _ => {
                split(node, at, mode, thresholds[at], [find(tree, yes[at])?, find(tree, no[at])?])?
            }
        });
    }
    let weights = numbers(node, &format!("{votes}_weights"));
    let [trees, ids, targets] = columns(node, votes, ["treeids", "nodeids", "ids"], weights.len())?;
    for (at, weight) in weights.into_iter().enumerate() {
        let (leaf, target) = (find(trees[at], ids[at])?, index(targets[at], usize::MAX)?);
        forest.votes.push(Vote { leaf, target, weight });
    }
    Ok(forest)
}

/// TreeEnsemble's encoding, with one list of splits and one of leaves.
fn by_position(node: &Node) -> Result<Forest, String> {
    let [modes, thresholds, weights, members] =
        ["nodes_modes", "nodes_splits", "leaf_weights", "membership_values"]
            .map(|name| elements(node, name).unwrap_or_default());
    let (count, names) = (modes.len(), ["truenodeids", "trueleafs", "falsenodeids", "falseleafs"]);
    let [yes, yes_is_leaf, no, no_is_leaf] = columns(node, "nodes", names, count)?;
    require!(thresholds.len() == count, "its nodes_* attributes differ in length");
    let child = |at, is_leaf| {
        if is_leaf == 0 { index(at, count) } else { Ok(count + index(at, weights.len())?) }
    };
    let mut forest = Forest {
        splits: (0..count + weights.len()).map(Split::leaf).collect(),
        ..Forest::default()
    };
    let mut sets = members.split(|member| member.is_nan());
    for at in 0..count {
        let children = [child(yes[at], yes_is_leaf[at])?, child(no[at], no_is_leaf[at])?];
        let mode = named(&MODES, modes[at] as i64)?;
        let is_set = mode == "BRANCH_MEMBER";
        let mut split = split(node, at, mode, if is_set { 0.0 } else { thresholds[at] }, children)?;
        if is_set {
            let mut set = sets.next().ok_or("it has too few membership_values")?.to_vec();
            set.sort_by(f64::total_cmp);
            let search = forest.add_search(&set, split);
            split.next[..3].fill(search);
        }
        forest.splits[at] = split;
    }
    let [targets] = columns(node, "leaf", ["targetids"], weights.len())?;
    for (at, &weight) in weights.iter().enumerate() {
        forest.votes.push(Vote {
            leaf: count + at,
            target: index(targets[at], usize::MAX)?,
            weight,
        });
    }
    let roots = node.ints("tree_roots").unwrap_or_default().iter();
    forest.roots = roots.map(|&root| index(root, count)).collect::<Result<_, _>>()?;
    Ok(forest)
}
