//! A sentence encoder for a web page. `page.js` calls it, and `serve.py` builds and serves the two.

#![cfg(target_family = "wasm")]

use std::io;

use pleach::onnx::Importer;
use pleach::{CacheStorage, DType, Engine, Graph, Placement, Program, Tensor, unblock};
use wasm_bindgen::prelude::*;

/// An imported model that gives a vector for each sentence.
#[wasm_bindgen]
pub struct Encoder {
    engine: Engine,
    program: Program,
}

#[wasm_bindgen]
impl Encoder {
    /// Compiles the ONNX file `model` for `device`: `auto`, `cpu` or `wgpu`.
    pub async fn open(model: Vec<u8>, device: &str) -> Result<Self, JsError> {
        console_error_panic_hook::set_once();
        let placement = match device {
            "auto" => Placement::Auto,
            "cpu" => Placement::Cpu,
            "wgpu" => Placement::Wgpu,
            _ => return Err(JsError::new(&format!("{device:?} is not auto, cpu or wgpu"))),
        };
        unblock(move || {
            let graph = Importer::new().import_bytes(model)?;
            add_pooling(&graph).ok_or(JsError::new("the model is not a sentence encoder"))?;
            let engine =
                Engine::builder().placement(placement).cache_storage(LocalStorage).build()?;
            Ok(Self { program: engine.compile(&graph)?, engine })
        })
        .await
    }

    /// The vectors of so many `sentences`, whose `tokens` are padded with 0 to one length.
    pub async fn embed(&self, tokens: Vec<i64>, sentences: usize) -> Result<Vec<f32>, JsError> {
        let shape = [sentences, tokens.len() / sentences.max(1)];
        let inputs = [
            ("attention_mask", tokens.iter().map(|&token| i64::from(token != 0)).collect()),
            ("token_type_ids", vec![0; tokens.len()]),
            ("input_ids", tokens),
        ];
        let inputs = inputs.into_iter().map(|(name, own)| Ok((name, Tensor::new(&shape, own)?)));
        let outputs = self.program.submit(inputs.collect::<Result<Vec<_>, JsError>>()?).await?;
        Ok(outputs["vectors"].as_slice::<f32>()?.to_vec())
    }

    /// Tunes now what would be tuned bit by bit, for the sizes that have run.
    pub async fn tune(&self) {
        let program = self.program.clone();
        unblock(move || program.wait_for_tuning()).await;
    }

    /// The names of the devices that are open.
    pub fn devices(&self) -> Vec<String> {
        self.engine.devices().iter().map(|device| device.name().to_owned()).collect()
    }
}

/// Replaces the encoder's output, one vector for each token, with their mean in each sentence.
fn add_pooling(graph: &Graph) -> Option<()> {
    let tokens = graph.remove_output("last_hidden_state")?;
    let is_word = graph.find_input("attention_mask")?.cast(DType::F32).unsqueeze(-1);
    graph.output("vectors", ((tokens * is_word).sum(1) / is_word.sum(1)).squeeze(1));
    Some(())
}

/// Keeps tuning results for the next visit. The browser bounds its size.
struct LocalStorage;

impl LocalStorage {
    fn with<T>(work: impl FnOnce(web_sys::Storage) -> Result<T, JsValue>) -> io::Result<T> {
        let storage = web_sys::window().and_then(|window| window.local_storage().ok()?);
        work(storage.ok_or(io::ErrorKind::Unsupported)?)
            .map_err(|error| io::Error::other(format!("{error:?}")))
    }
}

impl CacheStorage for LocalStorage {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(Self::with(|storage| storage.get_item(name))?.map(String::into_bytes))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        Self::with(|storage| storage.set_item(name, &String::from_utf8_lossy(bytes)))
    }
}
