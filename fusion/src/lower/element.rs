//! The value of a node at a symbolic position. The region search bounds the depth of the recursion.

use pleach_graph::{BinaryOp, DType, Dim, NodeId, Op, OpClass, ReduceOp, Scalar, Shape};
use pleach_kernel::{Body, Bound, Guard, Index, Inst, Term, Ty, Value};

use super::{LowerError, Lowering, scalar, unsigned};
use crate::spread::{Spread, is_short_reduction};

/// A coordinate with more terms than this is computed apart. A reshape may copy a position into
/// each of its operand's coordinates, so a chain of them would otherwise grow exponentially.
const MAX_COORDINATE_TERMS: usize = 32;

/// A position that moves in step with the kernel's axes, in any shape of the right size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Level {
    /// Over all the axes of a map-reduce, or over a product's result.
    Full,
    /// Over the axes that a map-reduce does not reduce.
    Row,
    /// Over the scores of attention.
    Scores,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Position {
    Flat(Level),
    At(Vec<Index>),
}

/// Which element of a value is wanted, and where that element exists.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Place {
    position: Position,
    guard: Guard,
}

impl Place {
    pub(super) fn flat(level: Level) -> Self {
        Self { position: Position::Flat(level), guard: Guard::new() }
    }

    pub(super) fn at(coordinates: Vec<Index>) -> Self {
        Self { position: Position::At(coordinates), guard: Guard::new() }
    }

    /// The element of a value of `shape` that broadcasts to `coordinates`.
    pub(super) fn broadcast(coordinates: &[Index], shape: &Shape) -> Self {
        let own = coordinates[coordinates.len() - shape.len()..].iter().zip(shape.iter());
        Self::at(own.map(|(at, n)| if *n == Dim::ONE { Index::ZERO } else { at.clone() }).collect())
    }

    fn within(mut self, outer: &Self) -> Self {
        self.guard.clone_from(&outer.guard);
        self
    }
}

