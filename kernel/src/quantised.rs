//! Factors that are integers of up to 8 bits, seen through their scales and zero points.
//!
//! The integers may be computed in any way, so this knows no format. It goes by their range alone.

use pleach_graph::{BinaryOp, DType, Scalar, UnaryOp};

use crate::{AxisSet, Body, Inst, Kernel, Ty, Value};

/// The least and the greatest that an integer can be.
pub type Range = (i64, i64);

const ANY: Range = (i32::MIN as i64, i32::MAX as i64);

/// Whole numbers up to this size are exact in both kinds of 16-bit float.
const EXACT_IN_HALVES: i64 = 256;

/// A factor as `(codes - zero) * scale + offset`, which is 0 unless all its `conditions` hold.
#[derive(Clone, Debug)]
pub struct Quantised {
    /// An `I32`.
    pub codes: Value,
    /// That of the codes, with at most 256 values.
    pub range: Range,
    /// An `I32` or an `F32`.
    pub zero: Value,
    /// That of `zero`, if it is an integer.
    pub zero_range: Option<Range>,
    /// An `F32`.
    pub scale: Option<Value>,
    /// An `F32`. With one, there are no conditions.
    pub offset: Option<Value>,
    /// What the pads around it test.
    pub conditions: Vec<Value>,
    /// If it is [tabulated](Kernel::tabulated), what is scaled in place of the codes: a value of any
    /// type that is a function of them alone. Then `zero` is 0, and there are no conditions.
    pub level: Option<Value>,
}

impl Quantised {
    /// The greatest size of `codes - zero`, if that is an integer.
    pub fn magnitude(&self) -> Option<i64> {
        let (zero, codes) = (self.zero_range?, self.range);
        Some((codes.1 - zero.0).max(zero.1 - codes.0))
    }

    /// The codes with the zero point wherever a condition fails, and their range.
    pub fn padded_codes(&self, body: &mut Body) -> Option<(Value, Range)> {
        self.conditions.iter().try_fold((self.codes, self.range), |(codes, range), &holds| {
            let range = Some(union(range, self.zero_range?)).filter(is_narrow)?;
            Some((body.push(Inst::Select(holds, codes, self.zero)), range))
        })
    }
}

/// The arithmetic around a factor's codes, as it stands in the body.
struct Layers {
    /// What is left beneath it, which may be of any type and range.
    codes: Value,
    zero: Option<Value>,
    /// The outermost first.
    scales: Vec<Value>,
    /// What is added or subtracted last.
    offset: Option<(BinaryOp, Value)>,
    conditions: Vec<Value>,
}

impl Kernel {
    /// The codes of the factor `value` and their range, if it is quantised.
    pub fn codes_of(&self, value: Value) -> Option<(Value, Range)> {
        let ranges = ranges(self);
        let codes = self.layers(value, &ranges).codes;
        Some((codes, ranges[codes.index()])).filter(|(_, range)| is_narrow(range))
    }

    /// The parts of the factor `value`, if it is quantised. Some may be added to the body.
    pub fn quantised(&mut self, value: Value) -> Option<Quantised> {
        Some(self.parts(value, &ranges(self))).filter(|parts| is_narrow(&parts.range))
    }

    /// The same for a factor whose codes pick its levels from a table, as those of NF4 and of 8-bit
    /// floats do. The codes are the narrowest integer that the levels are a function of.
    pub fn tabulated(&mut self, value: Value) -> Option<Quantised> {
        let ranges = ranges(self);
        let (parts, body) = (self.parts(value, &ranges), &self.body);
        let level = parts.codes;
        let decides = |&codes: &Value| {
            let is_made = |own: Value| {
                let inst = &body[own];
                let is_arithmetic = !inst.operands().is_empty() && inst.indices().next().is_none();
                matches!(inst, Inst::Const(..))
                    || (is_arithmetic && !matches!(inst, Inst::Position { .. }))
            };
            let needed = body.needed_by([level], |own| own == codes);
            needed.into_iter().all(|own| own == codes || is_made(own))
        };
        let range = |codes: &Value| ranges[codes.index()];
        let narrow =
            body.needed_by([level], |_| false).into_iter().filter(|own| is_narrow(&range(own)));
        let codes = narrow.filter(decides).min_by_key(|own| range(own).1 - range(own).0)?;
        (parts.zero_range == Some((0, 0)) && parts.conditions.is_empty()).then(|| Quantised {
            codes,
            range: range(&codes),
            level: Some(level),
            ..parts
        })
    }

