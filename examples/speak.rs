//! Speech from phonemes: a published ONNX model, whose result has a length that depends on its data.

#[allow(dead_code, reason = "it needs no tokenizer")]
mod hub;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use hound::{SampleFormat, WavSpec, WavWriter};
use pleach::Tensor;
use serde::Deserialize;

const REPOSITORY: &str = "rhasspy/piper-voices";
const VOICE: &str = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx";

/// Speaks sentences with a Piper voice, into a WAV file.
#[derive(Parser)]
struct Arguments {
    /// Sentences in the phonetic alphabet, as `espeak-ng -q --ipa TEXT` prints them
    #[arg(required = true)]
    sentences: Vec<String>,
    /// The file to make, which must not exist
    #[arg(long, value_name = "FILE", default_value = "speech.wav")]
    output: PathBuf,
    #[command(flatten)]
    options: hub::Options,
}

/// What comes with a voice.
#[derive(Deserialize)]
struct Settings {
    audio: Audio,
    inference: Scales,
    phoneme_id_map: HashMap<char, Vec<i64>>,
}

#[derive(Deserialize)]
struct Audio {
    sample_rate: u32,
}

#[derive(Deserialize)]
struct Scales {
    noise_scale: f32,
    length_scale: f32,
    noise_w: f32,
}

impl Settings {
    /// The voice's numbers for `sentence`: marks at its ends, and a blank between any two.
    fn encode(&self, sentence: &str) -> hub::Result<Vec<i64>> {
        let words = sentence.split_whitespace().collect::<Vec<_>>().join(" ");
        let phonemes = ['^'].into_iter().chain(words.chars()).flat_map(|own| [own, '_']);
        let mut ids = Vec::new();
        for phoneme in phonemes.chain(['$']) {
            let own = self.phoneme_id_map.get(&phoneme);
            ids.extend(own.ok_or(format!("the voice has no phoneme {phoneme:?}"))?);
        }
        Ok(ids)
    }
}

fn main() -> ExitCode {
    hub::exit_with(speak(Arguments::parse()))
}

fn speak(Arguments { sentences, output, options }: Arguments) -> hub::Result<()> {
    let settings = std::fs::read(options.file(REPOSITORY, &format!("{VOICE}.json"))?)?;
    let settings: Settings = serde_json::from_slice(&settings)?;
    let graph = pleach::onnx::import(options.file(REPOSITORY, VOICE)?)?;
    let program = options.engine()?.compile(&graph)?;

    let Scales { noise_scale, length_scale, noise_w } = settings.inference;
    let mut samples = Vec::new();
    for sentence in &sentences {
        let ids = settings.encode(sentence)?;
        let outputs = program.run([
            ("input_lengths", Tensor::from(vec![ids.len() as i64])),
            ("input", Tensor::new(&[1, ids.len()], ids)?),
            ("scales", Tensor::from(vec![noise_scale, length_scale, noise_w])),
        ])?;
        samples.extend_from_slice(outputs["output"].as_slice::<f32>()?);
    }

    let (sample_rate, sample_format) = (settings.audio.sample_rate, SampleFormat::Int);
    let format = WavSpec { channels: 1, sample_rate, bits_per_sample: 16, sample_format };
    let file = std::fs::File::create_new(&output).map_err(|why| format!("{output:?}: {why}"))?;
    let mut wav = WavWriter::new(std::io::BufWriter::new(file), format)?;
    for sample in &samples {
        wav.write_sample((sample * f32::from(i16::MAX)) as i16)?;
    }
    wav.finalize()?;
    println!(
        "{:.1} s of speech in {}",
        samples.len() as f64 / f64::from(sample_rate),
        output.display()
    );
    Ok(())
}
