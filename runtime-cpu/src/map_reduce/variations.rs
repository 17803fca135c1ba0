//! The plans that a search tries in place of one that is offered.

use pleach_kernel::{Kernel, combinations};

use super::plan::LoopPlan;
use crate::render::Renderer;

/// The most vectors in one turn of a loop. More would not stay in registers.
const MAX_VECTORS: u32 = 16;

impl LoopPlan {
    /// Others of its group for `kernel`.
    pub(crate) fn variations(&self, kernel: &Kernel) -> Vec<Self> {
        if self.renderer != Renderer::Jit || self.lane.is_none() {
            return Vec::new();
        }
        let rows: &[u32] = if self.row_axis(kernel, None).is_some() { &[1, 2, 4] } else { &[1] };
        let streams: &[u32] = if self.can_stream(kernel) { &[0, 1] } else { &[0] };
        let quarters: &[u32] = if self.chunk.is_some() { &[1, 4, 16] } else { &[4] };
        let all = combinations([&[1, 2, 4, 8], rows, &[0, 1], streams, &[0, 1, 2], quarters]);
        let plan = |[unroll, rows, prefetches, streams, shared, quarters]: [u32; 6]| Self {
            unroll: unroll as usize,
            rows: rows as usize,
            prefetches: prefetches == 1,
            streams: streams == 1,
            shared: [Some(false), None, Some(true)][shared as usize],
            chunk: self.chunk.map(|(axis, size)| (axis, (size * i64::from(quarters) / 4).max(2))),
            ..self.clone()
        };
        all.filter(|[unroll, rows, ..]| unroll * rows <= MAX_VECTORS).map(plan).collect()
    }

    /// See [`Variation::numbers`](pleach_kernel::Variation::numbers).
    pub(crate) fn numbers(&self) -> Vec<u32> {
        let Self { unroll, rows, prefetches, streams, shared, chunk, .. } = *self;
        let shared = shared.map_or(2, |shared| if shared { 4 } else { 1 });
        let flags = [prefetches, streams].map(|flag| 1 << u32::from(flag));
        let chunk = chunk.map_or(1, |(_, size)| size as u32);
        [unroll as u32, rows as u32, shared, chunk].into_iter().chain(flags).collect()
    }
}
