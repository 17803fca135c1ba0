//! Cutting loops. An outline's loops only carry values, so a sequence is read by a gather at the number
//! of the trip, and rows are stacked by slice updates of a carried buffer.

use std::sync::Arc;

use pleach_graph::{
    BinaryOp, Bind, DType, Dim, Loop, NodeId, Op, Origin, Scalar, Shape, Tensor, Trips, Type,
};

use super::Control;
use super::cut::{Asked, Cut, Cutter, present};

/// The rows that a loop of unknown length has room for at first. The room then doubles.
const FIRST_ROOM: usize = 64;

/// Names, and what they stand for.
type Names = Vec<(Arc<str>, Dim)>;

/// Gives the next values of what a loop carries, and of the names that vary.
type Trip<'a> = dyn FnMut(&mut Cutter, &[NodeId]) -> Cut<(Vec<NodeId>, Names)> + 'a;

/// What a loop carries.
#[derive(Default)]
struct Carried {
    first: Vec<NodeId>,
    types: Vec<Type>,
    sizes: Names,
}

impl Carried {
    fn with(mut self, first: NodeId, ty: Type) -> Self {
        self.first.push(first);
        self.types.push(ty);
        self
    }
}

impl Cutter {
    /// The results of `own`. In this order it carries: its own values that are needed, and if it needs
    /// them, the number of the trip and a buffer for each stack. `tells_count` says that a later node
    /// uses the name of a while loop's count.
    pub(super) fn repetition(
        &mut self,
        own: &Loop,
        asked: Asked<'_>,
        args: &[Option<NodeId>],
        tells_count: bool,
        at: &Origin,
    ) -> Cut<Vec<Option<NodeId>>> {
        let wanted = &needed_results(own, asked.wanted);
        let asked = Asked { wanted, carried: own.carried, ..asked };
        let (inputs, outputs): (Vec<_>, Vec<_>) =
            (own.body.input_types().collect(), own.body.output_types().collect());
        let kept: Vec<usize> = (0..own.carried).filter(|&i| wanted[i]).collect();
        let rows = (own.carried..outputs.len()).filter(|&i| wanted[i]).map(|i| outputs[i]);
        let (rows, operands): (Vec<&Type>, _) = (rows.collect(), present(args));
        let sizes = own.sizes_of(operands.iter().map(|&id| &self.flat[id].ty));
        let mut carried = Carried { sizes, ..Carried::default() };
        for &position in &kept {
            carried = carried.with(operands[position], inputs[position].clone());
        }
        let (counter, counts) = (kept.len(), own.sequences > 0 || !rows.is_empty());
        let is_counted = matches!(own.trips, Trips::Counted(_));
        if counts || tells_count {
            carried = carried.with(self.scalar(DType::I64, 0, at)?, Type::new(DType::I64, [0; 0]));
        }
        let room = Dim::named(&format!("room of {}", own.count()));
        for row in &rows {
            let (first, room) =
                if is_counted { (own.count(), own.count()) } else { (Dim::ZERO, room.clone()) };
            let zero = self.scalar(row.dtype, 0, at)?;
            let empty = self.add(Op::Broadcast(stack(first, row).shape), &[zero], at)?;
            carried = carried.with(empty, stack(room, row));
        }

        let mut trip = |cutter: &mut Self, now: &[NodeId]| {
            let mut inputs = args.to_vec();
            inputs[..own.carried].fill(None);
            kept.iter().zip(now).for_each(|(&position, &value)| inputs[position] = Some(value));
            for position in own.carried..own.carried + own.sequences {
                inputs[position] = Some(cutter.row(operands[position], now[counter], at)?);
            }
            let mut next = present(&cutter.inline(asked, &inputs)?);
            let made = next.split_off(counter);
            if let Some(&number) = now.get(counter) {
                next.push(cutter.plus(number, None, at)?);
            }
            for (row, &stacked) in made.into_iter().zip(now.iter().skip(counter + 1)) {
                // With no trips there is no room for a row.
                if own.count() == Dim::ZERO {
                    next.push(stacked);
                    continue;
                }
                let row = cutter.add(
                    Op::Reshape(stack(Dim::ONE, &cutter.flat[row].ty).shape),
                    &[row],
                    at,
                )?;
                next.push(cutter.add(
                    Op::UpdateSlice { axis: 0 },
                    &[stacked, row, now[counter]],
                    at,
                )?);
            }
            Ok((next, own.sizes_of(own.body.output_types())))
        };
        let captured = &operands[own.carried..];
        let mut last = match &own.trips {
            Trips::Counted(count) => self.repeat(Some(count), carried, captured, &mut trip, at)?,
            Trips::While(_) if rows.is_empty() => {
                self.repeat(None, carried, captured, &mut trip, at)?
            }
            Trips::While(_) => {
                self.repeat_growing(carried, counter, &room, captured, &mut trip, at)?
            }
        };
        let mut stacks = last.split_off(last.len() - rows.len());
        if let Trips::While(name) = &own.trips
            && (counts || tells_count)
        {
            let bind = Arc::new(Bind { names: vec![name.clone()], at_most: None });
            let register = self.compute(&last[counter..])?[0];
            self.steps.push(Control::Bind { register, bind, origin: at.clone() });
            let in_use = Op::Slice { axis: 0, start: Dim::ZERO, length: own.count(), step: 1 };
            stacks = stacks
                .iter()
                .map(|&all| self.add(in_use.clone(), &[all], at))
                .collect::<Cut<_>>()?;
        }
        let mut results = last[..counter].iter().chain(&stacks);
        Ok(wanted.iter().map(|wanted| wanted.then(|| results.next().copied()).flatten()).collect())
    }

