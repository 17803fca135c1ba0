//! A soak: concurrent runs, loops and training steps at ever new sizes, amid adoptions, failing allocations, a full
//! disk and lost devices. It fails on a wrong result, an unexpected error, a hang or growing memory.
//!
//! Usage: `cargo bench --bench soak -- [SECONDS]`

#![allow(unsafe_code, reason = "an allocator that counts, and fails on demand")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pleach::{
    DType, DeviceError, DeviceKind, Engine, Error, Feed, Gate, Graph, Kernel, Pattern, Placement,
    Program, ProgramOptions, Tensor, Tuning, TuningMode, Value, shape,
};

const WORKERS: u64 = 4;
const MAX_LENGTH: usize = 3000;
/// How long a GPU lasts before it is lost.
const ERA: Duration = Duration::from_secs(3);
const HANG: Duration = Duration::from_secs(120);
/// What the heap may gain after the first third, for queues and caches that fill late.
const SLACK_BYTES: usize = 2 << 20;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);
static IS_MEMORY_SHORT: AtomicBool = AtomicBool::new(false);
static RIGHT: AtomicU64 = AtomicU64::new(0);
static OUT_OF_MEMORY: AtomicU64 = AtomicU64::new(0);
static ON_LOST_DEVICE: AtomicU64 = AtomicU64::new(0);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: every request goes to the system's allocator as it came, or is refused with null.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // Tensors' buffers start on a cache line. Rust's own collections would abort instead.
        if layout.align() == 64 && IS_MEMORY_SHORT.load(Relaxed) {
            return std::ptr::null_mut();
        }
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// A disk that is full for every other second since this moment. On one that never caught up, the
/// counts that the feed keeps would grow, by design, to their bound.
struct FullDisk(Instant);

impl io::Write for FullDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_full = self.0.elapsed().as_secs().is_multiple_of(2);
        if is_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// How a state `a` follows from itself and an input `b`. It is whole numbers all the way, so that every
/// plan gives the same bits.
#[derive(Clone, Copy, Debug)]
enum Rule {
    Straight,
    /// The straight one, twice for each unit in the greatest of `b`.
    Looping,
    /// A step of gradient descent.
    Training,
}

const RULES: [Rule; 3] = [Rule::Straight, Rule::Looping, Rule::Training];

impl Rule {
    fn graph(self) -> Graph {
        let g = Graph::new();
        let (a, b) = (g.state("a", DType::F32, shape!["n"]), g.input("b", DType::F32, shape!["n"]));
        let straight = |a| (Value::maximum(a, b) * b).flip(0).minimum(9) - b.max(0);
        let next = match self {
            Self::Straight => straight(a),
            Self::Looping => {
                let step = |[a, left]: [_; 2]| [g.repeat(2, a, |_, a| straight(a)), left - 1];
                g.while_loop([a, b.max(0)], |[_, left]| left.greater(0), step)[0]
            }
            Self::Training => {
                let error = a * b - b.flip(0);
                (a - g.gradients((error * error).sum_all(), &[a])[0]).clamp(-9, 9)
            }
        };
        g.update(a, next);
        g
    }

    fn next_plainly(self, a: &[f32], b: &[f32]) -> Vec<f32> {
        let (most, pairs) = (b.iter().copied().fold(f32::MIN, f32::max), a.iter().zip(b));
        match self {
            Self::Straight => pairs.rev().map(|(a, b)| (a.max(*b) * b).min(9.0) - most).collect(),
            Self::Looping => {
                (0..2 * most as i32).fold(a.to_vec(), |a, _| Self::Straight.next_plainly(&a, b))
            }
            Self::Training => {
                let step = |((a, b), goal): ((&f32, &f32), &f32)| a - 2.0 * (a * b - goal) * b;
                pairs.zip(b.iter().rev()).map(|own| step(own).clamp(-9.0, 9.0)).collect()
            }
        }
    }
}

/// A program for each of the rules.
type Programs = [Program; RULES.len()];

fn programs(engine: &Engine, options: ProgramOptions) -> Programs {
    RULES.map(|rule| engine.compile_with(&rule.graph(), options.clone()).expect("a valid graph"))
}

fn kernel() -> Kernel {
    let pattern = Pattern::new(|[a, b]| a.maximum(b) * b).expect("a valid pattern");
    let kernel = Kernel::cpu("scaled_max", pattern, |call| {
        let pairs = call.input::<f32>(0).iter().zip(call.input::<f32>(1));
        for (y, (&a, &b)) in call.output::<f32>(0).iter_mut().zip(pairs) {
            *y = if a.is_nan() { a } else { a.max(b) * b };
        }
    });
    kernel.gate(Gate::dtype(DType::F32)).pinned()
}

