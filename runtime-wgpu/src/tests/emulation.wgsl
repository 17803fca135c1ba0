// A thread has one row of a left fragment, and half a row of sums. It reads a right fragment only
// when it multiplies.
struct Right {
  is_row_major: bool,
  at: u32,
  stride: u32,
}

var<private> own: u32;
var<workgroup> votes: atomic<u32>;

fn element(is_row_major: bool, at: u32, stride: u32, row: u32, column: u32) -> f32 {
  let place = select(vec2(column, row), vec2(row, column), is_row_major);
  return f32(halves[at + place.x * stride + place.y / 4u][place.y % 4u]);
}

fn load_left(is_row_major: bool, at: u32, stride: u32) -> mat4x4<f32> {
  var row: mat4x4<f32>;
  for (var depth = zero; depth < 16u; depth++) {
    row[depth / 4u][depth % 4u] = element(is_row_major, at, stride, own % 16u, depth);
  }
  return row;
}

fn multiply_add(left: mat4x4<f32>, right: Right, start: mat2x4<f32>) -> mat2x4<f32> {
  var sums = start;
  for (var term = zero; term < 128u; term++) {
    let depth = term % 16u;
    let column = own / 16u * 8u + term / 16u;
    let factor = element(right.is_row_major, right.at, right.stride, depth, column);
    sums[term / 64u][term / 16u % 4u] += left[depth / 4u][depth % 4u] * factor;
  }
  return sums;
}

fn load_sums(at: u32, stride: u32) -> mat2x4<f32> {
  let first = at + own % 16u * stride + own / 16u * 2u;
  return mat2x4(pool[first], pool[first + 1u]);
}

fn store_sums(sums: mat2x4<f32>, at: u32, stride: u32) {
  let first = at + own % 16u * stride + own / 16u * 2u;
  pool[first] = sums[0];
  pool[first + 1u] = sums[1];
}

// Over the whole workgroup, because what follows has barriers.
fn vote(yes: bool) -> bool {
  workgroupBarrier();
  atomicStore(&votes, 0u);
  workgroupBarrier();
  atomicOr(&votes, u32(yes));
  workgroupBarrier();
  return atomicLoad(&votes) != 0u;
}
