//! Reading a Llama from a GGUF file, whose weights stay packed.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use gguf_rs_lib::reader::open_gguf_file;
use memmap2::{Mmap, MmapOptions};
use pleach::{BlockFormat, DType, Storage, Tensor};

use crate::llama::{Config, Model, Result, Weight};

/// The parts of tensors' names, in GGUF and in `transformers`.
const NAMES: &[(&str, &str)] = &[
    ("token_embd", "model.embed_tokens"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

/// The file must stay as it is while the model lives.
pub fn load(path: &Path) -> Result<Model> {
    let reader = open_gguf_file(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let (file, mut weights) = (File::open(path)?, BTreeMap::new());
    for info in reader.tensor_infos() {
        let mut shape: Vec<usize> = info.shape().dims().iter().rev().map(|&n| n as usize).collect();
        let kind = info.tensor_type().name().to_lowercase();
        let format = BlockFormat::from_name(&kind);
        let dtype = match format.zip(shape.last_mut()) {
            Some((format, row)) => {
                *row = *row / format.elements() * format.bytes();
                DType::U8
            }
            None => DType::from_name(&kind).ok_or(format!("{} is {kind}", info.name()))?,
        };
        let start = reader.tensor_data_offset() + info.data_offset();
        let mapped = Mapped::new(&file, start, shape.iter().product::<usize>() * dtype.size())?;
        let tensor = Tensor::from_storage(dtype, &shape, Arc::new(mapped))?;
        let renamed = |part| NAMES.iter().find(|pair| pair.0 == part).map_or(part, |pair| pair.1);
        let name: Vec<&str> = info.name().split('.').map(renamed).collect();
        weights.insert(name.join("."), Weight { tensor, format });
    }

    let missing = |key| format!("{} has no {key}: is it a Llama?", path.display());
    let whole = |key| reader.metadata().get_u64(key).ok_or_else(|| missing(key));
    let real = |key| reader.metadata().get_f64(key).ok_or_else(|| missing(key));
    let config = Config {
        hidden_size: whole("llama.embedding_length")?.try_into()?,
        num_hidden_layers: whole("llama.block_count")?.try_into()?,
        num_attention_heads: whole("llama.attention.head_count")?.try_into()?,
        num_key_value_heads: whole("llama.attention.head_count_kv")?.try_into()?,
        rms_norm_eps: real("llama.attention.layer_norm_rms_epsilon")?,
        rope_theta: real("llama.rope.freq_base")?,
        eos_token_id: whole("tokenizer.ggml.eos_token_id")?.try_into()?,
        rope_interleaved: true,
    };
    Ok(Model { config, weights })
}

/// A part of a file, whose pages are given back once Pleach has put the weights in its own order.
struct Mapped(Mmap);

#[allow(unsafe_code)]
impl Mapped {
    fn new(file: &File, start: u64, length: usize) -> Result<Self> {
        if start + length as u64 > file.metadata()?.len() {
            return Err("the GGUF file is cut off".into());
        }
        // SAFETY: The range is inside the file, which the caller of `load` leaves as it is.
        Ok(Self(unsafe { MmapOptions::new().offset(start).len(length).map(file) }?))
    }
}

#[allow(unsafe_code)]
impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self) {
        // SAFETY: The mapping is shared and read-only, so dropped pages come back the same.
        _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
