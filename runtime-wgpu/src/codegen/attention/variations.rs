//! The schedules that a search tries in place of one that is offered.

use pleach_kernel::{Kernel, Variation, combinations};

use super::{Attention, Cooperative, Decode, Tiled};
use crate::codegen::Capabilities;

/// `offered`, and others of its family that the device can run.
pub(crate) fn variations(
    kernel: &Kernel,
    offered: Attention,
    caps: &Capabilities,
) -> Vec<Variation> {
    let others: Vec<Attention> = match offered {
        Attention::Tiled(own) => {
            let tiled = |[rows, keys, chunk]: [u32; 3]| {
                let across = own.across.min(keys / 4);
                Tiled { rows, keys, chunk, down: (rows / 4).min(256 / across), across }
            };
            let all = combinations([&[16, 32, 64, 128], &[32, 64], &[8, 16, 32]]);
            all.map(tiled).map(Attention::Tiled).collect()
        }
        Attention::Cooperative(Cooperative { format, .. }) => {
            let side = caps.matrix_units.map_or(0, |units| units.side);
            let cooperative = |[subgroups, fragments @ ..]: [u32; 4]| {
                let [rows, keys, step] = fragments.map(|count| count * side);
                Cooperative { format, subgroups, rows, keys, step }
            };
            let all = combinations([&[1, 2, 4, 8], &[1, 2], &[1, 2, 3, 4], &[1, 2]]);
            all.map(cooperative).map(Attention::Cooperative).collect()
        }
        Attention::Decode(_) => combinations([&[64, 128, 256, 512], &[1, 2, 4, 8, 16, 32]])
            .map(|[threads, parts]| Attention::Decode(Decode { threads, parts }))
            .collect(),
    };
    let variation = |own: Attention| Variation { numbers: numbers(own), schedule: own.into() };
    let others = others.into_iter().filter(|own| own.fits(kernel, caps));
    [offered].into_iter().chain(others).map(variation).collect()
}

fn numbers(own: Attention) -> Vec<u32> {
    match own {
        Attention::Tiled(own) => vec![own.rows, own.keys, own.chunk],
        Attention::Cooperative(own) => vec![own.subgroups, own.rows, own.keys, own.step],
        Attention::Decode(own) => vec![own.threads, own.parts],
    }
}
