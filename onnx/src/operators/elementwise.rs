//! Operators that compute each element from the inputs' elements at the same position.

use std::f64::consts::LN_2;

use pleach_graph::{DType, Value};

use super::Expansion::{Binary, One, Unary, Wide};
use super::fourier::as_phase;
use super::{Output, Table, floating, operands, scalar};
use crate::Node;

pub const OPERATORS: Table = &[
    ("Identity", Unary(|x| x)),
    // Arithmetic
    ("Abs", Unary(|x| x.abs())),
    ("Neg", Unary(|x| -x)),
    ("Ceil", Unary(|x| x.ceil())),
    ("Floor", Unary(|x| x.floor())),
    ("Round", Unary(|x| x.round())),
    ("Reciprocal", Unary(|x| 1.0 / x)),
    ("Sign", Unary(sign)),
    ("Add", Binary(|a, b| a + b)),
    ("Sub", Binary(|a, b| a - b)),
    ("Mul", Binary(|a, b| a * b)),
    ("Div", Binary(|a, b| a / b)),
    ("Scale", Wide(|x, node| x * node.float("scale").unwrap_or(1.0))),
    ("Pow", One(pow)),
    ("Mod", One(modulo)),
    ("Clip", One(clip)),
    ("Max", One(|node| combined(node, Value::maximum))),
    ("Min", One(|node| combined(node, Value::minimum))),
    ("Sum", One(|node| combined(node, |a, b| a + b))),
    ("Mean", One(mean)),
    // Logic
    ("Not", Unary(|x| !x)),
    ("And", Binary(|a, b| a & b)),
    ("Or", Binary(|a, b| a | b)),
    ("Xor", Binary(|a, b| a ^ b)),
    ("BitwiseNot", Unary(|x| !x)),
    ("BitwiseAnd", Binary(|a, b| a & b)),
    ("BitwiseOr", Binary(|a, b| a | b)),
    ("BitwiseXor", Binary(|a, b| a ^ b)),
    ("BitShift", One(shift)),
    ("Equal", Binary(|a, b| a.equal(b))),
    ("Less", Binary(|a, b| a.less(b))),
    ("LessOrEqual", Binary(|a, b| a.less_equal(b))),
    ("Greater", Binary(|a, b| a.greater(b))),
    ("GreaterOrEqual", Binary(|a, b| a.greater_equal(b))),
    ("IsNaN", Unary(|x| x.is_nan())),
    ("IsInf", One(is_infinite)),
    ("Where", One(choose)),
    // Math
    ("Sqrt", Unary(|x| x.sqrt())),
    ("Exp", Unary(|x| x.exp())),
    ("Expm1", Unary(|x| x.expm1())),
    ("Log", Unary(|x| x.log())),
    ("Log1p", Unary(|x| x.log1p())),
    ("Erf", Wide(|x, _| x.erf())),
    ("Sin", Unary(|x| x.sin())),
    ("Cos", Unary(|x| x.cos())),
    ("Tan", Wide(|x, _| x.sin() / x.cos())),
    ("Asin", Wide(|x, _| (x / ((1.0 - x) * (1.0 + x)).sqrt()).atan())),
    ("Acos", Wide(|x, _| 2.0 * ((1.0 - x) / (1.0 + x)).sqrt().atan())),
    ("Atan", Unary(|x| x.atan())),
    ("Sinh", Wide(|x, _| odd(x, sinh))),
    ("Cosh", Wide(|x, _| half_exp(x.abs()) + 0.5 * (-x.abs()).exp())),
    ("Tanh", Unary(|x| x.tanh())),
    ("Asinh", Wide(|x, _| odd(x, asinh))),
    ("Acosh", Wide(|x, _| acosh(x))),
    ("Atanh", Wide(|x, _| 0.5 * (x.log1p() - (-x).log1p()))),
];

/// Beyond this, adding 1 to the square of a number is lost even in f64.
const HUGE: f64 = 1e9;

/// Every whole number up to this is an f32.
const MAX_WHOLE_F32: u64 = 1 << f32::MANTISSA_DIGITS;

fn sign(x: Value) -> Value {
    let sign = x.greater(0).cast(x.dtype()) - x.less(0).cast(x.dtype());
    if x.dtype().is_float() { x.is_nan().select(x, sign) } else { sign }
}

