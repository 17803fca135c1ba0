//! Which plans are worth a pipeline. The tuner has the last word.

use pleach_graph::Sizes;
use pleach_kernel::{Kernel, Role};

use super::cooperative::Cooperative;
use super::decode::Decode;
use super::tiled::Tiled;
use super::{Operands, Plan, head_size};
use crate::caps::Caps;
use crate::contraction::choose::{UNITS, extent};
use crate::contraction::fragments::Format;
use crate::contraction::parts::MAX_PARTS;

/// With more rows than this to a batch, sharing keys among them pays.
const MAX_DECODE_ROWS: f64 = 8.0;

/// A workgroup gets through so many keys in the time that joining parts would take.
const KEYS_PER_PART: f64 = 512.0;

/// The most promising first.
pub(super) fn plans(kernel: &Kernel, sizes: &Sizes, caps: &Caps) -> Vec<Plan> {
    let [batches, rows, keys] =
        [Role::Batch, Role::Row, Role::Key].map(|role| extent(kernel, role, sizes));
    let first_that_fits = |plans: Vec<Plan>| plans.into_iter().find(|plan| plan.fits(kernel, caps));
    let fills =
        |tile_rows: f64| batches * (rows / tile_rows).ceil() >= UNITS && rows > tile_rows / 2.0;

    let threads = (keys as u32).min(256).next_power_of_two().clamp(64, caps.threads());
    let parts = (4.0 * UNITS / (batches * rows)).min(keys / KEYS_PER_PART) as u32;
    let decode = |parts| first_that_fits(vec![Plan::Decode(Decode { threads, parts })]);
    let decode = decode(parts.clamp(1, MAX_PARTS).next_power_of_two());
    let (large, small) =
        (first_that_fits(tiled(kernel, true)), first_that_fits(tiled(kernel, false)));
    let format = Format::for_precision(Operands::of(kernel).precision, caps);
    let cooperative =
        |is_large| format.and_then(|format| first_that_fits(cooperative(kernel, format, is_large)));

    let ranked = if rows <= MAX_DECODE_ROWS {
        vec![decode]
    } else if fills(128.0) {
        vec![cooperative(true), cooperative(false), large.filter(|_| format != Some(Format::Half))]
    } else if fills(16.0) {
        vec![
            cooperative(false).filter(|_| format == Some(Format::Half) || keys > KEYS_PER_PART),
            small,
            large,
        ]
    } else {
        vec![small, decode]
    };
    let mut plans: Vec<_> = ranked.into_iter().flatten().collect();
    if plans.is_empty() {
        plans.extend(large.or(small).or(decode));
    }
    plans.dedup();
    plans.truncate(if caps.software { 1 } else { plans.len() });
    plans
}

/// The best first; later ones need less of the device.
fn tiled(kernel: &Kernel, is_large: bool) -> Vec<Plan> {
    let across = if head_size(kernel, Role::Column) <= 32 { 8 } else { 16 };
    let shapes: &[_] = if is_large {
        &[(64, 64, 32), (32, 64, 16), (32, 32, 16)]
    } else {
        &[(32, 64, 32), (16, 64, 16), (16, 32, 8)]
    };
    let plan = |&(rows, keys, chunk): &(u32, u32, u32)| {
        let across = across.min(keys / 4);
        Plan::Tiled(Tiled { rows, keys, chunk, down: (rows / 4).min(128 / across), across })
    };
    shapes.iter().map(plan).collect()
}

/// Likewise.
fn cooperative(kernel: &Kernel, format: Format, is_large: bool) -> Vec<Plan> {
    let is_narrow = [Role::Depth, Role::Column].iter().all(|&role| head_size(kernel, role) <= 64);
    let rows = if is_large && is_narrow { 32 } else { 16 };
    let plan =
        |(keys, step)| Plan::Cooperative(Cooperative { format, subgroups: 4, rows, keys, step });
    [(64, 32), (32, 32), (32, 16), (16, 16)].map(plan).into()
}
