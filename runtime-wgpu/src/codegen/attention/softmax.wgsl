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

// `cap` in place of what is greater, and of NaN.
fn softmax_capped(weights: vec4<f32>, cap: f32) -> vec4<f32> {
  return bitcast<vec4<f32>>(min(bitcast<vec4<u32>>(weights), vec4(bitcast<u32>(cap))));
}

// The exponent of the least power of two above `total`, in its place in a float's bits. It is 127
// for a total that is not finite.
fn softmax_exponent(total: f32) -> u32 {
  return clamp(bitcast<u32>(total) & 0x7f800000u, 0x3f800000u, 0x7e800000u) - 0x3f000000u;
}

// 2 to the minus such an exponent; 0 for 127.
fn softmax_scale(exponent: u32) -> f32 {
  return bitcast<f32>(0x3f800000u - exponent);
}

// Turns a float's bits into an integer of the same order, and back.
fn softmax_ordered(bits: i32) -> i32 {
  return bits ^ ((bits >> 31u) & 0x7fffffffi);
}

// What a row's sums are multiplied by at the end.
fn softmax_factor(total: f32, otherwise: f32) -> f32 {
  return select(otherwise, 1f / total, bitcast<u32>(total) - 1u < 0x7f7fffffu);
}