fn pow<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let [base, exponent] = operands(node)?;
    let dtype = base.dtype();
    let whole_power = || base.cast(DType::I64).pow(exponent.cast(DType::I64)).cast(dtype);
    let known = node.known.single(exponent).and_then(|exponent| exponent.known());
    let is_small = known.is_some_and(|exponent| exponent.unsigned_abs() <= MAX_WHOLE_F32);
    Ok(match (dtype.is_float(), exponent.dtype().is_float()) {
        _ if dtype == exponent.dtype() => base.pow(exponent),
        (false, false) => whole_power(),
        (true, is_float) => {
            let is_double = exponent.dtype() == DType::F64 && !is_small;
            let base = if is_double { base.cast(DType::F64) } else { base.widened() };
            let power = base.pow(exponent.cast(base.dtype()));
            if is_float || is_small {
                return Ok(power.cast(dtype));
            }
            // A large integer becomes an even float, whether it was even or not.
            ((exponent & 1).equal(1) & base.less(0)).select(-power.abs(), power).cast(dtype)
        }
        (false, true) => {
            // As in PyTorch, a fractional power has the exponent's precision. One that may be whole
            // is taken to be, since it could be truncated from just below.
            let exponent = floating(exponent);
            let power = base.cast(exponent.dtype()).pow(exponent);
            let ulp = if power.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
            let is_near = (power.round() - power).less_equal(power * (4.0 * ulp));
            let inexact = is_near.select(power.round(), power).cast(dtype);
            // Past this exponent only 0, 1 and -1 have powers that fit, and those are exact.
            let is_whole = exponent.floor().equal(exponent) & exponent.abs().less(64);
            is_whole.select(whole_power(), inexact)
        }
    })
}

fn modulo<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let [a, b] = node.broadcast_inputs()?;
    let rest = a % b;
    let is_size = |x| node.known.single(x).is_some_and(|x| node.sizes().is_never_negative(&x));
    if node.flag("fmod") || (is_size(a) && is_size(b)) {
        return Ok(rest);
    }
    Ok((rest.not_equal(0) & (rest.less(0) ^ b.less(0))).select(rest + b, rest))
}

fn clip<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let limit = |name, position| match node.float(name) {
        Some(limit) => Some(x.scalar_like(limit)),
        None => node.optional_input(position).map(scalar),
    };
    let raised = limit("min", 1).map_or(x, |least| x.maximum(least));
    Ok(limit("max", 2).map_or(raised, |greatest| raised.minimum(greatest)))
}

fn combined<'g>(node: &Node<'_, 'g>, combine: fn(Value<'g>, Value<'g>) -> Value<'g>) -> Output<'g> {
    let inputs = node.inputs();
    node.sizes().align(&inputs.iter().map(|input| input.shape()).collect::<Vec<_>>());
    inputs.into_iter().reduce(combine).ok_or_else(|| "it has no inputs".into())
}

fn mean<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let sum = combined(node, |a, b| a.widened() + b.widened())?;
    Ok((sum / node.inputs().len() as f64).cast(node.input(0)?.dtype()))
}

fn shift<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let [x, count] = node.broadcast_inputs()?;
    match node.string("direction").unwrap_or_default() {
        "LEFT" => Ok(x << count),
        "RIGHT" => Ok(x >> count),
        other => Err(format!("the direction {other:?} is neither LEFT nor RIGHT")),
    }
}

fn is_infinite<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    Ok(match ["detect_negative", "detect_positive"].map(|name| node.int(name) != Some(0)) {
        [true, true] => x.abs().equal(f64::INFINITY),
        [true, false] => x.equal(f64::NEG_INFINITY),
        [false, true] => x.equal(f64::INFINITY),
        [false, false] => x.scalar_like(0).cast(DType::Bool).broadcast(x.shape()),
    })
}

/// The odd function that is `positive` from 0 on.
fn odd<'g>(x: Value<'g>, positive: fn(Value<'g>) -> Value<'g>) -> Value<'g> {
    // Unlike `abs`, this has a slope at 0.
    let magnitude = positive(x.less(0).select(-x, x));
    x.less(0).select(-magnitude, magnitude)
}

/// `e^x / 2`, which is finite a little further than `e^x`.
fn half_exp(x: Value) -> Value {
    let root = (0.5 * x).exp();
    0.5 * root * root
}

fn sinh(x: Value) -> Value {
    let rise = x.expm1();
    rise.greater(HUGE).select(half_exp(x), 0.5 * (rise + rise / (rise + 1.0)))
}

fn asinh(x: Value) -> Value {
    let near = (x + x * x / (1.0 + (1.0 + x * x).sqrt())).log1p();
    x.greater(HUGE).select(x.log() + LN_2, near)
}

fn acosh(x: Value) -> Value {
    let near = (x - 1.0 + (x - 1.0).sqrt() * (x + 1.0).sqrt()).log1p();
    x.greater(HUGE).select(x.log() + LN_2, near)
}

fn choose<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let chosen = node.broadcast_inputs().map(|[holds, a, b]| holds.select(a, b))?;
    Ok(as_phase(chosen).unwrap_or(chosen))
}
