//! Moves that add one primitive, with whatever operands it needs.

use pleach_graph::{
    BinaryOp, DType, Dim, Op, Opaque, Random, ReduceOp, Scalar, Shape, Tensor, UnaryOp, Value,
};

use super::{Action, Draft, Fill};

/// The moves, and how likely each is.
pub const ACTIONS: &[(u32, Action)] = &[
    (14, unary),
    (22, binary),
    (5, with_number),
    (5, select),
    (6, cast),
    (1, bitcast),
    (10, reduce),
    (2, scan),
    (8, reshape),
    (7, permute),
    (3, broadcast),
    (7, slice),
    (4, pad),
    (4, concat),
    (3, window),
    (4, gather),
    (2, scatter),
    (2, update_slice),
    (8, matmul),
    (2, generated),
    (2, random),
    (1, opaque),
    (6, twice),
    (2, shuffled),
    (2, narrowed),
    (2, emptied),
];

const INDEX_DTYPES: [DType; 8] =
    [DType::I64, DType::I64, DType::I32, DType::U32, DType::I16, DType::U16, DType::I8, DType::U8];

fn unary<'g>(draft: &mut Draft<'g>, mut x: Value<'g>) -> Option<Value<'g>> {
    let op = Some(draft.pick(UnaryOp::ALL)).filter(|op| op.accepts(x.dtype()))?;
    if matches!(op, UnaryOp::Sqrt | UnaryOp::Log | UnaryOp::Log1p) && !draft.one_in(4) {
        x = x.abs() + 0.5;
    }
    Some(draft.graph.apply(Op::Unary(op), &[x]))
}

fn binary_op(draft: &mut Draft<'_>, dtype: DType) -> Option<BinaryOp> {
    let usual = [BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul];
    let ops = if draft.one_in(2) { &usual } else { BinaryOp::ALL };
    Some(draft.pick(ops)).filter(|op| op.accepts(dtype))
}

fn in_either_order<'g>(draft: &mut Draft<'g>, op: BinaryOp, mut pair: [Value<'g>; 2]) -> Value<'g> {
    pair.rotate_left(draft.one_in(3).into());
    draft.graph.apply(Op::Binary(op), &pair)
}

fn binary<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let op = binary_op(draft, x.dtype())?;
    let fill = match op {
        BinaryOp::Div | BinaryOp::Rem | BinaryOp::Pow | BinaryOp::Shl | BinaryOp::Shr => {
            draft.pick(&[Fill::Positive, Fill::Signed])
        }
        _ => Fill::Signed,
    };
    let y = draft.partner(x, x.dtype(), fill);
    Some(in_either_order(draft, op, [x, y]))
}

/// With the numbers that rewrites look for.
fn with_number<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let op = binary_op(draft, x.dtype())?;
    let number = draft.pick(&[0.0, 1.0, -1.0, 2.0, 3.0, 4.0, 0.5, 0.1, 7.0, -8.0]);
    let y = draft.graph.scalar(x.dtype(), Scalar::Float(number));
    Some(in_either_order(draft, op, [x, y]))
}

fn select<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let y = draft.partner(x, x.dtype(), Fill::Signed);
    let both = x.not_equal(y);
    let condition = match draft.random.u8(..3) {
        0 if x.dtype() != DType::Bool => x.less(y),
        _ => draft.partner(both, DType::Bool, Fill::Signed),
    };
    Some(if draft.one_in(2) { condition.select(x, y) } else { condition.select(y, x) })
}

fn cast<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let to = if x.dtype() != draft.dtype && draft.one_in(2) {
        draft.dtype
    } else {
        draft.pick(DType::ALL)
    };
    Some(draft.graph.apply(Op::Cast(to), &[x]))
}

/// The judge cannot tell the bits of a float that was rounded on the way.
fn bitcast<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let alike = DType::ALL.iter().filter(|to| to.size() == x.dtype().size());
    let to = *draft.random.choice(Vec::from_iter(alike))?;
    (!x.dtype().is_float() || x.definition().1.is_empty()).then(|| x.bitcast(to))
}

pub fn combiner(draft: &mut Draft<'_>, dtype: DType) -> Option<ReduceOp> {
    let op = if draft.one_in(3) { ReduceOp::Sum } else { draft.pick(ReduceOp::ALL) };
    op.binary().accepts(dtype).then_some(op)
}

/// `x`, or for a product something near 1, so that a long one stays finite.
pub fn factors<'g>(x: Value<'g>, op: ReduceOp) -> Value<'g> {
    if op == ReduceOp::Product && x.dtype().is_float() { x * 0.0625 + 1.0 } else { x }
}

fn reduce<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (op, first) = (combiner(draft, x.dtype())?, draft.axis(x)?);
    let axes: Vec<_> =
        (0..x.rank() as isize).filter(|&axis| axis == first || draft.one_in(5)).collect();
    let total = factors(x, op).reduce(op, &axes);
    Some(match draft.random.u8(..4) {
        0 => total.squeeze(first),
        1 => {
            let op = binary_op(draft, x.dtype())?;
            in_either_order(draft, op, [x, total])
        }
        _ => total,
    })
}

