//! Which nodes are stored, and which are computed wherever they are read.
//!
//! Going from the results back, each node learns how it would be read if it were inlined: by which
//! stored nodes, through which views, and how many times. It is inlined if that costs little or no
//! extra work. A last pass forward cuts what has grown too large for one kernel.

use std::hash::BuildHasher;

use pleach_graph::{DType, Dag, Dim, NodeId, Op, OpClass, Table};
use pleach_kernel::{RANDOM_COST, binary_cost, unary_cost};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::codes::Codes;
use super::{MAX_REGION_NODES, Policy, is_in_memory, nominal};
use crate::composites::Attentions;
use crate::spread::is_short_reduction;
use crate::subgraph::beneath_reshapes;

/// How many times over a light value may be computed. A five-point stencil of one stays within it.
const MAX_RECOMPUTATION: f64 = 6.0;

/// A value this many times as large as its sources, such as the distances between all pairs of
/// points, is dearer to store than to compute again for each of a point's coordinates.
const PAIRWISE_GROWTH: f64 = 16.0;
const COORDINATES: f64 = 4.0;

/// A value of this many plain operations on one buffer is cheaper to compute than to store.
const TRIVIAL_COST: u32 = 2;

/// How many ways one kernel may read one node. Each is lowered apart, so ladders of views would
/// otherwise grow exponentially.
const MAX_PATHS: usize = 16;

/// How many times one kernel's body may hold one node, counting each unrolled tap of a reduction
/// and each operand of a concatenation or gather that it is reached through.
const MAX_COPIES: usize = 64;

/// How many views a value may be read through. Each reader of a longer chain would spend more on
/// its indices than a copy costs.
const MAX_VIEWS: usize = 24;

/// From this many channels, a convolution is slow to read an operand whose channels lie apart.
const MANY_CHANNELS: f64 = 8.0;

/// One way in which a node would be read.
#[derive(Clone, Copy)]
struct Read {
    /// The stored node that it would be computed for.
    root: NodeId,
    /// A hash of the views on the way; reads along one path are the same read.
    path: u64,
    /// A hash of the operands that were taken on the way, which tells apart the places along one path.
    fork: u64,
    /// At how many places the root's body would hold it.
    copies: usize,
    /// How many views are on the way.
    views: usize,
    /// How many elements would be computed.
    times: f64,
    /// How many times over the root is itself read.
    root_repeats: f64,
    /// Whether a matmul would read it, and so read each element many times more.
    by_product: bool,
    /// Whether that matmul has one row or column, and so takes each element just once after all.
    by_thin_product: bool,
    /// Whether it would be read as the taps of windows.
    by_window: bool,
    /// Whether a gather would pick among its elements.
    by_gather: bool,
    /// Whether it would be multiplied by a quantised value, as one itself.
    by_codes: bool,
}

/// What is known of a node from its operands.
#[derive(Clone, Copy, Default)]
struct Ancestry {
    /// It depends on no input.
    fixed: bool,
    /// Its cost in plain operations, back to views and sources, if there are no others on the way.
    light: Option<u32>,
    /// How many buffers those operations read, counting repeats.
    buffers: u32,
    /// The elements of the largest buffer that it would be computed from, if all were inlined.
    largest_source: f64,
}

impl Ancestry {
    fn is_trivial(self) -> bool {
        self.light.is_some_and(|cost| cost <= TRIVIAL_COST) && self.buffers <= 1
    }
}

