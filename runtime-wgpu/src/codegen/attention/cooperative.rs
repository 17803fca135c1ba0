//! Attention on matrix units.
//!
//! The workgroup stages a block of keys and values as `f16`s, and each [`Subgroup`] takes it in for its
//! own rows. Blocks that are [masked] for all its rows are left out.

use pleach_kernel::{Kernel, Role, Slot};

use super::masked::{self, Unmasked};
use super::range_guard::RangeGuard;
use super::subgroup::{Memory, Subgroup};
use super::{Operands, head_size, softmax};
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    Format, Frame, HalfPanel, Loader, Panel, QUAD_BYTES, Seat, Span, Spill, Tile, open_once,
};
use crate::codegen::wgsl::{Prepared, Shader};
use crate::codegen::{Capabilities, MatrixUnits};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cooperative {
    pub format: Format,
    pub subgroups: u32,
    /// The rows of one subgroup.
    pub rows: u32,
    pub keys: u32,
    /// The keys that pass through a subgroup's memory at a time.
    pub step: u32,
}

impl Cooperative {
    /// Whether it works in whole fragments, and the device can run it.
    pub fn fits(&self, kernel: &Kernel, caps: &Capabilities) -> bool {
        caps.matrix_units.is_some_and(|units| {
            [self.rows, self.step].iter().all(|size| size.is_multiple_of(units.side))
                && self.rows.is_multiple_of(softmax::rows_side_by_side(units))
                && self.keys.is_multiple_of(self.step)
                && units.threads(self.subgroups) <= caps.max_threads
                && self.spill(kernel, caps, units).is_some()
        })
    }

    /// The rows that pass through a subgroup's memory at a time.
    fn band(&self, units: MatrixUnits) -> u32 {
        units.side.max(softmax::rows_side_by_side(units))
    }

    /// The spill with as much padding as there is memory for.
    fn spill(&self, kernel: &Kernel, caps: &Capabilities, units: MatrixUnits) -> Option<Spill> {
        let rest = self.halves(kernel, units)[2].end() * HalfPanel::QUAD_BYTES
            + u32::from(self.format != Format::Half) * RangeGuard::MEMORY_BYTES
            + u32::from(masked::may_skip(kernel, self.keys)) * Unmasked::MEMORY_BYTES;
        let spills =
            [2, 1].map(|padding| Spill { rows: self.band(units), columns: self.step, padding });
        let bytes = |spill: &Spill| rest + self.subgroups * spill.quads() * QUAD_BYTES;
        spills.into_iter().find(|spill| bytes(spill) <= caps.workgroup_bytes)
    }

    /// The keys, the values and the weights.
    fn halves(&self, kernel: &Kernel, units: MatrixUnits) -> [HalfPanel; 3] {
        let Operands { key, score, value, .. } = Operands::of(kernel);
        let head = |role| (role, head_size(kernel, role).next_multiple_of(units.side));
        let halves = |panel, start| HalfPanel::new(panel, units, self.format, start);
        let block = (Role::Key, self.keys);
        let keys = halves(Panel::new(kernel, key, block, head(Role::Depth)), 0);
        let values = halves(Panel::new(kernel, value, head(Role::Column), block), keys.end());
        let weights = Panel::computed(score, self.subgroups * self.band(units), self.step);
        [keys, values, halves(weights, values.end())]
    }

    /// A format that is scaled has a [`RangeGuard`], which writes to `flags`.
    pub fn generate(&self, prepared: &Prepared, flags: Option<Slot>) -> ShaderPass {
        let (kernel, caps) = (&prepared.kernel, prepared.caps);
        let units = caps.matrix_units.expect("it fits the device");
        let shader = &mut Shader::new(prepared, units.threads(self.subgroups));
        let [keys, values, weights] = self.halves(kernel, units);
        let spill = self.spill(kernel, caps, units).expect("it fits the device");
        units.declare_memory(shader, weights.end(), self.subgroups * spill.quads());
        self.format.declare(shader);
        softmax::declare(shader);

        let tile = Tile {
            rows: self.subgroups * self.rows,
            columns: values.panel.outer,
            depth: self.keys,
        };
        let may_skip = masked::may_skip(kernel, self.keys);
        let group = if may_skip { masked::last_rows_first(shader, tile) } else { "group".into() };
        let mut frame = Frame::of_group(shader, tile, &group);
        let seat = Seat::new(shader, units, self.subgroups);
        let unmasked = may_skip.then(|| Unmasked::guess(shader, &mut frame, &seat, self.rows));

        let loaders = [keys, values].map(|halves| Loader::new(shader, halves));
        let depth = Span::new(Role::Depth, "0u", keys.panel.depth);
        let spans =
            |block: &Span| [[block.clone(), depth.clone()], [frame.columns.clone(), block.clone()]];
        let request = |shader: &mut Shader, block: &Span| {
            for (loader, spans) in loaders.iter().zip(spans(block)) {
                loader.request(shader, &frame.origin, spans.each_ref());
            }
        };
        let receive = |shader: &mut Shader, block: &Span| {
            for (loader, spans) in loaders.iter().zip(spans(block)) {
                loader.receive(shader, &frame.origin, spans.each_ref());
            }
        };
        frame.fetch_first(shader, |shader, block| {
            request(shader, block);
            flags.iter().for_each(|_| receive(shader, block));
        });

        let subgroup = Subgroup::new(
            shader,
            &frame,
            &seat,
            self.rows,
            Memory { keys, values, weights, spill },
        );
        let mut queries = subgroup.read_queries(shader);
        let guard = flags.and_then(|flags| RangeGuard::new(shader, &loaders, &mut queries, flags));
        let guard = guard.as_ref();
        let queries = subgroup.query_fragments(shader, &queries);

        let put = |shader: &mut Shader, block: &Span| {
            receive(shader, block);
            guard.iter().for_each(|guard| guard.observe_panels(shader));
            loaders.iter().for_each(|loader| loader.put(shader));
        };
        let attend = |shader: &mut Shader| {
            frame.pipeline(shader, put, request, |shader, counter| {
                subgroup.seat.work(shader, |shader| {
                    // Unrolled, a loop over all the keys is quicker, and one over a range is slower.
                    unmasked.iter().for_each(|_| open_once(shader));
                    subgroup.attend(shader, counter, &queries, guard);
                    unmasked.iter().for_each(|_| shader.close());
                });
            });
        };
        match &unmasked {
            None => attend(shader),
            Some(unmasked) => unmasked.each_range(shader, &subgroup, attend, |shader| {
                frame.fetch_first(shader, request);
            }),
        }

        guard.iter().for_each(|guard| guard.share(shader));
        subgroup.seat.work(shader, |shader| subgroup.store(shader, guard));
        shader.finish(frame.groups.clone())
    }
}
