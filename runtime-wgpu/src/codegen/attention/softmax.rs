//! The softmax of a row whose scores come a block at a time.
//!
//! A row keeps a *top*, which is near its greatest score so far, and the *total* of its weights
//! `exp(score - top)`. When the top rises, the total and the sums of weighted values shrink to match.
//! The division by the total comes last. Until then weights and sums are scaled by a power of two
//! that is near its inverse, so they overflow and underflow only where those of the written graph do.
//! A total of 0, infinity or NaN marks a row whose softmax is NaN.

use pleach_graph::{BinaryOp, DType, ReduceOp, Scalar, UnaryOp};
use pleach_kernel::{Body, Bound, Index, Inst, Kernel, Role, Ty, Value};

use super::Operands;
use crate::codegen::MatrixUnits;
use crate::codegen::tiles::{Span, Spot, components, quad, span};
use crate::codegen::wgsl::{Partial, Shader, Team, emit, float};

/// Where operands are scaled, so are weights: by 2 to this power, which keeps small ones precise.
pub(super) const WEIGHT_EXPONENT: i32 = 8;

pub(super) fn declare(shader: &mut Shader) {
    shader.declare(include_str!("softmax.wgsl"));
}

/// The scores for a quad of `products`, which start at `offset` in `keys`. A key that does not exist
/// has the score -inf.
pub(super) fn scores(
    shader: &mut Shader,
    row: &Spot,
    (keys, offset): (&Span, &str),
    products: &str,
) -> String {
    let mut spots = keys.spots(shader, row, offset, 4);
    scores_at(shader, &mut spots, products)
}

/// Likewise at four `spots`.
pub(super) fn scores_at(shader: &mut Shader, spots: &mut [Spot], products: &str) -> String {
    for (spot, product) in spots.iter_mut().zip(components(products)) {
        spot.give(shader, &Inst::Product(Ty::F32), &product);
    }
    let score = Operands::of(shader.kernel()).score;
    let scores = span::evaluate(shader, spots, score, &float(f32::NEG_INFINITY));
    shader.snapshot(&quad(&scores))
}

/// The constant below 1 that the products are multiplied by, if that is all there is to a score. It
/// can then join the one that `exp` multiplies by.
pub(super) fn scale(kernel: &Kernel) -> Option<f32> {
    let (body, score) = (&kernel.body, Operands::of(kernel).score);
    let unrounded = if let Inst::Narrow(DType::F32, own) = body[score] { own } else { score };
    let Inst::Binary(BinaryOp::Mul, a, b) = body[unrounded] else { return None };
    let [_, factor] =
        [[a, b], [b, a]].into_iter().find(|&[own, _]| matches!(body[own], Inst::Product(_)))?;
    Some(body.as_constant(factor)?.to_f64() as f32).filter(|factor| (1e-9..1.0).contains(factor))
}

/// Like [`scores_at`], without that constant.
pub(super) fn unscaled_scores(shader: &mut Shader, spots: &[Spot], products: &str) -> String {
    let score =
        |(spot, product): (&Spot, String)| spot.masked(shader, &product, &float(f32::NEG_INFINITY));
    let scores = Vec::from_iter(spots.iter().zip(components(products)).map(score));
    shader.snapshot(&quad(&scores))
}

/// `function` of each of `quads`, combined by `op`.
pub(super) fn fold(shader: &mut Shader, quads: &[String], op: &str, function: &str) -> String {
    let each = quads.iter().map(|quad| format!("{function}({quad})"));
    shader.snapshot(&each.reduce(|a, b| format!("{op}({a}, {b})")).unwrap_or_default())
}

/// The variables of one row. Threads that share a row have the same top.
pub(super) struct Row {
    pub top: String,
    pub total: String,
    /// What its scores and its top have yet to be multiplied by.
    pub scale: Option<f32>,
}

/// What a block of keys does to a row.
pub(super) struct Weighed {
    /// What the sums so far must be multiplied by.
    pub shrink: String,
    /// This thread's quads of weights, scaled.
    pub weights: Vec<String>,
}

impl Row {
    pub fn new(shader: &mut Shader) -> Self {
        Self { top: shader.variable("LOWEST_TOP"), total: shader.variable("0f"), scale: None }
    }

    fn exp_of_gap(&self, shader: &mut Shader, score: &str, top: &str) -> String {
        shader.snapshot(&match self.scale {
            Some(scale) => format!("exp(({score} - {top}) * {})", float(scale)),
            None => format!("exp({score} - {top})"),
        })
    }

    /// Raises the top to `score`, and gives the factor by which the total and the sums must shrink.
    pub fn raise(&self, shader: &mut Shader, score: &str) -> String {
        let raised = shader.snapshot(&format!("softmax_raised({}, {score})", self.top));
        let shrink = self.exp_of_gap(shader, &self.top, &raised);
        emit!(shader, "{} = {raised};", self.top);
        shrink
    }

    /// Adds the weights of a quad of `scores` to the variable `total`, and gives them.
    pub fn weigh(&self, shader: &mut Shader, scores: &str, total: &str) -> String {
        let weights = self.exp_of_gap(shader, scores, &self.top);
        emit!(shader, "{total} += softmax_sum({weights});");
        weights
    }

    /// Like [`weigh_block`], for one `score` in each of `threads`. Gives the shrink and the weight.
    pub fn weigh_key(&self, shader: &mut Shader, score: &str, threads: u32) -> (String, String) {
        let quad = shader.snapshot(&format!("vec4({score}, vec3({}))", float(f32::NEG_INFINITY)));
        let block =
            weigh_block(shader, std::slice::from_ref(self), &[vec![quad]], threads).remove(0);
        (block.shrink, format!("{}.x", block.weights[0]))
    }

