// A top is always finite, so that leading scores of -inf have the weight 0 and not NaN.
const LOWEST_TOP = -0x1.fffffep127f;

fn softmax_raised(top: f32, score: f32) -> f32 {
  return select(top, min(score, -LOWEST_TOP), score > top);
}

fn softmax_greatest(scores: vec4<f32>) -> f32 {
  return max(max(scores.x, scores.y), max(scores.z, scores.w));
}

fn softmax_sum(weights: vec4<f32>) -> f32 {
  return (weights.x + weights.y) + (weights.z + weights.w);
}

// 0 in place of NaN and infinity.
fn softmax_tamed(weights: vec4<f32>) -> vec4<f32> {
  return select(vec4(0f), weights, bitcast<vec4<u32>>(weights) < vec4(0x7f800000u));
}

// What a row's sums are multiplied by at the end.
fn softmax_factor(total: f32, otherwise: f32) -> f32 {
  return select(otherwise, 1f / total, bitcast<u32>(total) - 1u < 0x7f7fffffu);
}
