//! Times reading and ranking a feed of 1,000,000 misses, written by a real recorder.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use pleach_telemetry::recording::{Entry, LiveTime, Recorder};
use pleach_telemetry::{Feed, Hardware, Implementation, Ranking, Reader, Reason};

const KEYS: u64 = 1000;
const TARGET: Duration = Duration::from_secs(3);
/// Reading ten times the records may raise the process's peak memory by this much at most.
const GROWTH_TARGET_KIB: u64 = 1024;
const PATTERN: &str = "x = input f32[.., n]\nbias = input f32[n]\nsum = add x, bias\n\
    scaled = mul sum, 0.70710678\nerf = erf scaled\nshifted = add erf, 1.0\n\
    half = mul sum, 0.5\ny = mul half, shifted\noutput y\n";

fn write(folder: &Path, records: u64) -> Result<(), Box<dyn Error>> {
    let recorder = Recorder::start(Feed::directory(folder).max_bytes(2 << 30))?;
    let entries = (0..KEYS).map(|key| {
        let fallback = Implementation::new("Vulkan", "RuntimeFused", ["F32"; 3], "primitives", key);
        let hardware = Hardware::new("NVIDIA H100 80GB HBM3", "NVIDIA 580.65.06");
        Entry::miss(format!("v1:map:{key:016x}:f32:c16:b20"), fallback, hardware, Reason::Unfused)
            .label("encoder")
            .pattern(PATTERN)
            .constant_operands([1])
    });
    let time = |key| Some(LiveTime { ns: 50_000 + key, floor_ns: 20_000, runs: 0, share: 0.0 });
    let plan = recorder.register(
        entries.collect(),
        |_, sizes| vec![vec![sizes[0], 3072], vec![3072]],
        move || (0..KEYS).map(time).collect(),
    );
    for flush in 0..records / KEYS {
        plan.counter(&[1 + flush % 100]).add(3);
        recorder.flush()?;
    }
    Ok(())
}

/// Only Linux has this file.
fn peak_memory_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

fn rank(folder: &Path, records: u64) -> Result<Duration, Box<dyn Error>> {
    let start = Instant::now();
    let mut ranking = Ranking::default();
    ranking.read(&mut Reader::open([folder])?)?;
    let rows = ranking.rows();
    let time = start.elapsed();
    assert_eq!(rows.len() as u64, KEYS);
    assert_eq!(rows.iter().map(|row| row.count).sum::<u64>(), 3 * records);
    Ok(time)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut results = Vec::new();
    for records in [100_000, 1_000_000] {
        let folder = tempfile::tempdir()?;
        write(folder.path(), records)?;
        let mut bytes = 0;
        for entry in fs::read_dir(&folder)? {
            bytes += entry?.metadata()?.len();
        }
        let time = rank(folder.path(), records)?;
        let peak = peak_memory_kib();
        let memory = peak.map_or("not measured".into(), |peak| format!("{peak} KiB"));
        let megabytes = bytes / 1_000_000;
        println!(
            "{records} records, {KEYS} keys, {megabytes} MB: {time:.2?}, peak memory {memory}"
        );
        results.push((time, peak));
    }
    let [(_, small_peak), (time, large_peak)] = results[..] else { unreachable!() };
    if time > TARGET {
        return Err(format!("slower than the target of {TARGET:?}").into());
    }
    if small_peak.zip(large_peak).is_some_and(|(small, large)| large > small + GROWTH_TARGET_KIB) {
        return Err("memory grows with the number of records".into());
    }
    Ok(())
}
