//! Keeps the range of `f32` in attention on scaled operands.
//!
//! A subgroup with a product or a result that is below its [threshold](Scale)
//! raises a *flag* for its rows, and a second pass computes those in plain `f32`.

use pleach_graph::Dim;
use pleach_kernel::{Kernel, Role, Slot};

use super::head_size;
use super::softmax::{WEIGHT_EXPONENT, across_row, fold};
use crate::codegen::program::div_ceil;
use crate::codegen::tiles::{Frame, Greatest, Loader, Scale, TINY_ERROR};
use crate::codegen::wgsl::{Shader, emit};

/// The errors of tiny elements may add up to this many roundings of a long sum.
const ROUNDINGS: u32 = 32;

/// The variables with which one thread watches its rows.
pub(super) struct RangeGuard<'a> {
    keys: Watched<'a>,
    values: Watched<'a>,
    rows: Vec<WatchedRow>,
    is_raised: String,
    flags: Slot,
}

struct WatchedRow {
    /// That of its query's scale.
    exponent: String,
    /// The greatest magnitude in its query, scaled, and the least rank there.
    greatest: String,
    least: String,
    least_product: String,
    /// At least as many as its weights that were tiny.
    tiny_weights: String,
}

/// A staged operand, and the least rank among its elements.
struct Watched<'a> {
    loader: &'a Loader,
    scale: &'a Scale,
    least: String,
    has_tiny: Greatest,
}

/// The size of the flags: a word for each group of `rows`.
pub(super) fn flag_bytes(kernel: &Kernel, rows: u32) -> Dim {
    kernel.extent(Role::Batch) * div_ceil(&kernel.extent(Role::Row), rows) * 4
}

impl<'a> RangeGuard<'a> {
    pub const MEMORY_BYTES: u32 = 4 * Greatest::MEMORY_BYTES;

    /// Guesses the scales of `loaders` from what they hold, and scales this thread's quads of `queries`.
    pub fn new(
        shader: &mut Shader,
        loaders: &'a [Loader; 2],
        queries: &mut [Vec<String>],
        flags: Slot,
    ) -> Option<Self> {
        let [keys, values] = loaders.each_ref().map(|loader| {
            loader.observe(shader);
            let (least, has_tiny) = (shader.variable("~0u"), Greatest::new(shader));
            Some(Watched { loader, scale: loader.scale.as_ref()?, least, has_tiny })
        });
        let (keys, values) = (keys?, values?);
        Scale::guess(shader, [keys.scale, values.scale]);

        let rows = queries.iter_mut().map(|query| WatchedRow::new(shader, query)).collect();
        Some(Self { keys, values, rows, is_raised: shader.variable("false"), flags })
    }

    pub fn observe_panels(&self, shader: &mut Shader) {
        for Watched { loader, least, .. } in [&self.keys, &self.values] {
            let quads: Vec<_> = loader.held.iter().map(|held| held.quads[0].clone()).collect();
            let rank = fold(shader, &quads, "min", "split_least_rank");
            emit!(shader, "{least} = min({least}, {rank});");
        }
    }

    /// The true products for quads of `scaled` ones in `row`.
    pub fn unscale_products(
        &self,
        shader: &mut Shader,
        row: usize,
        scaled: &[String],
    ) -> Vec<String> {
        let least = fold(shader, scaled, "min", "split_least");
        emit!(shader, "{0} = min({0}, {least});", self.rows[row].least_product);
        let inverse = shader.snapshot(&format!(
            "power_of_two(clamp(-{}, -100i, 100i))",
            self.product_exponent(row)
        ));
        scaled.iter().map(|quad| shader.snapshot(&format!("{quad} * {inverse}"))).collect()
    }

    pub fn observe_weights(&self, shader: &mut Shader, row: usize, weights: &[String]) {
        let is_tiny = format!(
            "{} < split_tiny_rank({WEIGHT_EXPONENT}i)",
            fold(shader, weights, "min", "split_least_rank")
        );
        emit!(
            shader,
            "{} += select(0f, {}f, {is_tiny});",
            self.rows[row].tiny_weights,
            4 * weights.len()
        );
    }

