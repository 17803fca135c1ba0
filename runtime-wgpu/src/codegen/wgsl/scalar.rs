//! Single operations as WGSL expressions. Operands are names. Whatever WGSL defines differently, or
//! leaves to the driver, calls a function of the [`library`](super::library).

use pleach_graph::{BinaryOp, DType, ReduceOp, Scalar, UnaryOp};
use pleach_kernel::Ty;

use super::Shader;

/// Compilers simplify arithmetic on a 0 or an infinity that they can see as if NaN did not exist.
pub(crate) fn float(x: f32) -> String {
    if x.abs() == f32::MAX {
        // Its shortest digits lie beyond it, which a browser's compiler refuses.
        format!("{:e}f", f64::from(x))
    } else if x.is_normal() {
        format!("{x:e}f")
    } else {
        format!("bitcast<f32>({:#x}u ^ zero)", x.to_bits())
    }
}

/// The bits of an element of one or two bytes, all set.
pub(super) fn all_ones(dtype: DType) -> u32 {
    (1 << (8 * dtype.size())) - 1
}

impl Shader<'_> {
    /// The constant with these [bits](Ty::bits).
    pub(super) fn constant(&self, ty: Ty, bits: u64) -> String {
        let (low, high) = (bits as u32, (bits >> 32) as u32);
        match ty {
            Ty::F32 => float(f32::from_bits(low)),
            Ty::F64 if f64::from_bits(bits).is_normal() => format!("{:e}lf", f64::from_bits(bits)),
            Ty::F64 => self.of_words(ty, &[format!("{low:#x}u"), format!("{high:#x}u ^ zero")]),
            Ty::I32 => format!("i32({})", low as i32),
            Ty::U32 => format!("{low}u"),
            Ty::I64 => format!("vec2({low}u, {high}u)"),
            Ty::Bool => (bits != 0).to_string(),
        }
    }

    /// The result of `op` over no elements.
    pub fn identity(&self, op: ReduceOp, ty: Ty) -> String {
        self.constant(ty, ty.bits(op.identity(ty.dtype())))
    }

    /// The float `x` behind a [barrier](super::barriers). Those with different numbers look unrelated.
    pub(super) fn behind_barrier(&self, ty: Ty, x: &str, number: usize) -> String {
        self.call(ty.dtype(), "fenced", &[x, &format!("{}u", number + 1)])
    }

    pub(super) fn unary(&self, op: UnaryOp, ty: Ty, x: &str) -> String {
        match (op, ty) {
            _ if let Some(call) = self.call_safer(ty.dtype(), op, &[x]) => call,
            (UnaryOp::IsNan, _) | (UnaryOp::Round, Ty::F64) | (_, Ty::I64) => {
                self.call(ty.dtype(), op, &[x])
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

    pub fn binary(&self, op: BinaryOp, ty: Ty, a: &str, b: &str) -> String {
        use BinaryOp::*;
        let symbol = match (op, ty) {
            _ if let Some(call) = self.call_safer(ty.dtype(), op, &[a, b]) => return call,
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
                return self.call(ty.dtype(), op, &[a, b]);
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

    /// `x` cast as by [`Scalar::cast`].
    pub(super) fn convert(&self, from: Ty, to: Ty, x: &str) -> String {
        let target = to.dtype();
        match (from, to) {
            (_, Ty::F32) if let Some(call) = self.call_safer(from.dtype(), "to_f32", &[x]) => call,
            (_, Ty::Bool) => self.binary(BinaryOp::Ne, from, x, &self.constant(from, 0)),
            (Ty::Bool, _) => {
                let [zero, one] = [0, 1].map(|n| self.constant(to, to.bits(Scalar::Int(n))));
                format!("select({zero}, {one}, {x})")
            }
            (Ty::I32, Ty::I64) => format!("vec2(u32({x}), u32({x} >> 31u))"),
            (Ty::U32, Ty::I64) => format!("vec2({x}, 0u)"),
            (Ty::I64, Ty::I32 | Ty::U32) => format!("{target}({x}.x)"),
            (Ty::I64, _) | (Ty::F32 | Ty::F64, Ty::I32 | Ty::U32 | Ty::I64) => {
                self.call(from.dtype(), format!("to_{target}"), &[x])
            }
            // NVIDIA's compiler converts as signed what it sees was widened from a signed byte.
            (Ty::U32, Ty::F32 | Ty::F64) => format!("{target}({x} + zero)"),
            _ => format!("{target}({x})"),
        }
    }

    /// `x` rounded or wrapped to a dtype that is narrower than its type.
    pub(super) fn narrow(&self, dtype: DType, x: &str) -> String {
        match dtype {
            DType::F16 if self.prepared.caps.packs_to_nearest => self.call("f32", "repacked", &[x]),
            DType::F16 | DType::BF16 => self.call("round_to", dtype, &[x]),
            DType::I8 | DType::I16 => format!("extractBits({x}, 0u, {}u)", 8 * dtype.size()),
            DType::U8 | DType::U16 => format!("({x} & {}i)", all_ones(dtype)),
            _ => x.to_owned(),
        }
    }

    /// The bits of `x`, low word first.
    pub fn words(&self, ty: Ty, x: &str) -> Vec<String> {
        let halves = |pair: &str| vec![format!("{pair}.x"), format!("{pair}.y")];
        match ty {
            Ty::U32 => vec![x.to_owned()],
            Ty::Bool => vec![format!("u32({x})")],
            Ty::F32 | Ty::I32 => vec![format!("bitcast<u32>({x})")],
            Ty::I64 => halves(x),
            Ty::F64 => halves(&self.call("f64", "bits", &[x])),
        }
    }

    /// The value with these bits.
    pub fn of_words(&self, ty: Ty, words: &[String]) -> String {
        let words = words.join(", ");
        match ty {
            Ty::U32 => words,
            Ty::Bool => format!("({words} != 0u)"),
            Ty::F32 | Ty::I32 => format!("bitcast<{}>({words})", ty.dtype()),
            Ty::I64 => format!("vec2({words})"),
            Ty::F64 => self.call("f64", "of_bits", &[&format!("vec2({words})")]),
        }
    }
}
