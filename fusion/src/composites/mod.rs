//! Finds composites among primitives, with the matcher that adopted kernels use, and names them.

mod attention;

use std::cmp::Reverse;
use std::sync::{Arc, LazyLock};

use indexmap::IndexMap;
use pleach_graph::{Composite, DType, Dag, Graph, NodeId, Op, OpClass, Shape, Value, shape};

pub(crate) use self::attention::{Attention, Attentions};
use crate::pattern::{Index, Template};

/// A function of an operand and an epsilon, along axis 1.
type Expansion = for<'g> fn(Value<'g>, &dyn Fn() -> Value<'g>) -> Value<'g>;

/// The builder's own expansions are the patterns.
const EXPANSIONS: [(Composite, Expansion); 9] = [
    (Composite::Relu, |x, _| x.relu()),
    (Composite::Sigmoid, |x, _| x.sigmoid()),
    (Composite::Silu, |x, _| x.silu()),
    (Composite::Gelu, |x, _| x.gelu()),
    (Composite::Gelu, |x, _| x.gelu_tanh()),
    (Composite::Softmax, |x, _| x.softmax(1)),
    (Composite::LogSoftmax, |x, _| x.log_softmax(1)),
    (Composite::LayerNorm, |x, epsilon| x.layer_norm_over(&[1], epsilon())),
    (Composite::RmsNorm, |x, epsilon| x.rms_norm_over(&[1], epsilon())),
];

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let of = |(_, expand): &(Composite, Expansion)| {
        Arc::new(template(|graph| {
            let x = graph.input("x", DType::F32, shape!["outer", "n", "inner"]);
            expand(x, &|| graph.input("epsilon", DType::F32, Shape::default()))
        }))
    };
    Index::new(EXPANSIONS.iter().map(of).collect())
});

fn template(build: impl for<'g> FnOnce(&'g Graph) -> Value<'g>) -> Template {
    let graph = Graph::new();
    graph.output("y", build(&graph));
    let dag = graph.finish().expect("a composite is well formed");
    Template::new(&dag).expect("a composite is a pattern")
}

/// What `body` computes, in brief, such as `add, layer norm, mul x2`.
pub fn describe(body: &Dag) -> String {
    let attentions = Attentions::new(body);
    let mut found = marked(body);
    for (id, _) in body.nodes() {
        let parts = |found: Attention| [found.interior, vec![found.result]].concat();
        found.extend(attentions.around(id).map(|it| (Composite::Attention, parts(it))));
        found.extend(over_windows(body, id));
    }
    found.extend(INDEX.matches(body).into_iter().map(|(at, it)| (EXPANSIONS[at].0, it.covered)));
    found.sort_by_key(|(_, parts)| Reverse(parts.len()));

    let mut names = body.table(None);
    body.nodes().for_each(|(id, _)| names[id] = primitive_name(body, id));
    let mut is_taken = body.table(false);
    for (composite, parts) in found {
        if parts.iter().all(|&id| !is_taken[id]) {
            parts.iter().for_each(|&id| (names[id], is_taken[id]) = (None, true));
            let work = parts.into_iter().filter(|&id| computes(body, id));
            work.max().inspect(|&last| names[last] = Some(composite.name()));
        }
    }
    let mut counts = IndexMap::<&str, usize>::new();
    body.nodes().filter_map(|(id, _)| names[id]).for_each(|it| *counts.entry(it).or_default() += 1);
    let words = counts.iter().map(|(&name, count)| match count {
        1 => name.to_owned(),
        _ => format!("{name} x{count}"),
    });
    if counts.is_empty() { "copy".into() } else { Vec::from_iter(words).join(", ") }
}

/// `None` for what costs nothing: a source, a reshape, or a size that is only an operand.
fn primitive_name(body: &Dag, id: NodeId) -> Option<&str> {
    let is_size = |id: &NodeId| matches!(body[*id].op, Op::Size(_));
    match &body[id].op {
        Op::Input { .. } | Op::Constant(_) | Op::Reshape(_) | Op::Size(_) => None,
        Op::Cast(_) if body[id].args.iter().all(is_size) => None,
        Op::Reduce { op, .. } => Some(op.name()),
        Op::Opaque { op, .. } => Some(op.name()),
        op => Some(op.name()),
    }
}

fn computes(body: &Dag, id: NodeId) -> bool {
    body[id].op.class() != OpClass::View && primitive_name(body, id).is_some()
}

/// The composites that the builder marked. A mere scrap of one goes by its primitives' names.
fn marked(body: &Dag) -> Vec<(Composite, Vec<NodeId>)> {
    let mut instances = IndexMap::<_, Vec<_>>::new();
    for (id, node) in body.nodes().filter(|&(id, _)| primitive_name(body, id).is_some()) {
        node.part_of.inspect(|&instance| instances.entry(instance).or_default().push(id));
    }
    instances.retain(|instance, parts| {
        parts.iter().any(|&id| computes(body, id))
            && (parts.len() > 1 || instance.composite == Composite::Conv)
    });
    instances.into_iter().map(|(instance, parts)| (instance.composite, parts)).collect()
}

/// The convolution or pool that `id` is, if it reads windows. No one pattern has every window.
fn over_windows(body: &Dag, id: NodeId) -> Option<(Composite, Vec<NodeId>)> {
    let composite = match body[id].op.class() {
        OpClass::Contraction => Composite::Conv,
        OpClass::Reduce => Composite::Pool,
        _ => return None,
    };
    let view =
        |&id: &NodeId| Some(body[id].args[0]).filter(|&x| body[x].op.class() == OpClass::View);
    let parts = Vec::from_iter(std::iter::successors(Some(id), view));
    parts.iter().any(|&id| matches!(body[id].op, Op::Window { .. })).then_some((composite, parts))
}
