//! Memory for code, which can be run and not written.

#[cfg(target_arch = "aarch64")]
mod instruction_cache;
#[cfg(target_os = "macos")]
mod macos;

use std::io;

#[cfg(not(any(target_os = "macos", target_family = "wasm")))]
use memmap2::Mmap as Mapping;

#[cfg(target_os = "macos")]
use self::macos::{Mapping, map};

/// The mapping of one function's code.
pub(super) struct Pages(Mapping);

impl Pages {
    /// It fails where the system forbids generated code.
    pub(super) fn new(code: &[u8]) -> io::Result<Self> {
        let pages = Self(map(code)?);
        #[cfg(target_arch = "aarch64")]
        instruction_cache::invalidate(pages.0.as_ptr(), code.len());
        Ok(pages)
    }

    /// The start of the code, for this thread to call.
    #[inline]
    pub(super) fn entry(&self) -> *const u8 {
        // The address may have held other code, and an Arm core drops what it has fetched only when
        // it is told to.
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a barrier changes no state.
        unsafe {
            std::arch::asm!("isb", options(nostack, preserves_flags));
        }
        self.0.as_ptr()
    }
}

#[cfg(target_family = "wasm")]
type Mapping = Box<[u8]>;

/// WebAssembly never runs its memory.
#[cfg(target_family = "wasm")]
fn map(_: &[u8]) -> io::Result<Mapping> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(any(target_os = "macos", target_family = "wasm")))]
fn map(code: &[u8]) -> io::Result<Mapping> {
    // Apple's other systems let the pages be made executable, and kill the process that runs them.
    if cfg!(target_vendor = "apple") {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut pages = memmap2::MmapMut::map_anon(code.len())?;
    pages.copy_from_slice(code);
    pages.make_exec()
}
