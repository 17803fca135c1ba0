//! Random graphs, held to the judge.

use pleach::{Graph, ProgramOptions, TuningMode, unblock};
use pleach_random::{Case, Panel, Recipe, minimised};
use wasm_bindgen::prelude::*;

/// Runs `count` graphs from the number `first` on, each as the cost model would, and by some other arm
/// and schedule. Gives how many ran: WebGPU has no `f64`.
#[wasm_bindgen]
pub async fn random_graphs(on_gpu: bool, first: u32, count: u32) -> Result<u32, JsError> {
    unblock(move || {
        let engine = crate::builder(on_gpu).tuning(TuningMode::Off).build()?;
        let mut ran = 0;
        for number in (first..first + count).map(u64::from) {
            let case = Recipe::numbered(number).nested(if number % 8 == 7 { 2 } else { 0 }).case();
            let mut random = fastrand::Rng::with_seed(number);
            let [arm, schedule] = [(); 2].map(|()| usize::from(random.u8(..)));
            let judge = |case: &Case| -> Result<(), Box<dyn std::error::Error>> {
                let graph = Graph::from(case.dag.clone());
                let forced = ProgramOptions::new().forced(arm, schedule);
                let programs = [engine.compile(&graph)?, engine.compile_with(&graph, forced)?];
                for run in &case.runs {
                    let mut panel = Panel::new(&case.dag, run);
                    for program in &programs {
                        let outputs = program.run(case.dag.inputs().keys().zip(&run.inputs))?;
                        let results = outputs.iter().chain(outputs.next_state());
                        let results = results.map(|(_, tensor)| tensor.clone()).collect();
                        panel.check(results).map_err(|fault| fault.to_string())?;
                    }
                }
                Ok(())
            };
            let lacks_f64 = |fault: &str| on_gpu && fault.contains("opened without f64");
            let fault_of = |case: &Case| judge(case).err().map(|fault| fault.to_string());
            match fault_of(&case) {
                None => ran += 1,
                Some(fault) if lacks_f64(&fault) => {}
                Some(fault) => {
                    let fails = |case: &Case| fault_of(case).is_some_and(|own| !lacks_f64(&own));
                    let case = minimised(case, fails);
                    return Err(JsError::new(&format!("graph {number}: {fault}\n{case}")));
                }
            }
        }
        Ok(ran)
    })
    .await
}