    /// The total, scaled as the sums are.
    pub fn scaled_total(&self) -> String {
        format!("{0} * softmax_scale(softmax_exponent({0}))", self.total)
    }
}

/// Takes in a block of keys: for each of `rows`, this thread's quads of `scores`. A row is shared by
/// so many neighbouring `threads`.
pub(super) fn weigh_block(
    shader: &mut Shader,
    rows: &[Row],
    scores: &[Vec<String>],
    threads: u32,
) -> Vec<Weighed> {
    let team = Team { size: threads, stride: 1, shuffles: true };
    // Compared as integers, which is quicker than minding NaN. That spoils the total anyway.
    let top = |scores: &Vec<String>| {
        let greatest = fold(shader, scores, "max", "softmax_greatest");
        let value = shader.snapshot(&format!("softmax_ordered(bitcast<i32>({greatest}))"));
        Partial { op: ReduceOp::Max, ty: Ty::I32, value }
    };
    let mut tops: Vec<_> = scores.iter().map(top).collect();
    shader.combine(team, &mut tops);

    let (mut blocks, mut additions) = (Vec::new(), Vec::new());
    for ((row, scores), top) in rows.iter().zip(scores).zip(tops) {
        let shrink = row.raise(shader, &format!("bitcast<f32>(softmax_ordered({}))", top.value));
        let value = shader.variable("0f");
        let weights = scores.iter().map(|quad| row.weigh(shader, quad, &value)).collect();
        blocks.push(Weighed { shrink, weights });
        additions.push(Partial { op: ReduceOp::Sum, ty: Ty::F32, value });
    }
    shader.combine(team, &mut additions);

    for ((Row { total, .. }, block), added) in rows.iter().zip(&mut blocks).zip(additions) {
        let Weighed { shrink, weights } = block;
        let exponent = format!("softmax_exponent({total})");
        let before = shader.snapshot(&exponent);
        emit!(shader, "{total} = {total} * {shrink} + {};", added.value);
        let after = shader.snapshot(&exponent);
        *shrink = shader.snapshot(&format!("{shrink} * softmax_scale({after} - {before})"));
        for quad in weights {
            if Operands::of(shader.kernel()).safe {
                *quad = format!("softmax_tamed({quad})");
            }
            *quad = shader.snapshot(&format!("{quad} * softmax_scale({after})"));
        }
    }
    blocks
}

/// What the sums of a row with this `total` are multiplied by.
pub(super) fn factor(shader: &mut Shader, total: &str) -> String {
    let mut otherwise = float(0.0);
    if !Operands::of(shader.kernel()).safe {
        let keys = shader.dim(&shader.kernel().extent(Role::Key));
        otherwise = format!("select({otherwise}, {}, {keys} > 0u)", float(f32::NAN));
    }
    shader.snapshot(&format!("softmax_factor({total}, {otherwise})"))
}

/// An element of the result, from the results, tops and totals that its parts left.
pub(super) fn join_parts(body: &mut Body, kernel: &Kernel, parts: &[Vec<Value>]) -> Value {
    let [results, tops, totals] = [0, 1, 2].map(|array| &parts[array]);
    let top = body.fold(BinaryOp::Max, tops);
    let shrunk = |(&total, &own): (&Value, &Value)| {
        let gap = body.binary(BinaryOp::Sub, own, top);
        let shrink = body.unary(UnaryOp::Exp, gap);
        body.binary(BinaryOp::Mul, total, shrink)
    };
    let totals: Vec<_> = totals.iter().zip(tops).map(shrunk).collect();
    let total = body.fold(BinaryOp::Add, &totals);
    let [zero, one, infinity, nan] =
        [0.0, 1.0, f64::INFINITY, f64::NAN].map(|x| body.constant(Ty::F32, Scalar::Float(x)));
    let has_keys =
        body.push(Inst::Holds(Bound { index: Index::ZERO, limit: kernel.extent(Role::Key) }));
    let otherwise =
        if Operands::of(kernel).safe { zero } else { body.push(Inst::Select(has_keys, nan, zero)) };
    let tests =
        [body.binary(BinaryOp::Lt, zero, total), body.binary(BinaryOp::Lt, total, infinity)];
    let (is_sound, inverse) =
        (body.fold(BinaryOp::And, &tests), body.binary(BinaryOp::Div, one, total));
    let term = |(&result, &own): (&Value, &Value)| {
        let share = body.binary(BinaryOp::Mul, own, inverse);
        let share = body.push(Inst::Select(is_sound, share, otherwise));
        body.binary(BinaryOp::Mul, result, share)
    };
    let terms: Vec<_> = results.iter().zip(&totals).map(term).collect();
    body.fold(BinaryOp::Add, &terms)
}

/// On matrix units, a row is shared by a thread for each quad in a fragment's width.
fn threads_in_row(units: MatrixUnits) -> u32 {
    units.side / 4
}

/// The rows that the threads of a subgroup then work on at once.
pub(super) fn rows_side_by_side(units: MatrixUnits) -> u32 {
    units.lanes / threads_in_row(units)
}

/// `value` joined with those of the other threads of such a row.
pub(super) fn across_row(
    shader: &mut Shader,
    value: &str,
    join: fn(&str, &str) -> String,
) -> String {
    let threads = shader.prepared.caps.matrix_units.map_or(1, threads_in_row);
    (0..threads.ilog2()).fold(value.to_owned(), |value, bit| {
        let other = shader.snapshot(&format!("subgroupShuffleXor({value}, {}u)", 1 << bit));
        shader.snapshot(&join(&value, &other))
    })
}
