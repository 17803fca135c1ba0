//! `f32` products on matrix units that take only `f16`.
//!
//! Each operand is scaled by a power of two that suits the workgroup's panels, and written as
//! `high + low / 2048`. Three products of those planes keep the precision of `f32`.
//!
//! They do not keep its range. A scaled element below 2^-13 is *tiny*: it is off by up to 2^-36,
//! however small it is. That is lost in the rounding of a sum whose terms are large enough, and a
//! result that is large enough proves that they are. For any other result, and for one that is not
//! finite, a [`Guard`] goes through the terms in plain `f32`. It stops once they add up to that
//! proof, which is nearly always at once, and otherwise ends with the result itself.

use pleach_kernel::Role;

use super::fragments::Feed;
use super::frame::{Blocks, Frame, Tile};
use super::operands;
use super::registers::new_sums;
use super::span::{self, Span, quad};
use crate::wgsl::{Shader, emit};

/// What the low plane is multiplied by.
pub(crate) const LOW_WEIGHT: &str = "0x1p-11f";

/// The error of a tiny element, over that of one rounding in `f32`.
pub(crate) const TINY_ERROR: &str = "0x1p-12f";

/// The greatest of a `u32` over the workgroup.
pub(crate) struct Greatest(String);

impl Greatest {
    pub const MEMORY_BYTES: u32 = 16;

    pub fn new(shader: &mut Shader) -> Self {
        let name = shader.name("greatest");
        shader.declare(&format!("var<workgroup> {name}: atomic<u32>;"));
        emit!(shader, "if thread == 0u {{ atomicStore(&{name}, 0u); }}");
        Self(name)
    }

    /// Has every thread contribute its own value to each of `offers`.
    pub fn share(shader: &mut Shader, offers: &[(&Self, String)]) {
        shader.line("workgroupBarrier();");
        for (Self(name), own) in offers {
            let greatest = shader.snapshot(&format!("subgroupMax({own})"));
            emit!(shader, "if subgroup_invocation_id == 0u {{ atomicMax(&{name}, {greatest}); }}");
        }
        shader.line("workgroupBarrier();");
    }

    pub fn load(&self) -> String {
        format!("atomicLoad(&{})", self.0)
    }
}

/// The power of two by which a workgroup scales an operand.
pub(crate) struct Scale {
    pub exponent: String,
    pub factor: String,
    /// The greatest magnitude that this thread has seen, and that any has shared.
    own: String,
    shared: Greatest,
}

impl Scale {
    pub fn new(shader: &mut Shader) -> Self {
        let [exponent, factor, own] = ["0i", "1f", "0f"].map(|initial| shader.variable(initial));
        Self { exponent, factor, own, shared: Greatest::new(shader) }
    }

    pub fn observe(&self, shader: &mut Shader, quad: &str) {
        emit!(shader, "{0} = max({0}, split_greatest({quad}));", self.own);
    }

    /// What this thread has seen, to [share](Greatest::share).
    pub fn offer(&self) -> (&Greatest, String) {
        (&self.shared, format!("bitcast<u32>({})", self.own))
    }

    /// Suits `scales` to what all threads have seen.
    pub fn guess(shader: &mut Shader, scales: [&Self; 2]) {
        Greatest::share(shader, &scales.map(Self::offer));
        scales.iter().for_each(|scale| scale.adjust(shader));
    }

    /// The magnitude that was shared, scaled.
    pub fn greatest(&self) -> String {
        format!("(bitcast<f32>({}) * {})", self.shared.load(), self.factor)
    }

    fn adjust(&self, shader: &mut Shader) {
        let Self { exponent, factor, .. } = self;
        emit!(shader, "{exponent} = {};", self.wanted());
        emit!(shader, "{factor} = power_of_two({exponent});");
    }

    /// Whether the magnitude that was shared neither overflows nor wastes much of the range.
    fn fits(&self) -> String {
        format!("(abs({} - {}) <= 5i)", self.wanted(), self.exponent)
    }

    fn wanted(&self) -> String {
        format!("split_exponent(bitcast<f32>({}))", self.shared.load())
    }
}

