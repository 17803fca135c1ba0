//! Joins stored nodes into kernels.
//!
//! Each stored node starts as a group of its own. In order, it tries to merge with the groups that
//! it reads, latest first, and then with a *sibling*: the last group that read the same buffer.
//! Two groups merge if they fit one set of loops, read each other only in step with those loops,
//! and have no third group between them.

use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;
use pleach_graph::{Dag, DeviceKind, Dim, GraphError, NodeId, Op, OpClass, Table};
use rustc_hash::FxHashSet;

use super::{MAX_REGION_NODES, Partition, Policy, Reason, Refusal, is_in_memory};
use crate::spread::Spread;
use crate::subgraph::{Subgraph, beneath_reshapes};

/// How many groups the search for a cycle visits before it gives up, which keeps it linear.
const MAX_CYCLE_SEARCH: usize = 256;

/// Where a stored node reads a buffer, relative to the position that it is at.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Access {
    InStep,
    Broadcast(Spread),
    Other,
}

/// The loops of a group, which run over `elements` positions.
#[derive(Clone, PartialEq)]
enum Loops {
    Map,
    Reduction(Spread),
    Product,
    Alone,
}

struct Group {
    members: Vec<NodeId>,
    loops: Loops,
    elements: Dim,
    nodes: usize,
    pin: Option<DeviceKind>,
    /// The buffers outside the group that it reads.
    reads: Vec<(NodeId, Access)>,
    /// A member of each group that reads this one.
    readers: Vec<NodeId>,
}

struct Grouping<'a> {
    dag: &'a Dag,
    stored: &'a Table<bool>,
    policy: Policy,
    sets: UnionFind<usize>,
    /// Indexed by the representative of each set.
    groups: Vec<Option<Group>>,
    /// For each buffer, the last stored node that reads it; none for a result, which outlives them all.
    last_reader: Table<Option<NodeId>>,
}

pub(super) fn partition(
    dag: &Dag,
    stored: &Table<bool>,
    policy: Policy,
) -> Result<Partition, GraphError> {
    let alone: Vec<_> =
        dag.nodes().map(|(id, _)| stored[id].then(|| Group::of(dag, stored, id))).collect();
    let mut last_reader = dag.table(None);
    for group in alone.iter().flatten() {
        group.reads.iter().for_each(|(buffer, _)| last_reader[*buffer] = Some(group.members[0]));
    }
    dag.results().for_each(|id| last_reader[beneath_reshapes(dag, id)] = None);
    let sets = UnionFind::new(dag.len());
    let mut grouping = Grouping { dag, stored, policy, sets, groups: alone, last_reader };
    let (mut refused, mut last_in_step) = (Vec::new(), dag.table(None));
    for (id, _) in dag.nodes().filter(|&(id, _)| stored[id]) {
        let reads = grouping.group(id).reads.clone();
        for &(producer, _) in reads.iter().filter(|(buffer, _)| stored[*buffer]) {
            grouping.group_mut(producer).readers.push(id);
        }
        for &(producer, _) in reads.iter().filter(|(buffer, _)| stored[*buffer]) {
            if let Err(reason) = grouping.merge(producer, id) {
                refused.push((producer, id, reason));
            }
        }
        for (buffer, _) in reads.iter().filter(|(_, access)| *access == Access::InStep) {
            if let Some(sibling) = last_in_step[*buffer].replace(id)
                && [sibling, id].iter().all(|&id| grouping.group(id).loops != Loops::Product)
            {
                // Siblings that stay apart lose nothing that was theirs, so this is no refusal.
                let _ = grouping.merge(sibling, id);
            }
        }
    }
    refused.retain(|&(a, b, _)| grouping.set(a) != grouping.set(b));
    refused.dedup();
    let refusals = refused.into_iter().map(|(producer, consumer, reason)| Refusal {
        producer: dag[producer].op.name(),
        consumer: dag[consumer].op.name(),
        origin: dag[consumer].origin.clone(),
        reason,
    });
    Ok(Partition { regions: grouping.regions()?, refusals: refusals.collect() })
}

