//! Runs and steps, from the page and from tasks.

use std::pin::Pin;
use std::task::{Context, Waker};

use js_sys::{Function, Promise};
use pleach::{
    BuildError, DType, DeviceError, Error, Feed, Graph, NO_INPUTS, ReduceOp, Session, Tensor,
    TuningMode, Value, telemetry, unblock,
};
use wasm_bindgen::prelude::*;

use crate::{Outcome, assert_layer_output, builder, layer, layer_input};

#[wasm_bindgen]
pub async fn test_runs_that_overlap_are_all_right(on_gpu: bool) -> Outcome {
    let program = builder(on_gpu).build_async().await?.compile(&layer())?;
    for pending in Vec::from_iter((0..8).map(|_| program.submit(layer_input()))) {
        assert_layer_output(&pending.await?["y"]);
    }
    Ok(())
}

#[wasm_bindgen]
pub async fn test_the_page_is_told_what_it_cannot_wait_for(on_gpu: bool) -> Outcome {
    assert_eq!(matches!(builder(on_gpu).build(), Err(BuildError::WouldBlock)), on_gpu);
    let feed = Feed::writer(std::io::sink());
    let engine = builder(on_gpu).telemetry(feed).build_async().await?;
    assert!(matches!(engine.flush_telemetry(), Err(telemetry::Error::WouldBlock)));
    let program = engine.compile(&layer())?;
    match program.run(layer_input()) {
        Ok(outputs) if !on_gpu => assert_layer_output(&outputs["y"]),
        outcome => assert_eq!(outcome.err(), Some(DeviceError::WouldBlock.into())),
    }
    assert_layer_output(&program.submit(layer_input()).await?["y"]);
    Ok(())
}

#[wasm_bindgen]
pub async fn test_a_bad_index_fails_its_run_alone(on_gpu: bool) -> Outcome {
    let g = Graph::new();
    g.output("y", g.constant(vec![5.0_f32, 6.0, 7.0]).gather(0, g.input("at", DType::I32, [1])));
    let program = builder(on_gpu).build_async().await?.compile(&g)?;
    let [bad, good] = [3, 2].map(|at: i32| program.submit([("at", Tensor::from(vec![at]))]));
    assert!(matches!(bad.await, Err(Error::IndexOutOfRange { .. })));
    assert_eq!(good.await?["y"].as_slice::<f32>()?, [7.0]);
    Ok(())
}

/// A session that counts its steps in every element of `total`.
async fn counter(on_gpu: bool) -> Result<Session, JsError> {
    let g = Graph::new();
    let total = g.state("total", DType::F32, [256]);
    g.update(total, total + 1);
    g.output("count", (total + 1).min(0));
    let program = builder(on_gpu).build_async().await?.compile(&g)?;
    Ok(unblock(move || program.session(NO_INPUTS)).await?)
}

#[wasm_bindgen]
pub async fn test_a_session_comes_back_from_steps_that_were_dropped(on_gpu: bool) -> Outcome {
    let (mut session, mut other) = (counter(on_gpu).await?, counter(on_gpu).await?);
    other.submit_steps(1).await?;
    session.submit_steps(100).await?;
    let endless = session.submit_steps(usize::MAX);
    // The steps begin while the page waits for something else.
    other.submit_steps(20).await?;
    drop(endless);
    let outputs = session.submit(NO_INPUTS).await?;
    assert!(session.steps() > 101, "{}", session.steps());
    assert_eq!(outputs["count"].as_slice::<f32>()?, [session.steps() as f32]);
    Ok(())
}

#[wasm_bindgen]
pub async fn test_a_frame_records_a_run_without_waiting(on_gpu: bool) -> Outcome {
    let engine = builder(true).tuning(TuningMode::Off).build_async().await?;
    let (gpu, program) = (engine.gpu()?, builder(on_gpu).build_async().await?.compile(&layer())?);
    let own = engine.compile(&layer())?;
    let warming = own.clone();
    unblock(move || warming.warm_up()).await?;
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    assert!(gpu.record(&program, &mut encoder, layer_input(), &[]).is_err());
    let y = gpu.record(&own, &mut encoder, layer_input(), &[])?["y"].clone();
    gpu.queue().submit([encoder.finish()]);
    assert_eq!(y.to_host().err(), Some(DeviceError::WouldBlock.into()));
    assert_layer_output(&unblock(move || y.to_host()).await?);
    Ok(())
}

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &Function);
}

#[wasm_bindgen]
pub async fn test_timers_go_off_during_one_long_kernel(on_gpu: bool) -> Outcome {
    let side = if on_gpu { 512 } else { 1536 };
    let g = Graph::new();
    let x = g.input("x", DType::F32, [side, side]);
    g.output("y", x.matmul(x));
    let program = builder(on_gpu).tuning(TuningMode::Off).build_async().await?.compile(&g)?;
    let inputs = [("x", Tensor::from_fn(&[side, side], |_| 1.0_f32))];
    program.submit(inputs.clone()).await?;

    let (mut run, mut timers) = (program.submit(inputs), 0);
    while Pin::new(&mut run).poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        Promise::new(&mut |resume, _| set_timeout(&resume)).await.unwrap();
        timers += 1;
    }
    assert!(timers > 3, "{timers}");
    Ok(())
}

#[wasm_bindgen]
pub async fn test_files_are_errors(on_gpu: bool) -> Outcome {
    assert!(layer().save("graph").is_err() && Graph::load("graph").is_err());
    assert!(pleach::onnx::import("model.onnx").is_err());
    assert!(builder(on_gpu).telemetry(Feed::directory("feed")).build_async().await.is_err());
    // A cache that cannot be written costs only a warning.
    let engine = builder(on_gpu).cache_dir("cache").build_async().await?;
    assert_layer_output(&engine.compile(&layer())?.submit(layer_input()).await?["y"]);
    Ok(())
}

/// In 32 bits, each of these sizes would wrap to one that fits.
#[wasm_bindgen]
pub async fn test_values_past_the_address_space_are_refused(on_gpu: bool) -> Outcome {
    let engine = builder(on_gpu).build_async().await?;
    for side in [1 << 15, 1 << 16] {
        let values: [fn(Value<'_>) -> Value<'_>; 5] = [
            |x| x + x.transpose(0, 1),
            |x| x.matmul(x.transpose(0, 1)),
            |x| (x * x.transpose(0, 1)).sort(1).sum_all(),
            |x| (x * x.transpose(0, 1)).scan(ReduceOp::Sum, 0).scan(ReduceOp::Sum, 1).sum_all(),
            |x| x.cast(DType::I64) - x.cast(DType::I64).transpose(0, 1),
        ];
        for (value, is_constant) in values.into_iter().flat_map(|own| [(own, false), (own, true)]) {
            let (g, x) = (Graph::new(), Tensor::from_fn(&[side, 1], |at| at as f32));
            let input = g.input("x", DType::F32, [side, 1]);
            g.output("y", value(if is_constant { g.constant(x.clone()) } else { input }));
            let engine = engine.clone();
            assert!(unblock(move || engine.compile(&g)?.run([("x", x)])).await.is_err());
        }
    }
    Ok(())
}
