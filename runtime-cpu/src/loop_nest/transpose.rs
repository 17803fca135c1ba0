//! Loads whose lanes stride through memory. Where four points read neighbouring elements, each lane's
//! four are read at once, as a *quad*, and transposed in registers.

use pleach_kernel::Ty;

use super::Writer;
use super::access::Place;
use super::walk::Active;
use crate::vector_ir::{Op, Vector};

impl Writer<'_> {
    /// Reads each of `places`, which are in one input.
    pub(super) fn load_together(&mut self, places: Vec<Place>) -> Vec<Vector> {
        let mut vectors = vec![None; places.len()];
        for (position, first) in places.iter().enumerate() {
            if vectors[position].is_some() {
                continue;
            }
            let stride = self.full_stride(first).filter(|stride| stride.abs() >= 4);
            let Some(stride) = stride.filter(|_| self.neighbours(first, &places, 4).is_some())
            else {
                vectors[position] = Some(self.load(first.clone(), false));
                continue;
            };
            let quads = self.transposed(first, stride);
            // Several points may read one place.
            for (place, vector) in places.iter().zip(&mut vectors) {
                *vector = vector.or_else(|| quads.get(self.distance(first, place)?).copied());
            }
        }
        vectors.into_iter().map(|vector| vector.expect("each place was read")).collect()
    }

    /// The stride of a `place` at which every lane of a register has a 32-bit element. There must
    /// be lanes enough for a quad.
    pub(super) fn full_stride(&self, place: &Place) -> Option<i32> {
        let target = self.code.target;
        let is_full = target.in_registers
            && target.lanes >= 4
            && place.dtype.size() == 4
            && matches!(place.active, Active::First(count) if count == target.lanes)
            && self.code.decided(place.guard) == Some(true);
        place.offsets.known_stride().filter(|_| is_full)
    }

    /// How many elements `place` is after `first` in every lane, if that is known.
    fn distance(&self, first: &Place, place: &Place) -> Option<usize> {
        let distance = (place.offsets.first.clone() - first.offsets.first.clone()).known()?;
        usize::try_from(distance)
            .ok()
            .filter(|_| self.full_stride(place) == self.full_stride(first))
    }

    /// The positions among `places` of `first` and of the elements after it, `count` in all.
    pub(super) fn neighbours(
        &self,
        first: &Place,
        places: &[Place],
        count: usize,
    ) -> Option<Vec<usize>> {
        let find = |nth| places.iter().position(|place| self.distance(first, place) == Some(nth));
        (0..count).map(find).collect()
    }

    fn transposed(&mut self, first: &Place, stride: i32) -> [Vector; 4] {
        let ty = Ty::of(first.dtype);
        let mut vectors = [0, 1, 2, 3].map(|lane| {
            let element = first.offsets.first.clone() + lane * i64::from(stride);
            let address = self.code.address(first.start.clone(), element, 4);
            self.code.vector(ty, Op::LoadQuads { address, apart: 4 * stride })
        });
        for _ in 0..2 {
            let [a, b, c, d] = vectors.map(|vector| vector.reg);
            vectors = [(false, a, c), (true, a, c), (false, b, d), (true, b, d)]
                .map(|(upper, a, b)| self.code.vector(ty, Op::Interleave { upper, a, b }));
        }
        vectors
    }
}
