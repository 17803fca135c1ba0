//! Large blocks of memory.

use std::ops::{Deref, DerefMut, Range};

const CACHE_LINE: usize = 64;

/// Memory that starts on a cache line. WebAssembly gives none back to the system, so it is the heap's.
pub struct Pages {
    heap: Box<[u8]>,
    used: Range<usize>,
}

impl Pages {
    /// `bytes` of zeros, if there is room.
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let heap: Box<[u8]> =
            bytemuck::try_zeroed_slice_box(bytes.checked_add(CACHE_LINE)?).ok()?;
        let start = heap.as_ptr().align_offset(CACHE_LINE);
        Some(Self { heap, used: start..start + bytes })
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.heap[self.used.clone()]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.heap[self.used.clone()]
    }
}
