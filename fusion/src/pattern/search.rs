//! Pairs the nodes of a template with those of a site, by backtracking over a stack of goals.
//!
//! The choices are the order of a commutative op's operands, how far a site's sum or product is
//! taken apart and which term goes with which, and where a second output is. The site's own
//! spelling is always tried first.

use std::collections::VecDeque;
use std::fmt;

use pleach_graph::{DType, Dag, Dim, NodeId, Op, Origin, Sizes, Table};
use smallvec::SmallVec;

use super::Template;
use super::scalars::{agree, combine, fixed_scalars};
use super::shapes::{Filling, Fit, Misfit};
use super::terms::{Head, Term, attributes_agree, describe, parts};

/// The steps that one attempt may take for each node of the template. Sums of many like terms
/// could otherwise take factorial time.
const STEPS_PER_NODE: usize = 256;

/// How many nodes are looked at for a further output.
const MAX_OUTPUT_SEARCH: usize = 512;

/// A graph that is being searched.
pub(crate) struct Subject<'g> {
    pub(crate) dag: &'g Dag,
    pub(crate) is_scalar: Table<bool>,
    pub(crate) users: Table<SmallVec<[NodeId; 4]>>,
    is_transparent: fn(&Dag, NodeId) -> bool,
}

impl<'g> Subject<'g> {
    pub(crate) fn new(dag: &'g Dag) -> Self {
        Self::seeing_through(dag, |_, _| false)
    }

    /// One in which each node that `is_transparent` counts as its operand, unless it fills a hole.
    pub(crate) fn seeing_through(dag: &'g Dag, is_transparent: fn(&Dag, NodeId) -> bool) -> Self {
        Self { dag, is_scalar: fixed_scalars(dag), users: dag.users(), is_transparent }
    }

    fn beneath(&self, mut id: NodeId) -> NodeId {
        while (self.is_transparent)(self.dag, id) {
            id = self.dag[id].args[0];
        }
        id
    }
}

/// A site of a template. Its interior values may have users elsewhere, which then compute them too.
#[derive(Clone, Debug)]
pub(crate) struct Match {
    /// What fills each hole.
    pub(crate) holes: Vec<Filling>,
    /// The value of each output.
    pub(crate) outputs: Vec<NodeId>,
    /// The nodes that the kernel would compute, ascending.
    pub(crate) covered: Vec<NodeId>,
    /// The value of each of the template's names.
    pub(crate) sizes: Vec<Dim>,
    /// The site's axis for the first op that has one, or 0.
    pub(crate) axis: usize,
}

/// The place that comes closest to matching a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NearMiss {
    /// Where the node that differs was written.
    pub origin: Origin,
    /// The first difference.
    pub difference: String,
}

impl fmt::Display for NearMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Unknown => f.write_str(&self.difference),
            origin => write!(f, "nearest at {origin}, where {}", self.difference),
        }
    }
}

#[derive(Clone)]
enum Goal {
    /// A template's node is this node of the site.
    Pair(NodeId, NodeId),
    /// The rest of a sum or product.
    Terms(Terms),
    /// A template's output is somewhere.
    Output(NodeId),
}

#[derive(Clone)]
struct Terms {
    /// The template's terms that have no partner yet, other than fixed scalars.
    wanted: Vec<Term>,
    /// The site's terms that have none, the leftmost last.
    offered: Vec<Term>,
    /// The site's nodes that the template's own grouping would take apart.
    spelled_alike: Vec<NodeId>,
    scalars: Scalars,
}

/// Fixed scalars of the template and of the site, which must come to the same.
#[derive(Clone)]
struct Scalars {
    at: NodeId,
    group: Head,
    wanted: Vec<Term>,
    offered: Vec<Term>,
}

#[derive(Clone)]
struct State {
    goals: Vec<Goal>,
    paired: Table<Option<NodeId>>,
    covered: Vec<NodeId>,
    /// Scalars that cannot be compared until the names have values.
    deferred: Vec<Scalars>,
    progress: usize,
}

impl State {
    fn partner(&self, id: NodeId) -> NodeId {
        self.paired[id].expect("every goal is met")
    }
}

struct Search<'a> {
    template: &'a Template,
    subject: &'a Subject<'a>,
    /// The choices not yet tried, the most promising last.
    alternatives: Vec<State>,
    /// The furthest failure and its progress, if one is wanted.
    nearest: Option<&'a mut (usize, NearMiss)>,
}

impl Template {
    pub(super) fn match_at(&self, subject: &Subject<'_>, root: NodeId) -> Option<Match> {
        Search { template: self, subject, alternatives: Vec::new(), nearest: None }
            .run(root, Search::finish)
    }