impl Lowering<'_> {
    pub(super) fn element(&mut self, id: NodeId, place: Place) -> Result<Value, LowerError> {
        let key = (id, place);
        if let Some(&value) = self.values.get(&key) {
            return Ok(value);
        }
        let value = self.compute(id, &key.1)?;
        self.values.insert(key, value);
        Ok(value)
    }

    pub(super) fn coordinates(&self, place: &Place, id: NodeId) -> Vec<Index> {
        match &place.position {
            Position::At(coordinates) => coordinates.clone(),
            Position::Flat(level) => {
                self.levels[level].0.unflatten(&self.dag[id].ty.shape, &self.axes)
            }
        }
    }

    /// `index` checked against `limit`, as a value and as a coordinate.
    pub(super) fn position(
        &mut self,
        index: Value,
        limit: &Dim,
        from_end: bool,
        guard: &[Bound],
    ) -> (Value, Index) {
        let value = scalar::as_i32(&mut self.body, index).unwrap_or(index);
        let checked =
            Inst::Position { value, limit: limit.clone(), from_end, guard: guard.to_vec() };
        let position = self.body.push(checked);
        (position, Term::Value(position, limit.clone()).into())
    }

    fn row_major(&self, place: &Place, id: NodeId) -> Index {
        match &place.position {
            Position::At(coordinates) => Index::flatten(coordinates, &self.dag[id].ty.shape),
            Position::Flat(level) => self.levels[level].0.clone(),
        }
    }

    fn compute(&mut self, id: NodeId, place: &Place) -> Result<Value, LowerError> {
        let node = &self.dag[id];
        match node.op.class() {
            OpClass::Source => Ok(self.load(id, place)),
            OpClass::Generator => {
                let index = match &node.op {
                    Op::Size(dim) => dim.clone().into(),
                    _ => self.row_major(place, id),
                };
                Ok(scalar::index(&mut self.body, index))
            }
            OpClass::Elementwise => {
                let mut operands = Vec::with_capacity(node.args.len());
                for &arg in &node.args {
                    operands.push(self.element(arg, self.spread_from(arg, id, place))?);
                }
                let (from, rounding) = (self.dag[node.args[0]].ty.dtype, self.roundings[id]);
                Ok(scalar::elementwise(&mut self.body, node, from, rounding, &operands))
            }
            OpClass::View => self.view(id, place),
            OpClass::Gather => self.gather(id, place),
            OpClass::Reduce => self.reduce(id, place),
            OpClass::Contraction | OpClass::Serial => {
                Err(self.error(id, "its result is rearranged"))
            }
            OpClass::Opaque | OpClass::Control | OpClass::Region => {
                Err(self.error(id, "it has no generated form"))
            }
        }
    }

    fn load(&mut self, id: NodeId, place: &Place) -> Value {
        let ty = Ty::of(self.dag[id].ty.dtype);
        if let Some(value) = self.dag[id].as_scalar() {
            return self.body.constant(ty, value);
        }
        let input = self.sources.iter().position(|&source| source == id).unwrap_or_else(|| {
            self.sources.push(id);
            self.sources.len() - 1
        });
        // A lone element can be read anywhere, and so once for the whole kernel.
        let (index, guard) = match self.dag[id].ty.shape.elements() == Dim::ONE {
            true => (Index::ZERO, Guard::new()),
            false => (self.row_major(place, id), place.guard.clone()),
        };
        self.body.push(Inst::Load { ty, input, index, guard })
    }

    /// The element of `operand` that is broadcast to `place` in `id`.
    fn spread_from(&self, operand: NodeId, id: NodeId, place: &Place) -> Place {
        let (small, large) = (&self.dag[operand].ty.shape, &self.dag[id].ty.shape);
        match place.position {
            Position::Flat(_) if small.elements() == large.elements() => place.clone(),
            Position::Flat(Level::Full) if self.spread == Some(Spread::between(large, small)) => {
                Place::flat(Level::Row)
            }
            _ => Place::broadcast(&self.coordinates(place, id), small).within(place),
        }
    }

    fn view(&mut self, id: NodeId, place: &Place) -> Result<Value, LowerError> {
        let (dag, node) = (self.dag, &self.dag[id]);
        let x = node.args[0];
        let mut at = match (&node.op, &place.position) {
            (Op::Reshape(_), Position::Flat(_)) => return self.element(x, place.clone()),
            (Op::Broadcast(_), _) => return self.element(x, self.spread_from(x, id, place)),
            _ => self.coordinates(place, id),
        };
        match &node.op {
            Op::Reshape(shape) => {
                at = Index::flatten(&at, shape).unflatten(&dag[x].ty.shape, &self.axes);
                for (coordinate, size) in at.iter_mut().zip(dag[x].ty.shape.iter()) {
                    if coordinate.size() > MAX_COORDINATE_TERMS {
                        let value = self.body.push(Inst::Index(coordinate.clone()));
                        *coordinate = Term::Value(value, size.clone()).into();
                    }
                }
            }
            Op::Permute(order) => {
                at.clone().into_iter().zip(order).for_each(|(moved, &axis)| at[axis] = moved);
            }
            Op::Slice { axis, start, step, .. } => {
                at[*axis] = at[*axis].clone() * *step + start.clone().into();
            }
            &Op::Window { axis, stride, dilation, .. } => {
                let tap = at.remove(axis + 1);
                at[axis] = at[axis].clone() * stride + tap * dilation;
            }
            Op::Pad { axis, before, .. } => {
                let fill = self.element(node.args[1], Place::at(Vec::new()))?;
                return self.part(x, &at, *axis, before, place, fill);
            }
            &Op::Concat { axis } => {
                let mut value = self.body.constant(Ty::of(node.ty.dtype), Scalar::Int(0));
                let mut start = Dim::ZERO;
                for &part in &node.args {
                    value = self.part(part, &at, axis, &start, place, value)?;
                    start = start + &dag[part].ty.shape[axis];
                }
                return Ok(value);
            }
            _ => return Err(self.error(id, "it is not a view")),
        }
        self.element(x, Place::at(at).within(place))
    }

    /// The element of `part`, which stands from `start` along `axis`; beyond its ends, `otherwise`.
    fn part(
        &mut self,
        part: NodeId,
        at: &[Index],
        axis: usize,
        start: &Dim,
        place: &Place,
        otherwise: Value,
    ) -> Result<Value, LowerError> {
        let mut at = at.to_vec();
        at[axis] = at[axis].clone() + (-start.clone()).into();
        let bound = Bound { index: at[axis].clone(), limit: self.dag[part].ty.shape[axis].clone() };
        let mut inner = Place::at(at).within(place);
        match bound.decide(&self.axes) {
            Some(false) => return Ok(otherwise),
            Some(true) => return self.element(part, inner),
            None => inner.guard.push(bound.clone()),
        }
        let value = self.element(part, inner)?;
        let is_zero_outside =
            matches!(&self.body[value], Inst::Load { guard, .. } if guard.contains(&bound));
        if is_zero_outside && matches!(self.body[otherwise], Inst::Const(_, 0)) {
            return Ok(value);
        }
        let inside = self.body.push(Inst::Holds(bound));
        Ok(self.body.push(Inst::Select(inside, value, otherwise)))
    }

    fn gather(&mut self, id: NodeId, place: &Place) -> Result<Value, LowerError> {
        let (dag, node) = (self.dag, &self.dag[id]);
        let (&Op::Gather { axis }, &[x, indices]) = (&node.op, &node.args[..]) else {
            return Err(self.error(id, "it is not a gather"));
        };
        let mut at = self.coordinates(place, id);
        let picked = at.drain(axis..axis + dag[indices].ty.shape.len()).collect();
        let index = self.element(indices, Place::at(picked).within(place))?;
        let (position, coordinate) =
            self.position(index, &dag[x].ty.shape[axis], true, &place.guard);
        at.insert(axis, coordinate);
        let value = self.element(x, Place::at(at).within(place))?;
        if self.body.needed_by([value], |_| false).contains(&position) {
            return Ok(value);
        }
        // Every index picks the same value, but a bad one must still be reported.
        let zero = self.body.constant(Ty::I32, Scalar::Int(0));
        let checked = self.body.binary(BinaryOp::Le, zero, position);
        Ok(self.body.push(Inst::Select(checked, value, value)))
    }

    fn reduce(&mut self, id: NodeId, place: &Place) -> Result<Value, LowerError> {
        let (dag, node) = (self.dag, &self.dag[id]);
        let (&Op::Reduce { op, ref axes }, x) = (&node.op, node.args[0]) else {
            return Err(self.error(id, "it is not a reduction"));
        };
        let dtype = node.ty.dtype;
        let identity = self.body.constant(Ty::of(dtype), op.identity(dtype));
        let is_anchored = place.position == Position::Flat(Level::Row)
            && self.spread == Some(Spread::of_reduction(dag, id));
        let result = if is_anchored {
            let element = self.element(x, Place::flat(Level::Full))?;
            let reduced = |element| Inst::Reduce(op, element);
            let combined = unsigned::combined(&mut self.body, op, dtype, element, reduced);
            // Over no elements a runtime gives the identity of the wider type that it computes in.
            match op {
                ReduceOp::Max | ReduceOp::Min if dtype.is_narrow_integer() => {
                    self.body.binary(op.binary(), combined, identity)
                }
                _ => combined,
            }
        } else if is_short_reduction(dag, id) {
            let taps: Vec<Dim> = axes.iter().map(|&axis| dag[x].ty.shape[axis].clone()).collect();
            let (mut at, mut combined) = (self.coordinates(place, id), None);
            for tap in 0..taps.iter().product::<Dim>().known().expect("it is short") {
                let tap = Index::from(Dim::from(tap)).unflatten(&taps, &self.axes);
                axes.iter().zip(tap).for_each(|(&axis, coordinate)| at[axis] = coordinate);
                let element = self.element(x, Place::at(at.clone()).within(place))?;
                let join = if dtype == DType::U64 { unsigned::binary } else { Body::binary };
                let joined = |so_far| join(&mut self.body, op.binary(), so_far, element);
                combined = Some(combined.map_or(element, joined));
            }
            combined.unwrap_or(identity)
        } else {
            return Err(self.error(id, "it runs along other axes than the kernel's"));
        };
        Ok(self.narrow(id, result))
    }
}
