//! A step of a [thin](super::thin) product whose factors are both codes: it takes dot products of
//! four bytes, and scales only their exact sums.

use pleach_graph::{BinaryOp, DType, Scalar};
use pleach_kernel::{AxisSet, Index, Inst, Kernel, Quantised, Role, Store, Ty, Value};

use super::planes::{BitPlane, Codes, RUN};
use crate::codegen::tiles::{Spot, quad, span};
use crate::codegen::wgsl::{Point, Shader};

/// Codes that are no further than this from their zero point give sums that are exact as floats.
const MAX_MAGNITUDE: i64 = 1024;

/// How a kernel's codes are multiplied.
#[derive(Clone, Debug)]
pub(crate) struct Dots {
    codes: Codes,
    /// The input that has the planes.
    input: usize,
    /// The neighbouring codes that share all their scales: a run, or half of one.
    block: u32,
    /// The stores that the kernel really has. Those after them only keep its [`Parts`] from being pruned.
    pub(super) stores: usize,
    parts: Parts,
}

/// Values of the kernel.
#[derive(Clone, Debug)]
struct Parts {
    left: Value,
    left_scale: Value,
    scale: Value,
    /// What a code of the planes differs by from the steps that it stands for, as a float.
    shift: Value,
    offset: Option<Value>,
}

impl Parts {
    fn kept_by(stores: &[Store]) -> Self {
        let [left, left_scale, scale, shift] = std::array::from_fn(|at| stores[at].value);
        Self { left, left_scale, scale, shift, offset: stores.get(4).map(|store| store.value) }
    }
}

impl Dots {
    /// If `kernel` suits, adds its parts to it.
    pub(super) fn of(
        kernel: &mut Kernel,
        [left, right]: [Value; 2],
        codes: &Codes,
    ) -> Option<Self> {
        let (left, right) = (kernel.quantised(left)?, kernel.quantised(right)?);
        let is_signed_byte = left.range.0 >= i8::MIN.into() && left.range.1 <= i8::MAX.into();
        let is_plain = left.offset.is_none() && left.conditions.is_empty();
        (is_signed_byte && is_plain && left.zero_range == Some((0, 0))).then_some(())?;
        right.magnitude().filter(|&size| size <= MAX_MAGNITUDE)?;
        let length = kernel.positions(within_blocks(kernel, [&left, &right]));
        let block = [RUN, RUN / 2].into_iter().find(|&own| length.is_multiple_of(own.into()))?;

        let body = &mut kernel.body;
        let one = body.constant(Ty::F32, Scalar::Int(1));
        let base = body.constant(Ty::I32, Scalar::Int(codes.base));
        let shift = body.binary(BinaryOp::Sub, base, right.zero);
        let shift = body.push(Inst::Convert(Ty::F32, shift));
        let parts = [left.codes, left.scale.unwrap_or(one), right.scale.unwrap_or(one), shift];
        let stores = kernel.stores.len();
        let kept = |value| Store { output: 0, index: Index::ZERO, value, combine: None };
        kernel.stores.extend(parts.into_iter().chain(right.offset).map(kept));
        let (input, parts) = (kernel.inputs.len() - 1, Parts::kept_by(&kernel.stores[stores..]));
        Some(Self { codes: codes.clone(), input, block, stores, parts })
    }

    /// Takes the parts out of `kernel`, once its values have their last numbers.
    pub(super) fn take_parts(&mut self, kernel: &mut Kernel) {
        self.parts = Parts::kept_by(&kernel.stores.split_off(self.stores));
    }

