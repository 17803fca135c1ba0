//! Pages of code on macOS.
//!
//! Under the hardened runtime, `mprotect` makes ordinary pages executable, and the first call of them
//! is killed. A mapping with `MAP_JIT` fails instead, unless the program is entitled to it.

use std::ffi::{c_int, c_void};
use std::{io, ptr};

use libc::{MAP_ANON, MAP_FAILED, MAP_JIT, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

pub(super) struct Mapping {
    start: *mut c_void,
    bytes: usize,
}

// SAFETY: it owns its pages, which are only read once they are filled.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

pub(super) fn map(code: &[u8]) -> io::Result<Mapping> {
    const ANY_ACCESS: c_int = PROT_READ | PROT_WRITE | PROT_EXEC;
    let (bytes, flags) = (code.len(), MAP_PRIVATE | MAP_ANON | MAP_JIT);
    // SAFETY: it asks for new pages, anywhere.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, ANY_ACCESS, flags, -1, 0) };
    if start == MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    let mut mapping = Mapping { start, bytes };
    mapping.fill(code).map(|()| mapping)
}

impl Mapping {
    pub(super) fn as_ptr(&self) -> *const u8 {
        self.start.cast()
    }

    /// On Apple's own processors, each thread can either write such pages or run them.
    #[cfg(target_arch = "aarch64")]
    fn fill(&mut self, code: &[u8]) -> io::Result<()> {
        if allowlist::is_enforced() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        // SAFETY: the mapping has room for the code, and this thread runs none while it may write.
        unsafe {
            libc::pthread_jit_write_protect_np(0);
            self.start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), code.len());
            libc::pthread_jit_write_protect_np(1);
        }
        Ok(())
    }

    #[cfg(not(target_arch = "aarch64"))]
    fn fill(&mut self, code: &[u8]) -> io::Result<()> {
        // SAFETY: the mapping has room for the code, and is not written again.
        let status = unsafe {
            self.start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), code.len());
            libc::mprotect(self.start, self.bytes, PROT_READ | PROT_EXEC)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are its own pages.
        unsafe { libc::munmap(self.start, self.bytes) };
    }
}

/// A program may be signed so that only functions on its own list write code. Any other that tries
/// is killed.
#[cfg(target_arch = "aarch64")]
mod allowlist {
    use std::ffi::{CStr, c_char, c_void};
    use std::ptr::{null, null_mut};
    use std::sync::LazyLock;

    type Object = *const c_void;

    const ENTITLEMENT: &CStr = c"com.apple.security.cs.jit-write-allowlist";
    const UTF8: u32 = 0x0800_0100;

    #[link(name = "CoreFoundation", kind = "framework")]
    unsafe extern "C" {
        fn CFStringCreateWithCString(
            allocator: Object,
            text: *const c_char,
            encoding: u32,
        ) -> Object;
        fn CFRelease(object: Object);
    }

    #[link(name = "Security", kind = "framework")]
    unsafe extern "C" {
        fn SecTaskCreateFromSelf(allocator: Object) -> Object;
        fn SecTaskCopyValueForEntitlement(task: Object, name: Object, error: *mut Object)
        -> Object;
    }

    /// It also says so if it cannot tell.
    pub fn is_enforced() -> bool {
        // SAFETY: no function is given a null object, and each object is released once.
        static IS_ENFORCED: LazyLock<bool> = LazyLock::new(|| unsafe {
            let task = SecTaskCreateFromSelf(null());
            let name = CFStringCreateWithCString(null(), ENTITLEMENT.as_ptr(), UTF8);
            let can_ask = !task.is_null() && !name.is_null();
            let value = if can_ask {
                SecTaskCopyValueForEntitlement(task, name, null_mut())
            } else {
                null()
            };
            let objects = [task, name, value].into_iter().filter(|object| !object.is_null());
            objects.for_each(|object| CFRelease(object));
            !can_ask || !value.is_null()
        });
        *IS_ENFORCED
    }
}