pub(super) fn stored_nodes(dag: &Dag, policy: Policy) -> Table<bool> {
    let ancestry = ancestry(dag);
    let codes = Codes::of(dag, |id| ancestry[id].fixed, |id| ancestry[id].largest_source);
    let mut stored = needed_in_memory(dag);
    let [streamed, scores, attended] = streamed_attention(dag, policy, &mut stored);
    let mut reads: Table<Vec<Read>> = dag.table(Vec::new());
    for (id, node) in dag.nodes().rev() {
        let mut own = distinct(std::mem::take(&mut reads[id]));
        if node.op.class() == OpClass::Source || (own.is_empty() && !stored[id]) {
            continue;
        }
        let root_repeats =
            own.iter().map(|read| read.times).fold(0.0, f64::max) / elements(dag, id);
        let once = |root| Read {
            root,
            root_repeats,
            path: 0,
            fork: 0,
            copies: 1,
            views: 0,
            times: elements(dag, id),
            by_product: false,
            by_thin_product: false,
            by_window: false,
            by_gather: false,
            by_codes: false,
        };
        if scores[id] {
            own = vec![once(own[0].root)];
        }
        let stays_codes =
            codes.is_dequantised(id) && own.iter().all(|read| suits_codes(dag, id, read));
        stored[id] |= !streamed[id]
            && !is_attended_in_passing(&own, ancestry[id], &attended)
            && (codes.is_requantised(id)
                || !may_inline(dag, id, &own, ancestry[id], stays_codes, policy));
        if stored[id] {
            own = vec![once(id)];
        }
        if codes.are_multiplied_by(node) {
            own.iter_mut().for_each(|read| read.by_codes = true);
        }
        for (operand, &arg) in node.args.iter().enumerate() {
            reads[arg].extend(own.iter().map(|&read| through(dag, id, operand, read)));
        }
    }
    cut_large_trees(dag, &mut stored, &streamed, &codes, policy);
    stored
}

/// One read for each root and path.
fn distinct(mut reads: Vec<Read>) -> Vec<Read> {
    reads.sort_unstable_by_key(|read| (read.root, read.path, read.fork));
    reads.dedup_by_key(|read| (read.root, read.path, read.fork));
    reads.dedup_by(|read, kept| {
        let is_same = (read.root, read.path) == (kept.root, kept.path);
        if is_same {
            kept.copies += read.copies;
        }
        is_same
    });
    reads
}

fn elements(dag: &Dag, id: NodeId) -> f64 {
    nominal(&dag[id].ty.shape.elements())
}

/// The results, pinned nodes, and the operands of ops that take nothing but buffers.
fn needed_in_memory(dag: &Dag) -> Table<bool> {
    let operands = dag.nodes().flat_map(|(_, node)| match node.op {
        Op::Scatter { .. } | Op::UpdateSlice { .. } => &node.args[..1],
        _ if matches!(node.op.class(), OpClass::Opaque | OpClass::Region) => &node.args[..],
        _ => &[],
    });
    let pinned = dag.nodes().filter(|(_, node)| node.origin.pin().is_some()).map(|(id, _)| id);
    let mut stored = dag.table(false);
    for id in
        dag.results().chain(operands.copied()).chain(pinned).map(|id| beneath_reshapes(dag, id))
    {
        stored[id] = dag[id].op.class() != OpClass::Source;
    }
    stored
}

/// The nodes inside an attention, its scores among them, and its result, which is also `stored`.
fn streamed_attention(dag: &Dag, policy: Policy, stored: &mut Table<bool>) -> [Table<bool>; 3] {
    let [mut streamed, mut scores, mut results] = [(); 3].map(|()| dag.table(false));
    if policy.bold {
        let attentions = Attentions::new(dag);
        for (id, _) in dag.nodes().rev() {
            if let Some(attention) = attentions.around(id).filter(|_| !streamed[id])
                && attention.interior.iter().all(|&inner| dag[inner].origin.pin().is_none())
            {
                attention.interior.iter().for_each(|&inner| streamed[inner] = true);
                (scores[attention.scores], stored[attention.result]) = (true, true);
                results[attention.result] = true;
            }
        }
    }
    [streamed, scores, results]
}

