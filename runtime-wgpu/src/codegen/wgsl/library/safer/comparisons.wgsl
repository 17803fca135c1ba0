// An integer in the order of the floats, with both zeros alike.
fn f32_ordinal(x: f32) -> i32 {
  let bits = bitcast<i32>(x);
  return select(bits, -(bits & 0x7fffffffi), bits < 0i);
}

fn f32_eq(a: f32, b: f32) -> bool {
  return (f32_ordinal(a) == f32_ordinal(b)) & !f32_is_nan(a);
}

fn f32_ne(a: f32, b: f32) -> bool {
  return !f32_eq(a, b);
}

fn f32_lt(a: f32, b: f32) -> bool {
  return (f32_ordinal(a) < f32_ordinal(b)) & !(f32_is_nan(a) | f32_is_nan(b));
}

fn f32_le(a: f32, b: f32) -> bool {
  return f32_lt(a, b) | f32_eq(a, b);
}
