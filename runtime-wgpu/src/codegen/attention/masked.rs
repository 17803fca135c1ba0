//! Leaves out the blocks of keys that are masked for all of a workgroup's rows.
//!
//! A mask is just data, and a masked key still counts if its product is large enough, or it or its
//! value is not finite. So a few scores give a *guess* at the range of blocks that matter. Once those
//! are done, a *proof* reads the other keys, values and masks, and bounds their scores without taking
//! a product. If that does not show all their weights to be 0, they are done after all.

use pleach_graph::BinaryOp;
use pleach_kernel::{Inst, Kernel, Role, Value};

use super::Operands;
use super::softmax::{self, across_row};
use super::subgroup::Subgroup;
use crate::codegen::program::div_ceil;
use crate::codegen::tiles::{Frame, Greatest, Seat, Span, Tile, quad, span};
use crate::codegen::wgsl::{Shader, emit};

/// A score is taken for masked if a product of 0 makes it lower than this.
const MASKED_SCORE: f32 = -1000.0;

/// With no more blocks than this, the guess would cost more than it saves.
const FEW_BLOCKS: i64 = 2;

/// The proof mostly waits for loads, so each of its trips makes those of several blocks.
const KEYS_A_TRIP: u32 = 128;
const MAX_BLOCKS_A_TRIP: u32 = 4;

/// Whether the scores have a mask that varies with the keys, and never fall as their products rise.
pub(super) fn may_skip(kernel: &Kernel, block: u32) -> bool {
    let (body, dependence) = (&kernel.body, kernel.dependence());
    let (mut rises, mut has_mask) = (vec![false; body.len()], false);
    for value in body.needed_by([Operands::of(kernel).score], |_| false) {
        let (inst, is_rising) = (&body[value], |own: Value| rises[own.index()]);
        if !matches!(inst, Inst::Product(_)) && !inst.operands().into_iter().any(is_rising) {
            has_mask |= dependence[value.index()].meets(kernel.axes_of(Role::Key));
            continue;
        }
        let is_scale =
            |own| body.as_constant(own).is_some_and(|own| (1e-30..1e30).contains(&own.to_f64()));
        let keeps_order = match *inst {
            Inst::Product(_) | Inst::Narrow(..) => true,
            Inst::Binary(BinaryOp::Add | BinaryOp::Max, a, b) => is_rising(a) != is_rising(b),
            Inst::Binary(BinaryOp::Mul, a, b) => is_scale(a) || is_scale(b),
            Inst::Binary(BinaryOp::Div, _, b) | Inst::ExactDiv(_, b) => is_scale(b),
            Inst::Binary(BinaryOp::Sub, _, other) | Inst::Select(other, ..) => !is_rising(other),
            _ => false,
        };
        if !keeps_order {
            return false;
        }
        rises[value.index()] = true;
    }
    has_mask
        && kernel.extent(Role::Key).known().is_none_or(|keys| keys > FEW_BLOCKS * i64::from(block))
}

/// The workgroup's number in an order that starts with the last rows of every batch. Under a causal
/// mask those have the most to do.
pub(super) fn last_rows_first(shader: &mut Shader, tile: Tile) -> String {
    let kernel = shader.kernel();
    let counts = [kernel.extent(Role::Batch), div_ceil(&kernel.extent(Role::Row), tile.rows)];
    let (at, tiles) = (shader.digits("group", &counts), shader.dim(&counts[1]));
    shader.bind(format!("{} * {tiles} + {tiles} - 1u - {}", at[0], at[1]))
}

/// The keys from `start` to below `end`, which seem to be all that matter.
pub(super) struct Unmasked {
    start: String,
    end: String,
    keys: String,
    /// The bits of the greatest magnitude among the other keys, and whether the proof failed.
    greatest_key: Greatest,
    has_failed: Greatest,
}

impl Unmasked {
    pub const MEMORY_BYTES: u32 = 4 * Greatest::MEMORY_BYTES;

    /// Goes by the corners of each block in the so many `rows` of each subgroup. The depth of `frame`
    /// becomes a pair of variables, which start as the guess.
    pub fn guess(shader: &mut Shader, frame: &mut Frame, seat: &Seat, rows: u32) -> Self {
        let [before, after, greatest_key, has_failed] = [(); 4].map(|()| Greatest::new(shader));
        let (keys, size) = (frame.end.clone(), frame.tile.depth);
        let [from_end, end] = [(); 2].map(|()| shader.variable("0u"));
        let own = format!("{} * {size}u", seat.lane);
        let first = shader.open_range([&own, &keys], size * seat.units.lanes, &frame.length);
        let mut corners = Vec::new();
        for row in [0, rows - 1] {
            let row = format!("{} * {rows}u + {row}u", seat.subgroup);
            let row = frame.rows.spot(shader, &frame.origin, &row).unconditional();
            for key in [0, size - 1] {
                let corner = frame.depth(&first).spot(shader, &row, &format!("{key}u"));
                corners.push(corner.unconditional());
            }
        }
        let scores = softmax::scores_at(shader, &mut corners, "vec4(0f)");
        shader.open(&format!("if !all({scores} < vec4({MASKED_SCORE}f))"));
        emit!(shader, "{from_end} = max({from_end}, {keys} - {first});");
        emit!(shader, "{end} = {first} + {size}u;");
        shader.close();
        shader.close();
        Greatest::share(shader, &[(&before, from_end), (&after, end)]);

        let end = shader.snapshot(&after.load());
        let start = shader.snapshot(&format!("min({keys} - {}, {end})", before.load()));
        let end = shader.snapshot(&format!("min({end}, {keys})"));
        (frame.start, frame.end) = (shader.variable(&start), shader.variable(&end));
        Self { start, end, keys, greatest_key, has_failed }
    }