fn ancestry(dag: &Dag) -> Table<Ancestry> {
    let mut ancestry = dag.table(Ancestry::default());
    for (id, node) in dag.nodes() {
        let operands = || node.args.iter().map(|&arg| ancestry[arg]);
        let fixed = !matches!(node.op, Op::Input { .. }) && operands().all(|operand| operand.fixed);
        let cost = match node.op {
            Op::Unary(op) => unary_cost(op),
            Op::Binary(op) => binary_cost(op),
            Op::Random(_) => RANDOM_COST,
            _ => 1,
        };
        let buffers = operands().fold(0_u32, |sum, operand| sum.saturating_add(operand.buffers));
        let (light, buffers) = match node.op.class() {
            OpClass::Source | OpClass::Generator => (Some(0), is_in_memory(dag, id).into()),
            OpClass::View if matches!(node.op, Op::Reshape(_)) => {
                (ancestry[node.args[0]].light, buffers)
            }
            OpClass::View => (Some(0), buffers.min(1)),
            // Loads of eight-byte elements are too slow to repeat.
            OpClass::Elementwise if cost == 1 => {
                let is_wide =
                    |&arg: &NodeId| dag[arg].ty.dtype.size() == 8 && ancestry[arg].buffers > 0;
                let sum = operands()
                    .try_fold(1_u32, |sum, operand| Some(sum.saturating_add(operand.light?)));
                (sum.filter(|_| !node.args.iter().any(is_wide)), buffers)
            }
            _ => (None, 1),
        };
        let is_inlinable = is_short_reduction(dag, id)
            || matches!(node.op.class(), OpClass::View | OpClass::Elementwise);
        let largest_source = match is_inlinable {
            true => operands().map(|operand| operand.largest_source).fold(0.0, f64::max),
            false => elements(dag, id),
        };
        ancestry[id] = Ancestry { fixed, light, buffers, largest_source };
    }
    ancestry
}

/// Whether it is a trivial step, such as a scale, on the way into an attention that is `attended`.
/// Storing it would take a kernel of its own.
fn is_attended_in_passing(reads: &[Read], ancestry: Ancestry, attended: &Table<bool>) -> bool {
    let is_step = ancestry.is_trivial() && ancestry.light != Some(0);
    is_step
        && matches!(reads, [only] if attended[only.root] && only.views <= MAX_VIEWS && only.copies == 1)
}

/// Whether `read` is better served by codes than by the values that they stand for.
fn suits_codes(dag: &Dag, id: NodeId, read: &Read) -> bool {
    read.by_codes || (!read.by_product && read.times <= MAX_RECOMPUTATION * elements(dag, id))
}

fn may_inline(
    dag: &Dag,
    id: NodeId,
    reads: &[Read],
    ancestry: Ancestry,
    stays_codes: bool,
    policy: Policy,
) -> bool {
    let op = &dag[id].op;
    let is_too_much = |paths: &[Read]| {
        paths.len() > MAX_PATHS
            || paths.iter().map(|read| read.copies).sum::<usize>() > MAX_COPIES
            || paths.iter().any(|read| read.views > MAX_VIEWS)
    };
    if reads.chunk_by(|a, b| a.root == b.root).any(is_too_much) {
        return op.class() == OpClass::Generator;
    }
    let is_thin = policy.bold && reads.iter().all(|read| read.by_thin_product == read.by_product);
    let by_product = reads.iter().any(|read| read.by_product) && (ancestry.fixed || !is_thin);
    match op.class() {
        OpClass::Generator => return true,
        _ if stays_codes => return true,
        // A product reads fastest from one strided buffer.
        OpClass::View if by_product && matches!(op, Op::Concat { .. }) => return false,
        OpClass::View if !ancestry.fixed && slows_products(dag, id, reads) => return false,
        OpClass::View if !policy.bold && slows_gathers(dag, id, reads) => return false,
        OpClass::View => return !reads.iter().any(|read| slows_windows(dag, id, read, policy)),
        OpClass::Elementwise | OpClass::Gather => {}
        OpClass::Reduce if is_short_reduction(dag, id) && !is_spread_back(dag, id, reads) => {}
        _ => return false,
    }
    if by_product {
        // Widening weights ahead of the product would undo the point of storing them narrow.
        return ancestry.fixed && op.class() == OpClass::Elementwise;
    }
    let repeats = reads.iter().map(|read| read.times).sum::<f64>() / elements(dag, id).max(1.0);
    // Its operand is half the size, so that is the one to store.
    let widens = matches!(op, Op::Cast(DType::F32)) && dag[dag[id].args[0]].ty.dtype.is_half();
    let is_pairwise =
        elements(dag, id) >= PAIRWISE_GROWTH * ancestry.largest_source && repeats <= COORDINATES;
    let is_worth_recomputing = policy.bold
        && (ancestry.light.is_some() || is_pairwise)
        && repeats <= MAX_RECOMPUTATION
        && reads.iter().all(|read| read.root == reads[0].root);
    repeats <= 1.0 || widens || ancestry.is_trivial() || is_worth_recomputing
}

