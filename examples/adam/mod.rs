//! The optimiser that the training examples share.

use pleach::{DType, Graph, Tensor, Value, shape};

const DECAYS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

/// Makes each step of a session of `g` a step of Adam on `loss`. The named float tensors become
/// state, and are given with the values that they start from.
pub fn minimise<'g>(g: &'g Graph, loss: Value<'g>, rate: f64) -> Vec<(String, Tensor)> {
    let is_weight = |(name, w): &(String, Value)| {
        let is_statistic = name.ends_with("running_mean") || name.ends_with("running_var");
        w.dtype().is_float() && w.rank() > 0 && !is_statistic
    };
    let (names, weights): (Vec<_>, Vec<_>) = g.constants().into_iter().filter(is_weight).unzip();
    let start = names.iter().filter_map(|name| Some((name.clone(), g.constant_to_input(name)?)));
    let start = start.collect();

    let steps = g.state("adam.steps", DType::F32, shape![]);
    g.update(steps, steps + 1);
    let [m_scale, v_scale] = DECAYS.map(|decay| -1 / ((steps + 1) * decay.ln()).expm1());
    for ((name, &w), gradient) in names.iter().zip(&weights).zip(g.gradients(loss, &weights)) {
        let [m, v] =
            ["m", "v"].map(|moment| g.state(&format!("{name}.{moment}"), w.dtype(), w.shape()));
        let next_m = DECAYS[0] * m + (1.0 - DECAYS[0]) * gradient;
        let next_v = DECAYS[1] * v + (1.0 - DECAYS[1]) * gradient * gradient;
        let next_w = w - rate * m_scale * next_m / ((v_scale * next_v).sqrt() + EPSILON);
        [(m, next_m), (v, next_v), (w, next_w)]
            .into_iter()
            .for_each(|(old, new)| g.update(old, new));
    }
    start
}
