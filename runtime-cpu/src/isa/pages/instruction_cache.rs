//! Arm's caches of instructions, which do not see what is written as data.

/// Makes every core fetch the mapped `bytes` from `start` anew.
#[cfg(not(any(target_vendor = "apple", windows)))]
pub(super) fn invalidate(start: *const u8, bytes: usize) {
    use std::arch::asm;

    let cache_type: u64;
    // SAFETY: the lines are readable, and their contents stay the same. The kernel either lets
    // programs use these instructions, or emulates them.
    unsafe {
        asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nostack, preserves_flags));
        let lines = |field: u32| {
            (0..bytes).step_by(4 << (cache_type >> field & 0xF)).map(|at| start.add(at))
        };
        lines(16).for_each(|line| asm!("dc cvau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", options(nostack));
        lines(0).for_each(|line| asm!("ic ivau, {}", in(reg) line, options(nostack)));
        asm!("dsb ish", options(nostack));
    }
}

#[cfg(target_vendor = "apple")]
pub(super) fn invalidate(start: *const u8, bytes: usize) {
    unsafe extern "C" {
        fn sys_icache_invalidate(start: *const u8, bytes: usize);
    }
    // SAFETY: the bytes are mapped.
    unsafe { sys_icache_invalidate(start, bytes) }
}

#[cfg(windows)]
pub(super) fn invalidate(start: *const u8, bytes: usize) {
    const THIS_PROCESS: isize = -1;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn FlushInstructionCache(process: isize, start: *const u8, bytes: usize) -> i32;
    }
    // SAFETY: the bytes are mapped.
    unsafe { FlushInstructionCache(THIS_PROCESS, start, bytes) };
}
