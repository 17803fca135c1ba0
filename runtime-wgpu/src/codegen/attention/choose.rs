//! Which schedules are worth a pipeline. The tuner has the last word.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role};

use super::cooperative::Cooperative;
use super::decode::Decode;
use super::softmax::rows_side_by_side;
use super::tiled::Tiled;
use super::{Attention, Operands, head_size};
use crate::codegen::tiles::{Format, MAX_PARTS, extent};
use crate::codegen::{Capabilities, MatrixUnits};

/// With more rows than this to a batch, sharing keys among them pays.
const MAX_DECODE_ROWS: f64 = 8.0;

/// A workgroup gets through so many keys in the time that joining parts would take.
const KEYS_PER_PART: f64 = 512.0;

/// The most promising first.
pub(super) fn candidates(kernel: &Kernel, sizes: &Sizes, caps: &Capabilities) -> Vec<Attention> {
    let [batches, rows, keys] =
        [Role::Batch, Role::Row, Role::Key].map(|role| extent(kernel, role, sizes));
    let first_that_fits = |schedules: Vec<Attention>| {
        schedules.into_iter().find(|schedule| schedule.fits(kernel, caps))
    };
    let busy = f64::from(caps.busy_groups());
    let fills =
        |tile_rows: f64| batches * (rows / tile_rows).ceil() >= busy && rows > tile_rows / 2.0;

    let block = if keys <= KEYS_PER_PART { keys as u32 } else { 256 };
    let threads = block.next_power_of_two().clamp(64, caps.max_threads);
    let parts = (4.0 * busy / (batches * rows)).min(keys / KEYS_PER_PART) as u32;
    let decode = |parts| first_that_fits(vec![Attention::Decode(Decode { threads, parts })]);
    let decode = decode(parts.clamp(1, MAX_PARTS).next_power_of_two());
    let (large, small) =
        (first_that_fits(tiled(kernel, true)), first_that_fits(tiled(kernel, false)));
    let offered = Format::offered(Operands::of(kernel).types, caps);
    let cooperative = |shape| {
        offered.and_then(|(format, units)| first_that_fits(cooperative(format, units, shape)))
    };

    // A subgroup has registers for two fragments of rows only if its heads are narrow.
    let is_narrow = [Role::Depth, Role::Column].iter().all(|&role| head_size(kernel, role) <= 64);
    let is_half = offered.is_some_and(|(format, _)| format == Format::Half);
    let ranked = if rows <= MAX_DECODE_ROWS {
        vec![decode]
    } else if is_half && is_narrow && fills(128.0) {
        let tall = cooperative([8, 2, 4]).filter(|_| fills(256.0));
        vec![cooperative([4, 2, 2]), cooperative([2, 2, 2]), tall]
    } else if is_half && fills(128.0) {
        vec![cooperative([8, 1, 2]), cooperative([4, 1, 4])]
    } else if fills(128.0) {
        let tall = cooperative([8, 2, 2]).filter(|_| is_narrow && fills(256.0));
        vec![tall, cooperative([8, 1, 2]), large, small]
    } else if is_half || keys > KEYS_PER_PART {
        vec![cooperative([4, 1, 4]), small, decode.filter(|_| !fills(16.0))]
    } else {
        vec![small, decode.filter(|_| !fills(16.0))]
    };
    let mut schedules: Vec<_> = ranked.into_iter().flatten().collect();
    if schedules.is_empty() {
        schedules.extend(large.or(small).or(decode));
    }
    schedules.dedup();
    schedules.truncate(if caps.software { 1 } else { schedules.len() });
    schedules
}

/// The best first; later ones need less of the device.
fn tiled(kernel: &Kernel, is_large: bool) -> Vec<Attention> {
    const SHAPES: [[u32; 3]; 5] =
        [[128, 64, 32], [32, 64, 32], [32, 64, 16], [16, 64, 16], [16, 32, 8]];
    let across = if head_size(kernel, Role::Column) <= 32 { 8 } else { 16 };
    let schedule = |&[rows, keys, chunk]: &[u32; 3]| {
        let across = across.min(keys / 4);
        Attention::Tiled(Tiled { rows, keys, chunk, down: (rows / 4).min(256 / across), across })
    };
    SHAPES[usize::from(!is_large)..].iter().map(schedule).collect()
}

/// Likewise, for so many subgroups, and so many fragments of rows for each and of keys in a block.
fn cooperative(
    format: Format,
    units: MatrixUnits,
    [subgroups, high, keys]: [u32; 3],
) -> Vec<Attention> {
    let (rows, step) = ((high * units.side).max(rows_side_by_side(units)), units.side);
    let schedule = |count| Cooperative { format, subgroups, rows, keys: count * step, step };
    [4, 2, 1]
        .into_iter()
        .filter(|&count| count <= keys)
        .map(schedule)
        .map(Attention::Cooperative)
        .collect()
}
