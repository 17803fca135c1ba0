//! Stores of short tuples, such as a point's coordinates, with a tuple in each lane. Their vectors
//! are *woven* together in registers, so that they are stored whole and not an element at a time.

use std::ops::RangeInclusive;

use pleach_kernel::Store;

use super::Writer;
use super::values::Values;
use crate::vector_ir::{Op, Shuffle, Vector};

/// The lengths of tuple that are woven. The blends grow with the square.
pub(crate) const TUPLE: RangeInclusive<i64> = 2..=4;

impl Writer<'_> {
    /// Makes `store` at each point of `values`.
    pub(super) fn store_together(&mut self, store: &Store, values: &Values<'_>) {
        if let Some(op) = store.combine {
            return values.frames().for_each(|frame| self.combine(store, op, frame));
        }
        let places = Vec::from_iter(values.frames().map(|frame| self.destination(store, frame)));
        let mut is_stored = vec![false; places.len()];
        for (frame, place) in values.frames().zip(&places) {
            if is_stored[frame.position] {
                continue;
            }
            let length = self.full_stride(place).filter(|&stride| TUPLE.contains(&stride.into()));
            let Some(tuple) =
                length.and_then(|length| self.neighbours(place, &places, length as usize))
            else {
                self.write(place.clone(), frame.get(store.value), frame.point.streams);
                continue;
            };
            tuple.iter().for_each(|&position| is_stored[position] = true);
            let members = tuple.iter().map(|&position| values.frame(position).get(store.value));
            let mut place = place.clone();
            place.offsets.stride = 1.into();
            for vector in self.woven(&Vec::from_iter(members)) {
                self.write(place.clone(), vector, frame.point.streams);
                place.offsets.first = place.offsets.first + self.code.target.lanes as i64;
            }
        }
    }

    /// The first lane of each of `members`, then the second of each, and so on, as whole vectors.
    ///
    /// Each member is shuffled once, to *seats* where no two elements of one result meet. A result
    /// is then a blend of the members, put in order.
    fn woven(&mut self, members: &[Vector]) -> Vec<Vector> {
        let (length, lanes) = (members.len(), self.code.target.lanes);
        // Elements are numbered as they will lie in memory.
        let seat = |element: usize| match length % 2 {
            1 => element % lanes,
            _ => (element / length + element % length * (lanes / length)) % lanes,
        };
        let seated = Vec::from_iter(members.iter().enumerate().map(|(member, &vector)| {
            self.rearranged(vector, (0..lanes).map(|lane| (seat(lane * length + member), lane)))
        }));
        let result = |nth: usize| {
            let elements = nth * lanes..(nth + 1) * lanes;
            let blended = (1..length).fold(seated[0], |so_far, member| {
                let own = elements.clone().filter(|element| element % length == member);
                let picked = own.map(|element| 1 << seat(element)).sum();
                self.code
                    .vector(so_far.ty, Op::Blend { picked, a: so_far.reg, b: seated[member].reg })
            });
            self.rearranged(blended, elements.map(seat).enumerate())
        };
        (0..length).map(result).collect()
    }

    /// `vector`, with a lane moved for each `(to, from)`.
    fn rearranged(
        &mut self,
        vector: Vector,
        moves: impl Iterator<Item = (usize, usize)>,
    ) -> Vector {
        let unmoved = std::array::from_fn(|lane| lane as u8);
        let mut lanes = unmoved;
        moves.for_each(|(to, from)| lanes[to] = from as u8);
        if lanes == unmoved { vector } else { self.code.shuffle(Shuffle::Listed(lanes), vector) }
    }
}
