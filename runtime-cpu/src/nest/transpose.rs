//! Loads whose lanes stride through memory. Where four points read neighbouring elements, each lane's
//! four are read at once, as a *quad*, and transposed in registers.

use pleach_kernel::Ty;

use super::Writer;
use super::access::Place;
use super::walk::Active;
use crate::routine::{Op, Vector};

impl Writer<'_> {
    /// Reads each of `places`, which are in one input.
    pub(super) fn load_together(&mut self, places: Vec<Place>) -> Vec<Vector> {
        let mut vectors = vec![None; places.len()];
        for (position, place) in places.iter().enumerate() {
            if vectors[position].is_some() {
                continue;
            }
            match self.neighbours(place, &places) {
                Some((stride, positions)) => {
                    for (position, vector) in
                        positions.into_iter().zip(self.transposed(place, stride))
                    {
                        vectors[position] = Some(vector);
                    }
                }
                None => vectors[position] = Some(self.load(place.clone(), false)),
            }
        }
        vectors.into_iter().flatten().collect()
    }

    /// The stride of a `place` at which every lane reads a 32-bit element, if quads suit it.
    fn quad_stride(&self, place: &Place) -> Option<i32> {
        let target = self.code.target;
        let suits = target.in_registers
            && place.dtype.size() == 4
            && matches!(place.active, Active::First(count) if count == target.lanes)
            && self.code.decided(place.guard) == Some(true);
        place.offsets.known_stride().filter(|stride| suits && stride.abs() >= 4)
    }

    /// The stride of `first`, and which of `places` read each element of the quads that start there.
    fn neighbours(&self, first: &Place, places: &[Place]) -> Option<(i32, [usize; 4])> {
        let stride = self.quad_stride(first)?;
        let find = |distance: i64| {
            places.iter().position(|place| {
                self.quad_stride(place) == Some(stride)
                    && (place.offsets.first.clone() - first.offsets.first.clone()).known()
                        == Some(distance)
            })
        };
        Some((stride, [find(0)?, find(1)?, find(2)?, find(3)?]))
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
