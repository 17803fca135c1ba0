//! Pushes memory out of the processor's caches, so that a kernel can be timed as it runs in a model
//! whose weights they cannot hold.

use crate::machine::Machine;
use crate::memory::LINE;

/// Flushes `operands` line by line, which takes no memory of its own.
#[cfg(target_arch = "x86_64")]
pub(crate) fn evict(machine: &Machine, operands: &[&[u8]]) {
    use std::arch::x86_64::{_mm_clflush, _mm_mfence};

    // A kernel that reads a larger operand has pushed out its start by the time it reaches its end.
    let cacheable = || operands.iter().filter(|bytes| bytes.len() <= 2 * machine.cache_bytes);
    machine.team.parallel(machine.threads, None, &|task, _| {
        for bytes in cacheable() {
            let share = bytes.len().div_ceil(machine.threads).next_multiple_of(LINE);
            for byte in bytes.iter().skip(task * share).take(share).step_by(LINE) {
                // SAFETY: the byte is readable, and a flush changes no contents.
                unsafe { _mm_clflush(byte) };
            }
        }
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _mm_mfence() };
    });
}

/// Fills the caches with something else, since there is no portable instruction that flushes them.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn evict(machine: &Machine, _: &[&[u8]]) {
    let Machine { cache_bytes, threads, pool, team, .. } = machine;
    let Ok(block) = pool.allocate(2 * cache_bytes) else { return };
    let share = block.len() / threads;
    team.parallel(*threads, None, &|task, _| {
        for line in (0..share).step_by(LINE) {
            // SAFETY: the block is ours alone, and each task stays within its share of it.
            unsafe { block.as_mut_ptr().add(task * share + line).write_volatile(0) };
        }
    });
}