/// Keeps the range of `f32` in a product of scaled operands.
pub(super) struct Guard<'a> {
    scales: [&'a Scale; 2],
    /// The variable that holds each piece, and which of `watched` it belongs to.
    least: Vec<(&'a str, usize)>,
    watched: Vec<Watched>,
}

/// The least ranks that a thread has seen in one row or column, or in a quad of them.
struct Watched {
    variable: String,
    /// The place in `least`, which has the tile's rows and then its columns.
    place: String,
    is_quad: bool,
}

impl<'a> Guard<'a> {
    pub fn memory_bytes(tile: Tile) -> u32 {
        4 * (tile.rows + tile.columns) + 2 * Greatest::MEMORY_BYTES
    }

    /// The guard for `feeds`, if they are scaled.
    pub fn new(shader: &mut Shader, tile: Tile, feeds: &'a [Feed; 2]) -> Option<Self> {
        let scales = [feeds[0].scale.as_ref()?, feeds[1].scale.as_ref()?];
        let lines = tile.rows + tile.columns;
        shader.declare(&format!("var<workgroup> least: array<atomic<u32>, {lines}>;"));
        let line = shader.open_shared_loop(lines);
        emit!(shader, "atomicStore(&least[{line}], ~0u);");
        shader.close();

        let (mut least, mut watched) = (Vec::new(), Vec::<Watched>::new());
        for (feed, first) in feeds.iter().zip([0, tile.rows]) {
            let is_quad = !feed.halves.panel.along_depth;
            for (piece, held) in &feed.held {
                let place = format!("{first}u + {}", piece.outer);
                if watched.last().is_none_or(|last| last.place != place) {
                    let variable = shader.variable(if is_quad { "vec4(~0u)" } else { "~0u" });
                    watched.push(Watched { variable, place, is_quad });
                }
                least.push((&held[0][..], watched.len() - 1));
            }
        }
        Some(Self { scales, least, watched })
    }

    /// Suits the scales to the panels that have been read and observed.
    pub fn guess(&self, shader: &mut Shader) {
        Scale::guess(shader, self.scales);
    }

    /// Takes note of the least magnitudes in the panels that have been read.
    pub fn observe(&self, shader: &mut Shader) {
        for &(held, watched) in &self.least {
            let Watched { variable, is_quad, .. } = &self.watched[watched];
            let rank = if *is_quad { "split_rank" } else { "split_least_rank" };
            emit!(shader, "{variable} = min({variable}, {rank}({held}));");
        }
    }

    /// Leaves the loop if the scales suited all panels. Otherwise makes them do so.
    pub fn accept_or_adjust(&self, shader: &mut Shader) {
        for Watched { variable, place, is_quad } in &self.watched {
            let ranks =
                if *is_quad { span::components(variable).to_vec() } else { vec![variable.clone()] };
            for (lane, rank) in ranks.iter().enumerate() {
                emit!(shader, "atomicMin(&least[{place} + {lane}u], {rank});");
            }
        }
        Greatest::share(shader, &self.scales.map(Scale::offer));
        let [left, right] = self.scales.map(Scale::fits);
        emit!(shader, "if {left} & {right} {{ break; }}");
        self.scales.iter().for_each(|scale| scale.adjust(shader));
    }

    /// The true products for the quad of scaled `sums` at these offsets in the tile.
    pub fn settle(
        &self,
        shader: &mut Shader,
        frame: &Frame,
        [row, column]: [&str; 2],
        sums: &str,
    ) -> String {
        let (wired, [left, right]) = (frame.wired, self.scales);
        let proof = self.proof(shader, frame, [row, column]);
        let unscaled = format!("split_unscaled({sums}, {} + {})", left.exponent, right.exponent);
        let products = shader.variable(&unscaled);
        let is_wild = shader.snapshot(&format!("!split_is_finite({sums})"));
        let in_doubt = shader.variable(&format!("{is_wild} | (abs({sums}) < {proof})"));

        shader.open(&format!("if any({in_doubt})"));
        let (size, plain) = (shader.variable("vec4(0f)"), new_sums(shader, 1, 1));
        let blocks = Blocks::new(shader, &plain, &frame.length, 1);
        let plain = &plain[0][0];
        let counter = shader.open_range([&frame.start, &frame.end], 1, &frame.length);
        blocks.step(shader, &counter);
        let at =
            Span::new(Role::Depth, &counter, 1).spot(shader, &wired.kernel, &frame.origin, "0u");
        let sides = [(&frame.rows, row, 1), (&frame.columns, column, 4)];
        let mut sides =
            sides.into_iter().zip(operands(&wired.kernel)).map(|((span, offset, count), value)| {
                let spots = span.spots(shader, &wired.kernel, &at, offset, count);
                let spots: Vec<_> = spots.into_iter().map(|spot| spot.point).collect();
                quad(&shader.evaluate(wired, &spots, value))
            });
        let (a, b) = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
        emit!(shader, "{plain} = fma({a}, {b}, {plain});");
        let [a, b] = [(a, left), (b, right)]
            .map(|(x, scale)| format!("split_scaled({x}, {})", scale.factor));
        emit!(shader, "{size} += abs({a} * {b});");
        emit!(shader, "{in_doubt} &= {is_wild} | !({size} >= {proof});");
        emit!(shader, "if !any({in_doubt} & !split_is_nan({plain})) {{ break; }}");
        shader.close();
        blocks.finish(shader);
        emit!(shader, "{products} = select({products}, {plain}, {in_doubt});");
        shader.close();
        shader.snapshot(&products)
    }

    /// The sum of magnitudes that terms must reach for the errors of tiny elements to stay within
    /// `sqrt(depth)` roundings, as those of a plain sum do. A row or column of zeros needs none.
    fn proof(&self, shader: &mut Shader, frame: &Frame, [row, column]: [&str; 2]) -> String {
        let rank = |place: String| format!("atomicLoad(&least[{place}])");
        let columns =
            [0, 1, 2, 3].map(|lane| rank(format!("{column} + {}u", frame.tile.rows + lane)));
        let ranks =
            [quad(&[rank(row.to_owned())]), quad(&columns)].map(|rank| shader.snapshot(&rank));
        let errors = [0, 1].map(|side| {
            let is_tiny =
                format!("{} < vec4(split_tiny_rank({}))", ranks[side], self.scales[side].exponent);
            format!("select(vec4(0f), vec4({}), {is_tiny})", self.scales[1 - side].greatest())
        });
        let length = shader.dim(&frame.length);
        let proof = format!("({}) * (sqrt(f32({length})) * {TINY_ERROR})", errors.join(" + "));
        let is_zero = format!("max({}, {}) == vec4(~0u)", ranks[0], ranks[1]);
        shader.snapshot(&format!("select({proof}, vec4(0f), {is_zero})"))
    }
}
