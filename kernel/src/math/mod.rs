//! The math functions, written once as plain instructions for every runtime.
//!
//! An *expansion* replaces a math function, a `Pow` or a float `Rem` by arithmetic, comparisons,
//! selects and operations on bits. Those of 32-bit types use only 32-bit operations. None needs
//! `Fma` to be fused or a division to be exactly rounded. For the sake of shader compilers, none
//! rounds by adding and subtracting a large number or finds a NaN by comparing floats.
//!
//! The tests hold each function to the bound that `docs/graphs.md` gives for it.

mod coefficients;
mod exact;
mod exponential;
mod expr;
mod logarithm;
mod power;
mod random;
mod remainder;
#[cfg(test)]
mod tests;
mod trigonometric;

use pleach_graph::{BinaryOp, Distribution, UnaryOp};

use crate::{Body, Inst, Kernel, Ty, Value};
use expr::{Builder, Expr};

impl Kernel {
    /// The kernel with plain instructions in place of each math function, `Pow`, float `Rem` and
    /// exact quotient or root for which `native` is false. `native` is given the instruction and its
    /// type. It is also asked about `exp` on behalf of `tanh` and `erf`, and vouches for the special
    /// values too.
    pub fn expand_math(&self, native: &dyn Fn(&Inst, Ty) -> bool) -> Self {
        let expanded = self.rewrite(|body, inst| {
            let builder = Builder { body: std::mem::take(body).into(), native };
            let expansion = expand(&builder, &inst).map(|result| result.value);
            *body = builder.body.into_inner();
            expansion.unwrap_or_else(|| body.push(inst))
        });
        // A constant exponent may no longer be read.
        expanded.pruned()
    }
}

impl Body {
    /// The random number that the graph's primitive makes of these four `U32`s.
    pub fn random(&mut self, distribution: Distribution, words: [Value; 4]) -> Value {
        self.with_expressions(words, |words| random::draw(distribution, words))
    }

    /// An `I32` or `I64` that is ordered as the float `x` is, with both zeros alike and NaN last.
    pub fn ordinal(&mut self, x: Value) -> Value {
        self.with_expressions([x], |[x]| {
            let (size, format) = (x.magnitude_bits(), x.format());
            size.unless(x.bits().lt(0), -size).unless(size.gt(format.infinity()), !format.sign())
        })
    }

    fn with_expressions<const N: usize>(
        &mut self,
        operands: [Value; N],
        build: impl for<'a> FnOnce([Expr<'a>; N]) -> Expr<'a>,
    ) -> Value {
        let builder = Builder { body: std::mem::take(self).into(), native: &|_, _| false };
        let value = build(operands.map(|value| Expr { builder: &builder, value })).value;
        *self = builder.body.into_inner();
        value
    }
}

/// Adds the expansion of `inst`, if it needs one.
fn expand<'a>(builder: &'a Builder<'a>, inst: &Inst) -> Option<Expr<'a>> {
    let expr = |value| Expr { builder, value };
    let is_native = |x| (builder.native)(inst, expr(x).ty());
    match *inst {
        Inst::ExactDiv(x, y) => (!is_native(x)).then(|| exact::quotient(expr(x), expr(y))),
        Inst::ExactSqrt(x) => (!is_native(x)).then(|| exact::root(expr(x))),
        Inst::Unary(op, x) => {
            let function = match op {
                UnaryOp::Exp => exponential::exp,
                UnaryOp::Expm1 => exponential::expm1,
                UnaryOp::Tanh => exponential::tanh,
                UnaryOp::Erf => exponential::erf,
                UnaryOp::Log => logarithm::log,
                UnaryOp::Log1p => logarithm::log1p,
                UnaryOp::Sin => trigonometric::sin,
                UnaryOp::Cos => trigonometric::cos,
                UnaryOp::Atan => trigonometric::atan,
                _ => return None,
            };
            (!is_native(x)).then(|| function(expr(x)))
        }
        Inst::Binary(op, x, y) => {
            let function = match (op, expr(x).ty().dtype().is_float()) {
                (BinaryOp::Pow, true) => power::float_pow,
                (BinaryOp::Pow, false) => power::integer_pow,
                (BinaryOp::Rem, true) => remainder::float_rem,
                _ => return None,
            };
            (!is_native(x)).then(|| function(expr(x), expr(y)))
        }
        _ => None,
    }
}
