//! Determinants and inverses, by Gauss-Jordan elimination with partial pivoting.

use pleach_graph::{Dim, Value};

use super::Expansion::One;
use super::{Output, Table, positions};
use crate::Node;

pub const OPERATORS: Table = &[("Det", One(determinant)), ("com.microsoft.Inverse", One(inverse))];

fn matrices<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    require!(x.rank() >= 2, "{} holds no matrices", x.ty());
    node.sizes().equate(&x.dim(-2), &x.dim(-1));
    require!(x.dim(-2) == x.dim(-1), "{} holds no square matrices", x.ty());
    Ok(x)
}

fn determinant<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = matrices(node)?;
    let [_, determinants] = eliminated(x.widened());
    Ok(determinants.squeeze(-1).squeeze(-1).cast(x.dtype()))
}

fn inverse<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = matrices(node)?;
    let identity = positions(x, x.rank() - 2).equal(positions(x, x.rank() - 1));
    let both = node.graph().concat(&[x, identity.cast(x.dtype()).broadcast(x.shape())], -1);
    let [reduced, _] = eliminated(both.widened());
    Ok(reduced.slice(-1, x.dim(-1), x.dim(-1)).cast(x.dtype()))
}

/// `matrices` with their square left part made the identity, and that part's determinants.
fn eliminated(matrices: Value) -> [Value; 2] {
    let rows = matrices.rank().saturating_sub(2);
    let row = positions(matrices, rows);
    let batch = Vec::from_iter(matrices.shape().iter().take(rows).cloned());
    let ones = matrices.scalar_like(1).broadcast([batch, vec![Dim::ONE; 2]].concat());
    matrices.graph().repeat(matrices.dim(-2), [matrices, ones], |step, [a, determinants]| {
        let step = step.unsqueeze(0);
        let best = row.greater_equal(step).select(a.gather(-1, step).abs(), -1).argmax(-2);
        let best_row = a.take_along(-2, best.broadcast(a.shape().with_axis(rows, [1])));
        let (pivot, swapped) =
            (best_row.gather(-1, step), row.equal(best).select(a.gather(-2, step), a));
        // A singular matrix has the determinant 0, which a division by its pivot would make NaN.
        let factors = swapped.gather(-1, step) / pivot;
        let cleared = pivot.equal(0).select(swapped, swapped - factors * best_row);
        [
            row.equal(step).select(best_row / pivot, cleared),
            determinants * best.equal(step).select(pivot, -pivot),
        ]
    })
}
