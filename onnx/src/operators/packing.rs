//! Codes of a few bits, packed into words.

use pleach_graph::{BlockFormat, DType, Dim, Shape, Value};

use super::Expansion::One;
use super::{Output, Table};
use crate::Node;

pub const OPERATORS: Table =
    &[("Pack", One(pack)), ("Unpack", One(unpack)), ("DequantizePacked", One(dequantize))];

/// Groups of `count` digits in a `radix`, the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: u32,
}

impl Digits {
    /// Those of the node's codes, and the bits that a group of them takes.
    fn of(node: &Node) -> Result<(Self, Self), String> {
        let (radix, count) = match (node.int("bits"), node.int("radix"), node.int("group_size")) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(count @ 1..64)) => (radix, count as u32),
            _ => return Err("it needs 1 to 8 bits, or else a radix and a group_size".into()),
        };
        let groups = i64::checked_pow(radix, count).ok_or("its groups have over 63 bits")?;
        Ok((Self { radix, count }, Self { radix: 2, count: (groups - 1).ilog2() + 1 }))
    }

    /// The bits of a word.
    fn of_word(dtype: DType) -> Result<Self, String> {
        require!(matches!(dtype, DType::U8 | DType::U32), "its words are {dtype}, not u8 or u32");
        Ok(Self { radix: 2, count: 8 * dtype.size() as u32 })
    }

    fn powers(self, beside: Value) -> Value {
        beside.graph().constant(Vec::from_iter((0..self.count).map(|n| self.radix.pow(n))))
    }

    /// How many groups hold so many digits.
    fn groups(self, digits: &Dim) -> Dim {
        (digits + (i64::from(self.count) - 1)).floor_div(i64::from(self.count))
    }

    /// The numbers whose digits lie along the last axis. The last may have fewer.
    fn joined(self, digits: Value) -> Value {
        let (groups, count) = (self.groups(&digits.dim(-1)), i64::from(self.count));
        let whole = digits.cast(DType::I64).pad(-1, 0, &groups * count - digits.dim(-1), 0);
        (with_last(whole, [groups, count.into()]) * self.powers(digits)).sum(-1).squeeze(-1)
    }

    /// The first `length` digits of the numbers along the last axis.
    fn split<'g>(self, numbers: Value<'g>, length: &Dim) -> Value<'g> {
        let digits = numbers.cast(DType::I64).unsqueeze(-1) / self.powers(numbers) % self.radix;
        let all = numbers.dim(-1) * i64::from(self.count);
        digits.reshape(with_last_dims(numbers, [all])).slice(-1, 0, length)
    }
}

fn with_last_dims(x: Value, dims: impl IntoIterator<Item = Dim>) -> Shape {
    x.shape().iter().take(x.rank().saturating_sub(1)).cloned().chain(dims).collect()
}

fn with_last(x: Value, dims: impl IntoIterator<Item = Dim>) -> Value {
    x.reshape(with_last_dims(x, dims))
}

fn pack<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, (codes, group)) = (node.input(0)?, Digits::of(node)?);
    let (axis, dtype) =
        (node.axis(x, -1)? as isize, node.dtype("output_type")?.unwrap_or(DType::U8));
    let groups = codes.joined(x.transpose(axis, -1));
    let bits = group.split(groups, &(groups.dim(-1) * i64::from(group.count)));
    Ok(Digits::of_word(dtype)?.joined(bits).cast(dtype).transpose(axis, -1))
}

fn unpack<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, (codes, group)) = (node.input(0)?, Digits::of(node)?);
    let (axis, count) = (node.axis(x, -1)? as isize, node.known_dims(node.input(1)?)?);
    let ([count], words) = (&count[..], x.transpose(axis, -1)) else {
        return Err("its count is not one number".into());
    };
    let y = match (x.dtype(), node.int("bits")) {
        (DType::U8, Some(bits @ (1 | 2 | 4 | 8))) => {
            words.unpack_bits(bits as usize, 1).slice(-1, 0, count)
        }
        (dtype, _) => {
            let used = codes.groups(count) * i64::from(group.count);
            let bits = Digits::of_word(dtype)?.split(words, &used);
            codes.split(group.joined(bits), count).cast(DType::U8)
        }
    };
    Ok(y.transpose(axis, -1))
}

fn dequantize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let name = node.string("format").ok_or("it has no format")?;
    let format = name.strip_prefix("gguf:").and_then(BlockFormat::from_name);
    let format = format.ok_or_else(|| format!("the format {name:?} is not supported"))?;
    let y = node.input(0)?.dequantize_blocks(format);
    let y = y.reshape(Shape::from(node.ints("shape").ok_or("it has no shape")?));
    Ok(y.cast(node.dtype("output_dtype")?.unwrap_or(DType::F32)))
}
