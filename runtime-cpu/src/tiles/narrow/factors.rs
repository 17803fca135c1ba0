//! Which kernels are narrow products, and the values that their inner loops and epilogues take.
//!
//! Of two codes that meet, one is a signed byte and one is unsigned, whatever they were. A left-hand
//! `u8` stays as it is where the right-hand code takes a whole byte; else the left is the signed one.
//! On Arm they are [`BOTH_SIGNED`]. Each then differs from the integer that it stands for by a *shift*.
//! For a sum over the whole depth, the epilogue makes up for those from the sums of each row's and each
//! column's codes.

use pleach_graph::{BinaryOp, DType, Dim, ReduceOp, Scalar};
use pleach_kernel::{
    AxisSet, Body, Form, Index, Inst, Kernel, Operand, ProductTypes, Quantised, Role, Ty, Value,
};

use super::levels::Table;
use super::words::BOTH_SIGNED;

/// The depths in two words of bytes. Blocks are made of these.
pub(super) const DEPTH_UNIT: usize = 8;

/// The sums of a longer block of bytes would not be exact as floats.
const MAX_BLOCK: usize = 512;

/// How the factors meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// Both are codes.
    Integers,
    /// Both are codes, and each column has a left-hand factor of its own.
    Depthwise,
    /// The right-hand one is codes, which become floats.
    Dequantised,
    /// Both are `bf16`s, or are rounded to them.
    Bf16,
    /// Both are `f16`s, which are [split](super::halves) into `bf16`s.
    F16,
}

/// How a plane holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// Two words of nibbles in one, the second two bits higher.
    Crumbs,
    Nibbles,
    /// Three words of bytes, whose two high bits hold a fourth.
    Sixes,
    Bytes,
    SignedBytes,
    Bf16,
    /// The `f16`s of a factor. Unlike scales, they are padded along the depth.
    Halves,
    /// An `i16` in the low half of each word.
    Shorts,
    F32,
    F16,
}

/// A narrow product. Its values are those of `kernel`, which has more than the one it was made from.
pub(super) struct Factors {
    pub kernel: Kernel,
    pub left: Left,
    pub right: (Value, Encoding),
    /// What the right-hand codes stand for, if not for themselves.
    pub table: Option<Table>,
    /// What the sum of each column's codes is multiplied by when they are packed, if it is wanted.
    pub column_weight: Option<i32>,
    pub blocks: Option<Blocks>,
    /// The kernel with the tiles' sums in place of its product. Two more inputs follow its own: the
    /// sums of the codes of one batch's rows, and of its columns.
    pub epilogue: Kernel,
    /// The type of the tiles' sums.
    pub sums: Ty,
}

/// What is staged.
pub(super) struct Left {
    pub value: Value,
    /// Its parts, if it is codes.
    pub quantised: Option<Quantised>,
    /// What is taken from each code: 0 or 128.
    pub bias: u8,
    /// Whether the sum of each row's codes, or of each block's, is wanted.
    pub is_summed: bool,
}

/// Parts of the depth that have scales of their own.
pub(super) struct Blocks {
    /// The depth axes within one, and its length. There are none if one block is the whole depth.
    pub axes: AxisSet,
    pub length: Option<usize>,
    pub left_scale: Value,
    pub scale: (Value, Encoding),
    /// The shift of the right-hand codes: a number, plus a plane.
    pub shift: i32,
    pub shifts: Option<(Value, Encoding)>,
    pub offset: Option<(Value, Encoding)>,
}

