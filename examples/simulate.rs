//! Steps a reaction and diffusion on the best device, and saves it as a picture.
//!
//! Usage: `simulate [FILE.png]`

use std::fs::File;
use std::io::BufWriter;
use std::time::Instant;

use pleach::{DType, Engine, Graph, Tensor, Value, shape};

const SIDE: usize = 256;
const CHECKED_STEPS: usize = 50;
const STEPS: usize = 10_000;

// The Gray-Scott model: `v` feeds on `u` and decays, while both spread.
const SPREAD: [f32; 2] = [0.16, 0.08];
const FEED: f32 = 0.037;
const DECAY: f32 = FEED + 0.06;

/// The sum of the differences from the four neighbours, on a grid that wraps around.
fn laplacian(x: Value<'_>) -> Value<'_> {
    let roll = |axis, by: usize| {
        x.graph().concat(&[x.slice(axis, by, SIDE - by), x.slice(axis, 0, by)], axis)
    };
    roll(0, 1) + roll(0, SIDE - 1) + roll(1, 1) + roll(1, SIDE - 1) - x * 4.0
}

fn model() -> Graph {
    let g = Graph::new();
    let [u, v] = ["u", "v"].map(|name| g.state(name, DType::F32, shape![SIDE, SIDE]));
    let eaten = u * v * v;
    g.update(u, u + laplacian(u) * SPREAD[0] - eaten + (-u + 1.0) * FEED);
    g.update(v, v + laplacian(v) * SPREAD[1] + eaten - v * DECAY);
    g
}

/// One step of the same model, without Pleach.
fn step_plainly(cells: &[[f32; 2]]) -> Vec<[f32; 2]> {
    let next = (0..SIDE * SIDE).map(|cell| {
        let at = |down, right| cells[(cell / SIDE + down) % SIDE * SIDE + (cell + right) % SIDE];
        let around = [at(1, 0), at(SIDE - 1, 0), at(0, 1), at(0, SIDE - 1)];
        let spread = |i: usize| {
            (around.iter().map(|n| n[i]).sum::<f32>() - 4.0 * cells[cell][i]) * SPREAD[i]
        };
        let [u, v] = cells[cell];
        [u + spread(0) - u * v * v + (1.0 - u) * FEED, v + spread(1) + u * v * v - v * DECAY]
    });
    next.collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).unwrap_or("simulation.png".into());

    let mut random = fastrand::Rng::with_seed(7);
    let mut cells = vec![[1.0, 0.0]; SIDE * SIDE];
    for _ in 0..12 {
        let corner = random.usize(..SIDE - 12) * SIDE + random.usize(..SIDE - 12);
        (0..12).for_each(|row| cells[corner + row * SIDE..][..12].fill([0.5, 0.25]));
    }
    let field = |i: usize| Tensor::from_fn(&[SIDE, SIDE], |cell| cells[cell][i]);

    let program = Engine::new()?.compile(&model())?;
    let mut session = program.session([("u", field(0)), ("v", field(1))])?;

    session.step(CHECKED_STEPS)?;
    (0..CHECKED_STEPS).for_each(|_| cells = step_plainly(&cells));
    for (i, name) in ["u", "v"].into_iter().enumerate() {
        let got = session.state(name)?.to_host()?;
        let mut pairs = got.as_slice::<f32>()?.iter().zip(&cells);
        if !pairs.all(|(got, cell)| (got - cell[i]).abs() < 1e-4) {
            return Err(format!("{name} is wrong after {CHECKED_STEPS} steps").into());
        }
    }

    let start = Instant::now();
    session.step(STEPS)?;
    let state = session.state("v")?;
    let v = state.to_host()?;
    let (device, each) = (state.device().name(), start.elapsed() / STEPS as u32);
    println!("{STEPS} steps of {SIDE} x {SIDE} cells on {device}, {each:.1?} each");

    let v = v.as_slice::<f32>()?;
    if !v.iter().all(|v| (0.0..=1.0).contains(v)) {
        return Err("a concentration has left the range from 0 to 1".into());
    }
    let pixels: Vec<u8> =
        v.iter().flat_map(|v| [600.0, 500.0, 250.0].map(|gain| (v * gain) as u8)).collect();
    let mut picture =
        png::Encoder::new(BufWriter::new(File::create(&path)?), SIDE as u32, SIDE as u32);
    picture.set_color(png::ColorType::Rgb);
    let mut picture = picture.write_header()?;
    picture.write_image_data(&pixels)?;
    picture.finish()?;
    println!("saved {}", path.display());
    Ok(())
}
