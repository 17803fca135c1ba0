fn f32_fenced(x: f32, number: u32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) + zero * number);
}

fn f32_is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn f32_max(a: f32, b: f32) -> f32 {
  return select(select(max(a, b), b, f32_is_nan(b)), a, f32_is_nan(a));
}

fn f32_min(a: f32, b: f32) -> f32 {
  return select(select(min(a, b), b, f32_is_nan(b)), a, f32_is_nan(a));
}

// GPUs multiply by the reciprocal, which underflows for the largest divisors.
fn f32_div(a: f32, b: f32) -> f32 {
  let scale = select(1f, 0.25f, abs(b) > 0x1p126f);
  return a * scale / (b * scale);
}

// WGSL's conversions saturate, but not once they are translated to GLSL.
fn f32_to_i32(x: f32) -> i32 {
  return select(select(i32(max(x, -0x1p31f)), 0x7fffffffi, x >= 0x1p31f), 0i, f32_is_nan(x));
}

fn f32_to_u32(x: f32) -> u32 {
  return select(select(u32(max(x, 0f)), 0xffffffffu, x >= 0x1p32f), 0u, f32_is_nan(x));
}

fn f32_to_i64(x: f32) -> vec2<u32> {
  let bits = bitcast<u32>(x);
  let significand = vec2(0u, (bits << 8u) | 0x80000000u);
  let whole = i64_of_float(significand, i32((bits >> 23u) & 255u) - 127i, bits > 0x7fffffffu);
  return select(whole, vec2(0u), f32_is_nan(x));
}

// `zero` keeps the compiler from taking the result for `x` itself.
fn f32_repacked(x: f32) -> f32 {
  return unpack2x16float(pack2x16float(vec2(x)) ^ zero).x;
}

fn round_to_f16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let size = bits & 0x7fffffffu;
  let normal = (size + 0xfffu + ((size >> 13u) & 1u)) & 0xffffe000u;
  let subnormal = bitcast<u32>(round(bitcast<f32>(size) * 0x1p24f) * 0x1p-24f);
  let finite = select(normal, subnormal, size < 0x38800000u);
  let special = select(0x7f800000u, 0x7fc00000u, size > 0x7f800000u);
  return bitcast<f32>(select(finite, special, size >= 0x477ff000u) | (bits & 0x80000000u));
}

fn round_to_bf16(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u;
  return bitcast<f32>(select(rounded, 0x7fc00000u, f32_is_nan(x)));
}
