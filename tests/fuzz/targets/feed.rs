//! Any file can be read as a feed and ranked.

#![no_main]

use pleach::telemetry::{Filter, Ranking, Reader};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut ranking = Ranking::new(Filter::default());
    ranking.read(&mut Reader::open([&file]).unwrap()).unwrap();
    assert!(ranking.to_json().starts_with('['));
});
