//! Finds the launches of a sequence that can be [joint](crate::codegen::joint) ones.
//!
//! Each launch gets the first *level* at which all that it must wait for is done, so those of one
//! level can run side by side. A tiny launch then moves down to those that read it, if nothing else
//! needs it sooner.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use pleach_graph::{Dim, Sizes};
use rustc_hash::FxHashMap;

use super::executable::Executable;
use super::gpu::Gpu;
use super::launches::GpuLaunch;
use crate::codegen::joint::{Joint, Member, Placed};

/// More would take too long to build, and to bind.
const MAX_MEMBERS: usize = 16;
const MAX_BUFFERS: usize = 64;

/// A pipeline is worth building if it spares a run this many dispatches.
const LEAST_SPARED: usize = 2;

/// The operations that all workgroups together may spend on a prologue, in about the time of a
/// dispatch. And the memory that it may take from each.
const MAX_PROLOGUE_OPERATIONS: f64 = 40e6;
const MAX_PROLOGUE_BYTES: i64 = 16 << 10;

/// Launches that do what others did.
#[derive(Default)]
pub(super) struct Joined {
    pub launches: Vec<GpuLaunch>,
    /// The most that each size may be.
    limits: IndexMap<Dim, i64>,
}

impl Joined {
    /// `launches` with joint ones in place of some, for the size bucket of `sizes`.
    pub fn new(gpu: &Arc<Gpu>, launches: &[GpuLaunch], sizes: &Sizes) -> Self {
        let mut joiner = Joiner::new(gpu, launches, sizes);
        let sets = joiner.sets();
        let forms = Vec::from_iter(sets.iter().map(|set| joiner.form(set)));
        let mut spared = FxHashMap::<&Form, usize>::default();
        for (form, _) in &forms {
            *spared.entry(form).or_default() += form.len() - 1;
        }
        spared.retain(|_, spared| *spared >= LEAST_SPARED);
        let (mut joined, mut built) = (Self::default(), FxHashMap::default());
        for (set, (form, buffers)) in sets.iter().zip(&forms) {
            let build = || joiner.build(set, buffers, &mut joined.limits);
            match spared.contains_key(form).then(|| built.entry(form).or_insert_with(build)) {
                Some(Some(executable)) => {
                    let (executable, outputs) =
                        (executable.clone(), buffers.iter().copied().collect());
                    joined.launches.push(GpuLaunch { executable, inputs: Vec::new(), outputs });
                }
                _ => joined.launches.extend(set.members().map(|at| launches[at].clone())),
            }
        }
        // A sequence looks for aliased buffers only if it has fewer launches than it was given.
        if joined.launches.len() == launches.len() {
            joined.launches = launches.to_vec();
        }
        joined
    }

    pub fn suits(&self, sizes: &Sizes) -> bool {
        self.limits.iter().all(|(dim, most)| dim.evaluate(sizes).is_some_and(|size| size <= *most))
    }
}

/// A launch, with the positions of the buffers that it really uses.
struct Node<'a> {
    launch: &'a GpuLaunch,
    /// There if it is brief.
    member: Option<&'a Member>,
    /// See [`Member::as_prologue`].
    operations: Option<f64>,
    reads: Vec<usize>,
    /// A fault flag is not among them, since any launch may set it at any time.
    writes: Vec<usize>,
    /// The launches that it must wait for, and those that must wait for it.
    earlier: IndexSet<usize>,
    later: Vec<usize>,
    level: usize,
    is_placed: bool,
}

/// Launches that are to be one.
#[derive(Clone, Default)]
struct Set {
    prologue: Vec<usize>,
    branches: Vec<Vec<usize>>,
}

impl Set {
    /// In an order in which they can run apart.
    fn members(&self) -> impl Iterator<Item = usize> + Clone {
        self.prologue.iter().chain(self.branches.iter().flatten()).copied()
    }
}

/// All that decides a set's shader: each member's executable, branch and operands.
type Form = Vec<(*const Executable, Option<usize>, Vec<Option<usize>>)>;

struct Joiner<'a> {
    gpu: &'a Arc<Gpu>,
    nodes: Vec<Node<'a>>,
    /// Each product that leads another, and that other.
    followers: FxHashMap<usize, usize>,
    sizes: &'a Sizes,
    /// The end of their bucket.
    greatest: Sizes,
}

