//! The arms of a Branch that use adopted kernels, each for a set of matches that do not overlap.

use std::cmp::Reverse;

use indexmap::IndexSet;
use pleach_graph::{Dag, DeviceKind, NodeId, Op};
use rustc_hash::FxHashMap;

use super::call::Call;
use super::{Catalog, Offer};
use crate::pattern::Match;

/// The most such arms in one Branch. Each is measured, and there are exponentially many sets.
pub(crate) const MAX_ADOPTED_ARMS: usize = 32;

/// An adopted kernel at one of its matches.
struct Candidate<'o> {
    offer: &'o Offer,
    found: Match,
    call: Call,
}

/// Ways to compute `body` with adopted kernels and primitives, the most promising first.
pub(crate) fn bodies(
    body: &Dag,
    Catalog { offers, index }: &Catalog,
) -> Vec<(Option<DeviceKind>, Dag)> {
    let candidate = |(position, found): (usize, Match)| {
        let offer = &offers[position];
        Some(Candidate { offer, call: Call::new(body, &found, offer)?, found })
    };
    let mut candidates: Vec<_> = index.matches(body).into_iter().filter_map(candidate).collect();
    candidates.sort_by_key(|candidate| Reverse(candidate.found.covered.len()));
    let arm = |set: Vec<usize>| {
        let set: Vec<_> = set.into_iter().map(|position| &candidates[position]).collect();
        Some((set.iter().find_map(|own| own.offer.device), substitute(body, &set)?))
    };
    sets(&candidates).into_iter().filter_map(arm).take(MAX_ADOPTED_ARMS + 1).collect()
}

/// Each kernel wherever it fits; that and then the others; and each candidate alone.
fn sets(candidates: &[Candidate<'_>]) -> IndexSet<Vec<usize>> {
    let grow = |mut set: Vec<usize>, admits: &dyn Fn(&Offer) -> bool| {
        for (position, candidate) in
            candidates.iter().enumerate().filter(|(_, candidate)| admits(candidate.offer))
        {
            let is_apart = |&other: &usize| {
                candidate
                    .found
                    .covered
                    .iter()
                    .all(|id| !candidates[other].found.covered.contains(id))
            };
            if set.iter().all(is_apart) {
                set.push(position);
            }
        }
        set.sort_unstable();
        set
    };
    let kernels: IndexSet<_> =
        candidates.iter().map(|candidate| (candidate.offer.id, candidate.offer.device)).collect();
    let mut sets: IndexSet<_> =
        kernels.iter().map(|&(id, _)| grow(Vec::new(), &|offer| offer.id == id)).collect();
    for set in sets.clone() {
        let device = candidates[set[0]].offer.device;
        sets.insert(grow(set, &|offer| offer.device.is_none() || offer.device == device));
    }
    sets.extend((0..candidates.len()).map(|position| vec![position]));
    sets
}

/// `body` with a Fused node for each of `candidates`; `None` if they would wait for each other.
fn substitute(body: &Dag, candidates: &[&Candidate<'_>]) -> Option<Dag> {
    let candidate_of: FxHashMap<NodeId, &Candidate<'_>> = (candidates.iter())
        .flat_map(|&candidate| candidate.found.outputs.iter().map(move |&id| (id, candidate)))
        .collect();
    let (mut new, mut moved) = (Dag::default(), FxHashMap::<NodeId, NodeId>::default());
    let roots: Vec<_> = body.inputs().values().copied().chain(body.results()).collect();
    for root in roots {
        let mut path = vec![root];
        while let Some(&id) = path.last().filter(|_| !moved.contains_key(&root)) {
            let needs: Vec<_> = match candidate_of.get(&id) {
                Some(candidate) => candidate.call.operands.keys().copied().collect(),
                None => body[id].args.to_vec(),
            };
            if let Some(&missing) = needs.iter().find(|need| !moved.contains_key(need)) {
                (path.len() <= body.len()).then(|| path.push(missing))?;
                continue;
            }
            path.pop();
            let args: Vec<_> = needs.iter().map(|need| moved[need]).collect();
            match candidate_of.get(&id) {
                Some(candidate) => {
                    let results = push_call(&mut new, candidate, args, body)?;
                    moved.extend(candidate.found.outputs.iter().copied().zip(results));
                }
                None => _ = moved.insert(id, new.push_like(&body[id], &args).ok()?),
            }
        }
    }
    new.copy_results(body, |id| moved[&id]).ok()?;
    new.pruned().ok()
}

/// Adds the Fused node of `candidate`, after the copies that make its operands whole.
fn push_call(
    dag: &mut Dag,
    candidate: &Candidate<'_>,
    mut args: Vec<NodeId>,
    body: &Dag,
) -> Option<Vec<NodeId>> {
    let origin = &body[candidate.found.outputs[0]].origin;
    for (arg, shape) in args.iter_mut().zip(candidate.call.operands.values()) {
        if dag[*arg].ty.shape != *shape {
            *arg = dag.push(Op::Broadcast(shape.clone()), &[*arg], origin.clone()).ok()?;
        }
    }
    let first = dag.push(candidate.call.op.clone(), &args, origin.clone()).ok()?;
    let later = (1..candidate.found.outputs.len())
        .map(|position| dag.push(Op::Output(position), &[first], origin.clone()).ok());
    [Some(first)].into_iter().chain(later).collect()
}
