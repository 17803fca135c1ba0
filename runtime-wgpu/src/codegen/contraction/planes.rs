//! Quantised weights, packed once into *planes* that threads read in whole, aligned words.
//!
//! The bits of the codes are shared among planes that are 8, 4, 2 or 1 bits wide, so that they take
//! no more memory than they did. Each factor of a block's scale, zero point and offset has a plane of
//! its own. Kernels on the device compute the planes, so this knows no format.

use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, Scalar, UnaryOp};
use pleach_kernel::{
    Axis, AxisSet, Body, Extent, Form, Index, Inst, Kernel, MAX_INDEX, Operand, Role, Store, Ty,
    Value,
};

use crate::codegen::program::Packing;

/// The codes that fill whole words of every plane. A line along the depth is made of such runs.
pub(super) const RUN: u32 = 32;

/// The bytes of the widest load, at a multiple of which each plane starts.
const ALIGNMENT: i64 = 16;

/// Some bits of every code. A byte has a field of each of `8 / width` codes that are four apart, so
/// one shift and one mask make a word of four neighbours.
#[derive(Clone, Copy, Debug)]
pub(super) struct BitPlane {
    pub width: u32,
    /// The place of its lowest bit in a code.
    pub place: u32,
    /// Its first byte in the packed constant.
    pub start: i64,
}

/// The codes of a packed constant. A plane of whole bytes is signed.
#[derive(Clone, Debug)]
pub(super) struct Codes {
    pub planes: Vec<BitPlane>,
    /// What the planes' bits are counted from.
    pub base: i64,
    /// The axes that they vary with.
    pub axes: AxisSet,
}

/// A kernel that reads its right-hand factor from planes. Each has an input of its own, after the
/// kernel's old ones, and all of those stand for the packed constant.
pub(super) struct Planes {
    pub kernel: Kernel,
    pub codes: Codes,
    pub packing: Packing,
}

/// A value that is the same throughout a block, and how its plane holds it.
struct Factor {
    value: Value,
    dtype: DType,
    start: i64,
}

impl Planes {
    /// Those of `kernel`, if its factor `right` is at least so many codes from one constant.
    pub fn of(kernel: &Kernel, right: Value, least: i64) -> Option<Self> {
        let mut kernel = kernel.clone();
        let parts = kernel.quantised(right).filter(|parts| parts.conditions.is_empty())?;
        let (dependence, input) = (kernel.dependence(), only_constant(&kernel, parts.codes)?);
        let axes = dependence[parts.codes.index()];
        let count = kernel.positions(axes).known().filter(|&count| count >= least)?;
        let lines = kernel.axes_of(Role::Column) | kernel.axes_of(Role::Depth);
        if !lines.without(axes).is_empty() || !kernel.extent(Role::Depth).is_multiple_of(RUN.into())
        {
            return None;
        }

        let mut bytes = 0;
        let mut reserve = |size: i64| {
            let start = bytes;
            bytes += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
            start
        };
        let (bits, base) = match ((parts.range.1 - parts.range.0).max(1)).ilog2() + 1 {
            7.. => (8, parts.range.0 + 128),
            bits => (bits, parts.range.0),
        };
        let plane = |width: u32| BitPlane {
            width,
            place: bits % width,
            start: reserve(count * i64::from(width) / 8),
        };
        let planes = [8, 4, 2, 1].into_iter().filter(|width| bits & width != 0).map(plane);
        let codes = Codes { planes: planes.collect(), base, axes };
        let mut factors = Vec::new();
        for (value, dtype) in factors_of(&kernel, parts.codes, input)? {
            let count = kernel.positions(dependence[value.index()]).known()?;
            factors.push(Factor { value, dtype, start: reserve(count * dtype.size() as i64) });
        }
        // Factors that vary within a block would outweigh the codes.
        if bytes > (2 * count).min(MAX_INDEX) || count > MAX_INDEX {
            return None;
        }

        let packers = codes.planes.iter().map(|plane| codes.packer(&kernel, parts.codes, plane));
        let packers = packers.chain(factors.iter().map(|factor| factor.packer(&kernel)));
        let packing = Packing::new(input, bytes, packers);
        Some(Self {
            kernel: reading(kernel, (parts.codes, &codes), &factors, bytes),
            codes,
            packing,
        })
    }
}

/// The input that `value` is computed from, if that is one constant and no size plays a part.
fn only_constant(kernel: &Kernel, value: Value) -> Option<usize> {
    let (alone, _) = kernel.projection(value, unused_axes(kernel, value));
    let mut inputs = alone.body.iter().filter_map(|(_, inst)| match *inst {
        Inst::Load { input, .. } => Some(Some(input)),
        // It may have a fault to report.
        Inst::Position { .. } => Some(None),
        _ => None,
    });
    let first = inputs.next()??;
    let is_fixed = kernel.inputs[first].constant && alone.arguments().is_empty();
    (is_fixed && inputs.all(|input| input == Some(first))).then_some(first)
}