/// One request, made in one of three ways.
fn request(programs: &Programs, random: &mut fastrand::Rng) -> Result<(), Error> {
    let (rule, program) = random.choice(RULES.iter().zip(programs)).expect("there are rules");
    let (length, way) = (random.usize(1..=MAX_LENGTH) >> random.u32(..8) | 1, random.u8(..3));
    let [mut a, b] = [(); 2].map(|()| Vec::from_iter((0..length).map(|_| random.i8(-4..5).into())));
    let inputs = [("a", Tensor::from(a.clone())), ("b", Tensor::from(b.clone()))];
    let (steps, got) = match way {
        0 => {
            let mut next = vec![0.0_f32; length];
            program.run_into(inputs, [("a", &mut next[..])])?;
            (1, next.into())
        }
        1 => {
            drop(program.submit(inputs.clone()));
            let outputs = pollster::block_on(program.submit(inputs))?;
            (1, outputs.next_state().next().expect("one state").1.clone())
        }
        _ => {
            let mut session = program.session(inputs)?;
            session.step(7)?;
            (7, session.state("a")?.to_host()?)
        }
    };
    (0..steps).for_each(|_| a = rule.next_plainly(&a, &b));
    assert!(
        got.as_slice::<f32>()? == a,
        "a wrong {rule:?} result at length {length}, in way {way}"
    );
    Ok(())
}

fn engine(placement: Placement) -> Option<Engine> {
    let feed = Feed::writer(FullDisk(Instant::now())).interval(Duration::from_millis(50));
    let builder = Engine::builder().placement(placement).telemetry(feed);
    let tuning = Tuning::new(TuningMode::Background).samples(1, 1).patience(1);
    builder.tuning(tuning).build().inspect_err(|error| eprintln!("left out: {error}")).ok()
}

/// Loads `cpu` and a new GPU, and loses the GPU halfway.
fn era(engine: &Engine, cpu: &Programs, seed: u64) {
    let gpu = self::engine(Placement::Wgpu);
    let untuned = ProgramOptions::new().tuning(TuningMode::Off);
    let on_gpu = gpu.as_ref().map(|gpu| programs(gpu, untuned));
    let (start, is_lost) = (Instant::now(), AtomicBool::new(false));
    let work = |worker: u64| {
        let mut random = fastrand::Rng::with_seed(seed * WORKERS + worker);
        let on_gpu = on_gpu.as_ref().filter(|_| worker % 2 == 1);
        while start.elapsed() < ERA {
            let count = match request(on_gpu.unwrap_or(cpu), &mut random) {
                Ok(()) => &RIGHT,
                Err(Error::Device(DeviceError::OutOfMemory { .. })) => &OUT_OF_MEMORY,
                Err(Error::Device(_) | Error::NoDevice(_))
                    if on_gpu.is_some() && is_lost.load(Relaxed) =>
                {
                    std::thread::sleep(Duration::from_millis(5));
                    &ON_LOST_DEVICE
                }
                Err(error) => panic!("an unexpected error: {error}"),
            };
            count.fetch_add(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..WORKERS).for_each(|worker| _ = scope.spawn(move || work(worker)));
        let pause = || std::thread::sleep(ERA / 30);
        while start.elapsed() < ERA {
            let adopted = engine.adopt(kernel()).expect("a right kernel");
            pause();
            IS_MEMORY_SHORT.store(true, Relaxed);
            engine.device(DeviceKind::Cpu).expect("a CPU").trim();
            pause();
            engine.revoke(adopted);
            IS_MEMORY_SHORT.store(false, Relaxed);
            // The disk is full half of the time.
            _ = engine.flush_telemetry();
            pause();
            if let Some(gpu) = gpu.as_ref().filter(|_| start.elapsed() > ERA * 2 / 3) {
                is_lost.store(true, Relaxed);
                let gpu = gpu.gpu().expect("it is open");
                // wgpu panics instead if a transfer is under way; the next turn tries again.
                _ = catch_unwind(AssertUnwindSafe(|| gpu.device().destroy()));
            }
        }
    });
}

fn main() {
    let seconds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(30);
    std::thread::spawn(|| {
        let mut before = u64::MAX;
        while std::mem::replace(&mut before, RIGHT.load(Relaxed)) != before {
            std::thread::sleep(HANG);
        }
        eprintln!("nothing has been answered for {HANG:?}");
        std::process::exit(1);
    });
    let engine = engine(Placement::Cpu).expect("a CPU");
    let on_cpu = programs(&engine, ProgramOptions::new());
    let (start, mut heap) = (Instant::now(), Vec::new());
    while heap.len() < 3 || start.elapsed().as_secs() < seconds {
        era(&engine, &on_cpu, heap.len() as u64);
        on_cpu.iter().for_each(Program::wait_for_tuning);
        engine.device(DeviceKind::Cpu).expect("a CPU").trim();
        heap.push(HEAP_BYTES.load(Relaxed));
    }
    let third = heap.len() / 3;
    let [early, late] = [&heap[..third], &heap[2 * third..]].map(|part| part.iter().max().copied());
    let [early, late] = [early, late].map(Option::unwrap_or_default);
    println!("{RIGHT:?} right, {OUT_OF_MEMORY:?} out of memory, {ON_LOST_DEVICE:?} on a lost GPU");
    println!("heap over {} eras: {early} bytes early, {late} late", heap.len());
    assert!(late <= early + SLACK_BYTES, "the heap grew");
}
