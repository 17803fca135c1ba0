//! Any bytes are refused, or import as a graph.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, bytes).unwrap();
    if let Ok(graph) = pleach::onnx::import(&path) {
        graph.check().unwrap();
    }
});