fn scan<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let op = combiner(draft, x.dtype())?;
    Some(factors(x, op).scan(op, draft.axis(x)?))
}

/// Joins two axes, splits one, does both, or adds an axis of size 1.
fn reshape<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let mut dims = x.shape().to_vec();
    if dims.len() > 1 && draft.one_in(2) {
        let axis = draft.random.usize(1..dims.len());
        let joined = dims.remove(axis);
        dims[axis - 1] = &dims[axis - 1] * joined;
    }
    if !dims.is_empty() && draft.one_in(2) {
        let axis = draft.random.usize(..dims.len());
        let factors = (2..18).map(Dim::from).chain(super::NAMES.map(Dim::named));
        let splits = factors.filter_map(|factor| Some([dims[axis].exact_div(&factor)?, factor]));
        let mut split =
            draft.random.choice(Vec::from_iter(splits.filter(|[rest, _]| *rest != Dim::ZERO)))?;
        draft.random.shuffle(&mut split);
        dims.splice(axis..=axis, split);
    }
    if dims[..] == x.shape()[..] {
        dims.insert(draft.random.usize(..=dims.len()), Dim::ONE);
    }
    Some(x.reshape(dims))
}

fn permute<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let mut order = Vec::from_iter(0..x.rank());
    draft.random.shuffle(&mut order);
    (x.rank() > 1).then(|| x.permute(&order))
}

fn broadcast<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let mut dims = x.shape().to_vec();
    let size = draft.dim_beside(&dims);
    match dims.iter().position(|dim| *dim == Dim::ONE) {
        Some(axis) if !draft.one_in(4) => dims[axis] = size,
        _ => dims.insert(0, size),
    }
    Some(x.broadcast(dims))
}

fn slice<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    Some(slice_along(draft, x, axis))
}

fn slice_along<'g>(draft: &mut Draft<'g>, x: Value<'g>, axis: isize) -> Value<'g> {
    let (size, step) = (x.dim(axis), draft.pick(&[1_i64, 1, 1, 1, 2, 3, -1, -1, -2]));
    let most_cut = draft.least(&size).saturating_sub(1);
    let before = draft.pick(&[0, 1, most_cut / 2, most_cut]).min(most_cut);
    let after = draft.random.usize(..=most_cut - before) * usize::from(draft.one_in(2));
    let length = (&size - before - after + step.abs() - 1).floor_div(step.abs());
    let start = if step > 0 { before.into() } else { size - after - 1 };
    x.strided_slice(axis, start, length, step)
}

fn pad<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let [before, after] = [(); 2].map(|()| if draft.one_in(3) { Dim::ZERO } else { draft.dim(9) });
    let fill = draft.exactly(x.dtype(), Shape::default());
    Some(x.pad(axis, before, after, fill))
}

fn concat<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, mut parts) = (draft.axis(x)?, vec![x]);
    for _ in 0..draft.pick(&[1, 1, 1, 2, 7]) {
        let others = x.shape().with_axis(axis as usize, [1]);
        let size = if draft.one_in(2) { x.dim(axis) } else { draft.dim_beside(&others) };
        parts.push(draft.exactly(x.dtype(), others.with_axis(axis as usize, [size])));
    }
    draft.random.shuffle(&mut parts);
    Some(draft.graph.concat(&parts, axis))
}

fn window<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let [size, stride, dilation] = [5, 3, 2].map(|most| draft.random.usize(1..=most));
    let fits = (size - 1) * dilation < draft.least(&x.dim(axis));
    fits.then(|| x.windows(axis, size, stride, dilation))
}

pub fn indices<'g>(draft: &mut Draft<'g>, shape: Vec<Dim>, size: Dim) -> Option<Value<'g>> {
    let dtype = draft.pick(&INDEX_DTYPES);
    (draft.least(&size) > 0).then(|| draft.fresh(dtype, shape, Fill::Indices(size)))
}

fn gather<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let (mut dims, mut shape) = (x.shape().with_axis(axis as usize, [1]).to_vec(), Vec::new());
    for _ in 0..draft.pick(&[0, 1, 1, 1, 2]) {
        shape.push(draft.dim_beside(&dims));
        dims.extend(shape.last().cloned());
    }
    let mut picks = indices(draft, shape, x.dim(axis))?;
    if draft.one_in(4) {
        picks /= 2;
    }
    Some(x.gather(axis, picks))
}

pub fn scatter<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let count = draft.dim_beside(x.shape().get(1..)?);
    let picks = indices(draft, vec![count.clone()], x.dim(0))?;
    let updates = draft.exactly(x.dtype(), x.shape().with_axis(0, [count]));
    let combine = combiner(draft, x.dtype()).filter(|_| !draft.one_in(3));
    Some(x.scatter(picks, combine.map_or(updates, |op| factors(updates, op)), combine))
}