/// Whether the reduction `id` goes into a value that is broadcast to its former size, as a norm
/// does. Only a stored reduction gives a kernel the loops for both.
fn is_spread_back(dag: &Dag, id: NodeId, reads: &[Read]) -> bool {
    let (rows, full) = (elements(dag, id), elements(dag, dag[id].args[0]));
    let spreads = |read: &Read| {
        dag[read.root].op.class() == OpClass::Elementwise
            && elements(dag, read.root) == rows
            && read.root_repeats * rows == full
    };
    full > rows && reads.iter().any(spreads)
}

/// Whether a product would read `id` in short runs that lie far apart, over and over. So it is with the
/// weights of a convolution that are being trained, whose taps are innermost.
fn slows_products(dag: &Dag, id: NodeId, reads: &[Read]) -> bool {
    let (Op::Permute(order), shape) = (&dag[id].op, &dag[id].ty.shape) else { return false };
    let axes =
        Vec::from_iter(order.iter().zip(shape.iter()).filter(|(_, size)| **size != Dim::ONE));
    let is_apart = axes.iter().rev().skip(2).any(|&(&axis, size)| {
        axes.iter().all(|&(&other, _)| other <= axis) && nominal(size) < MANY_CHANNELS
    });
    is_apart && reads.iter().any(|read| read.by_product && !read.by_thin_product && !read.by_window)
}

/// Whether gathers take the rows of `id` several times over, though their elements lie apart.
fn slows_gathers(dag: &Dag, id: NodeId, reads: &[Read]) -> bool {
    let times: f64 = reads.iter().filter(|read| read.by_gather).map(|read| read.times).sum();
    matches!(&dag[id].op, Op::Permute(order) if order.last() != order.iter().max())
        && times >= 2.0 * elements(dag, id)
}

/// Whether the view `id` costs more for each tap of a window than one copy of it does.
fn slows_windows(dag: &Dag, id: NodeId, read: &Read, policy: Policy) -> bool {
    let node = &dag[id];
    match &node.op {
        _ if !read.by_window => false,
        // A product skips the padding by address. A depthwise convolution or a pool tests each tap.
        Op::Pad { .. } => !policy.bold && !read.by_product,
        Op::Permute(order) if read.by_product => {
            let axes = || order.iter().zip(node.ty.shape.iter()).filter(|(_, n)| **n != Dim::ONE);
            axes().next_back().is_some_and(|(innermost, channels)| {
                axes().any(|(axis, _)| axis > innermost)
                    && (!policy.bold || nominal(channels) >= MANY_CHANNELS)
            })
        }
        _ => false,
    }
}

