//! Pooled memory. Fresh pages can cost more than the kernel that writes them, so they are kept.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[cfg(not(target_family = "wasm"))]
use memmap2::MmapMut;
use pleach_graph::Storage;
use pleach_kernel::{DeviceError, MemoryUse};
use pleach_platform::Mutex;

/// The size of a cache line, to which blocks are aligned.
pub(crate) const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// The pool keeps at most this much, or as much as was ever in use at once if that is more.
const ALWAYS_KEPT: usize = 64 << 20;
/// It also keeps at most this many regions, which bounds the search for one.
const MAX_KEPT: usize = 512;
/// A NaN as a float of any width, and far out of range as an index.
const POISON: u8 = 0xFF;

/// A source of [`Block`]s, which takes them back when they are dropped.
pub(crate) struct Pool {
    guard_pages: bool,
    poison: bool,
    regions_made: AtomicUsize,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    /// The longest unused first.
    free: VecDeque<Region>,
    pooled: usize,
    in_use: usize,
    peak: usize,
}

/// Initialised memory.
struct Region {
    start: NonNull<u8>,
    capacity: usize,
    owner: Owner,
}

enum Owner {
    Caller,
    Heap(Layout),
    #[cfg(not(target_family = "wasm"))]
    Mapping {
        _pages: MmapMut,
    },
}

// SAFETY: a region owns its memory, and hands out only raw pointers to it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// Memory from a [`Pool`], with any contents.
pub(crate) struct Block {
    region: Option<Region>,
    bytes: usize,
    pool: Arc<Pool>,
}

impl Pool {
    pub(crate) fn new(guard_pages: bool, poison: bool) -> Arc<Self> {
        Arc::new(Self { guard_pages, poison, regions_made: 0.into(), stock: Mutex::default() })
    }

    pub(crate) fn has_guard_pages(&self) -> bool {
        self.guard_pages
    }

    /// A block that starts on a cache line.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Block, DeviceError> {
        self.allocate_aligned(bytes, LINE)
    }

    /// A block that any dtype can use. It is aligned like the others unless it meets a guard page.
    pub(crate) fn allocate_operand(self: &Arc<Self>, bytes: usize) -> Result<Block, DeviceError> {
        self.allocate_aligned(bytes, size_of::<u64>())
    }

    /// A block over the caller's `memory`, which is aligned only for its own elements.
    ///
    /// # Safety
    /// The memory must be initialised, outlive the block, and be written by no one else meanwhile.
    pub(crate) unsafe fn block_over(self: &Arc<Self>, memory: NonNull<[u8]>) -> Block {
        let region = Region { start: memory.cast(), capacity: 0, owner: Owner::Caller };
        Block { region: Some(region), bytes: memory.len(), pool: self.clone() }
    }

    fn allocate_aligned(self: &Arc<Self>, bytes: usize, to: usize) -> Result<Block, DeviceError> {
        let turn = || self.regions_made.fetch_add(1, Ordering::Relaxed);
        let region = if bytes > isize::MAX as usize / 2 {
            None
        } else if self.guard_pages {
            Region::guarded(bytes.next_multiple_of(to), turn())
        } else {
            self.reuse(size_class(bytes)).or_else(|| Region::new(bytes, turn())).or_else(|| {
                self.trim();
                Region::new(bytes, turn())
            })
        };
        let region = region.ok_or(DeviceError::OutOfMemory { bytes: bytes as u64 })?;
        let mut stock = self.stock.lock();
        stock.in_use += region.capacity;
        stock.peak = stock.peak.max(stock.in_use);
        drop(stock);
        let block = Block { region: Some(region), bytes, pool: self.clone() };
        if self.poison {
            // SAFETY: the block has `bytes`, and no one else has it yet.
            unsafe { block.as_mut_ptr().write_bytes(POISON, bytes) };
        }
        Ok(block)
    }

    /// The region of this size that was used last, and so is likeliest to be in a cache.
    fn reuse(&self, capacity: usize) -> Option<Region> {
        let mut stock = self.stock.lock();
        let position = stock.free.iter().rposition(|region| region.capacity == capacity)?;
        stock.pooled -= capacity;
        stock.free.remove(position)
    }

    fn take_back(&self, region: Region) {
        let mut stock = self.stock.lock();
        stock.in_use -= region.capacity;
        if self.guard_pages || matches!(region.owner, Owner::Caller) {
            return;
        }
        stock.pooled += region.capacity;
        stock.free.push_back(region);
        while stock.free.len() > MAX_KEPT || stock.pooled > stock.peak.max(ALWAYS_KEPT) {
            stock.pooled -= stock.free.pop_front().map_or(0, |oldest| oldest.capacity);
        }
    }

    pub(crate) fn usage(&self) -> MemoryUse {
        let stock = self.stock.lock();
        MemoryUse::new(stock.in_use as u64, stock.pooled as u64)
    }

    pub(crate) fn trim(&self) {
        let mut stock = self.stock.lock();
        stock.free.clear();
        (stock.pooled, stock.peak) = (0, stock.in_use);
    }
}