    /// Has all threads tell what they saw in the panels.
    pub fn share(&self, shader: &mut Shader) {
        let offers =
            [&self.keys, &self.values].map(|Watched { scale, least, has_tiny, .. }| {
                [
                    scale.offer(),
                    (has_tiny, format!("u32({least} < split_tiny_rank({}))", scale.exponent)),
                ]
            });
        Greatest::share(shader, offers.as_flattened());
    }

    /// Judges the products of `row`, and gives the magnitude that its scaled sums must reach.
    pub fn threshold(&self, shader: &mut Shader, row: usize, total: &str) -> String {
        let [keys, values] =
            [&self.keys, &self.values].map(|watched| shader.snapshot(&watched.scale.greatest()));
        let WatchedRow { exponent, greatest: query, least, .. } = &self.rows[row];
        let overflows = format!(
            "any(bitcast<vec3<u32>>(vec3({query}, {keys}, {values})) > vec3(bitcast<u32>(0x1p15f)))"
        );
        self.raise(shader, &format!("{overflows} | (abs({}) > 100i)", self.product_exponent(row)));

        let terms = head_size(shader.kernel(), Role::Depth).div_ceil(ROUNDINGS);
        let of_query = format!("select(0f, {keys}, {least} < split_tiny_rank({exponent}))");
        let of_keys = format!("f32({}) * {query}", self.keys.has_tiny.load());
        self.raise(
            shader,
            &format!(
                "{} < ({of_query} + {of_keys}) * {terms}f * {TINY_ERROR}",
                self.rows[row].least_product
            ),
        );

        let tiny = across_row(shader, &self.rows[row].tiny_weights, |a, b| format!("{a} + {b}"));
        let of_weights = format!("ceil({tiny} / {ROUNDINGS}f) * {values}");
        let of_values =
            format!("f32({}) * {total} * 0x1p{WEIGHT_EXPONENT}f", self.values.has_tiny.load());
        shader.snapshot(&format!("({of_weights} + {of_values}) * {TINY_ERROR}"))
    }

    /// Holds a quad of `sums` to `threshold`, and gives the true values of their `scaled` results.
    pub fn unscale_results(
        &self,
        shader: &mut Shader,
        sums: &str,
        threshold: &str,
        scaled: &str,
    ) -> String {
        self.raise(shader, &format!("split_least({sums}) < {threshold}"));
        shader.snapshot(&format!("split_unscaled({scaled}, {})", self.values.scale.exponent))
    }

    /// Writes the flag of a subgroup, which has so many `rows`.
    pub fn report(&self, shader: &mut Shader, frame: &Frame, rows: u32) {
        let kernel = shader.kernel();
        let flag = shader.snapshot(&format!("u32(subgroupAny({}))", self.is_raised));
        let count = shader.dim(&div_ceil(&kernel.extent(Role::Row), rows));
        let own = shader.bind(format!("{} / {rows}u + subgroup_id", frame.rows.first));
        let at = format!("{} * {count} + {own}", frame.batch);
        let write = shader.write(self.flags, &flag_bytes(kernel, rows), &at, &[flag]);
        emit!(shader, "if ({own} < {count}) & (subgroup_invocation_id == 0u) {{ {write} }}");
    }

    fn product_exponent(&self, row: usize) -> String {
        format!("({} + {})", self.rows[row].exponent, self.keys.scale.exponent)
    }

    fn raise(&self, shader: &mut Shader, condition: &str) {
        emit!(shader, "{} |= {condition};", self.is_raised);
    }
}

impl WatchedRow {
    /// Scales this thread's quads of the row's `query`.
    fn new(shader: &mut Shader, query: &mut [String]) -> Self {
        let greatest = fold(shader, query, "max", "split_greatest");
        let greatest = across_row(shader, &greatest, |a, b| format!("max({a}, {b})"));
        let least = fold(shader, query, "min", "split_least_rank");
        let least = across_row(shader, &least, |a, b| format!("min({a}, {b})"));
        let exponent = shader.snapshot(&format!("split_exponent({greatest})"));
        let factor = shader.snapshot(&format!("power_of_two({exponent})"));
        query.iter_mut().for_each(|quad| *quad = shader.snapshot(&format!("{quad} * {factor}")));
        let greatest = shader.snapshot(&format!("{greatest} * {factor}"));
        let [least_product, tiny_weights] = ["0x1p127f", "0f"].map(|own| shader.variable(own));
        Self { exponent, greatest, least, least_product, tiny_weights }
    }
}