impl Group {
    /// The stored node `root` with the nodes that are inlined into it.
    fn of(dag: &Dag, stored: &Table<bool>, root: NodeId) -> Self {
        let node = &dag[root];
        let (mut loops, spanned, first) = match node.op.class() {
            OpClass::Reduce => (
                Loops::Reduction(Spread::of_reduction(dag, root)),
                node.args[0],
                Some(Access::InStep),
            ),
            OpClass::Contraction => (Loops::Product, root, None),
            OpClass::Serial | OpClass::Opaque | OpClass::Region => (Loops::Alone, root, None),
            _ => (Loops::Map, root, None),
        };
        let step = |id, arg, access: &Access| access.through(dag, id, arg);
        let mut stack: Vec<_> = (node.args.iter())
            .map(|&arg| (arg, first.clone().unwrap_or_else(|| step(root, arg, &Access::InStep))))
            .collect();
        let (mut seen, mut reads) = (FxHashSet::default(), Vec::new());
        while let Some((id, access)) = stack.pop() {
            if !seen.insert((id, access.clone())) {
                continue;
            }
            if stored[id] || is_in_memory(dag, id) {
                reads.push((id, access));
            } else {
                // Only attention inlines a product.
                if dag[id].op == Op::MatMul {
                    loops = Loops::Product;
                }
                stack.extend(dag[id].args.iter().map(|&arg| (arg, step(id, arg, &access))));
            }
        }
        reads.sort_by_key(|(buffer, _)| std::cmp::Reverse(*buffer));
        Self {
            members: vec![root],
            loops,
            elements: dag[spanned].ty.shape.elements(),
            nodes: 1 + seen.len() - reads.len(),
            pin: node.origin.pin(),
            reads,
            readers: Vec::new(),
        }
    }

    /// Which of the two has loops that serve both.
    fn wider<'g>(&'g self, other: &'g Self) -> Result<&'g Self, Reason> {
        match (&self.loops, &other.loops) {
            (Loops::Alone, _) | (_, Loops::Alone) => Err(Reason::RunsAlone),
            (_, Loops::Map) if self.elements == other.elements => Ok(self),
            (Loops::Reduction(spread), Loops::Map) if spread.kept() == other.elements => Ok(self),
            (Loops::Reduction(a), Loops::Reduction(b)) if a == b => Ok(self),
            (Loops::Map, Loops::Reduction(_) | Loops::Product) => other.wider(self),
            _ => Err(Reason::DifferentLoops),
        }
    }
}

impl Access {
    /// How `arg` is accessed when its user `id` is accessed like this.
    fn through(&self, dag: &Dag, id: NodeId, arg: NodeId) -> Self {
        let (op, large, small) = (&dag[id].op, &dag[id].ty.shape, &dag[arg].ty.shape);
        if op.class() != OpClass::Elementwise && !matches!(op, Op::Reshape(_) | Op::Broadcast(_)) {
            Self::Other
        } else if small.elements() == large.elements() {
            self.clone()
        } else if *self == Self::InStep {
            Self::Broadcast(Spread::between(large, small))
        } else {
            Self::Other
        }
    }
}

