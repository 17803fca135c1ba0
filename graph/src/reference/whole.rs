//! The primitives on whole tensors.

use super::elements::{Reader, Writer};
use super::layout::{Around, Factors, Strided, number, picked, placed};
use super::scalar::{binary, unary};
use super::{fourier, order, random};
use crate::{BinaryOp, DType, Distribution, Op, Opaque, ReduceOp, Scalar, Tensor, Type};

/// The result of `op`, whose dimensions are numbers, or why it has none.
pub(super) fn apply(
    op: &Op,
    operands: &[Tensor],
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor, String> {
    match (op, operands) {
        (Op::Constant(tensor), []) => return Ok(tensor.clone()),
        (Op::Reshape(_), [x]) => return x.reshape(shape).map_err(|error| error.to_string()),
        (Op::WithGradient, [x, ..]) => return Ok(x.clone()),
        (Op::Opaque { op, .. }, _) => return opaque(op, operands, &Type::new(dtype, shape)),
        (Op::Scatter { combine: Some(_) }, [x, indices, updates]) if dtype.is_half() => {
            let wide = [cast(x, DType::F32)?, indices.clone(), cast(updates, DType::F32)?];
            return cast(&apply(op, &wide, DType::F32, shape)?, dtype);
        }
        _ => {}
    }
    let mut result = Writer::new(dtype, shape)?;
    let out = &mut result;
    match (op, operands) {
        (Op::Size(dim), []) => out.set(0, Scalar::Int(number(dim))),
        (Op::Iota(_), []) => (0..out.len()).for_each(|i| out.set(i, Scalar::Int(i as i64))),
        (&Op::Unary(op), [x]) => map(out, x, |value| unary(op, x.dtype(), value)),
        (Op::Cast(_), [x]) => map(out, x, |value| value.convert(x.dtype(), dtype)),
        (Op::Bitcast(_), [x]) => out.bytes().copy_from_slice(x.bytes()),
        (&Op::Binary(op), [a, b]) => zip(out, shape, op, a, b),
        (Op::Select, [condition, a, b]) => select(out, shape, [condition, a, b]),
        (Op::Reduce { op, axes }, [x]) => reduce(out, *op, axes, x),
        (&Op::Scan { op, axis }, [x]) => scan(out, op, axis, x),
        (&Op::Random(distribution), [a, b, c, d]) => draw(out, shape, distribution, [a, b, c, d]),
        (Op::Order { count }, [x]) => least_first(out, number(count) as usize, x),
        (Op::Dft, [x]) => transform(out, x),
        (Op::Pad { axis, before, .. }, [x, fill]) => {
            out.bytes()
                .chunks_exact_mut(dtype.size())
                .for_each(|e| e.copy_from_slice(fill.bytes()));
            paste(out, shape, *axis, number(before) as usize, x);
        }
        (&Op::Concat { axis }, parts) => {
            let mut start = 0;
            for part in parts {
                paste(out, shape, axis, start, part);
                start += part.shape()[axis];
            }
        }
        (&Op::UpdateSlice { axis }, [x, update, start]) => {
            let start = placed(start.get(0).to_i64(), update.shape()[axis], shape[axis])?;
            out.bytes().copy_from_slice(x.bytes());
            paste(out, shape, axis, start, update);
        }
        (&Op::Gather { axis }, [x, indices]) => gather(out, axis, x, indices)?,
        (&Op::Scatter { combine }, [x, indices, updates]) => {
            scatter(out, combine, [x, indices, updates])?;
        }
        (Op::MatMul, [a, b]) => matmul(out, shape, a, b),
        _ => {
            let view = |x: &Tensor| Strided::dense(x.shape()).view(op, shape);
            let walk = operands.first().and_then(view).ok_or("it has no value of its own")?;
            pick(out, &walk, &operands[0]);
        }
    }
    Ok(result.finish())
}

fn cast(x: &Tensor, to: DType) -> Result<Tensor, String> {
    apply(&Op::Cast(to), std::slice::from_ref(x), to, x.shape())
}

fn opaque(op: &Opaque, operands: &[Tensor], ty: &Type) -> Result<Tensor, String> {
    let result = op.evaluate(operands).map_err(|why| format!("{:?} failed: {why}", op.name()))?;
    if result.ty() != *ty {
        return Err(format!("{:?} gave {}, but its shape rule {ty}", op.name(), result.ty()));
    }
    Ok(result)
}

fn map(out: &mut Writer, x: &Tensor, function: impl Fn(Scalar) -> Scalar) {
    let x = Reader::of(x);
    (0..out.len()).for_each(|i| out.set(i, function(x.get(i))));
}

fn zip(out: &mut Writer, shape: &[usize], op: BinaryOp, a: &Tensor, b: &Tensor) {
    let dtype = a.dtype();
    let [left, right] = [a, b].map(|x| Strided::broadcast(x.shape(), shape));
    let [a, b] = [a, b].map(Reader::of);
    for (position, (i, j)) in left.positions().zip(right.positions()).enumerate() {
        out.set(position, binary(op, dtype, a.get(i), b.get(j)));
    }
}

fn select(out: &mut Writer, shape: &[usize], operands: [&Tensor; 3]) {
    let walks = operands.map(|x| Strided::broadcast(x.shape(), shape));
    let [conditions, if_true, if_false] = walks.each_ref().map(Strided::positions);
    let [condition, a, b] = operands.map(Reader::of);
    for (position, (c, (i, j))) in conditions.zip(if_true.zip(if_false)).enumerate() {
        out.set(position, if condition.get(c) == Scalar::Int(1) { a.get(i) } else { b.get(j) });
    }
}

fn reduce(out: &mut Writer, op: ReduceOp, axes: &[usize], x: &Tensor) {
    let (firsts, group) = Strided::reduction(x.shape(), axes);
    let (dtype, x) = (x.dtype(), Reader::of(x));
    for (position, first) in firsts.positions().enumerate() {
        let step = |total, i| binary(op.binary(), dtype, total, x.get(first + i));
        out.set(position, group.positions().fold(op.identity(dtype), step));
    }
}

fn scan(out: &mut Writer, op: ReduceOp, axis: usize, x: &Tensor) {
    let (firsts, line) = Strided::reduction(x.shape(), &[axis]);
    let (dtype, x) = (x.dtype(), Reader::of(x));
    for first in firsts.positions() {
        let mut total = op.identity(dtype);
        for i in line.positions() {
            total = binary(op.binary(), dtype, total, x.get(first + i));
            out.set(first + i, total);
        }
    }
}

fn draw(out: &mut Writer, shape: &[usize], distribution: Distribution, words: [&Tensor; 4]) {
    let words = words.map(|x| (Reader::of(x), Strided::broadcast(x.shape(), shape)));
    for position in 0..out.len() {
        let words = words.each_ref().map(|(x, walk)| x.get(walk.at(position)));
        out.set(position, random::draw(distribution, words));
    }
}

fn least_first(out: &mut Writer, count: usize, x: &Tensor) {
    let (dtype, length, x) = (x.dtype(), x.shape()[x.shape().len() - 1], Reader::of(x));
    for line in 0..out.len() / count.max(1) {
        let sorted = order::positions(dtype, length, |at| x.get(line * length + at));
        for (nth, &at) in sorted[..count].iter().enumerate() {
            out.set(line * count + nth, Scalar::Int(at as i64));
        }
    }
}

fn transform(out: &mut Writer, x: &Tensor) {
    let parts = 2 * x.shape()[x.shape().len() - 2];
    for first in (0..out.len()).step_by(parts.max(1)) {
        let line = Vec::from_iter((first..first + parts).map(|at| x.get(at).to_f64()));
        (first..).zip(fourier::transform(&line)).for_each(|(at, part)| out.set(at, part.into()));
    }
}

fn matmul(out: &mut Writer, shape: &[usize], a: &Tensor, b: &Tensor) {
    let Factors { rows, columns, depth, width } = Factors::new(a.shape(), b.shape(), shape);
    let (dtype, a, b) = (a.dtype(), Reader::of(a), Reader::of(b));
    for (position, (row, column)) in rows.positions().zip(columns.positions()).enumerate() {
        let pairs = (0..depth).map(|k| (a.get(row + k), b.get(column + k * width)));
        let sum = if dtype.is_float() {
            Scalar::Float(pairs.fold(0.0, |sum, (a, b)| sum + a.to_f64() * b.to_f64()))
        } else {
            let products = pairs.map(|(a, b)| a.to_i64().wrapping_mul(b.to_i64()));
            Scalar::Int(products.fold(0, i64::wrapping_add))
        };
        out.set(position, sum);
    }
}

fn pick(out: &mut Writer, walk: &Strided, x: &Tensor) {
    fn copy<const SIZE: usize>(to: &mut [u8], walk: &Strided, from: &[u8]) {
        let from = from.as_chunks::<SIZE>().0;
        to.as_chunks_mut().0.iter_mut().zip(walk.positions()).for_each(|(to, i)| *to = from[i]);
    }
    let copy = match x.dtype().size() {
        1 => copy::<1>,
        2 => copy::<2>,
        4 => copy::<4>,
        _ => copy::<8>,
    };
    copy(out.bytes(), walk, x.bytes());
}

/// Writes `part` over the result, from `start` along `axis`.
fn paste(out: &mut Writer, shape: &[usize], axis: usize, start: usize, part: &Tensor) {
    let (whole, size) = (Around::axis(shape, axis), part.dtype().size());
    let block = part.shape()[axis] * whole.inner * size;
    for (outer, bytes) in part.bytes().chunks_exact(block.max(1)).enumerate() {
        out.bytes()[whole.position(outer, start, 0) * size..][..block].copy_from_slice(bytes);
    }
}

fn gather(out: &mut Writer, axis: usize, x: &Tensor, indices: &Tensor) -> Result<(), String> {
    let (from, size) = (Around::axis(x.shape(), axis), x.dtype().size());
    let (count, indices, bytes) = (indices.len(), Reader::of(indices), x.bytes());
    let block = from.inner * size;
    for (nth, to) in out.bytes().chunks_exact_mut(block.max(1)).enumerate() {
        let along = picked(indices.get(nth % count).to_i64(), from.size)?;
        to.copy_from_slice(&bytes[from.position(nth / count, along, 0) * size..][..block]);
    }
    Ok(())
}

fn scatter(
    out: &mut Writer,
    combine: Option<ReduceOp>,
    [x, indices, updates]: [&Tensor; 3],
) -> Result<(), String> {
    let Around { size, inner, .. } = Around::axis(x.shape(), 0);
    out.bytes().copy_from_slice(x.bytes());
    let (count, indices, updates) = (updates.len(), Reader::of(indices), Reader::of(updates));
    for i in 0..count {
        let to = picked(indices.get(i / inner).to_i64(), size)? * inner + i % inner;
        let combined = |op: ReduceOp| binary(op.binary(), x.dtype(), out.get(to), updates.get(i));
        out.set(to, combine.map_or(updates.get(i), combined));
    }
    Ok(())
}
