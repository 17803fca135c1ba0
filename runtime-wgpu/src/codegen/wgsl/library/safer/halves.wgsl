// This and the next take the place of the built-ins of the same names.
fn pack2x16float(pair: vec2<f32>) -> u32 {
  return f16_bits(pair.x) | (f16_bits(pair.y) << 16u);
}

fn unpack2x16float(word: u32) -> vec2<f32> {
  return vec2(f16_of_bits(word), f16_of_bits(word >> 16u));
}

fn round_to_f16(x: f32) -> f32 {
  return f16_of_bits(f16_bits(x));
}

fn f16_bits(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let size = bits & 0x7fffffffu;
  let is_normal = size >= 0x38800000u;
  let wide = select((size & 0x7fffffu) | 0x800000u, size - 0x38000000u, is_normal);
  let dropped = select(min(126u - (size >> 23u), 25u), 13u, is_normal);
  let rounded = (wide + (1u << (dropped - 1u)) - 1u + ((wide >> dropped) & 1u)) >> dropped;
  return select(min(rounded, 0x7c00u), 0x7e00u, size > 0x7f800000u) | ((bits >> 16u) & 0x8000u);
}

fn f16_of_bits(bits: u32) -> f32 {
  let size = bits & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
  return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
}
