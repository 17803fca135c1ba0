//! Evaluates chosen elements, and only what they depend on.
//!
//! Wanted elements wait on a stack. An attempt at the top one either succeeds, or pushes the operand
//! elements that it lacks and is made again after them. So nothing recurses on the graph's depth.

use rustc_hash::FxHashMap;

use super::elementwise::{
    binary, bitcast, cast, cast_weight, either, exactly, regrouped_quotient, square, unary,
};
use super::estimate::{Carrier, Estimate};
use super::primitives::{Access, Primitive, PrimitiveId};
use super::totals::Total;
use crate::reference::elements::Reader;
use crate::reference::layout::{Around, Factors, Strided, number, picked, placed};
use crate::reference::{random, whole};
use crate::{BinaryOp, DType, GraphError, Op, OpClass, ReduceOp, Rounding, Scalar, Tensor};

/// A page may go on after this many elements. Asking after each would take as long as computing it.
const PAUSE_PERIOD: usize = 64;

/// The work of a matmul's term that is read straight from memory.
const STORED_TERM_WORK: u64 = 4;

/// The work of reading any other operand element, and of one attempt at an element.
pub(super) const ELEMENT_WORK: u64 = 25;

/// Between two wanted elements, elementwise results are forgotten once this many are remembered.
const COMFORTABLE_ELEMENTS: usize = 1 << 20;

/// An element that needs more than this many others at once, about a gigabyte, is out of budget.
const MOST_ELEMENTS: usize = 1 << 24;

/// An opaque op's reference function says nothing of its error. A kernel for it may differ by this
/// many units in the last place of the element, and as many of the mean element.
const OPAQUE_ULPS: f64 = 64.0;

/// Why an attempt gave no result.
pub(super) enum Halt {
    /// Operand elements were pushed.
    Waiting,
    OutOfBudget,
    Fault(String),
}

impl From<String> for Halt {
    fn from(problem: String) -> Self {
        Self::Fault(problem)
    }
}

/// For each row of a scatter's result, the updates that land on it. `None` if an index is uncertain.
type Landings = Option<FxHashMap<usize, Vec<usize>>>;

/// What has been computed so far, and how much more may be.
pub(super) struct Memo {
    known: Vec<FxHashMap<usize, Estimate>>,
    landings: FxHashMap<PrimitiveId, Landings>,
    /// The total of a scan before some of its elements.
    pub(super) scanned: FxHashMap<(PrimitiveId, usize), Total>,
    /// For some lines of a sort, each position that it gives, and whether that is certain.
    pub(super) sorted: FxHashMap<(PrimitiveId, usize), Vec<(usize, bool)>>,
    wanted: Vec<(PrimitiveId, usize)>,
    remembered: usize,
    /// How many it had left when it last forgot some.
    kept: usize,
    pub(super) comfortable: usize,
    pub(super) work: u64,
    pub(super) budget: u64,
    /// Whether matmuls of `f32`s may round their operands to `bf16`.
    pub(super) rounds_factors: bool,
}

impl Memo {
    pub(super) fn new() -> Self {
        Self {
            known: Vec::new(),
            landings: FxHashMap::default(),
            scanned: FxHashMap::default(),
            sorted: FxHashMap::default(),
            wanted: Vec::new(),
            remembered: 0,
            kept: 0,
            comfortable: COMFORTABLE_ELEMENTS,
            work: 0,
            budget: u64::MAX,
            rounds_factors: false,
        }
    }

