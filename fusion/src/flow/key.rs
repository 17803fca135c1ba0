//! Structure keys, which join the cache, telemetry and demand.
//!
//! `v1/reduce/3fa9c1d2e4b5/f32:1024x4096%16,f32:4096%16c>f32` gives the version, the op family, a hash
//! of the region's form, the inputs and the dtypes of the outputs. An input has its dtype, each
//! size rounded up to a power of two, the greatest power of two up to 16 that is sure to divide
//! its last size, and `c` if it is a constant. `*3` after an input or output stands for three alike.

use std::fmt::Write;
use std::sync::Arc;

use pleach_graph::{Dag, Dim, Node, Op, OpClass, Sizes, Type};
use xxhash_rust::xxh3::xxh3_64;

/// The power of two that `size` is rounded up to.
pub fn bucket(size: i64) -> i64 {
    if size <= 0 { 0 } else { (size as u64).next_power_of_two().min(1 << 62) as i64 }
}

/// What identifies a kernel signature in any process.
pub(super) struct Fingerprint {
    /// A hash of the ops and their wiring, without sizes.
    form: u64,
    /// A hash of everything.
    exact: u64,
    /// The named dimensions, sorted.
    names: Vec<Arc<str>>,
}

impl Fingerprint {
    pub(super) fn of(body: &Dag, constant: &[bool]) -> Self {
        let mut form = String::new();
        body.nodes().for_each(|(_, node)| describe_form(node, &mut form));
        form.extend(body.results().map(|id| format!(">{}", id.index())));
        let mut names: Vec<_> = body.dimension_names().into_iter().collect();
        names.sort();
        Self {
            form: xxh3_64(form.as_bytes()),
            exact: xxh3_64(format!("{body}{constant:?}").as_bytes()),
            names,
        }
    }

    pub(super) fn key(&self, body: &Dag, constant: &[bool], sizes: &Sizes) -> String {
        let inputs = body.inputs().values().zip(constant);
        let inputs = with_counts(inputs.map(|(&id, &is)| operand(&body[id].ty, is, sizes)));
        let outputs = with_counts(body.results().map(|id| body[id].ty.dtype.to_string()));
        format!("v1/{}/{:012x}/{inputs}>{outputs}", family(body), self.form >> 16)
    }

    /// What follows the key to tell this very signature and its buckets.
    pub(super) fn suffix(&self, sizes: &Sizes) -> String {
        let own = self.own_sizes(sizes);
        let buckets: String = own.iter().map(|(_, size)| format!("/{}", bucket(size))).collect();
        format!("#{:016x}{buckets}", self.exact)
    }

    pub(super) fn own_sizes(&self, sizes: &Sizes) -> Sizes {
        self.names.iter().filter_map(|name| Some((name.clone(), sizes.get(name)?))).collect()
    }
}

fn describe_form(node: &Node, form: &mut String) {
    let attributes = match &node.op {
        Op::Constant(tensor) => tensor.scalars().map(|value| value.to_string()).collect(),
        Op::Reduce { op, axes } => format!("{op}{axes:?}"),
        Op::Scan { op, axis } => format!("{op}{axis}"),
        Op::Random(distribution) => distribution.to_string(),
        Op::Permute(order) => format!("{order:?}"),
        Op::Slice { axis, step, .. } => format!("{axis},{step}"),
        Op::Window { axis, size, stride, dilation } => format!("{axis},{size},{stride},{dilation}"),
        Op::Pad { axis, .. }
        | Op::Concat { axis }
        | Op::Gather { axis }
        | Op::UpdateSlice { axis } => axis.to_string(),
        Op::Scatter { combine: Some(op) } => op.to_string(),
        Op::Opaque { op, .. } => op.name().to_owned(),
        _ => String::new(),
    };
    let args: Vec<usize> = node.args.iter().map(|arg| arg.index()).collect();
    let (name, dtype, rank) = (node.op.name(), node.ty.dtype, node.ty.shape.len());
    _ = write!(form, "{name}({attributes}){args:?}{dtype}/{rank};");
}

fn family(body: &Dag) -> &'static str {
    let count = |class| body.nodes().filter(|(_, node)| node.op.class() == class).count();
    let has_window = body.nodes().any(|(_, node)| matches!(node.op, Op::Window { .. }));
    match count(OpClass::Contraction) {
        _ if count(OpClass::Opaque) > 0 => "opaque",
        _ if count(OpClass::Serial) > 0 => "serial",
        1.. if has_window => "conv",
        2 if count(OpClass::Reduce) > 0 => "attention",
        1.. => "matmul",
        0 if count(OpClass::Reduce) > 0 => "reduce",
        0 => "map",
    }
}

fn operand(ty: &Type, constant: bool, sizes: &Sizes) -> String {
    let bucket_of = |dim: &Dim| match dim.evaluate_with(&mut |name| sizes.get(name).map(bucket)) {
        Some(size) => bucket(size).to_string(),
        None => dim.to_string(),
    };
    let buckets: Vec<String> = ty.shape.iter().map(bucket_of).collect();
    let divides = |factor: &i64| ty.shape.last().is_some_and(|last| last.is_multiple_of(*factor));
    let divisor =
        [16, 8, 4, 2].into_iter().find(divides).map_or(String::new(), |n| format!("%{n}"));
    format!("{}:{}{divisor}{}", ty.dtype, buckets.join("x"), if constant { "c" } else { "" })
}

fn with_counts(items: impl Iterator<Item = String>) -> String {
    let items: Vec<String> = items.collect();
    let runs = items.chunk_by(String::eq).map(|run| match run {
        [only] => only.clone(),
        _ => format!("{}*{}", run[0], run.len()),
    });
    runs.collect::<Vec<_>>().join(",")
}
