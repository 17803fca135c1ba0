fn f32_round(x: f32) -> f32 {
  let low = floor(x);
  let rest = x - low;
  let is_odd = floor(low * 0.5f) * 2f < low;
  let rounded = select(low, low + 1f, (rest > 0.5f) | ((rest == 0.5f) & is_odd));
  return select(rounded, x, (bitcast<u32>(x) & 0x7fffffffu) >= 0x4b000000u);
}
