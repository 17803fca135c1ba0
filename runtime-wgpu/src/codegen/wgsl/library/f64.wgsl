fn f64_bits(x: f64) -> vec2<u32> {
  let bits = bitcast<u64>(x);
  return vec2(u32(bits), u32(bits >> 32u));
}

fn f64_of_bits(bits: vec2<u32>) -> f64 {
  return bitcast<f64>(u64(bits.x) | (u64(bits.y) << 32u));
}

fn f64_fenced(x: f64, number: u32) -> f64 {
  return f64_of_bits(f64_bits(x) + vec2(zero * number));
}

fn f64_is_nan(x: f64) -> bool {
  let bits = f64_bits(x);
  return ((bits.y & 0x7fffffffu) | min(bits.x, 1u)) > 0x7ff00000u;
}

// Some drivers break the built-in's ties towards 0.
fn f64_round(x: f64) -> f64 {
  let low = floor(x);
  let rest = x - low;
  let is_odd = floor(low * 0.5lf) * 2lf < low;
  return select(low, low + 1lf, rest > 0.5lf || (rest == 0.5lf && is_odd));
}

fn f64_max(a: f64, b: f64) -> f64 {
  return select(select(max(a, b), b, f64_is_nan(b)), a, f64_is_nan(a));
}

fn f64_min(a: f64, b: f64) -> f64 {
  return select(select(min(a, b), b, f64_is_nan(b)), a, f64_is_nan(a));
}

fn f64_to_i32(x: f64) -> i32 {
  return select(i32(x), 0i, f64_is_nan(x));
}

fn f64_to_u32(x: f64) -> u32 {
  return select(u32(x), 0u, f64_is_nan(x));
}

fn f64_to_i64(x: f64) -> vec2<u32> {
  let bits = f64_bits(x);
  let significand = vec2(bits.x << 11u, (bits.y << 11u) | (bits.x >> 21u) | 0x80000000u);
  let whole = i64_of_float(significand, i32((bits.y >> 20u) & 2047u) - 1023i, bits.y > 0x7fffffffu);
  return select(whole, vec2(0u), f64_is_nan(x));
}

// `zero` keeps the low word from being converted as the signed byte that it may have come from.
fn i64_to_f64(x: vec2<u32>) -> f64 {
  return f64(bitcast<i32>(x.y)) * 4294967296lf + f64(x.x + zero);
}