    /// The last values of a loop that takes `count` trips, or else goes on while its first is true.
    fn repeat(
        &mut self,
        count: Option<&Dim>,
        mut carried: Carried,
        captured: &[NodeId],
        trip: &mut Trip<'_>,
        at: &Origin,
    ) -> Cut<Vec<NodeId>> {
        let own = carried.first.len();
        if count.is_none() {
            carried = carried.with(self.scalar(DType::I32, 0, at)?, Type::new(DType::I32, [0; 0]));
        }
        let first = self.compute_with(&carried.first, captured)?;
        let mut now: Vec<_> =
            carried.types.into_iter().map(|ty| self.register(ty)).collect::<Cut<_>>()?;
        let registers = self.compute(&now)?;
        let pairs = first.into_iter().zip(registers.iter().copied()).collect();
        self.steps.push(Control::Pass { registers: pairs, sizes: carried.sizes });

        let was_in_loop = std::mem::replace(&mut self.is_in_loop, true);
        let body = self.nested(|cutter| {
            let (mut next, sizes) = trip(cutter, &now[..own])?;
            if count.is_none() {
                next[0] = cutter.add(Op::Binary(BinaryOp::And), &[now[0], next[0]], at)?;
                next.push(cutter.plus(now[own], Some(now[0]), at)?);
            }
            cutter.pass(&next, &now, sizes)
        })?;
        self.is_in_loop = was_in_loop;
        self.steps.push(match count {
            Some(count) => Control::Repeat { count: count.clone(), body },
            None => Control::While { going: registers[0], count: registers[own], body },
        });
        now.truncate(own);
        Ok(now)
    }

