//! Casts, also to the [narrow] element types.

use pleach_graph::{DType, FloatFields, Narrow, Op, Value};

use super::Expansion::One;
use super::{Output, Table, floating};
use crate::{Node, narrow, tensor};

pub const OPERATORS: Table = &[
    ("Cast", One(|node| cast(node, Element::numbered(target(node)?)?))),
    ("CastLike", One(|node| cast(node, Element::of(node, node.input(1)?)))),
    ("BitCast", One(|node| Ok(node.input(0)?.bitcast(tensor::dtype(node.required_int("to")?)?)))),
];

/// An element type of ONNX.
#[derive(Clone, Copy)]
pub struct Element {
    pub dtype: DType,
    pub narrow: Option<Narrow>,
}

impl Element {
    pub fn numbered(code: i64) -> Result<Self, String> {
        Ok(Self { dtype: tensor::dtype(code)?, narrow: narrow::kind(code) })
    }

    pub fn of(node: &Node, value: Value) -> Self {
        Self { dtype: value.dtype(), narrow: node.known.marks.kind(value) }
    }
}

/// The least and the greatest value of a narrow integer.
pub fn integer_range(kind: Narrow) -> (i32, i32) {
    let count = 1 << kind.bits();
    let least = if kind.dtype() == DType::I8 { -count / 2 } else { 0 };
    (least, least + count - 1)
}

/// The number of the type that a Cast is to. Before opset 6, it has the type's name.
fn target(node: &Node) -> Result<i64, String> {
    if node.opset >= 6 {
        return node.required_int("to");
    }
    let names =
        "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";
    let name = node.string("to").unwrap_or_default();
    let found = names.split(' ').zip(1..).find(|entry| entry.0 == name);
    found.map(|entry| entry.1).ok_or_else(|| format!("{name:?} is not an element type"))
}

fn cast<'g>(node: &Node<'_, 'g>, to: Element) -> Output<'g> {
    let (x, marks) = (node.input(0)?, &node.known.marks);
    let y = match to.narrow {
        // The result must be a value of its own, without the mark.
        None if marks.kind(x).is_some() => node.graph().apply(Op::Cast(to.dtype), &[x]),
        None => x.cast(to.dtype),
        Some(kind) if to.dtype.is_float() => rounded(node, x, kind)?,
        Some(kind) => {
            let (least, greatest) = integer_range(kind);
            let whole = x.cast(DType::I32);
            let wrapped = ((whole - least) & (greatest - least)) + least;
            // A float that does not fit has no defined result. ONNX's own code gives 0.
            let y =
                if x.dtype().is_float() { wrapped.equal(whole).select(whole, 0) } else { wrapped };
            y.cast(to.dtype)
        }
    };
    Ok(marks.marked(y, to.narrow))
}

/// `x` as the narrow float `kind`, by the node's `saturate` and `round_mode`.
pub fn rounded<'g>(node: &Node, x: Value<'g>, kind: Narrow) -> Output<'g> {
    let (x, saturates) = (floating(x), node.int("saturate") != Some(0));
    let Some(FloatFields { fraction_bits, bias, greatest, .. }) = kind.float_fields() else {
        return Ok(power_of_two(node, x.abs(), saturates)?.cast(DType::F32));
    };
    let step = power_below(x, 1 - bias) / (1_u32 << fraction_bits);
    let nearest = (x / step).round() * step;
    let is_beyond = nearest.abs().greater(greatest);
    let y = match kind {
        Narrow::F4E2M1 => x.is_nan().select(0, nearest.clamp(-greatest, greatest)),
        _ if saturates => nearest.clamp(-greatest, greatest),
        Narrow::F8E5M2 => is_beyond.select(nearest * f64::INFINITY, nearest),
        _ => is_beyond.select(f64::NAN, nearest),
    };
    Ok(y.cast(DType::F32))
}

fn power_of_two<'g>(node: &Node, size: Value<'g>, saturates: bool) -> Output<'g> {
    let [least, greatest] = [-127, 127].map(|exponent| 2_f64.powi(exponent));
    let below = power_below(size, -126);
    let power = below
        * match node.string("round_mode").unwrap_or("up") {
            "up" => (size / below).ceil(),
            "down" => (size / below).floor(),
            "nearest" => (size / below + 0.5).floor(),
            other => return Err(format!("the round_mode {other:?} is not supported")),
        };
    let is_beyond = size.equal(0) | power.greater(greatest);
    Ok(if saturates { power.clamp(least, greatest) } else { is_beyond.select(f64::NAN, power) })
}

/// The greatest power of two up to the size of `x`, from the exponent `least` to that of any `f32`.
fn power_below(x: Value, least: i32) -> Value {
    let (integer, exponent_field) = match x.dtype() {
        DType::F64 => (DType::I64, f64::INFINITY.to_bits() as i64),
        _ => (DType::I32, f32::INFINITY.to_bits().into()),
    };
    let power = (x.bitcast(integer) & exponent_field).bitcast(x.dtype());
    power.clamp(2_f64.powi(least), 2_f64.powi(f32::MAX_EXP - 1))
}
