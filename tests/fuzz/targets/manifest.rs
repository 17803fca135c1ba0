//! Any manifest is refused, or gives a kernel.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kernel.toml");
    std::fs::write(&path, bytes).unwrap();
    std::fs::write(folder.path().join("relu_add.wgsl"), "").unwrap();
    if let Err(error) = pleach::Kernel::from_manifest(&path) {
        assert!(error.to_string().contains("kernel.toml"), "{error}");
    }
});