    /// What fills each hole, if the ops at `root` are the template's, whatever their axes and shapes.
    pub(crate) fn holes_at(&self, subject: &Subject<'_>, root: NodeId) -> Option<Vec<NodeId>> {
        let search = Search { template: self, subject, alternatives: Vec::new(), nearest: None };
        search.run(root, |search, state| match &state.deferred[..] {
            [] => {
                Ok(search.template.dag().inputs().values().map(|&id| state.partner(id)).collect())
            }
            [scalars, ..] => Err((scalars.at, "a constant cannot be evaluated".into())),
        })
    }

    /// Why it matches nowhere in `subject`; `None` if it does match.
    pub(crate) fn near_miss(&self, subject: &Subject<'_>) -> Option<NearMiss> {
        let (dag, anchor) = (subject.dag, &self.dag()[self.anchor()]);
        let difference =
            format!("the pattern ends in {}, and the graph has none", describe(anchor));
        let mut nearest = (0, NearMiss { origin: Origin::Unknown, difference });
        for (root, _) in dag.nodes().filter(|(_, node)| Head::of(node) == Head::of(anchor)) {
            let (alternatives, nearest) = (Vec::new(), Some(&mut nearest));
            let search = Search { template: self, subject, alternatives, nearest };
            if search.run(root, Search::finish).is_some() {
                return None;
            }
        }
        Some(nearest.1)
    }
}