/// How an `operand` of `id` is read when `id` is read as `read`.
fn through(dag: &Dag, id: NodeId, operand: usize, mut read: Read) -> Read {
    let (op, arg) = (&dag[id].op, dag[id].args[operand]);
    let is_in_step = op.class() == OpClass::Elementwise || matches!(op, Op::Reshape(_));
    if is_in_step && dag[arg].ty.shape.elements() == dag[id].ty.shape.elements() {
        return read;
    }
    let path = match op.class() {
        OpClass::Elementwise => FxBuildHasher.hash_one((read.path, &dag[id].ty.shape)),
        _ => FxBuildHasher.hash_one((read.path, id)),
    };
    if matches!(op, Op::UpdateSlice { .. }) && operand == 1 && !may_read(dag, arg, dag[id].args[0])
    {
        read.times = elements(dag, arg);
    }
    if op.class() == OpClass::Reduce {
        let (all, rows) = (elements(dag, arg), elements(dag, id).max(1.0));
        read.times = read.times * all / rows;
        read.copies *= if is_short_reduction(dag, id) { (all / rows) as usize } else { 1 };
    } else if op.class() != OpClass::Elementwise {
        read.fork = FxBuildHasher.hash_one((read.fork, operand));
        read.views += 1;
    }
    let by_thin_product = match dag[id].args[..] {
        [left, right] if *op == Op::MatMul => {
            let reuse = if arg == left {
                dag[right].ty.shape.last()
            } else {
                dag[left].ty.shape.iter().nth_back(1)
            };
            reuse == Some(&Dim::ONE)
                && elements(dag, arg) > elements(dag, if arg == left { right } else { left })
        }
        _ => read.by_thin_product,
    };
    let by_product = read.by_product || *op == Op::MatMul;
    let by_window = read.by_window || matches!(op, Op::Window { .. });
    let by_gather = read.by_gather || (op.class() == OpClass::Gather && operand == 0);
    Read { path, by_product, by_thin_product, by_window, by_gather, ..read }
}

/// Whether a kernel that inlined `id` might read `buffer`, and so could not update that in place.
fn may_read(dag: &Dag, id: NodeId, buffer: NodeId) -> bool {
    let (buffer, mut pending) = (beneath_reshapes(dag, buffer), vec![id]);
    for _ in 0..MAX_REGION_NODES {
        let Some(id) = pending.pop() else { return false };
        if id == buffer {
            break;
        } else if dag[id].op.class() != OpClass::Contraction {
            pending.extend(&dag[id].args);
        }
    }
    true
}

/// Stores the largest operands of each node whose inlined nodes or buffers are too many.
fn cut_large_trees(
    dag: &Dag,
    stored: &mut Table<bool>,
    streamed: &Table<bool>,
    codes: &Codes,
    policy: Policy,
) {
    // For each node: the inlined nodes beneath it, and the buffers that those read.
    let mut trees: Table<Vec<NodeId>> = dag.table(Vec::new());
    for (id, node) in dag.nodes() {
        // No cut makes a long concatenation fit, and cutting its parts one by one takes quadratic time.
        if node.args.len() >= MAX_REGION_NODES
            && FxHashSet::from_iter(&node.args).len() >= MAX_REGION_NODES
        {
            for &arg in &node.args {
                stored[arg] |= dag[arg].op.class() != OpClass::Source && !streamed[arg];
            }
        }
        loop {
            let is_leaf = |id: NodeId| stored[id] || dag[id].op.class() == OpClass::Source;
            let mut tree = node.args.to_vec();
            for &inlined in node.args.iter().filter(|&&arg| !is_leaf(arg)) {
                tree.extend(&trees[inlined]);
            }
            tree.sort();
            tree.dedup();
            let buffers = tree.iter().filter(|&&id| stored[id] || is_in_memory(dag, id)).count();
            // Unpacking a block format takes many steps, and what it makes must not be stored.
            let quarters = if node.args.iter().any(|&arg| codes.is_packed(arg)) { 3 } else { 2 };
            let fits = tree.len() < MAX_REGION_NODES / 4 * quarters && buffers < policy.max_buffers;
            let cuttable = node.args.iter().filter(|&&arg| !is_leaf(arg) && !streamed[arg]);
            match cuttable.max_by_key(|&&arg| trees[arg].len()) {
                Some(&largest) if !fits => stored[largest] = true,
                _ => {
                    trees[id] = tree;
                    break;
                }
            }
        }
    }
}
