//! Moving a part of a register without a mask.

/// `bytes` as powers of two, the largest first: the offset and size of each.
pub(super) fn pieces(bytes: usize) -> impl Iterator<Item = (i32, i32)> {
    let bytes = bytes as i32;
    [32, 16, 8, 4, 2, 1]
        .into_iter()
        .filter(move |size| bytes & size != 0)
        .map(move |size| (bytes & -(2 * size), size))
}
