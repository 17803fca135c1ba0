//! Random graphs, held to the judge.

use pleach::{TuningMode, unblock};
use pleach_random::{lacks_f64, try_graph};
use wasm_bindgen::prelude::*;

/// Runs `count` graphs from the number `first` on. Gives how many ran: WebGPU has no `f64`.
#[wasm_bindgen]
pub async fn random_graphs(on_gpu: bool, first: u32, count: u32) -> Result<u32, JsError> {
    unblock(move || {
        let engine = crate::builder(on_gpu).tuning(TuningMode::Off).build()?;
        let mut ran = 0;
        for number in first..first + count {
            match try_graph(&engine, number.into()) {
                Ok(_) => ran += 1,
                Err(fault) if on_gpu && lacks_f64(&fault) => {}
                Err(fault) => return Err(JsError::new(&format!("graph {number}: {fault}"))),
            }
        }
        Ok(ran)
    })
    .await
}
