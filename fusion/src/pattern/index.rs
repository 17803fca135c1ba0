//! Finds the places at which templates are worth trying.
//!
//! Each template's *spine*, the ops on its longest path, goes into a trie. One walk down from each
//! node of the graph then meets only the templates whose spine is there, however many others the
//! trie holds.

use pleach_graph::{Dag, NodeId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Template;
use super::search::{Match, Subject};
use super::terms::Head;

/// How deep the walk goes within one sum or product, which keeps it short in a long chain of them.
const MAX_REGROUPING: usize = 32;

/// A trie of spines. State 0 is its root.
pub(crate) struct Index<'t> {
    templates: Vec<&'t Template>,
    next: FxHashMap<(usize, Head), usize>,
    /// For each state, the templates whose spine ends there.
    ending: Vec<Vec<usize>>,
}

impl<'t> Index<'t> {
    pub(crate) fn new(templates: Vec<&'t Template>) -> Self {
        let (mut next, mut ending) = (FxHashMap::default(), vec![Vec::new()]);
        for (position, template) in templates.iter().enumerate() {
            let end = template.spine.iter().fold(0, |state, &head| {
                *next.entry((state, head)).or_insert_with(|| {
                    ending.push(Vec::new());
                    ending.len() - 1
                })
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
        let (mut found, mut subject) = (Vec::new(), None);
        for (id, _) in dag.nodes() {
            for position in self.candidates(dag, id) {
                let subject = subject.get_or_insert_with(|| Subject::new(dag));
                found.extend(self.templates[position].match_at(subject, id).map(|m| (position, m)));
            }
        }
        found
    }

    /// The templates whose spine starts at `root`.
    fn candidates(&self, dag: &Dag, root: NodeId) -> Vec<usize> {
        let Some(&first) = self.next.get(&(0, Head::of(&dag[root]))) else { return Vec::new() };
        let (mut pending, mut seen) = (vec![(first, root, 0)], FxHashSet::default());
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
                pending.extend(self.next.get(&(state, below)).map(|&next| (next, arg, 0)));
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}
