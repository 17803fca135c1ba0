//! Finds the places at which templates are worth trying.
//!
//! Each template's *spine*, the ops and constants on its longest path, goes into a trie. One walk
//! down from each node of the graph then meets only the templates whose spine is there, however many
//! others the trie holds.

use std::sync::Arc;

use pleach_graph::{Dag, NodeId, Table};
use rustc_hash::{FxHashMap, FxHashSet};

use super::scalars::fixed_scalars;
use super::search::{Match, Subject};
use super::template::{SpineOp, Template, resembles};
use super::terms::Head;

/// How deep the walk goes within one sum or product, which keeps it short in a long chain of them.
const MAX_REGROUPING: usize = 32;

/// The fixed scalars in a site's sum or product, however far it is taken apart.
#[derive(Clone, Copy)]
enum Constants {
    None,
    One(f64),
    Unknown,
}

impl Constants {
    fn of_each_node(dag: &Dag) -> Table<Self> {
        let (is_scalar, mut found) = (fixed_scalars(dag), dag.table(Self::None));
        for (id, node) in dag.nodes().filter(|(_, node)| Head::of(node).is_group()) {
            for &arg in &node.args {
                let more = match dag[arg].as_scalar() {
                    Some(value) => Self::One(value.to_f64()),
                    None if is_scalar[arg] => Self::Unknown,
                    None if Head::of(&dag[arg]) == Head::of(node) => found[arg],
                    None => Self::None,
                };
                found[id] = match (found[id], more) {
                    (Self::None, only) | (only, Self::None) => only,
                    _ => Self::Unknown,
                };
            }
        }
        found
    }

    fn may_come_to(self, wanted: Option<f64>) -> bool {
        match (self, wanted) {
            (_, None) | (Self::Unknown, _) => true,
            (Self::None, _) => false,
            (Self::One(own), Some(wanted)) => {
                resembles(own, wanted) || resembles(own.recip(), wanted)
            }
        }
    }
}

/// A state of the trie, and the constant on the way to it.
type Edge = (Option<f64>, usize);

/// A trie of spines. State 0 is its root.
pub(crate) struct Index {
    templates: Vec<Arc<Template>>,
    next: FxHashMap<(usize, Head), Vec<Edge>>,
    /// For each state, the templates whose spine ends there.
    ending: Vec<Vec<usize>>,
}

impl Index {
    pub(crate) fn new(templates: Vec<Arc<Template>>) -> Self {
        let (mut next, mut ending) = (FxHashMap::default(), vec![Vec::new()]);
        for (position, template) in templates.iter().enumerate() {
            let end = template.spine.iter().fold(0, |state, &SpineOp { head, constant }| {
                let edges: &mut Vec<Edge> = next.entry((state, head)).or_default();
                edges.iter().find(|edge| edge.0 == constant).map(|edge| edge.1).unwrap_or_else(
                    || {
                        edges.push((constant, ending.len()));
                        ending.push(Vec::new());
                        ending.len() - 1
                    },
                )
            });
            ending[end].push(position);
        }
        Self { templates, next, ending }
    }

    /// The number of templates.
    pub(crate) fn len(&self) -> usize {
        self.templates.len()
    }

    /// Every match in `dag`, in the order of its nodes, each with the position of its template.
    pub(crate) fn matches(&self, dag: &Dag) -> Vec<(usize, Match)> {
        if self.templates.is_empty() {
            return Vec::new();
        }
        let (mut found, mut subject, constants) = (Vec::new(), None, Constants::of_each_node(dag));
        for (id, _) in dag.nodes() {
            for position in self.candidates(dag, &constants, id) {
                let subject = subject.get_or_insert_with(|| Subject::new(dag));
                found.extend(self.templates[position].match_at(subject, id).map(|m| (position, m)));
            }
        }
        found
    }

    /// The templates whose spine starts at `root`.
    fn candidates(&self, dag: &Dag, constants: &Table<Constants>, root: NodeId) -> Vec<usize> {
        let onward = |state: usize, id: NodeId| {
            let edges = self.next.get(&(state, Head::of(&dag[id]))).into_iter().flatten();
            let open = edges.filter(move |(constant, _)| constants[id].may_come_to(*constant));
            open.map(move |&(_, next)| (next, id, 0))
        };
        let (mut pending, mut seen) = (Vec::from_iter(onward(0, root)), FxHashSet::default());
        let mut candidates = Vec::new();
        while let Some((state, id, regrouped)) = pending.pop() {
            if !seen.insert((state, id)) {
                continue;
            }
            if regrouped == 0 {
                candidates.extend(&self.ending[state]);
            }
            let head = Head::of(&dag[id]);
            for &arg in &dag[id].args {
                let below = Head::of(&dag[arg]);
                if below == head && head.is_group() && regrouped < MAX_REGROUPING {
                    pending.push((state, arg, regrouped + 1));
                }
                pending.extend(onward(state, arg));
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}