    /// Adds one run to `sums`, which has a quad for each row. There are spots for all the run's depths
    /// in each of `rows` and of the four `columns`.
    pub(super) fn step(
        &self,
        shader: &mut Shader,
        [rows, columns]: [&[Vec<Spot>]; 2],
        sums: &[Vec<String>],
    ) {
        let parts = &self.parts;
        let rights = Vec::from_iter(columns.iter().map(|run| self.words(shader, &run[0].point)));
        for first in (0..RUN as usize).step_by(self.block as usize) {
            let words = first / 4..(first + self.block as usize) / 4;
            let starts = Vec::from_iter(columns.iter().map(|run| run[first].point.clone()));
            let mut for_columns = |value| quad(&shader.evaluate(&starts, value));
            let [scale, shift] = [parts.scale, parts.shift].map(&mut for_columns);
            let offset = parts.offset.map(for_columns);
            for (run, sums) in rows.iter().zip(sums) {
                let spots = &run[first..][..self.block as usize];
                let codes = shader.evaluate(&span::points(spots), parts.left);
                let lefts = shader.pack(DType::I8, &codes);
                let dots = rights.iter().map(|rights| dot(&lefts, &rights[words.clone()]));
                let dots = shader.snapshot(&format!("vec4<f32>({})", quad(&Vec::from_iter(dots))));
                let ones = vec!["0x01010101u".to_owned(); lefts.len()];
                let total = shader.snapshot(&format!("vec4(f32({}))", dot(&lefts, &ones)));
                let mut terms = format!("fma({shift}, {total}, {dots}) * {scale}");
                if let Some(offset) = &offset {
                    terms = format!("fma({offset}, {total}, {terms})");
                }
                let left_scale = shader.evaluate(&span::points(&spots[..1]), parts.left_scale);
                let add = format!("{0} = fma({terms}, vec4({1}), {0});", sums[0], left_scale[0]);
                let inside = Some(spots[0].inside.join(" & ")).filter(|all| !all.is_empty());
                shader.when(&[&inside], |shader| shader.line(&add));
            }
        }
    }

    /// The run of codes from `first`, as words of four bytes.
    fn words(&self, shader: &mut Shader, first: &Point) -> Vec<String> {
        let kernel = shader.kernel();
        let (slot, bytes) = (shader.prepared.inputs[self.input], kernel.inputs[self.input].bytes());
        let at = shader.index(&self.codes.position(kernel), first);
        let mut fields = vec![Vec::new(); RUN as usize / 4];
        for &BitPlane { width, place, start } in &self.codes.planes {
            let (unit, per_word) = (width.min(4), 8 / width);
            let first = format!("{at} / {RUN}u * {}u", width / unit);
            for (quad, fields) in (0..).zip(&mut fields) {
                let word = quad / per_word;
                let at =
                    format!("{first} + {}u", start / 4 / i64::from(unit) + i64::from(word / unit));
                let read = shader.read(slot, &bytes, unit, &at);
                let held = shader.bind(read);
                let word = if unit == 1 { held } else { format!("{held}[{}]", word % unit) };
                let (shift, mask) = (quad % per_word * width, ((1_u32 << width) - 1) * 0x0101_0101);
                fields.push(format!("((({word} >> {shift}u) & {mask:#x}u) << {place}u)"));
            }
        }
        fields.into_iter().map(|fields| shader.bind(fields.join(" | "))).collect()
    }
}

/// The innermost depth axes, along which nothing but the codes of `factors` varies.
fn within_blocks(kernel: &Kernel, factors: [&Quantised; 2]) -> AxisSet {
    let dependence = kernel.dependence();
    let others = factors.map(|own| [Some(own.zero), own.scale, own.offset]);
    let others = others.into_iter().flatten().flatten();
    let varying = others.fold(AxisSet::default(), |all, value| all | dependence[value.index()]);
    let depth = kernel.axes_of(Role::Depth).iter().rev();
    depth.take_while(|&axis| !varying.contains(axis)).collect()
}

/// The sum of the products of the bytes of these words.
fn dot(lefts: &[String], rights: &[String]) -> String {
    let terms = lefts.iter().zip(rights).map(|(a, b)| format!("dot4I8Packed({a}, {b})"));
    terms.collect::<Vec<_>>().join(" + ")
}
