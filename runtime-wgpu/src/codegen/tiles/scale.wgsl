fn power_of_two(exponent: i32) -> f32 {
  return bitcast<f32>(u32(exponent + 127i) << 23u);
}

// The exponent that scales `greatest` to between 2^9 and 2^10, which leaves room for larger ones.
fn split_exponent(greatest: f32) -> i32 {
  let bits = bitcast<u32>(greatest);
  return select(min(136i - i32((bits >> 23u) & 255u), 126i), 0i, bits == 0u);
}

// `zero` keeps the compiler from joining the factor with another, which could overflow.
fn split_scaled(x: vec4<f32>, factor: f32) -> vec4<f32> {
  return bitcast<vec4<f32>>(bitcast<vec4<u32>>(x * factor) ^ vec4(zero));
}

// In two steps, since 2^-exponent may be out of range where the result is not.
fn split_unscaled(x: vec4<f32>, exponent: i32) -> vec4<f32> {
  return split_scaled(x, power_of_two(-(exponent / 2i))) * power_of_two(exponent / 2i - exponent);
}

// `zero` keeps the compiler from taking the rounded value for `x` itself.
fn split_low(x: vec4<f32>, high: vec4<f16>) -> vec4<f16> {
  let rounded = bitcast<vec4<f16>>(bitcast<vec2<u32>>(high) ^ vec2(zero));
  return vec4<f16>((x - vec4<f32>(rounded)) * 2048f);
}

// Numbers in the order of the magnitudes of `x`, except that 0 comes last.
fn split_rank(x: vec4<f32>) -> vec4<u32> {
  return bitcast<vec4<u32>>(x) * 2u - 1u;
}

fn split_least_rank(x: vec4<f32>) -> u32 {
  let rank = split_rank(x);
  return min(min(rank.x, rank.y), min(rank.z, rank.w));
}

// Elements of a lower rank than this are tiny once they are scaled by 2^exponent.
fn split_tiny_rank(exponent: i32) -> u32 {
  return (u32(max(114i - exponent, 1i)) << 24u) - 1u;
}

fn split_least(x: vec4<f32>) -> f32 {
  return min(min(abs(x.x), abs(x.y)), min(abs(x.z), abs(x.w)));
}

fn split_greatest(x: vec4<f32>) -> f32 {
  return max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w)));
}

fn split_is_finite(x: vec4<f32>) -> vec4<bool> {
  return (bitcast<vec4<u32>>(x) & vec4(0x7fffffffu)) < vec4(0x7f800000u);
}

fn split_is_nan(x: vec4<f32>) -> vec4<bool> {
  return (bitcast<vec4<u32>>(x) & vec4(0x7fffffffu)) > vec4(0x7f800000u);
}