    /// Takes the pads, scales and zero point off `value`.
    fn layers(&self, value: Value, ranges: &[Range]) -> Layers {
        let (body, dependence) = (&self.body, self.dependence());
        let (mut scales, mut offset, mut zero, mut conditions) =
            (Vec::new(), None, None, Vec::new());
        let covers = |a: Value, b: Value| covers(&dependence, a, b);
        let mut rest = value;
        loop {
            rest = beneath_rounding(body, ranges, rest);
            let (is_float, is_outermost) = (body.ty(rest) == Ty::F32, rest == value);
            rest = match body[rest] {
                Inst::Select(holds, inside, outside)
                    if matches!(body[holds], Inst::Holds(_))
                        && matches!(body[outside], Inst::Const(_, 0))
                        && (offset, zero) == (None, None) =>
                {
                    conditions.push(holds);
                    inside
                }
                Inst::Binary(BinaryOp::Mul, a, b) if is_float && zero.is_none() => {
                    let (steps, own) = if covers(a, b) { (a, b) } else { (b, a) };
                    scales.push(own);
                    steps
                }
                Inst::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), a, b)
                    if is_float && is_outermost && is_scaled(body, ranges, a) =>
                {
                    offset = Some((op, b));
                    a
                }
                Inst::Binary(BinaryOp::Sub, a, b) if zero.is_none() && covers(a, b) => {
                    zero = Some(beneath_rounding(body, ranges, b));
                    a
                }
                Inst::Convert(Ty::F32, integer) => integer,
                _ => break,
            };
        }
        Layers { codes: rest, zero, scales, offset, conditions }
    }

    /// The [layers](Self::layers) of `value`, with one scale, an offset that is added, and a zero point.
    fn parts(&mut self, value: Value, ranges: &[Range]) -> Quantised {
        let Layers { codes, zero, scales, offset, conditions } = self.layers(value, ranges);
        let body = &mut self.body;
        let offset = offset
            .map(|(op, own)| if op == BinaryOp::Add { own } else { body.unary(UnaryOp::Neg, own) });
        let scale = scales.into_iter().reduce(|outer, own| body.binary(BinaryOp::Mul, own, outer));
        let (zero, zero_range) = match zero.map(|zero| (zero, &body[zero])) {
            None => (body.constant(Ty::I32, Scalar::Int(0)), Some((0, 0))),
            Some((zero, _)) if body.ty(zero) == Ty::I32 => (zero, Some(ranges[zero.index()])),
            Some((_, &Inst::Convert(_, whole))) if body.ty(whole) == Ty::I32 => {
                (whole, Some(ranges[whole.index()]))
            }
            Some((zero, _)) => match body.as_constant(zero).filter(is_whole).map(Scalar::to_i64) {
                Some(whole) => (body.constant(Ty::I32, Scalar::Int(whole)), Some((whole, whole))),
                None => (zero, None),
            },
        };
        let range = ranges[codes.index()];
        Quantised { codes, range, zero, zero_range, scale, offset, conditions, level: None }
    }
}

/// Whether `a` varies with every axis that `b` does.
fn covers(dependence: &[AxisSet], a: Value, b: Value) -> bool {
    dependence[b.index()].without(dependence[a.index()]).is_empty()
}

fn is_whole(number: &Scalar) -> bool {
    number.cast(DType::I32).to_f64() == number.to_f64()
}

fn is_narrow(&(least, greatest): &Range) -> bool {
    greatest - least <= u8::MAX.into()
}

fn is_scaled(body: &Body, ranges: &[Range], value: Value) -> bool {
    matches!(body[beneath_rounding(body, ranges, value)], Inst::Binary(BinaryOp::Mul, ..))
}

/// `value` without the roundings that change nothing, or that a product's sum hides.
fn beneath_rounding(body: &Body, ranges: &[Range], value: Value) -> Value {
    match body[value] {
        Inst::Narrow(DType::F32, inner) => beneath_rounding(body, ranges, inner),
        Inst::Narrow(dtype, inner) if dtype.is_half() => match body[inner] {
            Inst::Convert(_, integer) if is_small(ranges[integer.index()]) => inner,
            _ => value,
        },
        _ => value,
    }
}

fn is_small((least, greatest): Range) -> bool {
    least >= -EXACT_IN_HALVES && greatest <= EXACT_IN_HALVES
}

fn union(a: Range, b: Range) -> Range {
    (a.0.min(b.0), a.1.max(b.1))
}

/// The range of each `I32` of the body. Other values have [`ANY`].
fn ranges(kernel: &Kernel) -> Vec<Range> {
    let mut ranges: Vec<Range> = Vec::with_capacity(kernel.body.len());
    for (value, inst) in kernel.body.iter() {
        let of = |value: Value| ranges[value.index()];
        let range = match *inst {
            _ if kernel.body.ty(value) != Ty::I32 => None,
            Inst::Const(ty, bits) => Some((ty.scalar(bits).to_i64(), ty.scalar(bits).to_i64())),
            Inst::Load { input, .. } => kernel.inputs[input].dtype.integer_range(),
            Inst::Narrow(dtype, a) => {
                dtype.integer_range().map(|own| if union(own, of(a)) == own { of(a) } else { own })
            }
            Inst::Select(_, a, b) => Some(union(of(a), of(b))),
            Inst::Binary(op, a, b) => binary(op, of(a), of(b)),
            _ => None,
        };
        ranges.push(range.filter(|&range| union(range, ANY) == ANY).unwrap_or(ANY));
    }
    ranges
}

/// The range of `op`, were it not to wrap.
fn binary(op: BinaryOp, a: Range, b: Range) -> Option<Range> {
    let are_natural = a.0 >= 0 && b.0 >= 0;
    Some(match op {
        BinaryOp::Add => (a.0 + b.0, a.1 + b.1),
        BinaryOp::Sub => (a.0 - b.1, a.1 - b.0),
        BinaryOp::Mul if are_natural => (a.0 * b.0, a.1 * b.1),
        BinaryOp::Max => (a.0.max(b.0), a.1.max(b.1)),
        BinaryOp::Min => (a.0.min(b.0), a.1.min(b.1)),
        BinaryOp::And => (0, [a, b].iter().filter(|own| own.0 >= 0).map(|own| own.1).min()?),
        BinaryOp::Or | BinaryOp::Xor if are_natural => {
            (0, (a.1.max(b.1) as u64 + 1).next_power_of_two() as i64 - 1)
        }
        BinaryOp::Shl if are_natural && b.1 < i32::BITS.into() => (0, a.1 << b.1),
        BinaryOp::Shr => union((0, 0), (a.0 >> b.0.clamp(0, 31), a.1 >> b.0.clamp(0, 31))),
        _ => return None,
    })
}
