//! The sentence encoder that the examples `embed` and `finetune` share.

use pleach::Tensor;
use tokenizers::{Encoding, PaddingParams};

use crate::hub;

pub const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

/// The encoder's inputs for `sentences`, each padded to the longest.
pub fn inputs(
    options: &hub::Options,
    sentences: Vec<&str>,
) -> hub::Result<[(&'static str, Tensor); 3]> {
    let mut tokenizer = options.tokenizer(REPOSITORY)?;
    let batch =
        tokenizer.with_padding(Some(PaddingParams::default())).encode_batch(sentences, true)?;
    let stacked = |row: fn(&Encoding) -> &[u32]| {
        let elements = batch.iter().flat_map(row).map(|&element| i64::from(element));
        Tensor::new(&[batch.len(), batch[0].len()], elements.collect())
    };
    Ok([
        ("input_ids", stacked(Encoding::get_ids)?),
        ("attention_mask", stacked(Encoding::get_attention_mask)?),
        ("token_type_ids", stacked(Encoding::get_type_ids)?),
    ])
}