impl Factors {
    pub fn of(kernel: &Kernel, method: Method) -> Option<Self> {
        let mut kernel =
            if method == Method::Depthwise { as_product(kernel)? } else { kernel.clone() };
        let Form::Contraction { left, right, types } = kernel.form else { return None };
        let floats = |value| Left { value, quantised: None, bias: 0, is_summed: false };
        match (method, types.accumulator) {
            (Method::Integers | Method::Depthwise, Ty::I32 | Ty::F32) => {
                let tabulated = kernel.tabulated(right);
                let (left, right) = (kernel.quantised(left)?, kernel.quantised(right)?);
                let is_whole = method == Method::Integers
                    && (varying(&kernel, &left) | varying(&kernel, &right)).is_empty();
                match with_dense_depth_last(&kernel, left.codes).filter(|_| is_whole) {
                    Some(reordered) => Self::of(&reordered, method),
                    None => Self::of_codes(kernel, method, left, &right, tabulated),
                }
            }
            (Method::Dequantised, Ty::F32) => {
                let (plain, tabulated) = (kernel.quantised(right), kernel.tabulated(right));
                let right = tabulated.filter(|own| saves_bits(own, plain.as_ref())).or(plain)?;
                let ((codes, mut encoding), least) = unsigned(&mut kernel.body, &right)?;
                let table = right.level.map(|level| {
                    let level = kernel.body.push(Inst::Convert(Ty::F32, level));
                    Table { level, codes: right.codes, range: right.range }
                });
                if table.is_some() && encoding == Encoding::Crumbs {
                    encoding = Encoding::Nibbles;
                }
                let varying = varying(&kernel, &right);
                let blocks = Some(Blocks::of(&mut kernel, varying, None, &right, least)?);
                Some(Self {
                    table,
                    ..Self::new(kernel, floats(left), (codes, encoding), blocks, None)
                })
            }
            (Method::Bf16, Ty::F32) => {
                let rounded = kernel.body.push(Inst::Narrow(DType::BF16, right));
                Some(Self::new(kernel, floats(left), (rounded, Encoding::Bf16), None, None))
            }
            (Method::F16, Ty::F32) => {
                let [left, right] =
                    [left, right].map(|own| kernel.body.push(Inst::Narrow(DType::F16, own)));
                Some(Self::new(kernel, floats(left), (right, Encoding::Halves), None, None))
            }
            _ => None,
        }
    }

    /// `tabulated` is the right-hand factor too, if its codes come from a table.
    fn of_codes(
        mut kernel: Kernel,
        method: Method,
        quantised: Quantised,
        right: &Quantised,
        tabulated: Option<Quantised>,
    ) -> Option<Self> {
        let (value, range) = quantised.padded_codes(&mut kernel.body)?;
        let fits =
            |bias: &u8| range.0 - i64::from(*bias) >= -128 && range.1 - i64::from(*bias) < 128;
        let bias = [0, 128].into_iter().find(fits)?;
        let mut left = Left { value, quantised: Some(quantised.clone()), bias, is_summed: true };
        let varying = varying(&kernel, &quantised) | varying(&kernel, right);
        if !varying.is_empty() {
            let is_symmetric =
                quantised.zero_range == Some((0, 0)) && quantised.offset.is_none() && bias == 0;
            let is_float = kernel.product_types()?.accumulator == Ty::F32;
            (is_symmetric && is_float && method == Method::Integers).then_some(())?;
            return Self::in_blocks(kernel, varying, left, right, tabulated);
        }
        let (mut codes, mut taken);
        if method == Method::Depthwise {
            let (padded, _) = right.padded_codes(&mut kernel.body)?;
            right.magnitude().filter(|&size| size <= i16::MAX.into())?;
            codes = (kernel.body.binary(BinaryOp::Sub, padded, right.zero), Encoding::Shorts);
            (left.bias, taken) = (0, None);
        } else {
            let least;
            (codes, least) = unsigned(&mut kernel.body, right)?;
            taken = Some(least);
            if codes.1 == Encoding::Bytes && (bias == 128 || BOTH_SIGNED) {
                (codes, taken) = (signed(&mut kernel.body, codes.0), Some(least + 128));
                left.bias = if BOTH_SIGNED { bias } else { 0 };
            }
        }
        left.is_summed = taken.is_some_and(|taken| right.zero_range != Some((taken, taken)));
        let (result, column_weight) =
            corrected(&mut kernel, (&quantised, left.bias), (right, taken))?;
        Some(Self { column_weight, ..Self::new(kernel, left, codes, None, Some(result)) })
    }

