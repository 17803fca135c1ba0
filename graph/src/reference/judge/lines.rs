//! Reductions and scans, whose terms may be millions.
//!
//! Terms are *streamed*: a small elementwise expression is worked out for each, and not remembered.

use super::demand::{Attempt, ELEMENT_WORK, Halt};
use super::estimate::Estimate;
use super::primitives::{Access, PrimitiveId};
use super::totals::Total;
use crate::ReduceOp;
use crate::reference::layout::Around;

/// The most ops in a streamed expression, which also bounds the recursion.
const MOST_STREAMED_OPS: u64 = 32;

/// A scan's running total is kept at every so many elements.
const SCAN_BLOCK: usize = 256;

impl Attempt<'_> {
    /// The `count` elements of `operand` at `positions`, added to `total`.
    pub(super) fn reduce(
        &mut self,
        operand: PrimitiveId,
        mut total: Total,
        count: usize,
        positions: impl Iterator<Item = usize>,
    ) -> Result<Estimate, Halt> {
        self.terms(operand, count, positions, |term| total.add(term))?;
        Ok(total.result())
    }

    /// Goes on from the nearest kept total, and remembers the whole block of the element.
    pub(super) fn scan(
        &mut self,
        id: PrimitiveId,
        op: ReduceOp,
        axis: usize,
        position: usize,
    ) -> Result<Estimate, Halt> {
        let primitive = &self.primitives[id];
        let line = Around::axis(&primitive.shape, axis);
        let (outer, along, inner) = line.split(position);
        let at = |along| line.position(outer, along, inner);
        let block = along / SCAN_BLOCK * SCAN_BLOCK;
        let kept = |start| Some((start, self.memo.scanned.get(&(id, at(start)))?.clone()));
        let (start, mut total) = (0..=block / SCAN_BLOCK)
            .rev()
            .find_map(|nth| kept(nth * SCAN_BLOCK))
            .unwrap_or((0, Total::new(op, primitive.dtype)));
        let stretch = start..line.size.min(block + SCAN_BLOCK);
        let (mut next, mut totals, mut results) = (start, Vec::new(), Vec::new());
        self.terms(primitive.args[0], stretch.len(), stretch.map(at), |term| {
            total.add(term);
            results.extend((next >= block).then(|| (at(next), total.result())));
            next += 1;
            if next % SCAN_BLOCK == 0 && next < line.size {
                totals.push(((id, at(next)), total.clone()));
            }
        })?;
        self.memo.scanned.extend(totals);
        results.into_iter().for_each(|(position, result)| self.remember(id, position, result));
        self.need(id, position)
    }

    /// The `count` elements of `id` from `first` on, which are not remembered.
    pub(super) fn stretch(
        &mut self,
        id: PrimitiveId,
        first: usize,
        count: usize,
    ) -> Result<Vec<Estimate>, Halt> {
        self.make_room(count)?;
        let mut elements = Vec::new();
        self.terms(id, count, first..first + count, |element| elements.push(element))?;
        Ok(elements)
    }

    /// Gives `take` each term in turn. If any must wait, what it was given is to be thrown away.
    fn terms(
        &mut self,
        id: PrimitiveId,
        count: usize,
        positions: impl Iterator<Item = usize>,
        mut take: impl FnMut(Estimate),
    ) -> Result<(), Halt> {
        let mut positions = positions.peekable();
        let ops = Some(self.primitives[id].expression_ops).filter(|&ops| ops <= MOST_STREAMED_OPS);
        let work = ELEMENT_WORK * (1 + 2 * ops.unwrap_or(0));
        self.afford(count, work)?;
        // What the first term lacks, such as its row's maximum, the others often lack too.
        positions.peek().map(|&first| self.stream(id, first)).transpose()?;
        self.spend(count, work)?;
        let mut outcome = Ok(());
        for position in positions {
            match self.stream(id, position) {
                Ok(term) => take(term),
                Err(Halt::Waiting) => outcome = self.make_room(0).map(|()| Err(Halt::Waiting))?,
                Err(other) => return Err(other),
            }
        }
        outcome
    }

    fn stream(&mut self, id: PrimitiveId, position: usize) -> Result<Estimate, Halt> {
        let (id, position) = self.beneath_views(id, position);
        let primitive = &self.primitives[id];
        match &primitive.access {
            Access::Zipped(walks) if primitive.expression_ops <= MOST_STREAMED_OPS => {
                self.elementwise(primitive, walks, position, Self::stream)
            }
            _ => self.need(id, position),
        }
    }
}
