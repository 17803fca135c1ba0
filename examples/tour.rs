//! Builds a graph, shows its Branches with the measured arms, runs it and reads the feed.

use pleach::{DType, Engine, Feed, Graph, Tensor, shape};

const WIDTH: usize = 256;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let wave = |shape: &[usize], size: f32| Tensor::from_fn(shape, |i| (i as f32).sin() * size);

    // A dense layer with a residual, and then a softmax.
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["batch", WIDTH]);
    let (weights, bias) = (g.constant(wave(&[WIDTH, WIDTH], 0.1)), g.constant(wave(&[WIDTH], 1.0)));
    let hidden = (x.matmul(weights) + bias).gelu() + x;
    g.output("probabilities", hidden.softmax(-1));

    let (feed, records) = Feed::channel(64);
    let engine = Engine::builder().telemetry(feed).build()?;
    let program = engine.compile(&g)?;

    // The first run tunes. Sizes from 65 to 128 share its plan.
    for batch in [128, 100, 77] {
        let outputs = program.run([("x", wave(&[batch, WIDTH], 1.0))])?;
        let rows = outputs["probabilities"].as_slice::<f32>()?.chunks(WIDTH);
        let worst = rows.map(|row| (row.iter().sum::<f32>() - 1.0).abs()).max_by(f32::total_cmp);
        let worst = worst.ok_or("there are no rows")?;
        assert!(worst < 1e-5, "a row's probabilities are {worst} from adding up to 1");
        println!("batch {batch}: {:?}", outputs["probabilities"]);
    }

    program.wait_for_tuning();
    println!("\nThe Branches, with * at each winner:\n\n{}", program.explain()?);

    println!("\nThe feed:\n");
    engine.flush_telemetry()?;
    for record in records.try_iter() {
        let (kernel, key) = (record.implementation.kernel_source, record.structure_key);
        println!("{:?} x{}: {kernel} for {}", record.kind, record.count, key.unwrap_or_default());
    }
    Ok(())
}
