//! How alike sentences are: an imported ONNX model, extended with the builder.

mod hub;
mod sentences;

use std::process::ExitCode;

use clap::Parser;
use pleach::{DType, Graph};

/// Prints the cosine similarity of each pair of sentences.
#[derive(Parser)]
struct Arguments {
    /// Two or more sentences
    #[arg(required = true, num_args = 2..)]
    sentences: Vec<String>,
    #[command(flatten)]
    options: hub::Options,
}

fn main() -> ExitCode {
    hub::exit_with(embed(Arguments::parse()))
}

fn embed(Arguments { sentences, options }: Arguments) -> hub::Result<()> {
    let graph = pleach::onnx::import(options.file(sentences::REPOSITORY, "onnx/model.onnx")?)?;
    add_similarities(&graph).ok_or("the model is not a sentence encoder")?;
    let program = options.engine()?.compile(&graph)?;

    let inputs = sentences::inputs(&options, sentences.iter().map(String::as_str).collect())?;
    let outputs = program.run(inputs)?;

    let similarities = outputs["similarities"].as_slice::<f32>()?;
    for (i, row) in similarities.chunks(sentences.len()).enumerate() {
        for (similarity, other) in row.iter().zip(&sentences).skip(i + 1) {
            println!("{similarity:9.6}  {:?} and {other:?}", sentences[i]);
        }
    }
    Ok(())
}

/// Replaces the encoder's output, one vector for each token, with the sentences' similarities.
fn add_similarities(graph: &Graph) -> Option<()> {
    let tokens = graph.remove_output("last_hidden_state")?;
    let is_word = graph.find_input("attention_mask")?.cast(DType::F32).unsqueeze(-1);
    let pooled = (tokens * is_word).sum(1).squeeze(1);
    let directions = pooled / (pooled * pooled).sum(1).sqrt();
    graph.output("similarities", directions.matmul(directions.transpose(0, 1)));
    Some(())
}