    /// One element of a primitive, unless the budget runs out.
    pub(super) fn element(
        &mut self,
        primitives: &[Primitive],
        id: PrimitiveId,
        position: usize,
    ) -> Result<Option<Estimate>, GraphError> {
        pleach_platform::pause();
        self.known.resize_with(primitives.len(), FxHashMap::default);
        if self.remembered > self.comfortable.max(2 * self.kept) {
            self.forget(primitives, |class| {
                matches!(class, OpClass::Elementwise | OpClass::View | OpClass::Gather)
            });
        }
        self.wanted.clear();
        let mut attempt = Attempt { primitives, memo: self };
        if let Some(estimate) = attempt.read(id, position) {
            return Ok(Some(estimate));
        }
        while let Some(&(id, position)) = attempt.memo.wanted.last() {
            if attempt.memo.known[id].contains_key(&position) {
                attempt.memo.wanted.pop();
                continue;
            }
            match attempt.compute(id, position) {
                Ok(estimate) => {
                    attempt.memo.wanted.pop();
                    attempt.remember(id, position, estimate);
                    if attempt.memo.remembered.is_multiple_of(PAUSE_PERIOD) {
                        pleach_platform::pause();
                    }
                }
                Err(Halt::Waiting) => {}
                Err(Halt::OutOfBudget) => return Ok(None),
                Err(Halt::Fault(problem)) => {
                    return Err(GraphError::op(
                        primitives[id].op.name(),
                        &primitives[id].origin,
                        problem,
                    ));
                }
            }
        }
        Ok(attempt.read(id, position))
    }

    /// Forgets the elements of the primitives of some classes.
    pub(super) fn forget(&mut self, primitives: &[Primitive], classes: impl Fn(OpClass) -> bool) {
        for (known, primitive) in self.known.iter_mut().zip(primitives) {
            if classes(primitive.op.class()) {
                self.remembered -= std::mem::take(known).len();
            }
        }
        self.kept = self.remembered;
        self.sorted.retain(|&(id, _), _| !classes(primitives[id].op.class()));
    }
}

pub(super) struct Attempt<'a> {
    pub(super) primitives: &'a [Primitive],
    pub(super) memo: &'a mut Memo,
}