impl<'a> Joiner<'a> {
    fn new(gpu: &'a Arc<Gpu>, launches: &'a [GpuLaunch], sizes: &'a Sizes) -> Self {
        let mut greatest = Sizes::default();
        for (name, size) in sizes.iter() {
            greatest.set(
                name.clone(),
                (size.clamp(1, i32::MAX.into()) as u64).next_power_of_two() as i64,
            );
        }
        let (nodes, followers) = Default::default();
        let mut joiner = Self { gpu, nodes, followers, sizes, greatest };
        let (mut writers, mut readers) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
        let (mut known, mut floor) = (FxHashMap::default(), 0);
        for (at, launch) in launches.iter().enumerate() {
            let (reads, writes) = launch.uses();
            let used = reads.iter().chain(&writes);
            let mut earlier: IndexSet<usize> =
                used.flat_map(|own| writers.get(own)).copied().collect();
            earlier.extend(writes.iter().flat_map(|own| readers.remove(own)).flatten());
            reads.iter().for_each(|&own| readers.entry(own).or_default().push(at));
            writers.extend(writes.iter().map(|&own| (own, at)));
            earlier.iter().for_each(|&other| joiner.nodes[other].later.push(at));
            let weigh = || {
                let member = launch
                    .executable
                    .as_member
                    .as_ref()
                    .filter(|own| own.is_brief(&joiner.greatest));
                (member, member.and_then(|own| own.as_prologue(&joiner.greatest, &gpu.caps)))
            };
            let (member, operations) =
                *known.entry(Arc::as_ptr(&launch.executable)).or_insert_with(weigh);
            let level =
                earlier.iter().map(|&other| joiner.nodes[other].level + 1).max().unwrap_or(0);
            let (later, is_placed) = Default::default();
            joiner.nodes.push(Node {
                launch,
                member,
                operations,
                reads,
                writes,
                earlier,
                later,
                level,
                is_placed,
            });
            if member.is_none() {
                // The others keep their order, which may suit the caches.
                floor = level.max(floor);
                joiner.nodes[at].level = floor;
            } else if let Some(leader) = joiner.leader_of(at) {
                joiner.followers.insert(leader, at);
                (joiner.nodes[at].level, joiner.nodes[at].is_placed) = (level - 1, true);
            }
        }
        joiner
    }

    /// The one product that `at` has to wait for longest, if it can follow that instead.
    fn leader_of(&self, at: usize) -> Option<usize> {
        let own = &self.nodes[at];
        let mut latest =
            own.earlier.iter().filter(|&&other| self.nodes[other].level + 1 == own.level);
        let (Some(&first), None) = (latest.next(), latest.next()) else { return None };
        let leader = &self.nodes[first];
        let stored = |input: usize| {
            leader.launch.outputs.iter().position(|&output| output == own.launch.inputs[input])
        };
        let suits = own.member?.can_follow(leader.member?, stored)
            && !leader.is_placed
            && !self.followers.contains_key(&first)
            && self.is_sound(&Set { prologue: Vec::new(), branches: vec![vec![first, at]] });
        suits.then_some(first)
    }

    /// Every launch in a set, in an order in which those can run.
    fn sets(&mut self) -> Vec<Set> {
        let count = self.nodes.iter().map(|node| node.level + 1).max().unwrap_or(0);
        let mut levels = vec![Vec::<Set>::new(); count];
        let is_product = |node: &Node| node.member.is_some_and(Member::is_product);
        for at in 0..self.nodes.len() {
            if is_product(&self.nodes[at]) {
                self.place(at, &mut levels);
            }
        }
        levels.iter_mut().flatten().for_each(|set| while self.extend_prologue(set) {});
        // From the end, so that what a launch reads is still free to become its prologue.
        for at in (0..self.nodes.len()).rev() {
            if self.nodes[at].member.is_some() && !self.nodes[at].is_placed {
                self.place(at, &mut levels);
                let set = levels[self.nodes[at].level].last_mut().expect("it has just been placed");
                while self.extend_prologue(set) {}
            }
        }
        (0..self.nodes.len()).for_each(|at| self.place(at, &mut levels));
        levels.concat()
    }

    /// Makes `at` a branch of the last set of its level, or else of a new one.
    fn place(&mut self, at: usize, levels: &mut [Vec<Set>]) {
        if std::mem::replace(&mut self.nodes[at].is_placed, true) {
            return;
        }
        let sets = &mut levels[self.nodes[at].level];
        let branch = Vec::from_iter([at].into_iter().chain(self.followers.get(&at).copied()));
        if let Some(set) = sets.last_mut().filter(|_| self.nodes[at].member.is_some()) {
            set.branches.push(branch.clone());
            if self.is_sound(set) {
                return;
            }
            set.branches.pop();
        }
        sets.push(Set { prologue: Vec::new(), branches: vec![branch] });
    }

    /// Adds one more launch to the prologue of `set`, if any suits.
    fn extend_prologue(&mut self, set: &mut Set) -> bool {
        let level = self.nodes[set.branches[0][0]].level;
        let is_within = |at: usize| set.members().any(|own| own == at);
        let sources = set.members().flat_map(|at| self.nodes[at].earlier.iter().copied());
        let sources = Vec::from_iter(sources.filter(|&at| {
            let Node { operations, later, is_placed, writes, .. } = &self.nodes[at];
            let is_read =
                set.members().any(|own| self.nodes[own].reads.iter().any(|it| writes.contains(it)));
            !is_placed
                && is_read
                && operations.is_some()
                && later.iter().all(|&other| is_within(other) || self.nodes[other].level > level)
        }));
        let longer = sources.into_iter().find_map(|at| {
            let longer = Set { prologue: [&[at], &set.prologue[..]].concat(), ..set.clone() };
            self.is_sound(&longer).then_some(longer)
        });
        let Some(longer) = longer else { return false };
        let first = &mut self.nodes[longer.prologue[0]];
        (first.level, first.is_placed, *set) = (level, true, longer);
        true
    }

