// The driver is given only integers that an `f32` holds exactly.
fn u32_to_f32(x: u32) -> f32 {
  let dropped = 8u - min(countLeadingZeros(x), 8u);
  let kept = x >> dropped;
  let is_rounded_up = 2u * (x - (kept << dropped)) + (kept & 1u) > (1u << dropped);
  return f32(i32(kept + u32(is_rounded_up))) * f32(1i << dropped);
}

fn i32_to_f32(x: i32) -> f32 {
  let size = u32_to_f32(bitcast<u32>(abs(x)));
  return select(size, -size, x < 0i);
}
