fn i64_is_negative(x: vec2<u32>) -> bool {
  return x.y > 0x7fffffffu;
}

fn i64_not(x: vec2<u32>) -> vec2<u32> {
  return ~x;
}

fn i64_neg(x: vec2<u32>) -> vec2<u32> {
  return i64_sub(vec2(0u), x);
}

fn i64_abs(x: vec2<u32>) -> vec2<u32> {
  return select(x, i64_neg(x), i64_is_negative(x));
}

fn i64_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let low = a.x + b.x;
  return vec2(low, a.y + b.y + u32(low < a.x));
}

fn i64_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn i64_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let p = vec2(a.x & 0xffffu, a.x >> 16u);
  let q = vec2(b.x & 0xffffu, b.x >> 16u);
  let first = p.y * q.x + ((p.x * q.x) >> 16u);
  let second = p.x * q.y + (first & 0xffffu);
  let carried = p.y * q.y + (first >> 16u) + (second >> 16u);
  return vec2(a.x * b.x, carried + a.x * b.y + a.y * b.x);
}

fn u64_lt(a: vec2<u32>, b: vec2<u32>) -> bool {
  return select((a.y < b.y), (a.x < b.x), a.y == b.y);
}

fn i64_lt(a: vec2<u32>, b: vec2<u32>) -> bool {
  return u64_lt(a ^ vec2(0u, 0x80000000u), b ^ vec2(0u, 0x80000000u));
}

fn i64_le(a: vec2<u32>, b: vec2<u32>) -> bool {
  return !i64_lt(b, a);
}

fn i64_max(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return select(a, b, i64_lt(a, b));
}

fn i64_min(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return select(b, a, i64_lt(a, b));
}

// A difference that wraps is a count over 31, which shifts every bit out.
fn u64_shl(a: vec2<u32>, count: u32) -> vec2<u32> {
  let high = u32_shl(a.y, count) | u32_shr(a.x, 32u - count) | u32_shl(a.x, count - 32u);
  return vec2(u32_shl(a.x, count), high);
}

fn u64_shr(a: vec2<u32>, count: u32) -> vec2<u32> {
  let low = u32_shr(a.x, count) | u32_shl(a.y, 32u - count) | u32_shr(a.y, count - 32u);
  return vec2(low, u32_shr(a.y, count));
}

fn i64_shl(a: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
  return u64_shl(a, select(count.x, 64u, count.y != 0u));
}

fn i64_shr(a: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
  let sign = vec2(0u - (a.y >> 31u));
  return u64_shr(a ^ sign, select(count.x, 64u, count.y != 0u)) ^ sign;
}

fn u64_leading_zeros(x: vec2<u32>) -> u32 {
  return select(countLeadingZeros(x.y), 32u + countLeadingZeros(x.x), x.y == 0u);
}

// The quotient and then the remainder, both 0 for a divisor of 0.
fn u64_divide(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  if (a.y | b.y) == 0u || (b.x | b.y) == 0u {
    return vec4(u32_div(a.x, b.x), 0u, u32_rem(a.x, b.x), 0u);
  }
  var quotient = vec2(0u);
  var rest = a;
  for (var place = i32(u64_leading_zeros(b)) - i32(u64_leading_zeros(a)); place >= 0i; place--) {
    let part = u64_shl(b, u32(place));
    let fits = !u64_lt(rest, part);
    rest = select(rest, i64_sub(rest, part), fits);
    quotient = i64_add(quotient, quotient) | vec2(u32(fits), 0u);
  }
  return vec4(quotient, rest);
}

fn i64_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let size = u64_divide(i64_abs(a), i64_abs(b)).xy;
  return select(size, i64_neg(size), i64_is_negative(a ^ b));
}

fn i64_rem(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let size = u64_divide(i64_abs(a), i64_abs(b)).zw;
  return select(size, i64_neg(size), i64_is_negative(a));
}

fn i64_saturated(x: vec2<u32>) -> i32 {
  let low = bitcast<i32>(x.x);
  let high = bitcast<i32>(x.y);
  return select((high >> 31u) ^ 0x7fffffffi, low, high == (low >> 31u));
}

fn u32_to_f32(x: u32) -> f32 {
  return f32(x);
}

// The top 32 bits round as the whole number does, if their last says whether any more were set.
fn i64_to_f32(x: vec2<u32>) -> f32 {
  let size = i64_abs(x);
  let dropped = 32u - countLeadingZeros(size.y);
  let top = u64_shr(size, dropped).x | min(u32_shl(size.x, 32u - dropped), 1u);
  let scale = bitcast<f32>(((127u + dropped) << 23u) | (x.y & 0x80000000u));
  return u32_to_f32(top) * scale;
}

// A float truncated and saturated. The leading one of its significand is in the top bit.
fn i64_of_float(significand: vec2<u32>, exponent: i32, is_negative: bool) -> vec2<u32> {
  let size = u64_shr(significand, bitcast<u32>(63i - exponent));
  let limit = select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), is_negative);
  return select(select(size, i64_neg(size), is_negative), limit, exponent > 62i);
}
