//! Tuning, its cache, and the feed.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pleach::telemetry::Kind;
use pleach::{CacheStorage, DType, Feed, Graph, Tensor, Tuning, TuningMode, unblock};
use wasm_bindgen::prelude::*;

use crate::{Outcome, assert_layer_output, builder, layer, layer_input};

#[derive(Clone, Default)]
struct Shelf(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl CacheStorage for Shelf {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(name).cloned())
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(name.into(), bytes.into());
        Ok(())
    }
}

#[wasm_bindgen]
pub async fn test_what_was_tuned_is_found_in_the_storage(on_gpu: bool) -> Outcome {
    let shelf = Shelf::default();
    for is_first in [true, false] {
        let builder = builder(on_gpu).tuning(TuningMode::Blocking).cache_storage(shelf.clone());
        let engine = builder.build_async().await?;
        assert_layer_output(&engine.compile(&layer())?.submit(layer_input()).await?["y"]);
        assert_eq!(engine.statistics().measured > 0, is_first);
    }
    Ok(())
}

#[wasm_bindgen]
pub async fn test_runs_go_on_while_tuning_is_in_the_background(on_gpu: bool) -> Outcome {
    let tuning = Tuning::new(TuningMode::Background).budget(Duration::from_secs(3600));
    let engine = builder(on_gpu).tuning(tuning).build_async().await?;
    let program = engine.compile(&layer())?;
    for _ in 0..20 {
        assert_layer_output(&program.submit(layer_input()).await?["y"]);
    }
    let explanation = unblock(move || {
        program.wait_for_tuning();
        assert_layer_output(&program.run(layer_input())?["y"]);
        program.explain()
    });
    for region in explanation.await?.regions {
        let chosen = region.winner().unwrap().standings.iter().find(|own| own.chosen).unwrap();
        assert!(chosen.time_ns > Some(0.0), "{}", region.ops);
    }
    Ok(())
}

#[wasm_bindgen]
pub async fn test_the_feed_counts_runs_and_times_them(on_gpu: bool) -> Outcome {
    let (feed, records) = Feed::channel(64);
    let engine = builder(on_gpu).tuning(TuningMode::Off).telemetry(feed).build_async().await?;
    // A run must outlast a step of the clock.
    let g = Graph::new();
    let x = g.input("x", DType::F32, [384, 384]);
    g.output("y", x.matmul(x).softmax(-1));
    let program = engine.compile(&g)?;
    for _ in 0..7 {
        program.submit([("x", Tensor::zeros(DType::F32, &[384, 384]))]).await?;
    }
    unblock(move || engine.flush_telemetry()).await?;
    let mut counts = HashMap::new();
    for record in records.try_iter().filter(|record| record.kind == Kind::Dispatch) {
        let details = record.details.unwrap();
        assert!(details.measured_ns.is_some() && details.floor_ns.is_some(), "{details:?}");
        *counts.entry(record.structure_key).or_insert(0) += record.count;
    }
    assert!(!counts.is_empty() && counts.values().all(|&count| count == 7), "{counts:?}");
    Ok(())
}
