const MASKED_INFINITY = 0x7f800000u;

// The bits of the greatest magnitude. Those of NaN come after those of infinity.
fn masked_size(x: vec4<f32>) -> u32 {
  let size = bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
  return max(max(size.x, size.y), max(size.z, size.w));
}

// What no product exceeds, however it is rounded, if the magnitudes in a query add up to `query`.
fn masked_bound(query: f32, greatest_key: u32) -> f32 {
  return query * bitcast<f32>(greatest_key) * 1.01f;
}

// A score whose gap to the top is from -110 to -inf has the weight 0. Just those gaps have a rank of
// MASKED_LAST_RANK or less.
const MASKED_LAST_RANK = 0xff800000u - 0xc2dc0000u;

fn masked_rank(gaps: vec4<f32>) -> vec4<u32> {
  return bitcast<vec4<u32>>(gaps) - 0xc2dc0000u;
}
