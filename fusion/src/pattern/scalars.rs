//! Fixed scalars: numbers, sizes, and arithmetic on them. They are compared by value, so that
//! `x / size(n)` matches `x * 0.125` where `n` is 8.

use pleach_graph::{DType, Dag, Dim, Op, OpClass, Scalar, Sizes, Table, reference};

use super::terms::{Head, Term};
use crate::subgraph::Subgraph;

/// How far apart two spellings of one constant may be, in units in the last place.
const MAX_ULPS: f64 = 4.0;

/// Which nodes have one element and depend on no input.
pub(super) fn fixed_scalars(dag: &Dag) -> Table<bool> {
    let mut is_scalar = dag.table(false);
    for (id, node) in dag.nodes() {
        let is_plain = node.op.class() == OpClass::Elementwise
            || matches!(node.op, Op::Constant(_) | Op::Size(_) | Op::Reshape(_));
        is_scalar[id] = is_plain
            && node.args.iter().all(|&arg| is_scalar[arg])
            && node.ty.shape.iter().all(|dim| *dim == Dim::ONE);
    }
    is_scalar
}

/// The sum or product of the fixed scalars `terms`, if `sizes` gives the names in them.
pub(super) fn combine(dag: &Dag, group: Head, terms: &[Term], sizes: &Sizes) -> Option<Scalar> {
    let value = |term: &Term| {
        dag[term.node].as_scalar().or_else(|| {
            let region = Subgraph::extract(dag, &[term.node], |_| false).ok()?;
            Some(reference::evaluate(&region.body, &[], sizes).ok()?[0].get(0))
        })
    };
    let is_product = group == Head::Product;
    terms.iter().try_fold(Scalar::Int(is_product.into()), |total, term| {
        Some(match (total, value(term)?, is_product, term.inverse) {
            (Scalar::Int(a), Scalar::Int(b), true, _) => Scalar::Int(a.wrapping_mul(b)),
            (Scalar::Int(a), Scalar::Int(b), false, false) => Scalar::Int(a.wrapping_add(b)),
            (Scalar::Int(a), Scalar::Int(b), false, true) => Scalar::Int(a.wrapping_sub(b)),
            (a, b, true, false) => Scalar::Float(a.to_f64() * b.to_f64()),
            (a, b, true, true) => Scalar::Float(a.to_f64() / b.to_f64()),
            (a, b, false, false) => Scalar::Float(a.to_f64() + b.to_f64()),
            (a, b, false, true) => Scalar::Float(a.to_f64() - b.to_f64()),
        })
    })
}

/// Whether two values of `dtype` are spellings of one constant.
pub(super) fn agree(a: Scalar, b: Scalar, dtype: DType) -> bool {
    if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
        return a == b;
    }
    let mantissa_bits = match dtype {
        DType::F64 => 52,
        DType::F16 => 10,
        DType::BF16 => 7,
        _ => 23,
    };
    let (a, b) = (a.to_f64(), b.to_f64());
    let slack = MAX_ULPS * 0.5_f64.powi(mantissa_bits) * a.abs().min(b.abs());
    a == b || (a.is_nan() && b.is_nan()) || (slack.is_finite() && (a - b).abs() <= slack)
}
