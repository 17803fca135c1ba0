//! The rates at which 64 MiB go to the GPU and come back.

use std::time::Instant;

use pleach::{DeviceKind, Engine, Placement, Tensor};

const BYTES: usize = 64 << 20;
const ROUNDS: usize = 9;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Engine::builder().placement(Placement::Wgpu).build()?.device(DeviceKind::Wgpu)?;
    let tensor = Tensor::from_fn(&[BYTES / 4], |at| at as u32);
    // A download needs fresh memory while the earlier ones are all kept.
    for (keeps, label) in [(false, "dropping each result"), (true, "keeping each result")] {
        let (mut seconds, mut kept) = ([Vec::new(), Vec::new()], Vec::new());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let there = device.upload(&tensor)?;
            there.wait()?;
            let (up, back) = (start.elapsed(), there.to_host()?);
            seconds[1].push((start.elapsed() - up).as_secs_f64());
            seconds[0].push(up.as_secs_f64());
            assert!(back.bytes() == tensor.bytes(), "other bytes came back");
            kept.extend(keeps.then_some(back));
        }
        let [up, down] = seconds.map(|mut own| {
            own.sort_by(f64::total_cmp);
            BYTES as f64 / own[ROUNDS / 2] / 1e9
        });
        println!("{}, {label}: up {up:.1} GB/s, down {down:.1} GB/s", device.name());
    }
    Ok(())
}
