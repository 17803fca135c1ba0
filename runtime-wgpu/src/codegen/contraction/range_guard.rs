//! Keeps the range of `f32` in a product of [scaled](Scale) operands.
//!
//! For a result that is below its threshold, or not finite, the guard goes through the terms in plain
//! `f32`. It stops once they add up to the threshold, which is nearly always at once, and otherwise
//! ends with the result itself.

use pleach_kernel::{Inst, Kernel, Role};

use super::operands;
use crate::codegen::tiles::{
    BlockedSums, Frame, Greatest, Loader, Scale, Span, TINY_ERROR, Tile, new_sums, quad, span,
};
use crate::codegen::wgsl::{Shader, emit};

/// The attempts at a sum that may be given up early. One more sees every panel, so the last one fits.
const BRIEF_ATTEMPTS: u32 = 2;
pub(super) const ATTEMPTS: u32 = BRIEF_ATTEMPTS + 2;

/// The first look at whether an attempt is worth going on with comes after this many steps.
const FIRST_LOOK: u32 = 4;

/// The terms that are read between two tests for the threshold, so that their loads overlap.
const TERMS_AT_ONCE: u32 = 16;

pub(super) struct RangeGuard<'a> {
    scales: [&'a Scale; 2],
    /// The variable that holds each piece, and which of `watched` it belongs to.
    least: Vec<(&'a str, usize)>,
    watched: Vec<Watched>,
    /// Whether to make the slow paths quick, which costs the usual one a few percent.
    expects_trouble: bool,
}

/// The least ranks that a thread has seen in one row or column, or in a quad of them.
struct Watched {
    variable: String,
    /// The place in `least`, which has the tile's rows and then its columns.
    place: String,
    is_quad: bool,
}

impl<'a> RangeGuard<'a> {
    pub fn memory_bytes(tile: Tile) -> u32 {
        4 * (tile.rows + tile.columns) + 2 * Greatest::MEMORY_BYTES
    }

    /// The guard for `loaders`, if they are scaled.
    pub fn new(shader: &mut Shader, tile: Tile, loaders: &'a [Loader; 2]) -> Option<Self> {
        let scales = [loaders[0].scale.as_ref()?, loaders[1].scale.as_ref()?];
        let lines = tile.rows + tile.columns;
        shader.declare(&format!("var<workgroup> least: array<atomic<u32>, {lines}>;"));
        let line = shader.open_shared_loop(lines);
        emit!(shader, "atomicStore(&least[{line}], ~0u);");
        shader.close();

        let (mut least, mut watched) = (Vec::new(), Vec::<Watched>::new());
        for (loader, first) in loaders.iter().zip([0, tile.rows]) {
            let is_quad = !loader.halves.panel.layout.along_depth;
            for held in &loader.held {
                let place = format!("{first}u + {}", held.piece.outer);
                if watched.last().is_none_or(|last| last.place != place) {
                    let variable = shader.variable(if is_quad { "vec4(~0u)" } else { "~0u" });
                    watched.push(Watched { variable, place, is_quad });
                }
                least.push((&held.quads[0][..], watched.len() - 1));
            }
        }
        Some(Self { scales, least, watched, expects_trouble: !has_weights(shader.kernel()) })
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

    /// Leaves the loop over the depth if the scales already do not suit. Gradients and masked weights
    /// often begin with panels that are far smaller than the rest. It looks each time that the number
    /// of steps has doubled.
    pub fn give_up_early(&self, shader: &mut Shader, frame: &Frame, attempt: &str, counter: &str) {
        let depth = frame.tile.depth;
        let is_short = frame.length.known().is_some_and(|n| n <= (2 * FIRST_LOOK * depth).into());
        if is_short || !self.expects_trouble {
            return;
        }
        let steps = shader.bind(format!("({counter} - {}) / {depth}u + 1u", frame.start));
        let is_due = format!("({steps} >= {FIRST_LOOK}u) & (countOneBits({steps}) == 1u)");
        shader.open(&format!("if {is_due} & ({attempt} < {BRIEF_ATTEMPTS}u)"));
        Greatest::share(shader, &self.scales.map(Scale::offer));
        let [left, right] = self.scales.map(Scale::fits);
        emit!(shader, "if !({left} & {right}) {{ break; }}");
        shader.close();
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
        let [left, right] = self.scales;
        let threshold = self.threshold(shader, frame, [row, column]);
        let unscaled = format!("split_unscaled({sums}, {} + {})", left.exponent, right.exponent);
        let products = shader.variable(&unscaled);
        let is_wild = shader.snapshot(&format!("!split_is_finite({sums})"));
        let is_unproven = shader.variable(&format!("{is_wild} | (abs({sums}) < {threshold})"));

        shader.open(&format!("if any({is_unproven})"));
        let (size, plain) = (shader.variable("vec4(0f)"), new_sums(shader, 1, 1, "vec4(0f)"));
        let blocks = BlockedSums::new(shader, &plain, &frame.length, 1);
        let plain = &plain[0][0];
        let terms = if self.expects_trouble { TERMS_AT_ONCE } else { 1 };
        let first = shader.open_range([&frame.start, &frame.end], terms, &frame.length);
        blocks.step(shader, &first);
        let term = shader.open_loop(i64::from(terms), 1);
        let is_there = shader.bind(format!("{first} + {term} < {}", frame.end));
        let counter = shader.bind(format!("select({first}, {first} + {term}, {is_there})"));
        let at = Span::new(Role::Depth, &counter, 1).spot(shader, &frame.origin, "0u");
        let [a, b] = [(0, &frame.rows, row, 1), (1, &frame.columns, column, 4)].map(|side| {
            let (operand, span, offset, count) = side;
            let points = span::points(&span.spots(shader, &at, offset, count));
            let factors = quad(&shader.evaluate(&points, operands(shader.kernel())[operand]));
            shader.bind(format!("select(vec4(0f), {factors}, {is_there})"))
        });
        emit!(shader, "{plain} = fma({a}, {b}, {plain});");
        let [a, b] = [(a, left), (b, right)]
            .map(|(x, scale)| format!("split_scaled({x}, {})", scale.factor));
        emit!(shader, "{size} += abs({a} * {b});");
        shader.close();
        emit!(shader, "{is_unproven} &= {is_wild} | !({size} >= {threshold});");
        emit!(shader, "if !any({is_unproven} & !split_is_nan({plain})) {{ break; }}");
        shader.close();
        blocks.finish(shader);
        emit!(shader, "{products} = select({products}, {plain}, {is_unproven});");
        shader.close();
        shader.snapshot(&products)
    }

    /// The sum of magnitudes that terms must reach for the errors of tiny elements to stay within
    /// `sqrt(depth)` roundings, as those of a plain sum do. A row or column of zeros needs none.
    fn threshold(&self, shader: &mut Shader, frame: &Frame, [row, column]: [&str; 2]) -> String {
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
        let threshold = format!("({}) * (sqrt(f32({length})) * {TINY_ERROR})", errors.join(" + "));
        let is_zero = format!("max({}, {}) == vec4(~0u)", ranks[0], ranks[1]);
        shader.snapshot(&format!("select({threshold}, vec4(0f), {is_zero})"))
    }
}

/// Whether an operand is made of constants. It is gradients that span a wide range.
fn has_weights(kernel: &Kernel) -> bool {
    operands(kernel).into_iter().any(|operand| {
        kernel.body.needed_by([operand], |_| false).into_iter().all(|value| {
            !matches!(kernel.body[value], Inst::Load { input, .. } if !kernel.inputs[input].constant)
        })
    })
}
