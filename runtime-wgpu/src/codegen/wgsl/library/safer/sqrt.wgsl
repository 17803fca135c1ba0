// The driver's root counts only for a positive normal number, and is then refined.
fn f32_sqrt(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let rough = f32_fenced(sqrt(x), 1u);
  let root = bitcast<u32>(0.5f * (rough + x / rough));
  let is_own_root = (bits == 0x7f800000u) | ((bits & 0x7fffffffu) < 0x800000u);
  let special = select(0x7fc00000u, bits & 0xff800000u, is_own_root);
  return bitcast<f32>(select(special, root, bits - 0x800000u < 0x7f000000u));
}