impl Grouping<'_> {
    fn set(&self, id: NodeId) -> usize {
        self.sets.find(id.index())
    }

    fn group(&self, id: NodeId) -> &Group {
        self.groups[self.set(id)].as_ref().expect("a stored node has a group")
    }

    fn group_mut(&mut self, id: NodeId) -> &mut Group {
        let set = self.set(id);
        self.groups[set].as_mut().expect("a stored node has a group")
    }

    /// Merges the group of `earlier` with that of `current`, the node being placed.
    fn merge(&mut self, earlier: NodeId, current: NodeId) -> Result<(), Reason> {
        let sets = [self.set(earlier), self.set(current)];
        if sets[0] == sets[1] {
            return Ok(());
        }
        let (a, b) = (self.group(earlier), self.group(current));
        let (wider, pin) = (a.wider(b)?, a.pin.or(b.pin));
        if b.pin.is_some_and(|own| Some(own) != pin) {
            return Err(Reason::Pinned);
        }
        let (within, reads): (Vec<_>, Vec<_>) = a
            .reads
            .iter()
            .chain(&b.reads)
            .cloned()
            .partition(|(id, _)| sets.contains(&self.set(*id)));
        let is_in_step = |(_, access): &(NodeId, Access)| match (access, &wider.loops) {
            (Access::Broadcast(read), Loops::Reduction(reduced)) => read == reduced,
            _ => *access == Access::InStep,
        };
        if !within.iter().all(is_in_step) {
            return Err(Reason::Rearranged);
        }
        let nodes = a.nodes + b.nodes;
        if nodes > MAX_REGION_NODES {
            return Err(Reason::NodeCap);
        }
        let members = [&a.members[..], &b.members].concat();
        let is_written =
            |id: &&NodeId| self.last_reader[**id].is_none_or(|r| !sets.contains(&self.set(r)));
        let buffers: FxHashSet<_> =
            reads.iter().map(|(id, _)| id).chain(members.iter().filter(is_written)).collect();
        if buffers.len() > self.policy.max_buffers {
            return Err(Reason::BufferCap);
        }
        self.check_no_detour(sets[0], sets[1])?;
        self.check_no_detour(sets[1], sets[0])?;

        let (loops, elements) = (wider.loops.clone(), wider.elements.clone());
        let mut readers: Vec<_> =
            sets.iter().flat_map(|&set| self.groups[set].take()).flat_map(|g| g.readers).collect();
        self.sets.union(sets[0], sets[1]);
        let set = self.set(current);
        readers.retain(|&reader| self.set(reader) != set);
        self.groups[set] = Some(Group { members, loops, elements, nodes, pin, reads, readers });
        Ok(())
    }

    /// Refuses if data gets from `from` to `to` by way of a third group.
    fn check_no_detour(&self, from: usize, to: usize) -> Result<(), Reason> {
        let (mut seen, mut stack, mut visits) = (FxHashSet::default(), vec![from], 0);
        while let Some(set) = stack.pop() {
            for &reader in self.groups[set].iter().flat_map(|group| &group.readers) {
                let next = self.set(reader);
                visits += 1;
                if next == to && set != from {
                    return Err(Reason::Cycle);
                } else if visits > MAX_CYCLE_SEARCH {
                    return Err(Reason::CycleSearchCap);
                } else if next != to && seen.insert(next) {
                    stack.push(next);
                }
            }
        }
        Ok(())
    }

    fn regions(&self) -> Result<Vec<Subgraph>, GraphError> {
        let dag = self.dag;
        let mut is_read_outside = dag.table(false);
        dag.results().for_each(|id| is_read_outside[beneath_reshapes(dag, id)] = true);
        let mut order = DiGraph::<(), ()>::new();
        self.groups.iter().for_each(|_| _ = order.add_node(()));
        for (set, group) in self.groups.iter().enumerate() {
            for &(buffer, _) in group.iter().flat_map(|group| &group.reads) {
                is_read_outside[buffer] = true;
                order.add_edge(NodeIndex::new(self.set(buffer)), NodeIndex::new(set), ());
            }
        }
        let order = toposort(&order, None).expect("no merge makes a cycle");
        let groups = order
            .into_iter()
            .filter_map(|set| Some((set.index(), self.groups[set.index()].as_ref()?)));
        groups
            // A later result of a Fused node needs no kernel of its own.
            .filter(|(_, group)| !matches!(dag[group.members[0]].op, Op::Output(_)))
            .map(|(set, group)| {
                let mut outputs = group.members.clone();
                outputs.retain(|&id| is_read_outside[id]);
                outputs.sort_unstable();
                let takes_buffers =
                    group.loops == Loops::Alone && dag[outputs[0]].op.class() != OpClass::Serial;
                if takes_buffers {
                    return Subgraph::of_node(dag, outputs[0]);
                }
                Subgraph::extract(dag, &outputs, |id| self.stored[id] && self.set(id) != set)
            })
            .collect()
    }
}