    /// Has `attend` go through the guess, and unless that is proved right, through the keys after and
    /// before it. `prepare` is called whenever the frame's depth has changed.
    pub fn each_range(
        &self,
        shader: &mut Shader,
        subgroup: &Subgroup,
        attend: impl FnOnce(&mut Shader),
        prepare: impl FnOnce(&mut Shader),
    ) {
        let (Self { start, end, keys, .. }, frame) = (self, subgroup.frame);
        let range = shader.open_loop(3, 1);
        attend(shader);
        emit!(shader, "if ({range} == 2u) | ({end} - {start} == {keys}) {{ break; }}");
        shader.open(&format!("if {range} == 0u"));
        self.prove(shader, subgroup);
        emit!(shader, "if {} == 0u {{ break; }}", self.has_failed.load());
        shader.close();
        emit!(shader, "{} = select(0u, {end}, {range} == 0u);", frame.start);
        emit!(shader, "{} = select({start}, {keys}, {range} == 0u);", frame.end);
        prepare(shader);
        shader.close();
    }

    fn prove(&self, shader: &mut Shader, subgroup: &Subgroup) {
        let greatest_key = self.greatest_key(shader, subgroup);
        Greatest::share(shader, &[(&self.greatest_key, greatest_key)]);
        let greatest_key = self.greatest_key.load();
        let has_failed = shader.variable("false");
        subgroup.seat.work(shader, |shader| {
            let bounds = Vec::from_iter(subgroup.read_queries(shader).iter().map(|query| {
                let sizes = query.iter().map(|quad| format!("softmax_sum(abs({quad}))"));
                let size = shader.snapshot(&Vec::from_iter(sizes).join(" + "));
                let size = across_row(shader, &size, |a, b| format!("{a} + {b}"));
                let bound = shader.snapshot(&format!("masked_bound({size}, {greatest_key})"));
                emit!(shader, "{has_failed} |= masked_size(vec4({bound})) >= MASKED_INFINITY;");
                format!("vec4({bound})")
            }));
            let worst = shader.variable("vec4(0u)");
            for block in self.open_other_blocks(shader, subgroup.frame) {
                let rows = subgroup.key_spots(shader, &block).into_iter().zip(&subgroup.rows);
                for ((mut spots, row), bound) in rows.zip(&bounds) {
                    for spots in spots.chunks_mut(4) {
                        let scores = softmax::scores_at(shader, spots, bound);
                        emit!(
                            shader,
                            "{worst} = max({worst}, masked_rank({scores} - {}));",
                            row.state.top
                        );
                    }
                }
            }
            shader.close();
            emit!(shader, "{has_failed} |= any({worst} > vec4(MASKED_LAST_RANK));");
        });
        Greatest::share(shader, &[(&self.has_failed, format!("u32({has_failed})"))]);
    }

    /// The bits of the greatest magnitude in this thread's pieces of the other keys. They are those of
    /// infinity, or more, if a key or a value is not finite.
    fn greatest_key(&self, shader: &mut Shader, subgroup: &Subgroup) -> String {
        shader.declare(include_str!("masked.wgsl"));
        let (frame, memory) = (subgroup.frame, &subgroup.memory);
        let [key, value] = [(); 2].map(|()| shader.variable("0u"));
        let depth = Span::new(Role::Depth, "0u", memory.keys.panel.depth);
        for block in self.open_other_blocks(shader, frame) {
            for (panel, spans, greatest) in [
                (memory.keys.panel, [&block, &depth], &key),
                (memory.values.panel, [&frame.columns, &block], &value),
            ] {
                for piece in panel.pieces(shader) {
                    let spots = panel.spots(shader, &frame.origin, spans, &piece);
                    for values in shader.evaluate(&span::points(&spots), panel.value).chunks(4) {
                        emit!(
                            shader,
                            "{greatest} = max({greatest}, masked_size({}));",
                            quad(values)
                        );
                    }
                }
            }
        }
        shader.close();
        format!("select({key}, MASKED_INFINITY, {value} >= MASKED_INFINITY)")
    }

    /// Opens a loop over the blocks outside the guess, and gives those of one trip. The last trip may
    /// repeat one.
    fn open_other_blocks(&self, shader: &mut Shader, frame: &Frame) -> Vec<Span> {
        let (Self { start, end, keys, .. }, size) = (self, frame.tile.depth);
        let blocks = (KEYS_A_TRIP / size).clamp(1, MAX_BLOCKS_A_TRIP);
        let count = shader.snapshot(&format!("{keys} - ({end} - {start})"));
        let first = shader.open_range(["0u", &count], blocks * size, &frame.length);
        let block = |block: u32| {
            let at = format!("{first} + {}u", block * size);
            let at = shader.snapshot(&format!("select({first}, {at}, {at} < {count})"));
            frame.depth(
                &shader.snapshot(&format!("select({at} + {end} - {start}, {at}, {at} < {start})")),
            )
        };
        (0..blocks).map(block).collect()
    }
}