    /// A product of codes whose scales or zero points are `varying` with these depth axes.
    fn in_blocks(
        mut kernel: Kernel,
        varying: AxisSet,
        left: Left,
        right: &Quantised,
        tabulated: Option<Quantised>,
    ) -> Option<Self> {
        let ((mut codes, mut encoding), mut least) = unsigned(&mut kernel.body, right)?;
        let greatest =
            if right.conditions.is_empty() { right.range.1 - least } else { u8::MAX.into() };
        if BOTH_SIGNED && encoding == Encoding::Bytes && greatest > i8::MAX.into() {
            ((codes, encoding), least) = (signed(&mut kernel.body, codes), least + 128);
        }
        let blocks =
            Blocks::of(&mut kernel, varying, left.quantised.as_ref()?.scale, right, least)?;
        let length = blocks.length.filter(|&length| length <= MAX_BLOCK)?;
        // Crumbs and sixes come four words at a time.
        let has_fours = length % (2 * DEPTH_UNIT) == 0;
        let mut table = None;
        match (encoding, tabulated.filter(|own| saves_bits(own, Some(right)))) {
            (_, Some(own)) => {
                table = Some(Table { level: codes, codes: own.codes, range: own.range });
                (codes, encoding) = (unsigned(&mut kernel.body, &own)?.0.0, Encoding::Nibbles);
            }
            (Encoding::Bytes, _) if greatest < 64 && has_fours => encoding = Encoding::Sixes,
            (Encoding::Crumbs, _) if !has_fours => encoding = Encoding::Nibbles,
            _ => {}
        }
        Some(Self { table, ..Self::new(kernel, left, (codes, encoding), Some(blocks), None) })
    }

    /// `result` is what the epilogue makes of sums of integers.
    fn new(
        kernel: Kernel,
        left: Left,
        right: (Value, Encoding),
        blocks: Option<Blocks>,
        result: Option<Value>,
    ) -> Self {
        let mut epilogue = match (result, kernel.product_types()) {
            (Some(result), Some(types)) => {
                kernel.replacing(&Inst::Product(types.accumulator), result)
            }
            _ => kernel.clone(),
        };
        let sums =
            |role| Operand { dtype: DType::I32, elements: kernel.extent(role), constant: false };
        epilogue.inputs.extend([Role::Row, Role::Column].map(sums));
        let sums = result.map_or(Ty::F32, |_| Ty::I32);
        Self { kernel, left, right, table: None, column_weight: None, blocks, epilogue, sums }
    }
}

impl Blocks {
    /// `varying` are the depth axes with which a scale or a zero point varies.
    fn of(
        kernel: &mut Kernel,
        varying: AxisSet,
        left_scale: Option<Value>,
        right: &Quantised,
        least: i64,
    ) -> Option<Self> {
        let depth = kernel.axes_of(Role::Depth).iter().rev();
        let axes: AxisSet = depth.take_while(|&axis| !varying.contains(axis)).collect();
        let length = match kernel.positions(axes).known() {
            _ if varying.is_empty() => None,
            length => Some(length.filter(|&n| n > 0 && n % DEPTH_UNIT as i64 == 0)? as usize),
        };
        let body = &mut kernel.body;
        let one = body.constant(Ty::F32, Scalar::Int(1));
        let (shift, shifts) = match right.zero_range {
            Some((zero, same)) if zero == same && zero.abs() <= u8::MAX.into() => {
                (least - zero, None)
            }
            range => {
                let least = body.constant(Ty::F32, Scalar::Int(least));
                let zero = body.push(Inst::Convert(Ty::F32, right.zero));
                let is_small = range.is_some_and(|(a, b)| a.abs().max(b.abs()) <= u8::MAX.into());
                let encoding = if is_small { Encoding::F16 } else { Encoding::F32 };
                (0, Some((body.binary(BinaryOp::Sub, least, zero), encoding)))
            }
        };
        let floats = |value: Value| {
            let is_half = match kernel.body[value] {
                Inst::Load { input, .. } => kernel.inputs[input].dtype == DType::F16,
                ref other => matches!(other, Inst::Narrow(DType::F16, _)),
            };
            (value, if is_half { Encoding::F16 } else { Encoding::F32 })
        };
        Some(Self {
            axes,
            length,
            left_scale: left_scale.unwrap_or(one),
            scale: floats(right.scale.unwrap_or(one)),
            shift: shift as i32,
            shifts,
            offset: right.offset.map(floats),
        })
    }
}