fn unused_axes(kernel: &Kernel, value: Value) -> AxisSet {
    let all: AxisSet = (0..kernel.axes.len()).map(Axis).collect();
    all.without(kernel.dependence()[value.index()])
}

/// The values besides `codes` through which `kernel` reads `input`, each with the narrowest dtype
/// that holds it. Steps that make a wide value of narrow ones are left to the product.
fn factors_of(kernel: &Kernel, codes: Value, input: usize) -> Option<Vec<(Value, DType)>> {
    let (body, mut factors) = (&kernel.body, Vec::new());
    let mut pending = Vec::from_iter(kernel.stores.iter().map(|store| store.value));
    pending.extend(kernel.form.values());
    let (mut is_seen, mut is_read) = (vec![false; body.len()], vec![false; body.len()]);
    let mut follows_codes = is_read.clone();
    for (value, inst) in body.iter() {
        let any = |table: &[bool]| inst.operands().iter().any(|operand| table[operand.index()]);
        is_read[value.index()] =
            any(&is_read) || matches!(*inst, Inst::Load { input: own, .. } if own == input);
        follows_codes[value.index()] = any(&follows_codes) || value == codes;
    }
    while let Some(value) = pending.pop() {
        let was_seen = std::mem::replace(&mut is_seen[value.index()], true);
        if was_seen || !is_read[value.index()] || value == codes {
            continue;
        }
        let dtype = match body[value] {
            _ if follows_codes[value.index()] || only_constant(kernel, value).is_none() => None,
            Inst::Narrow(DType::F16, _) => Some(DType::F16),
            Inst::Load { input, .. } => Some(kernel.inputs[input].dtype),
            _ if let Some(dtype) = as_byte(kernel, value) => Some(dtype),
            Inst::Binary(BinaryOp::Mul | BinaryOp::Sub, ..)
            | Inst::Unary(UnaryOp::Neg, _)
            | Inst::Convert(Ty::F32, _)
            | Inst::Narrow(DType::F32, _) => None,
            _ => Some(body.ty(value).dtype()),
        };
        match (dtype, &body[value]) {
            (Some(dtype), _) => factors.push((value, dtype)),
            (None, &Inst::Load { input: own, .. }) if own == input => return None,
            (None, inst) => pending.extend(inst.operands()),
        }
    }
    factors.sort_by_key(|(value, _)| value.index());
    Some(factors)
}

/// The dtype of one byte that holds every integer that `value` can be.
fn as_byte(kernel: &Kernel, value: Value) -> Option<DType> {
    let (_, (least, greatest)) = kernel.codes_of(value).filter(|&(codes, _)| codes == value)?;
    let holds = |dtype: &DType| {
        dtype.integer_range().is_some_and(|own| own.0 <= least && greatest <= own.1)
    };
    [DType::I8, DType::U8].into_iter().find(holds)
}

/// The position among `axes`, with the depth innermost.
fn position(kernel: &Kernel, axes: AxisSet) -> Index {
    let depth = kernel.axes_of(Role::Depth);
    let outer = axes.without(depth);
    let inner = axes.without(outer);
    kernel.flat_index(outer) * kernel.positions(inner) + kernel.flat_index(inner)
}

/// A kernel over the `new` axes whose only store has `value`, at the [`position`] that is their
/// row-major one. It reads the constant as its only input.
fn alone(kernel: &Kernel, value: Value, new: Vec<Extent>) -> Kernel {
    let (varies, depth) = (kernel.dependence()[value.index()], kernel.axes_of(Role::Depth));
    let old = Vec::from_iter(
        varies.without(depth).iter().chain(varies.iter().filter(|&axis| depth.contains(axis))),
    );
    let shape = Vec::from_iter(old.iter().map(|axis| kernel.axes[axis.0].size.clone()));
    let flat = Kernel::empty(new.clone()).flat_index((0..new.len()).map(Axis).collect());
    let at = flat.unflatten(&shape, &new);
    let place =
        |axis| old.iter().position(|&own| own == axis).map_or(Index::ZERO, |n| at[n].clone());
    let stores = vec![Store { output: 0, index: Index::ZERO, value, combine: None }];
    let source = Kernel { stores, form: Form::MapReduce, fault_output: None, ..kernel.clone() };
    let mut inputs = Vec::new();
    let moved = source.rewrite_axes(new, &place, |body, mut inst| {
        if let Inst::Load { input, .. } = &mut inst {
            inputs = vec![kernel.inputs[std::mem::take(input)].clone()];
        }
        body.push(inst)
    });
    Kernel { inputs, ..moved }
}

fn integer(body: &mut Body, number: impl Into<i64>) -> Value {
    body.constant(Ty::I32, Scalar::Int(number.into()))
}

/// `packer` storing `value` as a `dtype`, from the byte `start` on along its first axis.
fn storing(mut packer: Kernel, value: Value, dtype: DType, start: i64) -> Kernel {
    let first = Dim::from(start / dtype.size() as i64);
    let elements = &first + &packer.axes[0].size;
    packer.outputs = vec![Operand { dtype, elements, constant: false }];
    packer.stores[0].index = Index::from(Axis(0)) + first.into();
    packer.stores[0].value = value;
    packer.with_simplest_axes()
}