pub fn update_slice<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let least = draft.least(&x.dim(axis));
    let (length, dtype) = (draft.size(least).min(least), draft.pick(&INDEX_DTYPES));
    let update = draft.exactly(x.dtype(), x.shape().with_axis(axis as usize, [length]));
    let start = draft.fresh(dtype, Shape::default(), Fill::UpTo(x.dim(axis) - length));
    Some(x.update_slice(axis, update, start))
}

/// With `x` on either side, and the other operand plain, transposed or batched.
fn matmul<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let shape = x.shape();
    let [batch @ .., rows, columns] = &shape[..] else { return None };
    if x.dtype() == DType::Bool {
        return None;
    }
    let is_left = !draft.one_in(4);
    let (depth, kept) = if is_left { (columns, rows) } else { (rows, columns) };
    let widest = if draft.greatest(depth) > draft.greatest(kept) { depth } else { kept };
    let width = draft.dim_beside(&[batch, std::slice::from_ref(widest)].concat());
    let mut dims: Vec<_> = match draft.random.u8(..4) {
        0 => batch.to_vec(),
        1 => batch.iter().map(|dim| draft.pick(&[dim.clone(), Dim::ONE])).collect(),
        _ => Vec::new(),
    };
    let is_transposed = draft.one_in(3);
    dims.extend(if is_left != is_transposed {
        [depth.clone(), width]
    } else {
        [width, depth.clone()]
    });
    let other = draft.exactly(x.dtype(), dims.into());
    let other = if is_transposed { other.transpose(-1, -2) } else { other };
    Some(if is_left { x.matmul(other) } else { other.matmul(x) })
}

/// Combines `x` with its positions along an axis, or with that axis's size.
fn generated<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let (axis, op) = (draft.axis(x)?, binary_op(draft, x.dtype())?);
    let positions = (axis + 1..x.rank() as isize)
        .fold(draft.graph.iota(x.dim(axis)), |iota, _| iota.unsqueeze(-1));
    let y = if draft.one_in(3) { draft.graph.size(x.dim(axis)) } else { positions };
    Some(in_either_order(draft, op, [x, y.cast(x.dtype())]))
}

/// Combines `x` with random numbers, or draws from it.
fn random<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let [key, counter] =
        [DType::I64, DType::U32].map(|dtype| draft.fresh(dtype, Shape::default(), Fill::Signed));
    let (random, op) = (Random::new(key, counter), binary_op(draft, x.dtype())?);
    let y = match draft.random.u8(..3) {
        _ if !x.dtype().is_float() => random.bits(x.shape()).cast(x.dtype()),
        0 => random.uniform(x.dtype(), x.shape()),
        1 => random.normal(x.dtype(), x.shape()),
        _ => return Some(random.categorical(x, draft.axis(x)?)),
    };
    Some(in_either_order(draft, op, [x, y]))
}

fn opaque<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let reversed =
        |x: &Tensor| Tensor::from_scalars(x.dtype(), x.shape(), |i| x.get(x.len() - 1 - i));
    let op = Opaque::new("reverse", |types| Ok(types[0].clone()), move |x| Ok(reversed(&x[0])));
    // The judge knows nothing of an opaque op on inexact operands.
    (!x.dtype().is_float() || x.definition().1.is_empty()).then(|| draft.graph.opaque(&op, &[x]))
}

/// Two views of one kind, which a rewrite merges.
fn twice<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    if draft.one_in(2) {
        let axis = draft.axis(x)?;
        let part = slice_along(draft, x, axis);
        return Some(slice_along(draft, part, axis));
    }
    let view = draft.pick(&[reshape as Action, permute, broadcast, pad]);
    view(draft, x).and_then(|once| view(draft, once))
}

/// A long chain of views, whose indices do not simplify.
fn shuffled<'g>(draft: &mut Draft<'g>, mut x: Value<'g>) -> Option<Value<'g>> {
    let shape = x.shape();
    for _ in 0..draft.random.usize(4..14) {
        x = permute(draft, x)?;
        if let Some(axis) = draft.axis(x).filter(|_| draft.one_in(4)) {
            x = x.pad(axis, 1, 0, 0).slice(axis, 0, x.dim(axis));
        }
        x = x.reshape(shape.clone());
    }
    Some(x)
}

/// A cast and its opposite, which must not cancel.
fn narrowed<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let narrow = draft.pick(&[DType::F16, DType::F16, DType::BF16, DType::I8, DType::I32]);
    Some(x.cast(narrow).cast(x.dtype()))
}

/// An op that makes elements out of a value that has none.
fn emptied<'g>(draft: &mut Draft<'g>, x: Value<'g>) -> Option<Value<'g>> {
    let axis = draft.axis(x)?;
    let nothing = x.slice(axis, 0, 0);
    if draft.one_in(2) {
        return Some(nothing.reduce(combiner(draft, x.dtype())?, &[axis]));
    }
    draft.pick(&[pad as Action, concat, matmul])(draft, nothing)
}