/// `kernel` with the depth axis along which the load `codes` is contiguous as its last, if it is not.
fn with_dense_depth_last(kernel: &Kernel, codes: Value) -> Option<Kernel> {
    let Inst::Load { index, .. } = &kernel.body[codes] else { return None };
    let mut depth = kernel.axes_of(Role::Depth).iter().rev();
    let last = depth.next().filter(|&last| index.coefficient(last) != Dim::ONE)?;
    let dense = depth.find(|&axis| index.coefficient(axis) == Dim::ONE)?;
    let mut axes = kernel.axes.clone();
    axes.swap(dense.0, last.0);
    let swapped = |axis| {
        if axis == dense {
            last
        } else if axis == last {
            dense
        } else {
            axis
        }
    };
    Some(kernel.rewrite_axes(axes, &|axis| swapped(axis).into(), Body::push))
}

/// The depth axes with which anything but the codes of `factor` varies.
fn varying(kernel: &Kernel, factor: &Quantised) -> AxisSet {
    let (dependence, depth) = (kernel.dependence(), kernel.axes_of(Role::Depth));
    let values = [Some(factor.zero), factor.scale, factor.offset].into_iter().flatten();
    let axes = values.flat_map(|value| dependence[value.index()].iter());
    axes.filter(|&axis| depth.contains(axis)).collect()
}

/// Whether a `tabulated` factor is packed in fewer bits than it is as `plain` codes, if it has any.
fn saves_bits(tabulated: &Quantised, plain: Option<&Quantised>) -> bool {
    let fits_nibbles = |own: &Quantised| own.range.1 - own.range.0 < 16;
    plain.is_none_or(|plain| fits_nibbles(tabulated) && !fits_nibbles(plain))
}

/// The codes of `factor` counted from the least that they can be, and that least.
fn unsigned(body: &mut Body, factor: &Quantised) -> Option<((Value, Encoding), i64)> {
    let (codes, (least, greatest)) = factor.padded_codes(body)?;
    let first = body.constant(Ty::I32, Scalar::Int(least));
    let encoding = match greatest - least {
        ..4 => Encoding::Crumbs,
        4..16 => Encoding::Nibbles,
        _ => Encoding::Bytes,
    };
    (least.abs() <= u8::MAX.into())
        .then(|| ((body.binary(BinaryOp::Sub, codes, first), encoding), least))
}

/// Unsigned bytes less 128.
fn signed(body: &mut Body, codes: Value) -> (Value, Encoding) {
    let middle = body.constant(Ty::I32, Scalar::Int(128));
    (body.binary(BinaryOp::Sub, codes, middle), Encoding::SignedBytes)
}

