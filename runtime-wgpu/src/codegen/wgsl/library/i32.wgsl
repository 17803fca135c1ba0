// NVIDIA's compiler divides inexactly if it sees that the dividend was widened from a signed byte.
fn u32_div(a: u32, b: u32) -> u32 {
  return select((a + zero) / max(b, 1u), 0u, b == 0u);
}

fn u32_rem(a: u32, b: u32) -> u32 {
  return (a + zero) % max(b, 1u);
}

fn u32_shl(a: u32, count: u32) -> u32 {
  return select(a << (count & 31u), 0u, count > 31u);
}

fn u32_shr(a: u32, count: u32) -> u32 {
  return select(a >> (count & 31u), 0u, count > 31u);
}

// Some drivers get signed division wrong, so it goes through the magnitudes.
fn i32_div(a: i32, b: i32) -> i32 {
  let size = u32_div(bitcast<u32>(abs(a)), bitcast<u32>(abs(b)));
  return bitcast<i32>(select(size, 0u - size, (a ^ b) < 0i));
}

fn i32_rem(a: i32, b: i32) -> i32 {
  let size = u32_rem(bitcast<u32>(abs(a)), bitcast<u32>(abs(b)));
  return bitcast<i32>(select(size, 0u - size, a < 0i));
}

fn i32_shl(a: i32, count: i32) -> i32 {
  return bitcast<i32>(u32_shl(bitcast<u32>(a), bitcast<u32>(count)));
}

fn i32_shr(a: i32, count: i32) -> i32 {
  return a >> min(bitcast<u32>(count), 31u);
}
