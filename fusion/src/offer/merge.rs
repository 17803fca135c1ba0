//! Joins the regions that a match overlaps, and any that lie between them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::unionfind::UnionFind;
use petgraph::{Incoming, Outgoing};
use pleach_graph::{Dag, GraphError, NodeId, Table};
use rustc_hash::FxHashMap;

use crate::pattern::Match;
use crate::subgraph::{Subgraph, beneath_reshapes, cone};

/// What became of a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Merged {
    /// No match overlaps it.
    Untouched,
    /// It holds matches, and is still one generated kernel.
    Single,
    /// It holds matches, and was several.
    Several,
}

/// Regions that cover what `regions` do, with each match inside one, in an order in which they can
/// run.
pub(crate) fn around_matches(
    dag: &Dag,
    regions: Vec<Subgraph>,
    matches: &[(usize, Match)],
) -> Result<Vec<(Subgraph, Merged)>, GraphError> {
    if matches.is_empty() {
        return Ok(regions.into_iter().map(|region| (region, Merged::Untouched)).collect());
    }
    let mut producer = dag.table(None);
    for (position, region) in regions.iter().enumerate() {
        region.outputs.iter().for_each(|&id| producer[id] = Some(position));
    }
    let (mut sets, touched) = join_overlapped(dag, &regions, &producer, matches);
    let reads: Vec<(NodeId, usize, usize)> = (regions.iter().enumerate())
        .flat_map(|(reader, region)| region.inputs.iter().map(move |&id| (id, reader)))
        .map(|(id, reader)| (beneath_reshapes(dag, id), reader))
        .filter_map(|(id, reader)| Some((id, producer[id]?, reader)))
        .collect();
    for cycle in kosaraju_scc(&dependencies(&sets, &reads)) {
        cycle.iter().for_each(|&set| _ = sets.union(cycle[0], set));
    }

    let mut escapes = dag.table(false);
    dag.results().for_each(|id| escapes[beneath_reshapes(dag, id)] = true);
    reads.iter().for_each(|&(id, from, to)| escapes[id] |= !sets.equiv(from, to));
    let mut members = vec![Vec::new(); regions.len()];
    (0..regions.len()).for_each(|position| members[sets.find(position)].push(position));
    let merged = |set: usize| match members[set][..] {
        [only] if !touched[only] => Ok((regions[only].clone(), Merged::Untouched)),
        ref parts => {
            let outputs = parts.iter().flat_map(|&part| &regions[part].outputs).copied();
            let outputs: Vec<_> = outputs.filter(|&id| escapes[id]).collect();
            let outside = |id| producer[id].is_some_and(|other| sets.find(other) != set);
            let kind = if parts.len() == 1 { Merged::Single } else { Merged::Several };
            Ok((Subgraph::extract(dag, &outputs, outside)?, kind))
        }
    };
    run_order(dependencies(&sets, &reads)).into_iter().map(merged).collect()
}

/// The regions as sets, with those of one match in one set, and which regions a match overlaps.
fn join_overlapped(
    dag: &Dag,
    regions: &[Subgraph],
    producer: &Table<Option<usize>>,
    matches: &[(usize, Match)],
) -> (UnionFind<usize>, Vec<bool>) {
    // A cheap value is computed anew by each region that reads it.
    let outputs = matches.iter().flat_map(|(_, found)| &found.outputs);
    let mut computed_by: FxHashMap<_, _> = outputs.map(|&id| (id, Vec::new())).collect();
    for (position, region) in regions.iter().enumerate() {
        let is_foreign = |id| producer[id].is_some_and(|other| other != position);
        for id in cone(dag, &region.outputs, is_foreign).into_iter().filter(|&id| !is_foreign(id)) {
            computed_by.entry(id).and_modify(|regions| regions.push(position));
        }
    }
    let (mut sets, mut touched) = (UnionFind::new(regions.len()), vec![false; regions.len()]);
    for (_, found) in matches {
        let ends = found.outputs.iter().flat_map(|id| &computed_by[id]).copied();
        let overlapped: Vec<_> =
            ends.chain(found.covered.iter().filter_map(|&id| producer[id])).collect();
        for &position in &overlapped {
            sets.union(overlapped[0], position);
            touched[position] = true;
        }
    }
    (sets, touched)
}

fn dependencies(sets: &UnionFind<usize>, reads: &[(NodeId, usize, usize)]) -> Dependencies {
    let mut graph = Dependencies::default();
    (0..sets.len()).for_each(|position| _ = graph.add_node(sets.find(position)));
    let edges = reads.iter().map(|&(_, from, to)| (sets.find(from), sets.find(to)));
    graph.extend(edges.filter(|(from, to)| from != to));
    graph
}

type Dependencies = DiGraphMap<usize, (), rustc_hash::FxBuildHasher>;

/// The sets in an order in which they can run, as close to the search's own as can be.
fn run_order(graph: Dependencies) -> Vec<usize> {
    let waiting = |set| (set, graph.neighbors_directed(set, Incoming).count());
    let mut waiting: FxHashMap<_, _> = graph.nodes().map(waiting).collect();
    let mut ready: BinaryHeap<_> =
        graph.nodes().filter(|set| waiting[set] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(set)) = ready.pop() {
        order.push(set);
        for reader in graph.neighbors_directed(set, Outgoing) {
            if *waiting.entry(reader).and_modify(|count| *count -= 1).or_default() == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    order
}
