//! Adopts a CPU kernel into a program that is already running.
//!
//! The kernel knows something that the generator cannot: this layer's weights are nearly all zero,
//! and its inputs are finite, so the zeros can be skipped.

use pleach::{CpuCall, DType, Engine, Graph, Kernel, Pattern, Placement, Tensor, shape};

const WIDTH: usize = 2048;
const BATCH: usize = 4;

/// Lists the weights that are not zero, as triples of a row, a column and the bits of the value.
fn nonzeros(weights: &Tensor) -> Tensor {
    let (columns, weights) =
        (weights.shape()[1], weights.as_slice::<f32>().expect("the gate says f32"));
    let kept = weights.iter().enumerate().filter(|(_, weight)| **weight != 0.0);
    let triples = kept.flat_map(|(i, w)| [(i / columns) as u32, (i % columns) as u32, w.to_bits()]);
    triples.collect::<Vec<_>>().into()
}

fn sparse_matmul(call: &CpuCall<'_>) {
    let (triples, _) = call.input::<u32>(1).as_chunks::<3>();
    let inputs = call.input::<f32>(0).chunks(call.size("k"));
    let outputs = call.output::<f32>(0).chunks_mut(call.size("n"));
    call.parallel(outputs.zip(inputs), |(y, x)| {
        y.fill(0.0);
        for &[row, column, bits] in triples {
            y[column as usize] += x[row as usize] * f32::from_bits(bits);
        }
    });
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pruned = |i: usize| if i.is_multiple_of(1021) { (i as f32).cos() } else { 0.0 };
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape![BATCH, WIDTH]);
    g.output("y", x.matmul(g.constant(Tensor::from_fn(&[WIDTH, WIDTH], pruned))).relu());

    let engine = Engine::builder().placement(Placement::Cpu).build()?;
    let program = engine.compile(&g)?;
    let input = Tensor::from_fn(&[BATCH, WIDTH], |i| (i as f32).sin());
    let before = program.run([("x", &input)])?;

    let matmul = Pattern::shaped([shape!["m", "k"], shape!["k", "n"]], |[x, w]| [x.matmul(w)])?;
    let kernel = Kernel::cpu("sparse_matmul", matmul, sparse_matmul)
        .prepare(1, nonzeros)
        // Without this promise the kernel is refused: infinity times zero is NaN, not nothing.
        .domain(0, -1e6..=1e6);
    engine.adopt(kernel)?;

    // The same program now checks the kernel with its own weights, times it, and switches over.
    let after = program.run([("x", &input)])?;
    let explanation = program.explain()?;
    println!("{explanation}");
    let winner = explanation.regions[0].winner().ok_or("nothing was timed")?;
    assert_eq!(winner.adopted, ["sparse_matmul"]);
    for (a, b) in before["y"].as_slice::<f32>()?.iter().zip(after["y"].as_slice::<f32>()?) {
        assert!((a - b).abs() < 1e-5, "{a} became {b}");
    }
    Ok(())
}
