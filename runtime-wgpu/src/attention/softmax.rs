//! The softmax of a row whose scores come a block at a time.
//!
//! A row keeps a *top*, which is near its greatest score so far, and the *total* of its weights
//! `exp(score - top)`. When the top rises, the total and the sums of weighted values shrink to match.
//! The division by the total comes last. A total of 0, infinity or NaN marks a row whose softmax is
//! NaN.

use pleach_graph::{BinaryOp, Scalar, UnaryOp};
use pleach_kernel::{Body, Bound, Index, Inst, Kernel, Role, Ty, Value};

use super::Operands;
use crate::contraction::parts::fold;
use crate::contraction::span::{self, Span, Spot, components, quad};
use crate::wgsl::{Shader, Wired, emit, scalar};

pub(super) fn declare(shader: &mut Shader) {
    shader.declare(include_str!("softmax.wgsl"));
}

/// The scores for a quad of `products`, which start at `offset` in `keys`. A key that does not exist
/// has the score -inf.
pub(super) fn scores(
    shader: &mut Shader,
    wired: &Wired,
    row: &Spot,
    (keys, offset): (&Span, &str),
    products: &str,
) -> String {
    let kernel = &wired.kernel;
    let mut spots = keys.spots(shader, kernel, row, offset, 4);
    for (spot, product) in spots.iter_mut().zip(components(products)) {
        spot.give(shader, kernel, &Inst::Product(Ty::F32), &product);
    }
    let scores = span::evaluate(
        shader,
        wired,
        &spots,
        Operands::of(kernel).score,
        &constant(f32::NEG_INFINITY),
    );
    shader.snapshot(&quad(&scores))
}

/// The greatest of some quads of scores.
pub(super) fn greatest(shader: &mut Shader, scores: &[String]) -> String {
    let each = scores.iter().map(|scores| format!("softmax_greatest({scores})"));
    shader.snapshot(&each.reduce(|a, b| format!("max({a}, {b})")).unwrap_or_default())
}

/// The variables of one row. Threads that share a row have the same top, and each a part of the total.
pub(super) struct Row {
    pub top: String,
    pub total: String,
}

impl Row {
    pub fn new(shader: &mut Shader) -> Self {
        Self { top: shader.variable("LOWEST_TOP"), total: shader.variable("0f") }
    }

    /// Raises the top to `score`, and gives the factor by which the sums must shrink.
    pub fn raise(&self, shader: &mut Shader, score: &str) -> String {
        let Self { top, total } = self;
        let raised = shader.snapshot(&format!("softmax_raised({top}, {score})"));
        let shrink = shader.snapshot(&format!("exp({top} - {raised})"));
        emit!(shader, "{top} = {raised}; {total} *= {shrink};");
        shrink
    }

    /// Adds the weights of a quad of `scores` to the total, and gives them.
    pub fn weigh(&self, shader: &mut Shader, kernel: &Kernel, scores: &str) -> String {
        let weights = shader.snapshot(&format!("exp({scores} - {})", self.top));
        emit!(shader, "{} += softmax_sum({weights});", self.total);
        match Operands::of(kernel).safe {
            true => shader.snapshot(&format!("softmax_tamed({weights})")),
            false => weights,
        }
    }
}

/// What the sums of a row with this `total` are multiplied by.
pub(super) fn factor(shader: &mut Shader, kernel: &Kernel, total: &str) -> String {
    let mut otherwise = constant(0.0);
    if !Operands::of(kernel).safe {
        let keys = shader.dim(&kernel.extent(Role::Key));
        otherwise = format!("select({otherwise}, {}, {keys} > 0u)", constant(f32::NAN));
    }
    shader.snapshot(&format!("softmax_factor({total}, {otherwise})"))
}

/// An element of the result, from the sums, tops and totals that its parts left.
pub(super) fn join_parts(
    body: &mut Body,
    kernel: &Kernel,
    [sums, tops, totals]: [&[Value]; 3],
) -> Value {
    let top = fold(body, BinaryOp::Max, tops);
    let [sum, total] = [sums, totals].map(|values| {
        let shrunk = |(&value, &own): (&Value, &Value)| {
            let gap = body.binary(BinaryOp::Sub, own, top);
            let shrink = body.unary(UnaryOp::Exp, gap);
            body.binary(BinaryOp::Mul, value, shrink)
        };
        let shrunk: Vec<_> = values.iter().zip(tops).map(shrunk).collect();
        fold(body, BinaryOp::Add, &shrunk)
    });
    let [zero, one, infinity, nan] =
        [0.0, 1.0, f64::INFINITY, f64::NAN].map(|x| body.constant(Ty::F32, Scalar::Float(x)));
    let has_keys =
        body.push(Inst::Holds(Bound { index: Index::ZERO, limit: kernel.extent(Role::Key) }));
    let otherwise =
        if Operands::of(kernel).safe { zero } else { body.push(Inst::Select(has_keys, nan, zero)) };
    let tests =
        [body.binary(BinaryOp::Lt, zero, total), body.binary(BinaryOp::Lt, total, infinity)];
    let (is_sound, inverse) =
        (fold(body, BinaryOp::And, &tests), body.binary(BinaryOp::Div, one, total));
    let factor = body.push(Inst::Select(is_sound, inverse, otherwise));
    body.binary(BinaryOp::Mul, sum, factor)
}

pub(super) fn constant(value: f32) -> String {
    scalar::constant(Ty::F32, value.to_bits().into())
}
