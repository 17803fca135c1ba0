//! Fine-tunes an imported sentence encoder to tell praise from complaint, and saves the classifier.

mod adam;
mod hub;
mod sentences;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use pleach::{DType, Graph, Tensor, shape};

const STEPS: usize = 30;

/// Praise and complaint take turns.
const TAUGHT: [&str; 12] = [
    "The soup was delicious.",
    "The soup was cold and tasteless.",
    "A wonderful film, from start to finish.",
    "A dull film that never ends.",
    "The staff were kind and helpful.",
    "The staff were rude to us.",
    "It works perfectly.",
    "It broke after a day.",
    "I love this book.",
    "I hate this book.",
    "Our room was clean and bright.",
    "Our room was dirty and dark.",
];
const UNSEEN: [&str; 4] = [
    "What a lovely concert.",
    "The concert was terrible.",
    "This phone is excellent.",
    "This phone is useless.",
];

/// Prints the loss as it falls, and then the verdicts on sentences that it was not taught.
#[derive(Parser)]
struct Arguments {
    /// Where to save the classifier, which `pleach run` and `Graph::load` read
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    options: hub::Options,
}

fn main() -> ExitCode {
    hub::exit_with(finetune(Arguments::parse()))
}

fn finetune(Arguments { save, options }: Arguments) -> hub::Result<()> {
    let classifier = pleach::onnx::import(options.file(sentences::REPOSITORY, "onnx/model.onnx")?)?;
    add_head(&classifier).ok_or("the model is not a sentence encoder")?;
    let engine = options.engine()?;

    let g = classifier.clone();
    let praise = g.remove_output("praise").ok_or("the classifier has no output")?;
    let signs = g.constant(Tensor::from_fn(&[TAUGHT.len()], |i| [1.0_f32, -1.0][i % 2]));
    let loss = -(praise.slice(0, 0, TAUGHT.len()) * signs).sigmoid().log().mean_all();
    g.output("loss", loss);
    let weights = adam::minimise(&g, loss, 1e-4);
    let names: Vec<String> = weights.iter().map(|(name, _)| name.clone()).collect();
    let mut session = engine.compile(&g)?.session(weights)?;
    let batch = sentences::inputs(&options, TAUGHT.into())?;
    for step in 1..=STEPS {
        println!("step {step}: loss {:.4}", session.run(batch.clone())?["loss"].get(0).to_f64());
    }

    for name in &names {
        classifier.set_constant(name, session.state(name)?.to_host()?);
    }
    let outputs = engine.compile(&classifier)?.run(sentences::inputs(&options, UNSEEN.into())?)?;
    for (i, (&praise, sentence)) in
        outputs["praise"].as_slice::<f32>()?.iter().zip(UNSEEN).enumerate()
    {
        println!("{praise:6.2}  {sentence}");
        if (praise > 0.0) != (i % 2 == 0) {
            return Err("that verdict is wrong".into());
        }
    }
    Ok(save.map_or(Ok(()), |path| classifier.save(path))?)
}

/// Replaces the encoder's output with the log-odds of `praise`, from the mean of its tokens.
fn add_head(graph: &Graph) -> Option<()> {
    let tokens = graph.remove_output("last_hidden_state")?;
    let is_word = graph.find_input("attention_mask")?.cast(DType::F32).unsqueeze(-1);
    let pooled = (tokens * is_word).sum_axes(&[1]) / is_word.sum_axes(&[1]);
    let width = tokens.dim(-1).known()? as usize;
    let head = graph.named_constant("head", Tensor::zeros(DType::F32, &[width]));
    graph.output("praise", pooled.matmul(head).reshape(shape![-1]));
    Some(())
}
