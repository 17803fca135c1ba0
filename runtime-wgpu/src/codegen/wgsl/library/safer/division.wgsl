// The driver divides only the significands, and its quotient is then refined.
fn f32_div(a: f32, b: f32) -> f32 {
  let bits = bitcast<vec2<u32>>(vec2(a, b));
  let sizes = bits & vec2(0x7fffffffu);
  let is_zero = sizes < vec2(0x800000u);
  let is_infinite = sizes == vec2(0x7f800000u);
  let parts = bitcast<vec2<f32>>((sizes & vec2(0x7fffffu)) | vec2(0x3f800000u));
  let rough = f32_fenced(parts.x / parts.y, 1u);
  let ratio = bitcast<u32>(rough + fma(-rough, parts.y, parts.x) / parts.y);
  let field = i32(ratio >> 23u) + i32(sizes.x >> 23u) - i32(sizes.y >> 23u);
  var size = (u32(field) << 23u) | (ratio & 0x7fffffu);
  size = select(size, 0u, (field < 1i) | is_zero.x | is_infinite.y);
  size = select(size, 0x7f800000u, (field > 254i) | is_infinite.x | is_zero.y);
  size = select(size, 0x7fc00000u, any(sizes > vec2(0x7f800000u)) | all(is_zero) | all(is_infinite));
  return bitcast<f32>(size | ((bits.x ^ bits.y) & 0x80000000u));
}