    /// A while loop whose buffers, which follow its `counter`, have `room` rows. An outer loop makes
    /// them larger, and an inner one runs until they are full.
    fn repeat_growing(
        &mut self,
        mut carried: Carried,
        counter: usize,
        room: &Dim,
        captured: &[NodeId],
        trip: &mut Trip<'_>,
        at: &Origin,
    ) -> Cut<Vec<NodeId>> {
        let (name, more) = (room.names().remove(0), room.at_least(FIRST_ROOM));
        let (types, grown) = (carried.types.clone(), room + &more);
        carried.sizes.push((name.clone(), Dim::ZERO));
        let mut fill = |cutter: &mut Self, now: &[NodeId]| {
            let mut inner = Carried::default().with(now[0], types[0].clone());
            for (position, (&value, ty)) in now.iter().zip(&types).enumerate() {
                inner = if position > counter {
                    let zero = cutter.scalar(ty.dtype, 0, at)?;
                    let pad = Op::Pad { axis: 0, before: Dim::ZERO, after: more.clone() };
                    let larger = cutter.add(pad, &[value, zero], at)?;
                    inner.with(larger, cutter.flat[larger].ty.clone())
                } else {
                    inner.with(value, ty.clone())
                };
            }
            let mut until_full = |cutter: &mut Self, now: &[NodeId]| {
                let (mut next, sizes) = trip(cutter, &now[1..])?;
                let end = cutter.add(Op::Size(grown.clone()), &[], at)?;
                let has_room = cutter.add(Op::Binary(BinaryOp::Lt), &[next[counter], end], at)?;
                next.insert(0, cutter.add(Op::Binary(BinaryOp::And), &[next[0], has_room], at)?);
                Ok((next, sizes))
            };
            let mut last = cutter.repeat(None, inner, &[], &mut until_full, at)?;
            Ok((last.split_off(1), vec![(name.clone(), grown.clone())]))
        };
        self.repeat(None, carried, captured, &mut fill, at)
    }

    /// The row of `sequence` for this `trip`. A gather refuses a sequence that never has one.
    fn row(&mut self, sequence: NodeId, trip: NodeId, at: &Origin) -> Cut<NodeId> {
        let Type { dtype, shape } = self.flat[sequence].ty.clone();
        if shape[0] != Dim::ZERO {
            return self.add(Op::Gather { axis: 0 }, &[sequence, trip], at);
        }
        let zero = self.scalar(dtype, 0, at)?;
        self.add(Op::Broadcast(shape[1..].into()), &[zero], at)
    }

    fn scalar(&mut self, dtype: DType, value: i64, at: &Origin) -> Cut<NodeId> {
        self.add(Op::Constant(Tensor::from_scalars(dtype, &[], |_| Scalar::Int(value))), &[], at)
    }

    /// `count` plus 1, or plus whether `condition` holds.
    fn plus(&mut self, count: NodeId, condition: Option<NodeId>, at: &Origin) -> Cut<NodeId> {
        let dtype = self.flat[count].ty.dtype;
        let step = match condition {
            Some(condition) => {
                let condition = self.add(Op::Reshape(Shape::default()), &[condition], at)?;
                self.add(Op::Cast(dtype), &[condition], at)?
            }
            None => self.scalar(dtype, 1, at)?,
        };
        self.add(Op::Binary(BinaryOp::Add), &[count, step], at)
    }
}

fn stack(count: Dim, row: &Type) -> Type {
    Type::new(row.dtype, [&count].into_iter().chain(&*row.shape).collect::<Shape>())
}

/// The results that are `wanted`, and the carried values that those need.
fn needed_results(own: &Loop, wanted: &[bool]) -> Vec<bool> {
    let mut wanted = wanted.to_vec();
    wanted[0] |= matches!(own.trips, Trips::While(_));
    if !own.varying.is_empty() {
        wanted[..own.carried].fill(true);
    }
    loop {
        let roots = own.body.results().zip(&wanted).filter(|own| *own.1).map(|own| own.0);
        let (needed, before) = (own.body.needed_for(roots.collect()), wanted.clone());
        let carried = wanted.iter_mut().zip(own.body.inputs().values()).take(own.carried);
        carried.for_each(|(wanted, &input)| *wanted |= needed[input]);
        if wanted == before {
            return wanted;
        }
    }
}