impl Factor {
    fn packer(&self, kernel: &Kernel) -> Kernel {
        let size = kernel.positions(kernel.dependence()[self.value.index()]);
        let packer = alone(kernel, self.value, vec![Extent { size, role: Role::Parallel }]);
        let value = packer.stores[0].value;
        storing(packer, value, self.dtype, self.start)
    }
}

impl Codes {
    /// The position of the code at each point of `kernel`.
    pub fn position(&self, kernel: &Kernel) -> Index {
        position(kernel, self.axes)
    }

    /// The kernel that makes the words of `plane`, each as the sum of its fields.
    fn packer(&self, kernel: &Kernel, codes: Value, plane: &BitPlane) -> Kernel {
        let per_word = i64::from(32 / plane.width);
        let axes = vec![
            Extent { size: kernel.positions(self.axes).floor_div(per_word), role: Role::Parallel },
            Extent { size: per_word.into(), role: Role::Reduced },
        ];
        let mut packer = alone(kernel, codes, axes);
        let (quad, byte) = Index::from(Axis(1)).div_mod(&4.into(), &packer.axes);
        let (mut value, body) = (packer.stores[0].value, &mut packer.body);
        let steps = [
            (BinaryOp::Sub, integer(body, self.base)),
            (BinaryOp::Shr, integer(body, plane.place)),
            (BinaryOp::And, integer(body, (1 << plane.width) - 1)),
            (BinaryOp::Shl, body.push(Inst::Index(byte * 8 + quad * i64::from(plane.width)))),
        ];
        steps.into_iter().for_each(|(op, operand)| value = body.binary(op, value, operand));
        let word = body.push(Inst::Reduce(ReduceOp::Sum, value));
        storing(packer, word, DType::I32, plane.start)
    }

    /// Adds to `kernel` what reads a code.
    fn read(&self, kernel: &mut Kernel, bytes: i64) -> Value {
        let at = self.position(kernel);
        let mut terms = Vec::new();
        for &BitPlane { width, place, start } in &self.planes {
            if width == 8 {
                terms.push(load(kernel, DType::I8, at.clone(), start, bytes));
                continue;
            }
            let divide =
                |index: &Index, by: u32| index.div_mod(&i64::from(by).into(), &kernel.axes);
            let (quad, byte) = divide(&at, 4);
            let (word, field) = (divide(&at, 32 / width).0, divide(&quad, 8 / width).1);
            let mut value = load(kernel, DType::U8, word * 4 + byte, start, bytes);
            let body = &mut kernel.body;
            let steps = [
                (BinaryOp::Shr, body.push(Inst::Index(field * i64::from(width)))),
                (BinaryOp::And, integer(body, (1 << width) - 1)),
                (BinaryOp::Shl, integer(body, place)),
            ];
            let steps = steps.into_iter().take(if place == 0 { 2 } else { 3 });
            steps.for_each(|(op, operand)| value = body.binary(op, value, operand));
            terms.push(value);
        }
        terms.extend((self.base != 0).then(|| integer(&mut kernel.body, self.base)));
        kernel.body.fold(BinaryOp::Add, &terms)
    }
}

/// Adds to `kernel` a load from the plane of `dtype`s at `start` in a packed constant of `bytes`.
fn load(kernel: &mut Kernel, dtype: DType, index: Index, start: i64, bytes: i64) -> Value {
    let (size, input) = (dtype.size() as i64, kernel.inputs.len());
    kernel.inputs.push(Operand { dtype, elements: (bytes / size).into(), constant: false });
    let index = index + Dim::from(start / size).into();
    kernel.body.push(Inst::Load { ty: Ty::of(dtype), input, index, guard: Vec::new() })
}

/// `kernel` with loads from planes in place of its codes and its `factors`.
fn reading(kernel: Kernel, codes: (Value, &Codes), factors: &[Factor], bytes: i64) -> Kernel {
    let dependence = kernel.dependence();
    let mut new = Kernel { body: Body::default(), ..kernel.clone() };
    let mut moved: Vec<Value> = Vec::with_capacity(kernel.body.len());
    for (value, inst) in kernel.body.iter() {
        let find = |old: Value| moved[old.index()];
        let copy = match factors.iter().find(|factor| factor.value == value) {
            _ if value == codes.0 => codes.1.read(&mut new, bytes),
            Some(Factor { dtype, start, .. }) => {
                load(&mut new, *dtype, position(&kernel, dependence[value.index()]), *start, bytes)
            }
            None => {
                let index = |index: &Index| index.substitute(&Index::from, &find, &kernel.axes);
                new.body.push(inst.map(&find, &index))
            }
        };
        moved.push(copy);
    }
    new.stores.iter_mut().for_each(|store| store.value = moved[store.value.index()]);
    if let Form::Contraction { left, right, .. } = &mut new.form {
        [*left, *right] = [*left, *right].map(|old| moved[old.index()]);
    }
    new.pruned()
}
