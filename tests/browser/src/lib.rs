//! The tests that run in a browser. `tests/checks/browser.py` calls each exported function in a new
//! page, and times how long the page is kept waiting meanwhile.

#![cfg(target_family = "wasm")]

mod adoption;
mod random;
mod runs;
mod tuning;

use pleach::{DType, DeviceKind, Engine, EngineBuilder, Graph, Placement, Tensor};
use wasm_bindgen::prelude::*;

type Outcome = Result<(), JsError>;

#[wasm_bindgen(start)]
fn show_panics() {
    console_error_panic_hook::set_once();
}

fn builder(on_gpu: bool) -> EngineBuilder {
    Engine::builder().strict(true).placement(if on_gpu { Placement::Wgpu } else { Placement::Cpu })
}

/// The device, its driver, and what was found of them.
#[wasm_bindgen]
pub async fn describe(on_gpu: bool) -> Result<String, JsError> {
    let kind = if on_gpu { DeviceKind::Wgpu } else { DeviceKind::Cpu };
    let device = builder(on_gpu).build_async().await?.device(kind)?;
    let info = device.info();
    Ok(format!("{}, {}: {}", info.name, info.driver, info.configuration))
}

/// The softmax of each row of `x xᵀ`.
fn layer() -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::F32, [64, 32]);
    g.output("y", x.matmul(x.transpose(0, 1)).softmax(-1));
    g
}

fn layer_input() -> [(&'static str, Tensor); 1] {
    [("x", Tensor::from_fn(&[64, 32], |at| (at as f32).sin()))]
}

fn assert_layer_output(y: &Tensor) {
    let [(_, x)] = layer_input();
    let rows = x.as_slice::<f32>().unwrap().chunks(32);
    for (a, got) in rows.clone().zip(y.as_slice::<f32>().unwrap().chunks(64)) {
        let dot = |b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum::<f64>();
        let powers = Vec::from_iter(rows.clone().map(|b| dot(b).exp()));
        let total: f64 = powers.iter().sum();
        for (&got, power) in got.iter().zip(powers) {
            assert!((f64::from(got) - power / total).abs() < 1e-5, "{got}, {}", power / total);
        }
    }
}
