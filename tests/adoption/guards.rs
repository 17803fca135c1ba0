//! A kernel is never given a value outside its domain, or an index out of range.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pleach::NO_INPUTS;

use crate::*;

const LOOKUP: &str = "input t: f32[n]\ninput i: i32[m]\noutput y = gather(t, i, axis=0)";

fn look_up(program: &Program, indices: &[i32]) -> Result<Vec<f32>, String> {
    let inputs = [("t", Tensor::from(vec![10.0_f32, 11.0, 12.0])), ("i", indices.to_vec().into())];
    program.run(inputs).map(|own| floats(&own["y"]).to_vec()).map_err(|error| error.to_string())
}

/// `right` counts negative indices from the end, and `forgetful` does not.
fn assert_keeps_the_meaning_of_indices(engine: &Engine, right: Kernel, forgetful: Kernel) {
    assert_says(&engine.adopt(forgetful.clone()).unwrap_err().to_string(), &["negative indices"]);
    for kernel in [right, forgetful.domain(1, 0.0..=2.0)] {
        engine.clear_kernels();
        engine.adopt(kernel.pinned()).unwrap();
        let program = engine.compile(&LOOKUP.parse().unwrap()).unwrap();
        (0..3).for_each(|_| assert_eq!(look_up(&program, &[2, 0]), Ok(vec![12.0, 10.0])));
        assert_eq!(serving(&program), ["lookup"]);
        assert_eq!(look_up(&program, &[-1, -2]), Ok(vec![12.0, 11.0]));
        assert_says(&look_up(&program, &[0, 7]).unwrap_err(), &["gather at line 3", "index 7"]);
        assert_eq!(serving(&program), ["lookup"]);
        assert_eq!(engine.kernels()[0].quarantine, None);
    }
}

#[test]
fn a_closure_keeps_the_meaning_of_indices() {
    let lookup = |from_end: bool| {
        Kernel::cpu("lookup", LOOKUP.parse().unwrap(), move |call| {
            let table = call.input::<f32>(0);
            for (y, &i) in call.output::<f32>(0).iter_mut().zip(call.input::<i32>(1)) {
                *y = table
                    [if i < 0 && from_end { i + table.len() as i32 } else { i.max(0) } as usize];
            }
        })
    };
    assert_keeps_the_meaning_of_indices(&engine(), lookup(true), lookup(false));
}

#[cfg(feature = "wgpu")]
#[test]
fn a_shader_keeps_the_meaning_of_indices() {
    let Some(engine) = gpu_engine(builder()) else { return };
    let lookup = |index: &str| {
        let source = format!(
            "@group(0) @binding(0) var<storage, read> t: array<f32>;
            @group(0) @binding(1) var<storage, read> i: array<i32>;
            @group(0) @binding(2) var<storage, read_write> y: array<f32>;
            struct Sizes {{ n: i32, m: u32 }}
            @group(0) @binding(3) var<uniform> sizes: Sizes;
            @compute @workgroup_size(64)
            fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
              if id.x < sizes.m {{ let at = i[id.x]; y[id.x] = t[{index}]; }}
            }}"
        );
        Kernel::wgsl(
            "lookup",
            LOOKUP.parse().unwrap(),
            pleach::Wgsl::new(source).pass("main", ["m"]),
        )
    };
    let right = lookup("select(at, at + sizes.n, at < 0)");
    assert_keeps_the_meaning_of_indices(&engine, right, lookup("max(at, 0)"));
}

/// `abs`, for inputs that are not negative. It counts its calls.
fn identity(calls: &Arc<AtomicUsize>) -> Kernel {
    let calls = Arc::clone(calls);
    let kernel = Kernel::cpu("identity", Pattern::new(|[x]| x.abs()).unwrap(), move |call| {
        calls.fetch_add(1, Relaxed);
        call.output::<f32>(0).copy_from_slice(call.input::<f32>(0));
    });
    kernel.domain(0, 0.0..=100.0).pinned()
}

#[test]
fn a_run_outside_a_domain_goes_without_the_kernel_unless_the_user_opts_out() {
    let calls = Arc::default();
    for (kernel, outside) in [(identity(&calls), 1.0), (identity(&calls).unguarded(), -1.0)] {
        let (engine, g) = (engine(), Graph::new());
        engine.adopt(kernel).unwrap();
        g.output("y", g.input("x", DType::F32, [2]).abs());
        let program = engine.compile(&g).unwrap();
        let run =
            |x: f32| floats(&program.run([("x", Tensor::from(vec![2.0, x]))]).unwrap()["y"])[1];
        assert_eq!([3.0, 3.0, -1.0].map(run), [3.0, 3.0, outside]);
        calls.store(0, Relaxed);
        assert_eq!((run(4.0), calls.load(Relaxed)), (4.0, 1));
    }
}

#[test]
fn a_session_steps_on_as_its_state_leaves_a_domain() {
    let (engine, g, calls) = (engine(), Graph::new(), Arc::default());
    engine.adopt(identity(&calls)).unwrap();
    let [x, log] = [("x", 1), ("log", 40)].map(|(name, n)| g.state(name, DType::F32, [n]));
    let at = g.state("at", DType::I32, pleach::shape![]);
    let logged = log.scatter(at.reshape([1]), x + 1.0, Some(pleach::ReduceOp::Sum));
    g.update(log, logged);
    g.update(x, (logged.sum(0) * -1.0 + 5.0).abs());
    g.update(at, at + 1);
    let logs = [engine, builder().build().unwrap()].map(|engine| {
        let mut session = engine.compile(&g).unwrap().session(NO_INPUTS).unwrap();
        session.step(4).unwrap();
        session.state("log").unwrap().to_host().unwrap()
    });
    assert_eq!((&floats(&logs[0])[..4], &logs[0]), (&[1.0, 5.0, 2.0, 4.0][..], &logs[1]));
}

#[test]
fn the_positions_that_a_sort_gives_need_no_guard() {
    let is_guarded = |result: &str| {
        let (engine, text) = (engine(), format!("input x: f32[m, n]\noutput y = {result}"));
        let same = Kernel::rewrite("same", text.parse().unwrap(), text.parse().unwrap());
        engine.adopt(same.pinned()).unwrap();
        let program = engine.compile(&text.parse().unwrap()).unwrap();
        program.run([("x", values(&[3, 4], 0))]).unwrap();
        assert_eq!(serving(&program), ["same"]);
        program.explain().unwrap().plan.unwrap().steps.contains("guard")
    };
    assert!(!is_guarded("sort(x, axis=1)"));
    assert!(is_guarded("take_along(x, sub(argsort(x, axis=1), 1), axis=1)"));
}
