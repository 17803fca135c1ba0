//! Brief kernels joined into one launch, side by side and as prologues.

use pleach_graph::{DType, Graph, Sizes, Tensor, Value, shape};
use pleach_harness::Subject;
use pleach_kernel::{Buffer, Launch, Runtime};

use crate::harness::{Both, launch_at};

const WIDTH: usize = 48;
const MOST_ROWS: usize = 14;

/// The buffers that hold rows. The matrix comes after them.
const BUFFERS: usize = 8;

fn sizes(rows: usize) -> Sizes {
    [("rows", rows as i64)].into_iter().collect()
}

/// A norm, a product, a product times other rows, and rows plus other rows reversed.
fn kernels(runtime: &dyn Runtime) -> [Launch; 4] {
    fn rows<'g>(g: &'g Graph, name: &str) -> Value<'g> {
        g.input(name, DType::F32, shape!["rows", WIDTH])
    }
    fn product(g: &Graph) -> Value<'_> {
        rows(g, "x").matmul(g.input("w", DType::F32, [WIDTH, WIDTH]).transpose(0, 1)).tanh()
    }
    let sizes = &sizes(1);
    [
        launch_at(runtime, sizes, &[0], 0, |g| rows(g, "x").rms_norm(1, 1e-5)),
        launch_at(runtime, sizes, &[0, BUFFERS], 0, product),
        launch_at(runtime, sizes, &[0, BUFFERS, 0], 0, |g| product(g) * rows(g, "y")),
        launch_at(runtime, sizes, &[0, 0], 0, |g| rows(g, "x") + rows(g, "y").flip(1)),
    ]
}

/// `kernel` from the buffers `x` and perhaps `y`, to `output`.
fn wired(kernel: &Launch, [x, y, output]: [usize; 3]) -> Launch {
    let mut rows = [x, y].into_iter();
    let input = |&own: &usize| if own == BUFFERS { own } else { rows.next().unwrap() };
    Launch {
        inputs: kernel.inputs.iter().map(input).collect(),
        outputs: vec![output],
        ..kernel.clone()
    }
}

/// Holds one sequence of `launches` to the same launches apart, at each number of `rows` in turn.
/// Gives its dispatches at each.
fn check(runtime: &dyn Runtime, launches: &[Launch], rows: &[usize]) -> Vec<usize> {
    check_aliased(runtime, launches, rows, [0, 0])
}

/// The same, with the buffer at `original` under the position `alias` too.
fn check_aliased(
    runtime: &dyn Runtime,
    launches: &[Launch],
    rows: &[usize],
    [original, alias]: [usize; 2],
) -> Vec<usize> {
    let buffers = || {
        let wave =
            |seed| Tensor::from_fn(&[WIDTH, WIDTH], |at| ((at * at + seed) as f32).sin() / 4.0);
        let mut buffers = Vec::<Buffer>::from_iter(
            (0..=BUFFERS).map(|seed| runtime.upload(&wave(seed)).unwrap()),
        );
        buffers[alias] = buffers[original].clone();
        buffers
    };
    let mut whole = runtime.sequence(launches).unwrap();
    let check = |&rows: &usize| {
        let (joined, apart) = (buffers(), buffers());
        whole.resize(&sizes(rows)).unwrap();
        whole.run(&joined).unwrap();
        for launch in launches.chunks(1) {
            let mut one = runtime.sequence(launch).unwrap();
            one.resize(&sizes(rows)).unwrap();
            one.run(&apart).unwrap();
        }
        for (position, pair) in joined.iter().zip(&apart).enumerate() {
            let read = |buffer| runtime.download(buffer, DType::F32, &[MOST_ROWS, WIDTH]).unwrap();
            for (got, expected) in read(pair.0).scalars().zip(read(pair.1).scalars()) {
                let is_near = (got.to_f64() - expected.to_f64()).abs() < 1e-4;
                assert!(is_near, "{got} is not {expected} in buffer {position}, with {rows} rows");
            }
        }
        whole.launches()
    };
    rows.iter().map(check).collect()
}

#[test]
fn a_norm_and_the_products_that_read_it_are_one_launch_at_any_size() {
    for runtime in Both::runtimes() {
        let [norm, product, gated, _] = &kernels(&*runtime);
        let launches =
            [(norm, [0, 0, 1]), (product, [1, 0, 2]), (gated, [1, 2, 3]), (product, [1, 0, 4])];
        let launches = launches.map(|(kernel, buffers)| wired(kernel, buffers));
        assert_eq!(check(&*runtime, &launches, &[1, 0, 3, MOST_ROWS, 2]), [1, 0, 1, 1, 1]);
    }
}

#[test]
fn launches_that_share_buffers_in_any_way_keep_their_results() {
    let mut random = fastrand::Rng::with_seed(3);
    for runtime in Both::runtimes() {
        let kernels = kernels(&*runtime);
        let mut launch = || {
            let (x, y) = (random.usize(..BUFFERS), random.usize(..BUFFERS));
            let others = Vec::from_iter((0..BUFFERS).filter(|own| ![x, y].contains(own)));
            wired(random.choice(&kernels).unwrap(), [x, y, random.choice(others).unwrap()])
        };
        let launches = Vec::from_iter((0..60).map(|_| launch()));
        let dispatches = check(&*runtime, &launches, &[2])[0];
        assert!(dispatches <= 50, "{dispatches} dispatches");
    }
}

#[test]
fn a_prologue_runs_where_what_reads_it_is_empty() {
    for runtime in Both::runtimes() {
        let (runtime, sizes) = (&*runtime, &sizes(1));
        let norm = launch_at(runtime, sizes, &[0], 0, |g| {
            g.input("x", DType::F32, [1, WIDTH]).rms_norm(1, 1e-5) + 1.0
        });
        let shift = launch_at(runtime, sizes, &[0, 0], 0, |g| {
            g.input("x", DType::F32, shape!["rows", WIDTH]) + g.input("y", DType::F32, [1, WIDTH])
        });
        let launches = [wired(&norm, [0, 0, 1]), wired(&norm, [1, 1, 2]), wired(&shift, [3, 2, 4])];
        assert_eq!(check(runtime, &launches, &[1, 0]), [1, 1]);
    }
}

/// On a software adapter with WebGPU's limits, these products together need too much workgroup memory.
#[test]
fn launches_that_cannot_be_joined_keep_their_order() {
    for runtime in Both::runtimes() {
        let product = launch_at(&*runtime, &sizes(MOST_ROWS), &[0, BUFFERS], 0, |g| {
            let rows = g.input("x", DType::F32, shape!["rows", WIDTH]);
            rows.matmul(g.input("w", DType::F32, [WIDTH, WIDTH])).tanh()
        });
        let launches = [[0, 0, 1], [1, 0, 2], [5, 0, 3], [6, 0, 4]].map(|own| wired(&product, own));
        check_aliased(&*runtime, &launches, &[MOST_ROWS], [1, 3]);
    }
}