impl Search<'_> {
    /// What `finish` makes of the first pairing that it accepts.
    fn run<T>(mut self, root: NodeId, finish: fn(&Self, &State) -> Result<T, Misfit>) -> Option<T> {
        let (pattern, anchor) = (self.template.dag(), self.template.anchor());
        let mut roots = self.template.roots.clone();
        roots.sort_unstable();
        let mut goals: Vec<_> = roots.into_iter().map(Goal::Output).collect();
        goals.push(Goal::Pair(anchor, root));
        let (paired, covered, deferred) = (pattern.table(None), Vec::new(), Vec::new());
        let first = State { goals, paired, covered, deferred, progress: 1 };
        self.alternatives.push(first);
        for _ in 0..STEPS_PER_NODE * pattern.len() {
            let mut state = self.alternatives.pop()?;
            match state.goals.pop() {
                Some(Goal::Pair(wanted, offered)) => self.pair(state, wanted, offered),
                Some(Goal::Terms(terms)) => self.next_term(state, terms),
                Some(Goal::Output(output)) => self.find_output(state, output),
                None => match finish(&self, &state) {
                    Ok(found) => return Some(found),
                    Err((at, difference)) => self.fail(state.progress + 1, at, || difference),
                },
            }
        }
        self.fail(usize::MAX, root, || "the search over orders of terms reached its cap".into());
        None
    }

    fn fail(&mut self, progress: usize, at: NodeId, difference: impl FnOnce() -> String) {
        if let Some(nearest) = self.nearest.as_deref_mut().filter(|nearest| progress > nearest.0) {
            let origin = self.subject.dag[at].origin.clone();
            *nearest = (progress, NearMiss { origin, difference: difference() });
        }
    }

    fn differ(&mut self, state: &State, wanted: NodeId, offered: NodeId) {
        let (pattern, dag) = (self.template.dag(), self.subject.dag);
        self.fail(state.progress, offered, || {
            let (node, found) = (&pattern[wanted], describe(&dag[offered]));
            let name = match &node.op {
                Op::Input { name, .. } => format!("the hole {name:?}"),
                _ => describe(node),
            };
            match state.paired[wanted] {
                Some(_) => format!("the pattern uses {name} again, and the graph has {found}"),
                None => format!("the pattern has {name} and the graph has {found}"),
            }
        });
    }

    /// The node that would be the partner of `wanted`, where the graph has `offered`.
    fn seen_as(&self, wanted: NodeId, offered: NodeId) -> NodeId {
        if self.template.is_hole(wanted) { offered } else { self.subject.beneath(offered) }
    }

    /// Whether the two could be a pair, going by themselves alone.
    fn are_alike(&self, state: &State, wanted: NodeId, offered: NodeId) -> bool {
        let (template, subject, offered) =
            (self.template, self.subject, self.seen_as(wanted, offered));
        let (a, b) = (&template.dag()[wanted], &subject.dag[offered]);
        match state.paired[wanted] {
            Some(partner) => partner == offered,
            None if template.is_scalar[wanted] => subject.is_scalar[offered],
            None if subject.is_scalar[offered] => template.is_capture(wanted),
            None if template.is_hole(wanted) => true,
            None if Head::of(a).is_group() => Head::of(a) == Head::of(b),
            None => {
                Head::of(a) == Head::of(b)
                    && a.args.len() == b.args.len()
                    && attributes_agree(&a.op, &b.op)
            }
        }
    }

    fn pair(&mut self, mut state: State, wanted: NodeId, offered: NodeId) {
        let (template, dag, offered) =
            (self.template, self.subject.dag, self.seen_as(wanted, offered));
        if !self.are_alike(&state, wanted, offered) {
            return self.differ(&state, wanted, offered);
        }
        state.progress += 1;
        if template.is_scalar[wanted] {
            let [wanted, found] = [wanted, offered].map(|id| vec![Term::plain(id)]);
            let scalars = Scalars { at: offered, group: Head::Sum, wanted, offered: found };
            return self.compare(state, scalars);
        }
        if state.paired[wanted].replace(offered).is_some() || template.is_hole(wanted) {
            return self.alternatives.push(state);
        }
        state.covered.push(offered);
        let (node, operands) = (&template.dag()[wanted], &dag[offered].args);
        if Head::of(node).is_group() {
            state.goals.push(Goal::Terms(self.terms(wanted, offered)));
            return self.alternatives.push(state);
        }
        if matches!(node.op, Op::Binary(op) if op.is_commutative()) {
            let mut swapped = state.clone();
            swapped.goals.extend([1, 0].map(|i| Goal::Pair(node.args[i], operands[1 - i])));
            self.alternatives.push(swapped);
        }
        state.goals.extend(node.args.iter().zip(operands).rev().map(|(&a, &b)| Goal::Pair(a, b)));
        self.alternatives.push(state);
    }

    fn terms(&self, wanted: NodeId, offered: NodeId) -> Terms {
        let (template, dag) = (self.template, self.subject.dag);
        let group = Head::of(&dag[offered]);
        let (mut spelled_alike, mut pending) = (Vec::new(), vec![(wanted, offered)]);
        while let Some((wanted, offered)) = pending.pop() {
            spelled_alike.push(offered);
            let operands = template.dag()[wanted].args.iter().zip(&dag[offered].args);
            pending.extend(
                operands.map(|(&a, &b)| (a, b)).filter(|&(a, b)| {
                    template.dissolves_in(a, group) && Head::of(&dag[b]) == group
                }),
            );
        }
        let (scalars, wanted) =
            template.terms(wanted).into_iter().partition(|term| template.is_scalar[term.node]);
        Terms {
            wanted,
            offered: parts(dag, Term::plain(offered)).rev().collect(),
            spelled_alike,
            scalars: Scalars { at: offered, group, wanted: scalars, offered: Vec::new() },
        }
    }

    /// Decides about one term of the site: it is a scalar, a partner, or to be taken apart.
    fn next_term(&mut self, state: State, mut terms: Terms) {
        let subject = self.subject;
        let tensors = terms.offered.iter().filter(|term| !subject.is_scalar[term.node]).count();
        if tensors > terms.wanted.len() || (terms.offered.is_empty() && !terms.wanted.is_empty()) {
            let kind = if terms.scalars.group == Head::Sum { "sum" } else { "product" };
            let count = if terms.offered.is_empty() { "fewer" } else { "more" };
            return self.fail(state.progress, terms.scalars.at, || {
                format!("the graph's {kind} has {count} terms than the pattern's")
            });
        }
        let Some(term) = terms.offered.pop() else { return self.compare(state, terms.scalars) };
        let resume = |mut state: State, terms: Terms| {
            state.goals.push(Goal::Terms(terms));
            state
        };
        let mut choices = Vec::new();
        for (position, wanted) in terms.wanted.iter().enumerate() {
            if wanted.inverse == term.inverse
                && self.are_alike(&state, wanted.node, term.node)
                && !terms.wanted[..position].contains(wanted)
            {
                let (mut state, mut terms) = (state.clone(), terms.clone());
                terms.wanted.remove(position);
                state.progress += 1;
                if self.template.is_hole(wanted.node) {
                    state.paired[wanted.node] = Some(term.node);
                } else {
                    state.goals.push(Goal::Pair(wanted.node, term.node));
                }
                choices.push(resume(state, terms));
            }
        }
        let term = Term { node: subject.beneath(term.node), ..term };
        if subject.is_scalar[term.node] {
            terms.scalars.offered.push(term);
            choices.push(resume(state, terms));
        } else if Head::of(&subject.dag[term.node]) == terms.scalars.group {
            let rank = if terms.spelled_alike.contains(&term.node) { 0 } else { choices.len() };
            let mut state = state;
            state.covered.push(term.node);
            terms.offered.extend(parts(subject.dag, term).rev());
            choices.insert(rank, resume(state, terms));
        } else if choices.is_empty() {
            let likeliest = terms.wanted.iter().min_by_key(|wanted| wanted.inverse != term.inverse);
            let wanted = likeliest.expect("there are no more tensors than wanted terms");
            if wanted.inverse == term.inverse {
                self.differ(&state, wanted.node, term.node);
            } else {
                self.fail(state.progress, terms.scalars.at, || {
                    "only one of the pattern and the graph subtracts or divides by a term".into()
                });
            }
        }
        self.alternatives.extend(choices.into_iter().rev());
    }

    fn compare(&mut self, mut state: State, scalars: Scalars) {
        match self.scalars_agree(&scalars, &Sizes::default(), &Sizes::default()) {
            Some(Err(difference)) => return self.fail(state.progress, scalars.at, || difference),
            Some(Ok(())) => {}
            None => state.deferred.push(scalars),
        }
        self.alternatives.push(state);
    }

    /// `None` if the scalars hold a name that has no value.
    fn scalars_agree(
        &self,
        Scalars { at, group, wanted, offered }: &Scalars,
        template_sizes: &Sizes,
        site_sizes: &Sizes,
    ) -> Option<Result<(), String>> {
        let wanted = combine(self.template.dag(), *group, wanted, template_sizes)?;
        let offered = combine(self.subject.dag, *group, offered, site_sizes)?;
        Some(if agree(wanted, offered, self.subject.dag[*at].ty.dtype) {
            Ok(())
        } else {
            let [wanted, offered] = [wanted, offered].map(|value| value.cast(DType::F32));
            Err(format!("the pattern has the constant {wanted} and the graph has {offered}"))
        })
    }

    /// Tries the nodes downstream of those that are paired already, nearest first.
    fn find_output(&mut self, state: State, output: NodeId) {
        if state.paired[output].is_some() {
            return self.alternatives.push(state);
        }
        let paired = self.template.dag().nodes().filter_map(|(id, _)| state.paired[id]);
        let mut pending: VecDeque<_> = paired.filter(|&id| !self.subject.is_scalar[id]).collect();
        let mut seen = Vec::new();
        while let Some(id) = pending.pop_front().filter(|_| seen.len() < MAX_OUTPUT_SEARCH) {
            if !seen.contains(&id) {
                seen.push(id);
                pending.extend(&self.subject.users[id]);
            }
        }
        self.fail(state.progress, state.covered[0], || {
            format!("the pattern's output {} is not there", describe(&self.template.dag()[output]))
        });
        for id in seen.into_iter().rev() {
            if self.are_alike(&state, output, id) {
                let mut state = state.clone();
                state.goals.push(Goal::Pair(output, id));
                self.alternatives.push(state);
            }
        }
    }

    /// The match, once every node has a partner; or else the node at fault and the difference.
    fn finish(&self, state: &State) -> Result<Match, Misfit> {
        let (template, dag) = (self.template, self.subject.dag);
        let partner = |&id: &NodeId| state.partner(id);
        let outputs: Vec<_> = template.roots.iter().map(partner).collect();
        let holes: Vec<_> = template.dag().inputs().values().map(partner).collect();
        let mut covered = state.covered.clone();
        covered.sort_unstable();
        covered.dedup();
        if (1..outputs.len()).any(|i| outputs[..i].contains(&outputs[i])) {
            return Err((outputs[0], "two of the pattern's outputs would be one value".into()));
        }
        if holes.iter().any(|hole| covered.contains(hole)) || depends_on(dag, &holes, &outputs) {
            return Err((outputs[0], "a hole would need a value that the kernel computes".into()));
        }
        let fit = Fit::new(template, dag, &state.paired)?;
        // A name of the site stands for any size, so two arbitrary ones must both agree.
        for (scalars, seed) in
            state.deferred.iter().flat_map(|scalars| [(scalars, 5), (scalars, 61)])
        {
            fit.sample_sizes(seed)
                .and_then(|(own, site)| self.scalars_agree(scalars, &own, &site))
                .unwrap_or_else(|| Err("a constant cannot be evaluated".into()))
                .map_err(|difference| (scalars.at, difference))?;
        }
        Ok(Match { holes: fit.fillings()?, outputs, covered, sizes: fit.sizes(), axis: fit.axis() })
    }
}

/// Whether any of `values` is computed from any of `sources`.
fn depends_on(dag: &Dag, values: &[NodeId], sources: &[NodeId]) -> bool {
    let earliest = sources.iter().min();
    let (mut pending, mut seen) = (values.to_vec(), rustc_hash::FxHashSet::default());
    while let Some(id) = pending.pop() {
        if sources.contains(&id) {
            return true;
        } else if Some(&id) > earliest && seen.insert(id) {
            pending.extend(&dag[id].args);
        }
    }
    false
}