impl Attempt<'_> {
    /// The element if it is at hand. Otherwise it becomes wanted.
    fn read(&mut self, id: PrimitiveId, position: usize) -> Option<Estimate> {
        let (id, position) = self.beneath_views(id, position);
        if let Access::Stored(tensor, walk) = &self.primitives[id].access {
            let value = Reader::of(tensor).get(walk.at(position));
            return Some(Estimate::stored(tensor.dtype(), value));
        }
        let known = self.memo.known[id].get(&position).copied();
        self.memo.wanted.extend(known.is_none().then_some((id, position)));
        known
    }

    pub(super) fn beneath_views(
        &self,
        mut id: PrimitiveId,
        mut position: usize,
    ) -> (PrimitiveId, usize) {
        while let Access::Picked(walk) = &self.primitives[id].access {
            (id, position) = (self.primitives[id].args[0], walk.at(position));
        }
        (id, position)
    }

    pub(super) fn need(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        self.read(id, position).ok_or(Halt::Waiting)
    }

    /// All the elements, or none while any is wanted.
    pub(super) fn need_all(
        &mut self,
        id: PrimitiveId,
        count: usize,
        positions: impl Iterator<Item = usize>,
    ) -> Result<Vec<Estimate>, Halt> {
        self.spend(count, ELEMENT_WORK)?;
        self.make_room(count)?;
        let found: Vec<_> = positions.filter_map(|position| self.read(id, position)).collect();
        if found.len() == count { Ok(found) } else { Err(Halt::Waiting) }
    }

    pub(super) fn remember(&mut self, id: PrimitiveId, position: usize, estimate: Estimate) {
        let is_new = self.memo.known[id].insert(position, estimate).is_none();
        self.memo.remembered += usize::from(is_new);
    }

    /// The work that will have been done after so much more.
    pub(super) fn afford(&self, count: usize, each: u64) -> Result<u64, Halt> {
        let work = self.memo.work.saturating_add((count as u64).saturating_mul(each));
        if work > self.memo.budget { Err(Halt::OutOfBudget) } else { Ok(work) }
    }

    pub(super) fn spend(&mut self, count: usize, each: u64) -> Result<(), Halt> {
        self.memo.work = self.afford(count, each)?;
        Ok(())
    }

    pub(super) fn make_room(&self, count: usize) -> Result<(), Halt> {
        let held = self.memo.remembered + self.memo.wanted.len();
        if held + count > MOST_ELEMENTS { Err(Halt::OutOfBudget) } else { Ok(()) }
    }

    fn compute(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        self.spend(2, ELEMENT_WORK)?;
        self.make_room(1)?;
        let primitive = &self.primitives[id];
        match (&primitive.op, &primitive.access) {
            (Op::Size(dim), _) => Ok(Estimate::exact(Scalar::Int(number(dim)))),
            (Op::Iota(_), _) => Ok(Estimate::exact(Scalar::Int(position as i64))),
            (_, Access::Zipped(walks)) => self.elementwise(primitive, walks, position, Self::need),
            (&Op::Reduce { op, .. }, Access::Grouped(firsts, group)) => {
                let (first, mut total) = (firsts.at(position), Total::new(op, primitive.dtype));
                let Primitive { op, args, .. } = &self.primitives[primitive.args[0]];
                if *op == Op::Binary(BinaryOp::Mul)
                    && args.iter().all(|&factor| self.primitives[factor].is_dequantised)
                {
                    total.regroup_scales();
                }
                let positions = group.positions().map(|offset| first + offset);
                Ok(primitive.narrowed(self.reduce(
                    primitive.args[0],
                    total,
                    group.len(),
                    positions,
                )?))
            }
            (_, Access::Factors(product)) => {
                Ok(primitive.narrowed(self.matmul(primitive, product, position)?))
            }
            (&Op::Scan { op, axis }, _) => self.scan(id, op, axis, position),
            (Op::Order { .. }, _) => self.order(id, position),
            (Op::Dft, _) => self.transform(id, position),
            (&Op::Gather { axis }, _) => self.gather(primitive, axis, position),
            (&Op::Scatter { combine }, _) => self.scatter(id, combine, position),
            (Op::Opaque { .. }, _) => self.opaque(id, position),
            _ => self.pasted(primitive, position),
        }
    }

    /// One element of `primitive`, from the operands' elements as `read` gives them.
    pub(super) fn elementwise(
        &mut self,
        primitive: &Primitive,
        walks: &[Option<Strided>],
        position: usize,
        read: impl Fn(&mut Self, PrimitiveId, usize) -> Result<Estimate, Halt>,
    ) -> Result<Estimate, Halt> {
        let at = |arg: usize| walks[arg].as_ref().map_or(position, |walk| walk.at(position));
        let first = &self.primitives[primitive.args[0]];
        let mut operand = |arg: usize| read(self, primitive.args[arg], at(arg));
        let (x, is_exact) = (operand(0)?, primitive.rounding == Rounding::Exact);
        Ok(primitive.narrowed(match primitive.op {
            Op::Unary(op) => unary(op, first.dtype, is_exact, x),
            Op::Binary(BinaryOp::Mul) if primitive.args[0] == primitive.args[1] => {
                square(primitive.dtype, x)
            }
            Op::Binary(op @ BinaryOp::Mul) if primitive.rounding != Rounding::Free => {
                exactly(op, primitive.dtype, x, operand(1)?)
            }
            Op::Binary(op @ BinaryOp::Div) if is_exact => {
                exactly(op, primitive.dtype, x, operand(1)?)
            }
            Op::Binary(BinaryOp::Div) if primitive.is_regrouped && first.dtype.is_float() => {
                regrouped_quotient(first.dtype, x, operand(1)?)
            }
            Op::Binary(op) => binary(op, first.dtype, x, operand(1)?),
            Op::Cast(to) if primitive.is_weight => cast_weight(first.dtype, to, x),
            Op::Cast(to) => cast(first.dtype, to, x),
            Op::Bitcast(to) => bitcast(first.dtype, to, x),
            Op::Random(distribution) => {
                let words = [x, operand(1)?, operand(2)?, operand(3)?];
                let drawn = random::draw(distribution, words.map(|word| word.value));
                if_certain(primitive, Estimate::exact(drawn), words.iter().all(Estimate::is_exact))
            }
            _ if x.is_exact() => operand(if x.value == Scalar::Int(1) { 1 } else { 2 })?,
            _ => either(x, operand(1)?, operand(2)?),
        }))
    }

    fn matmul(
        &mut self,
        primitive: &Primitive,
        product: &Factors,
        position: usize,
    ) -> Result<Estimate, Halt> {
        let (row, column) = (product.rows.at(position), product.columns.at(position));
        let (depth, mut total) = (product.depth, Total::new(ReduceOp::Sum, primitive.dtype));
        if let [Access::Stored(a, left), Access::Stored(b, right)] =
            [0, 1].map(|arg| &self.primitives[primitive.args[arg]].access)
        {
            self.spend(depth, STORED_TERM_WORK)?;
            let (a, b) = (Reader::of(a), Reader::of(b));
            for (i, j) in left.line(row, 0).zip(right.line(column, 1)) {
                total.add_stored_product(primitive.dtype, a.get(i), b.get(j));
            }
        } else {
            let a = self.need_all(primitive.args[0], depth, row..row + depth);
            let down = (0..depth).map(|k| column + k * product.width);
            let b = self.need_all(primitive.args[1], depth, down);
            if matches!(b, Err(Halt::OutOfBudget)) {
                return Err(Halt::OutOfBudget);
            }
            a?.into_iter().zip(b?).for_each(|(a, b)| total.add_product(primitive.dtype, a, b));
        }
        if self.memo.rounds_factors && primitive.dtype == DType::F32 {
            total.round_factors(DType::BF16);
        }
        Ok(total.result())
    }

    /// An element of a pad, a concatenation or an updated slice.
    fn pasted(&mut self, primitive: &Primitive, position: usize) -> Result<Estimate, Halt> {
        let (Op::Pad { axis, .. } | Op::Concat { axis } | Op::UpdateSlice { axis }) = primitive.op
        else {
            return Err(Halt::Fault("it has no value of its own".into()));
        };
        let (primitives, whole) = (self.primitives, Around::axis(&primitive.shape, axis));
        let (outer, along, inner) = whole.split(position);
        let length = |part: PrimitiveId| primitives[part].shape[axis];
        let within = |part: PrimitiveId, start: usize| {
            let along = along.checked_sub(start).filter(|&along| along < length(part))?;
            Some((part, Around { size: length(part), ..whole }.position(outer, along, inner)))
        };
        let mut is_certain = true;
        let (part, position) = match (&primitive.op, &primitive.args[..]) {
            (Op::Pad { before, .. }, &[x, fill]) => {
                within(x, number(before) as usize).unwrap_or((fill, 0))
            }
            (Op::UpdateSlice { .. }, &[x, update, start]) => {
                let start = self.need(start, 0)?;
                is_certain = start.is_exact();
                let start = placed(start.value.to_i64(), length(update), whole.size)?;
                within(update, start).unwrap_or((x, position))
            }
            (_, parts) => {
                let mut end = 0;
                let found = parts.iter().find_map(|&part| {
                    end += length(part);
                    within(part, end - length(part))
                });
                found.expect("the parts fill the axis")
            }
        };
        Ok(if_certain(primitive, self.need(part, position)?, is_certain))
    }

    fn gather(
        &mut self,
        primitive: &Primitive,
        axis: usize,
        position: usize,
    ) -> Result<Estimate, Halt> {
        let [x, indices] = [primitive.args[0], primitive.args[1]];
        let from = Around::axis(&self.primitives[x].shape, axis);
        let (outer, nth, inner) =
            Around { size: self.primitives[indices].len(), ..from }.split(position);
        let index = self.need(indices, nth)?;
        let along = picked(index.value.to_i64(), from.size)?;
        let element = self.need(x, from.position(outer, along, inner))?;
        Ok(if_certain(primitive, element, index.is_exact()))
    }

    fn scatter(
        &mut self,
        id: PrimitiveId,
        combine: Option<ReduceOp>,
        position: usize,
    ) -> Result<Estimate, Halt> {
        let primitive = &self.primitives[id];
        let (rows, count) =
            (Around::axis(&primitive.shape, 0), self.primitives[primitive.args[1]].len());
        if !self.memo.landings.contains_key(&id) {
            let indices = self.stretch(primitive.args[1], 0, count)?;
            let mut landings = FxHashMap::<_, Vec<_>>::default();
            for (nth, index) in indices.iter().enumerate() {
                landings.entry(picked(index.value.to_i64(), rows.size)?).or_default().push(nth);
            }
            self.memo
                .landings
                .insert(id, indices.iter().all(Estimate::is_exact).then_some(landings));
        }
        let (_, row, inner) = rows.split(position);
        let landings = self.memo.landings[&id].as_ref();
        let is_certain = landings.is_some();
        let landed = landings.and_then(|landings| landings.get(&row)).cloned().unwrap_or_default();
        let old = self.need(primitive.args[0], position)?;
        let positions = landed.iter().map(|nth| nth * rows.inner + inner);
        let updates = self.need_all(primitive.args[2], landed.len(), positions)?;
        let wide = if primitive.dtype.is_half() { DType::F32 } else { primitive.dtype };
        let mut total = updates.iter().fold(old, |total, &update| {
            combine.map_or(update, |op| binary(op.binary(), wide, total, update))
        });
        if primitive.dtype.is_half() {
            total = Estimate { value: total.value.cast(primitive.dtype), ..total }
                .rounded(primitive.dtype);
        }
        if let Some(op) = combine.filter(|_| updates.len() > 1) {
            let mut in_any_order = Total::unblocked(op, primitive.dtype);
            updates.into_iter().chain([old]).for_each(|term| in_any_order.add(term));
            total = total.or(in_any_order.result());
        }
        Ok(if_certain(primitive, total, is_certain))
    }

    /// Runs the reference function, and remembers its whole result.
    fn opaque(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        let (primitive, mut operands, mut is_certain) = (&self.primitives[id], Vec::new(), true);
        for &arg in &primitive.args {
            let operand = &self.primitives[arg];
            let elements = self.need_all(arg, operand.len(), 0..operand.len())?;
            is_certain &= elements.iter().all(Estimate::is_exact);
            operands
                .push(Tensor::from_scalars(operand.dtype, &operand.shape, |i| elements[i].value));
        }
        self.spend(primitive.len(), ELEMENT_WORK)?;
        self.make_room(primitive.len())?;
        let result = whole::apply(&primitive.op, &operands, primitive.dtype, &primitive.shape)?;
        let sizes = result.scalars().map(|value| value.to_f64().abs()).filter(|x| x.is_finite());
        let mean = sizes.sum::<f64>() / result.len() as f64;
        let relative = OPAQUE_ULPS * Carrier::of(primitive.dtype).epsilon;
        for (position, value) in result.scalars().enumerate() {
            let mut estimate = Estimate::exact(value);
            if primitive.dtype.is_float() {
                estimate = estimate.widened(relative, relative * mean).rounded(primitive.dtype);
            }
            self.remember(id, position, if_certain(primitive, estimate, is_certain));
        }
        self.need(id, position)
    }
}

/// `element`, unless the operands that chose it may differ, in which case nothing is known.
pub(super) fn if_certain(primitive: &Primitive, element: Estimate, is_certain: bool) -> Estimate {
    if is_certain { element } else { Estimate::anything(primitive.dtype, element.value) }
}
