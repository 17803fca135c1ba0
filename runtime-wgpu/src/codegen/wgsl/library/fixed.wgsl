// An `f32` in units of 2^-27 of the leading bit of `greatest`, which has the bits of a float that is
// no smaller. Beside an infinity or a NaN, the two words count the infinities of each sign.
fn fixed_of_f32(x: f32, greatest: u32) -> vec2<u32> {
  let bits = bitcast<u32>(x);
  if greatest >= 0x7f800000u {
    return vec2(u32(bits == 0x7f800000u), u32(bits == 0xff800000u));
  }
  let field = (bits >> 23u) & 255u;
  let significand = select((bits & 0x7fffffu) | 0x800000u, 0u, field == 0u);
  let size = (u32_shr(significand << 5u, (greatest >> 23u) - field) + 1u) >> 1u;
  return select(vec2(size, 0u), i64_neg(vec2(size, 0u)), bits > 0x7fffffffu);
}

// The `f32` nearest to a sum of those.
fn fixed_to_f32(sum: vec2<u32>, greatest: u32) -> f32 {
  if greatest >= 0x7f800000u {
    let infinity = select(0x7f800000u, 0xff800000u, sum.x == 0u);
    return bitcast<f32>(select(infinity, 0x7fc00000u, greatest > 0x7f800000u || all(sum != vec2(0u))));
  }
  let whole = bitcast<u32>(i64_to_f32(sum));
  let field = i32((whole >> 23u) & 255u) + i32(greatest >> 23u) - 154i;
  let size = select((u32(field) << 23u) | (whole & 0x7fffffu), 0x7f800000u, field > 254i);
  return bitcast<f32>(select(size | (whole & 0x80000000u), 0u, field < 1i || all(sum == vec2(0u))));
}
