//! What the processor is called, and the size of its last cache. Tuning records and feeds are kept
//! by that name.

cfg_select! {
    target_arch = "x86_64" => {
        pub(crate) fn identify() -> (Option<String>, Option<usize>) {
            let cpuid = raw_cpuid::CpuId::new();
            let name = cpuid.get_processor_brand_string().map(|name| name.as_str().trim().to_owned());
            let cache = cpuid.get_cache_parameters().and_then(|caches| {
                caches.map(|cache| cache.associativity() * cache.coherency_line_size() * cache.sets()).max()
            });
            (name, cache)
        }
    }
    all(target_arch = "aarch64", any(target_os = "linux", target_os = "android")) => {
        mod arm_linux;
        pub(crate) use arm_linux::identify;
    }
    target_vendor = "apple" => {
        pub(crate) fn identify() -> (Option<String>, Option<usize>) {
            fn ask<const N: usize>(name: &std::ffi::CStr) -> Option<[u8; N]> {
                let (mut answer, mut bytes) = ([0; N], N);
                // SAFETY: the answer has room for so many bytes, and nothing is set.
                let status = unsafe {
                    let to = answer.as_mut_ptr().cast();
                    libc::sysctlbyname(name.as_ptr(), to, &raw mut bytes, std::ptr::null_mut(), 0)
                };
                (status == 0).then_some(answer)
            }
            // Phones have no brand, but their model tells as much.
            let name = ask::<128>(c"machdep.cpu.brand_string").or_else(|| ask(c"hw.machine"));
            let name = name.map(|name| String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned());
            (name, ask(c"hw.perflevel0.l2cachesize").map(usize::from_le_bytes))
        }
    }
    _ => {
        /// Windows puts the name in the environment.
        pub(crate) fn identify() -> (Option<String>, Option<usize>) {
            (std::env::var("PROCESSOR_IDENTIFIER").ok(), None)
        }
    }
}
