//! Serves requests of random length from worker threads, and adopts a kernel under that load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pleach::{
    DType, Engine, Gate, Graph, Input, Kernel, Pattern, Placement, Program, ProgramOptions, Tensor,
    shape,
};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const WORDS: usize = 1000;
const WIDTH: usize = 64;
const MAX_LENGTH: usize = 256;
const WORKERS: u64 = 4;
const REQUESTS: usize = 20_000;

/// Looks up each word, passes it through a dense layer, and takes the mean.
struct Model {
    table: Tensor,
    weights: Tensor,
}

impl Model {
    fn graph(&self) -> Graph {
        let g = Graph::new();
        let x = g.constant(&self.table).gather(0, g.input("words", DType::I32, shape!["length"]));
        let hidden = x.matmul(g.constant(&self.weights));
        g.output("embedding", (hidden / (hidden.abs() + 1.0)).mean(0));
        g
    }

    /// What each word adds to an embedding, worked out without Pleach.
    fn word_by_word(&self) -> Result<Vec<[f32; WIDTH]>, Failure> {
        let (table, weights) = (self.table.as_slice::<f32>()?, self.weights.as_slice::<f32>()?);
        let hidden = |x: &[f32], column: usize| -> f32 {
            x.iter().zip(weights[column..].iter().step_by(WIDTH)).map(|(x, w)| x * w).sum()
        };
        Ok(table.chunks(WIDTH).map(|x| std::array::from_fn(|i| softsign(hidden(x, i)))).collect())
    }
}

fn softsign(x: f32) -> f32 {
    x / (x.abs() + 1.0)
}

/// Answers requests until all are taken, and gives the time of each.
fn work(
    program: &Program,
    parts: &[[f32; WIDTH]],
    taken: &AtomicUsize,
    seed: u64,
) -> Result<Vec<Duration>, Failure> {
    let (mut random, mut times) = (fastrand::Rng::with_seed(seed), Vec::new());
    let mut embedding = [0.0_f32; WIDTH];
    while taken.fetch_add(1, Relaxed) < REQUESTS {
        let length = random.usize(1..=MAX_LENGTH);
        let words: Vec<i32> = (0..length).map(|_| random.i32(0..WORDS as i32)).collect();

        let start = Instant::now();
        let input = Input::slice(&[length], &words)?;
        program.run_into([("words", input)], [("embedding", &mut embedding[..])])?;
        times.push(start.elapsed());

        for (i, &got) in embedding.iter().enumerate() {
            let mean =
                words.iter().map(|&word| parts[word as usize][i]).sum::<f32>() / length as f32;
            if got.is_nan() || (got - mean).abs() > 1e-4 {
                return Err(format!("at length {length}, element {i} is {got}, not {mean}").into());
            }
        }
    }
    Ok(times)
}

fn main() -> Result<(), Failure> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut noise = |shape: &[usize]| Tensor::from_fn(shape, |_| random.f32() - 0.5);
    let model = Model { table: noise(&[WORDS, WIDTH]), weights: noise(&[WIDTH, WIDTH]) };
    let parts = model.word_by_word()?;

    let engine = Engine::builder().placement(Placement::Cpu).build()?;
    let options = ProgramOptions::new().range("length", 1..=MAX_LENGTH);
    let program = engine.compile_with(&model.graph(), options)?;
    let start = Instant::now();
    program.warm_up()?;
    println!("warmed up in {:.2?}: {:?}", start.elapsed(), engine.statistics());

    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    let kernel = Kernel::cpu("softsign", Pattern::new(|[x]| x / (x.abs() + 1.0))?, move |call| {
        counter.fetch_add(1, Relaxed);
        let pairs = call.output::<f32>(0).iter_mut().zip(call.input::<f32>(0));
        pairs.for_each(|(y, &x)| *y = softsign(x));
    });

    let (taken, start) = (AtomicUsize::new(0), Instant::now());
    let mut times = std::thread::scope(|scope| {
        let (program, parts, taken) = (&program, &parts, &taken);
        let spawn = |seed| scope.spawn(move || work(program, parts, taken, seed));
        let workers: Vec<_> = (0..WORKERS).map(spawn).collect();
        while taken.load(Relaxed) < REQUESTS / 4 && !workers.iter().all(|w| w.is_finished()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Pinned, it runs even if it is slower. One worker retunes each plan; the others go on.
        engine.adopt(kernel.gate(Gate::dtype(DType::F32)).pinned())?;
        println!("adopted a kernel after {} requests", taken.load(Relaxed));
        let times = workers.into_iter().map(|worker| worker.join().expect("workers do not panic"));
        Ok::<_, Failure>(times.collect::<Result<Vec<_>, _>>()?.concat())
    })?;

    println!("{} right answers in {:.2?}", times.len(), start.elapsed());
    println!("the adopted kernel was called {} times", calls.load(Relaxed));
    times.sort();
    for percent in [50.0, 90.0, 99.0, 99.9, 100.0] {
        let rank = (percent / 100.0 * (times.len() - 1) as f64) as usize;
        println!("{percent:>6}%: {:.1?}", times[rank]);
    }
    Ok(())
}