    /// Whether `set` is right as one launch, and within the limits.
    fn is_sound(&self, set: &Set) -> bool {
        let mut used = IndexSet::<usize>::new();
        for Node { reads, writes, .. } in set.members().map(|at| &self.nodes[at]) {
            used.extend(reads);
            if !writes.iter().all(|&own| used.insert(own)) {
                return false;
            }
        }
        let members =
            |all: &'_ [usize]| Vec::from_iter(all.iter().flat_map(|&at| self.nodes[at].member));
        let (prologue, caps) = (members(&set.prologue), &self.gpu.caps);
        let operations: f64 = set.prologue.iter().flat_map(|&at| self.nodes[at].operations).sum();
        let outputs = prologue.iter().flat_map(|own| &own.kernel().outputs);
        let local_bytes: i64 = outputs.map(|output| self.most(&output.bytes())).sum();
        let products = set.branches.iter().flat_map(|branch| self.nodes[branch[0]].member);
        let products = products.filter(|own| own.is_product() && !prologue.is_empty());
        let groups: i64 = products.map(|own| self.most(&own.size())).sum();
        let most_bytes = MAX_PROLOGUE_BYTES.min(i64::from(caps.workgroup_bytes) / 2);
        set.members().count() <= MAX_MEMBERS
            && self.buffers(set).len() <= MAX_BUFFERS.min(caps.storage_bindings)
            && operations * groups as f64 <= MAX_PROLOGUE_OPERATIONS
            && local_bytes <= most_bytes
    }

    /// The most that `dim` is taken to be in this bucket.
    fn most(&self, dim: &Dim) -> i64 {
        dim.evaluate(self.sizes).max(dim.evaluate(&self.greatest)).unwrap_or(i32::MAX.into())
    }

    /// The positions of all the buffers that `set` uses.
    fn buffers(&self, set: &Set) -> IndexSet<usize> {
        let nodes = set.members().map(|at| &self.nodes[at]);
        nodes.flat_map(|node| node.reads.iter().chain(&node.launch.outputs)).copied().collect()
    }

    fn form(&self, set: &Set) -> (Form, IndexSet<usize>) {
        let buffers = self.buffers(set);
        let form = set.members().map(|at| {
            let GpuLaunch { executable, inputs, outputs } = self.nodes[at].launch;
            let branch = set.branches.iter().position(|branch| branch.contains(&at));
            let operands = inputs.iter().chain(outputs).map(|own| buffers.get_index_of(own));
            (Arc::as_ptr(executable), branch, operands.collect())
        });
        (form.collect(), buffers)
    }

    fn build(
        &self,
        set: &Set,
        buffers: &IndexSet<usize>,
        limits: &mut IndexMap<Dim, i64>,
    ) -> Option<Arc<Executable>> {
        let placed = |&at: &usize| {
            let Node { launch, member, .. } = &self.nodes[at];
            // An input that is never read has no place.
            let [inputs, outputs] = [&launch.inputs, &launch.outputs].map(|positions| {
                positions
                    .iter()
                    .map(|own| buffers.get_index_of(own).unwrap_or(usize::MAX))
                    .collect()
            });
            Placed { member: member.expect("only members are joined"), inputs, outputs }
        };
        let prologue = Vec::from_iter(set.prologue.iter().map(placed));
        let branches =
            Vec::from_iter(set.branches.iter().map(|own| Vec::from_iter(own.iter().map(placed))));
        let written =
            prologue.iter().flat_map(|own| own.outputs.iter().zip(&own.member.kernel().outputs));
        let locals: IndexMap<_, _> = written
            .map(|(&at, output)| (at, (output.bytes(), self.most(&output.bytes()) as u32)))
            .collect();
        let sizes = prologue.iter().chain(branches.iter().flatten()).map(|own| own.member.size());
        let named = sizes.chain(locals.values().map(|(bytes, _)| bytes.clone()));
        limits.extend(
            named.filter(|dim| dim.known().is_none()).map(|dim| (dim.clone(), self.most(&dim))),
        );

        let program = Joint { prologue, branches, locals }.generate(&self.gpu.caps)?;
        let built = Executable::generated(self.gpu, program, self.sizes);
        let stay_apart = |error: &_| tracing::warn!("brief kernels stay apart: {error}");
        built.inspect_err(stay_apart).ok().map(Arc::new)
    }
}
