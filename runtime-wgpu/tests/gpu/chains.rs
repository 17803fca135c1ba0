//! Tiny kernels joined into one launch.

use pleach_graph::{DType, Sizes, Tensor, shape};
use pleach_harness::Subject;
use pleach_kernel::{Buffer, Launch, Runtime};

use crate::harness::{Both, launch};

const WIDTH: usize = 24;

/// Three rounds of a product, a norm and a comparison. They start from buffer 0 and end in `last`.
fn rounds(runtime: &dyn Runtime, last: usize) -> Vec<Launch> {
    let row = || shape![1, WIDTH];
    let product = launch(runtime, &[0, 1], 2, |g| {
        g.input("x", DType::F32, row()).matmul(g.input("w", DType::F32, shape![WIDTH, WIDTH]))
    });
    let norm = launch(runtime, &[2], 3, |g| g.input("x", DType::F32, row()).layer_norm(1, 1e-5));
    let signs = launch(runtime, &[3], 2, |g| g.input("x", DType::F32, row()).less(0.0));
    let blend = launch(runtime, &[2, 3], 0, |g| {
        g.input("c", DType::Bool, row()).cast(DType::F32) + g.input("x", DType::F32, row())
    });
    let mut launches: Vec<_> = [product, norm, signs, blend].into_iter().cycle().take(12).collect();
    launches[11].outputs = vec![last];
    launches
}

fn buffers(runtime: &dyn Runtime) -> Vec<Buffer> {
    let wave = |shape: &[usize]| Tensor::from_fn(shape, |at| (at as f32 * at as f32).sin());
    [&[WIDTH][..], &[WIDTH, WIDTH], &[WIDTH], &[WIDTH]]
        .map(|shape| runtime.upload(&wave(shape)).unwrap())
        .into()
}

/// Runs `launches` as one sequence, and gives the dispatches that it took.
fn run(runtime: &dyn Runtime, launches: &[Launch], buffers: &[Buffer]) -> usize {
    let mut sequence = runtime.sequence(launches).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    sequence.run(buffers).unwrap();
    sequence.launches()
}

#[test]
fn a_chain_computes_what_its_links_do_apart() {
    for runtime in Both::runtimes() {
        let runtime = &*runtime;
        let result =
            |buffers: &[Buffer]| runtime.download(&buffers[0], DType::F32, &[WIDTH]).unwrap();
        let (launches, apart) = (rounds(runtime, 0), buffers(runtime));
        assert_eq!(launches.chunks(1).map(|one| run(runtime, one, &apart)).sum::<usize>(), 12);

        let joined = buffers(runtime);
        assert_eq!(run(runtime, &launches, &joined), 1);
        // With one buffer under two positions, it cannot be a chain.
        let mut aliased = buffers(runtime);
        aliased.push(aliased[0].clone());
        assert_eq!(run(runtime, &rounds(runtime, 4), &aliased), 12);

        assert_eq!(result(&aliased), result(&apart));
        for (got, expected) in result(&joined).scalars().zip(result(&apart).scalars()) {
            assert!((got.to_f64() - expected.to_f64()).abs() < 1e-4, "{got} is not {expected}");
        }
    }
}
