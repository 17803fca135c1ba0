//! Single operations as WGSL expressions. Operands are names. Whatever WGSL defines differently, or
//! leaves to the driver, calls a function of the [`library`](super::library).

use pleach_graph::{BinaryOp, DType, ReduceOp, UnaryOp};
use pleach_kernel::Ty;

/// The prefix of the library's functions on `ty`.
fn prefix(ty: Ty) -> &'static str {
    ty.dtype().name()
}

/// The constant with these [bits](Ty::bits).
pub(crate) fn constant(ty: Ty, bits: u64) -> String {
    let (low, high) = (bits as u32, (bits >> 32) as u32);
    // Compilers simplify arithmetic on a 0 or an infinity that they can see as if NaN did not exist.
    match ty {
        Ty::F32 if f32::from_bits(low).is_normal() => format!("{:e}f", f32::from_bits(low)),
        Ty::F32 => format!("bitcast<f32>({low:#x}u ^ zero)"),
        Ty::F64 if f64::from_bits(bits).is_normal() => format!("{:e}lf", f64::from_bits(bits)),
        Ty::F64 => format!("f64_of_bits(vec2({low:#x}u, {high:#x}u ^ zero))"),
        Ty::I32 => format!("i32({})", low as i32),
        Ty::U32 => format!("{low}u"),
        Ty::I64 => format!("vec2({low}u, {high}u)"),
        Ty::Bool => (bits != 0).to_string(),
    }
}

/// The result of `op` over no elements.
pub(crate) fn identity(op: ReduceOp, ty: Ty) -> String {
    constant(ty, ty.bits(op.identity(ty.dtype())))
}

/// The float `x` behind a [fence](super::fences). Fences with different numbers look unrelated.
pub(super) fn fenced(ty: Ty, x: &str, number: usize) -> String {
    format!("{}_fenced({x}, {}u)", prefix(ty), number + 1)
}

pub(crate) fn unary(op: UnaryOp, ty: Ty, x: &str) -> String {
    match (op, ty) {
        (UnaryOp::IsNan, _) | (UnaryOp::Round, Ty::F64) | (_, Ty::I64) => {
            format!("{}_{op}({x})", prefix(ty))
        }
        // GLSL has no `abs` of unsigned numbers, and takes them for signed.
        (UnaryOp::Abs, Ty::U32) => x.to_owned(),
        (UnaryOp::Neg, Ty::U32) => format!("(0u - {x})"),
        (UnaryOp::Neg, _) => format!("-{x}"),
        (UnaryOp::Not, Ty::Bool) => format!("!{x}"),
        (UnaryOp::Not, _) => format!("~{x}"),
        _ => format!("{op}({x})"),
    }
}

pub(crate) fn binary(op: BinaryOp, ty: Ty, a: &str, b: &str) -> String {
    use BinaryOp::*;
    let symbol = match (op, ty) {
        (And, _) | (Min, Ty::Bool) => "&",
        (Or, _) | (Max, Ty::Bool) => "|",
        (Xor, Ty::Bool) => "!=",
        (Xor, _) => "^",
        (Eq, Ty::I64) => return format!("all({a} == {b})"),
        (Ne, Ty::I64) => return format!("any({a} != {b})"),
        (Ne, Ty::F32 | Ty::F64) => return format!("!({a} == {b})"),
        (Max | Min, Ty::I32 | Ty::U32) => return format!("{op}({a}, {b})"),
        (Div, Ty::F64) => "/",
        (_, Ty::I64) | (Div | Rem | Pow | Max | Min | Shl | Shr, _) => {
            return format!("{}_{op}({a}, {b})", prefix(ty));
        }
        (Add, _) => "+",
        (Sub, _) => "-",
        (Mul, _) => "*",
        (Eq, _) => "==",
        (Ne, _) => "!=",
        (Lt, _) => "<",
        (Le, _) => "<=",
    };
    format!("({a} {symbol} {b})")
}

/// `x` cast as by [`Scalar::cast`](pleach_graph::Scalar::cast).
pub(super) fn convert(from: Ty, to: Ty, x: &str) -> String {
    let zero = |ty| constant(ty, 0);
    match (from, to) {
        (_, Ty::Bool) => binary(BinaryOp::Ne, from, x, &zero(from)),
        (Ty::Bool, _) => {
            let one = constant(to, to.bits(pleach_graph::Scalar::Int(1)));
            format!("select({}, {one}, {x})", zero(to))
        }
        (Ty::I32, Ty::I64) => format!("vec2(u32({x}), u32({x} >> 31u))"),
        (Ty::U32, Ty::I64) => format!("vec2({x}, 0u)"),
        (Ty::I64, Ty::I32 | Ty::U32) => format!("{}({x}.x)", prefix(to)),
        (Ty::I64, _) | (Ty::F32 | Ty::F64, Ty::I32 | Ty::U32 | Ty::I64) => {
            format!("{}_to_{}({x})", prefix(from), prefix(to))
        }
        // NVIDIA's compiler converts as signed what it sees was widened from a signed byte.
        (Ty::U32, Ty::F32 | Ty::F64) => format!("{}({x} + zero)", prefix(to)),
        _ => format!("{}({x})", prefix(to)),
    }
}

/// `x` rounded or wrapped to a dtype that is narrower than its type.
pub(super) fn narrow(dtype: DType, x: &str) -> String {
    match dtype {
        DType::F16 | DType::BF16 => format!("round_to_{dtype}({x})"),
        DType::I8 => format!("extractBits({x}, 0u, 8u)"),
        DType::U8 => format!("({x} & 255i)"),
        _ => x.to_owned(),
    }
}

/// The bits of `x`, low word first.
pub(crate) fn to_words(ty: Ty, x: &str) -> Vec<String> {
    match ty {
        Ty::U32 => vec![x.to_owned()],
        Ty::Bool => vec![format!("u32({x})")],
        Ty::F32 | Ty::I32 => vec![format!("bitcast<u32>({x})")],
        Ty::I64 => vec![format!("{x}.x"), format!("{x}.y")],
        Ty::F64 => ["x", "y"].map(|half| format!("f64_bits({x}).{half}")).into(),
    }
}

/// The value with these bits.
pub(crate) fn from_words(ty: Ty, words: &[String]) -> String {
    let words = words.join(", ");
    match ty {
        Ty::U32 => words,
        Ty::Bool => format!("({words} != 0u)"),
        Ty::F32 | Ty::I32 => format!("bitcast<{}>({words})", prefix(ty)),
        Ty::I64 => format!("vec2({words})"),
        Ty::F64 => format!("f64_of_bits(vec2({words}))"),
    }
}