/// The product, from the sums of the codes less what was taken from each. Right-hand codes from
/// which nothing is said to be taken have lost their zero point already. It also gives what the
/// columns' sums must have been multiplied by, if it reads them.
fn corrected(
    kernel: &mut Kernel,
    (left, bias): (&Quantised, u8),
    (right, least): (&Quantised, Option<i64>),
) -> Option<(Value, Option<i32>)> {
    let (depth, is_float) =
        (kernel.extent(Role::Depth), kernel.product_types()?.accumulator == Ty::F32);
    let greatest_term = left.magnitude()?.checked_mul(right.magnitude()?);
    let reach = depth.known().zip(greatest_term).and_then(|(depth, term)| depth.checked_mul(term));
    // Integers wrap, but a sum of floats must not.
    let may_wrap = is_float && reach.is_none_or(|reach| reach > i32::MAX.into());
    (!may_wrap && left.offset.or(right.offset).is_none()).then_some(())?;

    let [row_sums, column_sums] = [(0, Role::Row), (1, Role::Column)].map(|(nth, role)| {
        let (input, index) = (kernel.inputs.len() + nth, kernel.flat_index_over(&[role]));
        Inst::Load { ty: Ty::I32, input, index, guard: Vec::new() }
    });
    let body = &mut kernel.body;
    let mut shift = |taken: i64, factor: &Quantised| {
        let taken_value = body.constant(Ty::I32, Scalar::Int(taken));
        let is_needed = factor.zero_range != Some((taken, taken));
        is_needed.then(|| body.binary(BinaryOp::Sub, taken_value, factor.zero))
    };
    let (left_shift, right_shift) =
        (shift(bias.into(), left), least.and_then(|least| shift(least, right)));
    let mut sum = body.push(Inst::Product(Ty::I32));
    let mul_add = |body: &mut Body, a, b: Inst, c| {
        let b = body.push(b);
        let product = body.binary(BinaryOp::Mul, a, b);
        body.binary(BinaryOp::Add, c, product)
    };
    if let Some(right_shift) = right_shift {
        let mut row = body.push(row_sums);
        if let Some(left_shift) = left_shift {
            row = mul_add(body, left_shift, Inst::Index(Index::from(depth)), row);
        }
        let term = body.binary(BinaryOp::Mul, right_shift, row);
        sum = body.binary(BinaryOp::Add, sum, term);
    }
    let mut column_weight = left_shift.map(|_| 1);
    match (left_shift, left.zero_range) {
        (None, _) => {}
        (Some(_), Some((zero, same))) if zero == same => {
            column_weight = Some((i64::from(bias) - zero) as i32);
            let column = body.push(column_sums);
            sum = body.binary(BinaryOp::Add, sum, column);
        }
        (Some(left_shift), _) => sum = mul_add(body, left_shift, column_sums, sum),
    }
    if !is_float {
        return Some((sum, column_weight));
    }
    let scales = [left.scale, right.scale].into_iter().flatten();
    let steps = Vec::from_iter([body.push(Inst::Convert(Ty::F32, sum))].into_iter().chain(scales));
    Some((body.fold(BinaryOp::Mul, &steps), column_weight))
}

/// A sum of products over windows as a contraction whose columns are its innermost axis. Unlike a
/// true one, it has a left-hand factor that varies with those.
fn as_product(kernel: &Kernel) -> Option<Kernel> {
    let mut reductions = kernel.body.iter().filter(|(_, inst)| matches!(inst, Inst::Reduce(..)));
    let (Some((sum, reduce @ &Inst::Reduce(ReduceOp::Sum, mut term))), None, Form::MapReduce) =
        (reductions.next(), reductions.next(), kernel.form)
    else {
        return None;
    };
    if let Inst::Narrow(DType::F32, inner) = kernel.body[term] {
        term = inner;
    }
    let Inst::Binary(BinaryOp::Mul, a, b) = kernel.body[term] else { return None };
    let (dependence, ty) = (kernel.dependence(), kernel.body.ty(sum));
    let (last, others) = kernel.axes.split_last()?;
    let taps = kernel.axes_of(Role::Reduced);
    let is_stored_once =
        kernel.stores.iter().all(|store| !store.index.axes(&dependence).meets(taps));
    let is_short =
        kernel.positions(taps).known().is_some_and(|taps| (1..=MAX_BLOCK as i64).contains(&taps));
    (last.role == Role::Parallel && last.size != Dim::ONE && is_stored_once && is_short)
        .then_some(())?;

    let mut product = kernel.clone();
    for (position, axis) in product.axes.iter_mut().enumerate() {
        axis.role = match axis.role {
            Role::Reduced => Role::Depth,
            _ if position == others.len() => Role::Column,
            _ => Role::Row,
        };
    }
    let has_rows = |value: Value| dependence[value.index()].meets(product.axes_of(Role::Row));
    let (left, right) = [(a, b), (b, a)].into_iter().find(|&(_, right)| !has_rows(right))?;
    let types = ProductTypes::of(ty.dtype());
    product.form = Form::Contraction { left, right, types };
    let result = product.body.push(Inst::Product(ty));
    Some(product.replacing(reduce, result))
}