/// `count` copies of `value`, for a table that grows with a kernel's operands.
pub(crate) fn table<T: Clone>(value: T, count: usize) -> Result<Vec<T>, DeviceError> {
    let (mut table, bytes) = (Vec::new(), count.saturating_mul(size_of::<T>()) as u64);
    table.try_reserve_exact(count).map_err(|_| DeviceError::OutOfMemory { bytes })?;
    table.resize(count, value);
    Ok(table)
}

/// `bytes` rounded up to cache lines. Sizes of scratch memory saturate, since 32 bits may not hold
/// them, and the pool then refuses them.
pub(crate) fn whole_lines(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(LINE).unwrap_or(usize::MAX)
}

/// `bytes` rounded up to one of eight sizes per doubling, so that similar sizes share regions.
fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(LINE))
}

impl Region {
    fn on_heap(capacity: usize) -> Option<Self> {
        let layout = Layout::from_size_align(capacity.max(1), LINE).ok()?;
        // SAFETY: the size is not 0.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, capacity, owner: Owner::Heap(layout) })
    }
}

/// WebAssembly has one memory, and no page of it faults.
#[cfg(target_family = "wasm")]
impl Region {
    fn new(bytes: usize, _turn: usize) -> Option<Self> {
        Self::on_heap(size_class(bytes))
    }

    fn guarded(capacity: usize, _turn: usize) -> Option<Self> {
        Self::on_heap(capacity)
    }
}

#[cfg(not(target_family = "wasm"))]
impl Region {
    /// One of the size class of `bytes`.
    fn new(bytes: usize, turn: usize) -> Option<Self> {
        let capacity = size_class(bytes);
        if capacity < HUGE_PAGE / 2 {
            return Self::on_heap(capacity);
        }
        // Buffers that start alike within a page compete for the same cache sets.
        let stagger = turn * 11 % 64 * LINE;
        let mut pages = MmapMut::map_anon(HUGE_PAGE + stagger + capacity).ok()?;
        let skipped = pages.as_ptr().align_offset(HUGE_PAGE);
        // Only advice: without huge pages the memory works all the same. One that reached past
        // `bytes` would be resident whole.
        #[cfg(target_os = "linux")]
        let _ = pages.advise_range(memmap2::Advice::HugePage, skipped, stagger + bytes);
        let start = NonNull::from(&mut pages[skipped + stagger..]).cast();
        Some(Self { start, capacity, owner: Owner::Mapping { _pages: pages } })
    }

    /// Memory between two pages that fault. It can touch only one of them: mostly the later.
    fn guarded(capacity: usize, turn: usize) -> Option<Self> {
        let page = region::page::size();
        let inner = capacity.next_multiple_of(page);
        let mut pages = MmapMut::map_anon(inner + 2 * page).ok()?;
        let skipped = page + if turn % 3 == 2 { 0 } else { inner - capacity };
        let start = NonNull::from(&mut pages[skipped..]).cast();
        for guard in [0, page + inner] {
            let guard = pages.as_ptr().wrapping_add(guard);
            // SAFETY: the page is part of this mapping, and outside the region.
            unsafe { region::protect(guard, page, region::Protection::NONE) }.ok()?;
        }
        Some(Self { start, capacity, owner: Owner::Mapping { _pages: pages } })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: `start` was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

impl Block {
    pub(crate) fn len(&self) -> usize {
        self.bytes
    }

    pub(crate) fn as_mut_ptr(&self) -> *mut u8 {
        self.region.as_ref().expect("taken only when dropped").start.as_ptr()
    }
}

impl Storage for Block {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the region is initialised and has this many bytes. A tensor gets a block only from
        // `BlockBuffer::share`, and the buffer then lets no one write it.
        unsafe { std::slice::from_raw_parts(self.as_mut_ptr(), self.bytes) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            self.pool.take_back(region);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_block_serves_a_similar_size() {
        let pool = Pool::new(false, false);
        let first = pool.allocate(3_000_000).unwrap().as_mut_ptr();
        assert_eq!(pool.usage().in_use, 0);
        assert_eq!(pool.allocate(3_000_100).unwrap().as_mut_ptr(), first);
        pool.trim();
        assert_eq!(pool.usage(), MemoryUse::default());
    }

    #[test]
    fn ever_new_sizes_do_not_grow_the_pool() {
        let pool = Pool::new(false, false);
        (1..=48).for_each(|megabytes| drop(pool.allocate(megabytes << 20).unwrap()));
        assert!(pool.usage().pooled <= ALWAYS_KEPT as u64);
    }

    #[test]
    fn a_guarded_region_touches_a_page_that_faults() {
        let access = |address: *const u8| region::query(address).unwrap().protection();
        for (turn, offset) in [(0, 100), (2, -1)] {
            let guarded = Region::guarded(100, turn).unwrap();
            let start = guarded.start.as_ptr();
            assert_eq!(access(start), region::Protection::READ_WRITE);
            assert_eq!(access(start.wrapping_offset(offset)), region::Protection::NONE);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [1 << 60, usize::MAX] {
            let refusal = Pool::new(false, false).allocate(bytes).err();
            assert_eq!(refusal, Some(DeviceError::OutOfMemory { bytes: bytes as u64 }));
        }
    }
}
