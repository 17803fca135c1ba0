//! Users' kernels.

use pleach::{DType, Graph, Kernel, Pattern, Tensor, Wgsl, unblock};
use wasm_bindgen::prelude::*;

use crate::{Outcome, builder};

/// A kernel for `2 x + 1`, which is right if `offset` is 1.
fn affine(on_gpu: bool, offset: f32) -> Result<Kernel, JsError> {
    let pattern: Pattern = "input x: f32[n]\noutput y = add(mul(x, 2.0), 1.0)".parse()?;
    let shader = format!(
        "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(64)
        fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
          if id.x < arrayLength(&y) {{ y[id.x] = 2.0 * x[id.x] + {offset:?}; }}
        }}"
    );
    Ok(match on_gpu {
        true => Kernel::wgsl("affine", pattern, Wgsl::new(shader).pass("main", ["n"])),
        false => Kernel::cpu("affine", pattern, move |call| {
            let pairs = call.output::<f32>(0).iter_mut().zip(call.input::<f32>(0));
            pairs.for_each(|(y, x)| *y = 2.0 * x + offset);
        }),
    })
}

#[wasm_bindgen]
pub async fn test_only_a_right_kernel_is_adopted(on_gpu: bool) -> Outcome {
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [1000]) * 2 + 1);
    let engine = builder(on_gpu).build_async().await?;
    let program = engine.compile(&g)?;
    let run = || program.submit([("x", Tensor::from_fn(&[1000], |at| at as f32))]);
    let before = run().await?;

    let kernels = [affine(on_gpu, 1.5)?, affine(on_gpu, 1.0)?.pinned()];
    let [wrong, right] = unblock(move || kernels.map(|kernel| engine.adopt(kernel))).await;
    assert!(wrong.is_err());
    right?;
    assert_eq!(run().await?["y"], before["y"]);
    let explanation = unblock(move || program.explain()).await?;
    assert_eq!(explanation.regions[0].winner().unwrap().adopted, ["affine"]);
    Ok(())
}
