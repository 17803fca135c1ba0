//! Attention on matrix units.
//!
//! The workgroup stages a block of keys and values as `f16`s. Each subgroup keeps the fragments of
//! its own queries and sums, and goes through the block a *step* of keys at a time. Threads cannot
//! reach the elements of a fragment, so scores are spilled to workgroup memory, where each row
//! belongs to one or two threads. Shrinking the sums takes the same detour, so a row's top is raised
//! only when a weight would otherwise outgrow `f16`. Values in the range of `f16` cannot overflow the
//! sums, so those are not scaled by the total, and each thread keeps its own part of that.

use pleach_kernel::{Kernel, Role, Slot};

use super::range_guard::RangeGuard;
use super::softmax::{self, Row, WEIGHT_EXPONENT, across_row};
use super::{Operands, head_size};
use crate::codegen::program::ShaderPass;
use crate::codegen::tiles::{
    FRAGMENT, Format, Frame, HalfPanel, Loader, NO_SUMS, Panel, QUAD_BYTES, SUBGROUP, Side, Span,
    Spill, Spot, Tile, declare_memory, multiply_add, new_sums, product, quad, rounded, span,
    synchronize,
};
use crate::codegen::wgsl::{Prepared, Shader, emit};

/// How far a score may be above the top: a scaled weight then stays below 2^15.
const HEADROOM: f32 = 4.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cooperative {
    pub format: Format,
    pub subgroups: u32,
    /// The rows of one subgroup: one fragment's, or two.
    pub rows: u32,
    pub keys: u32,
    pub step: u32,
}

/// One thread's view of its subgroup's work.
struct Subgroup<'a> {
    schedule: Cooperative,
    frame: &'a Frame,
    /// Where the queries, and then the weights, become fragments.
    weights: HalfPanel,
    spill: Spill,
    /// The subgroup's first row in the tile, and this thread's row in the subgroup.
    first_row: String,
    row: String,
    spot: Spot,
    state: Row,
    /// For each fragment of rows, one for each fragment of columns.
    sums: Vec<Vec<String>>,
}

/// For each fragment of rows or columns, the planes of each fragment in depth.
type Fragments = Vec<Vec<Vec<String>>>;

impl Cooperative {
    pub fn threads(&self) -> u32 {
        self.subgroups * SUBGROUP
    }

    pub fn memory_bytes(&self, kernel: &Kernel) -> u32 {
        self.halves(kernel)[2].end() * HalfPanel::QUAD_BYTES
            + self.subgroups * self.spill().quads() * QUAD_BYTES
            + RangeGuard::MEMORY_BYTES
    }

    fn spill(&self) -> Spill {
        Spill { rows: self.rows, columns: self.step }
    }

    /// The keys, the values and the weights.
    fn halves(&self, kernel: &Kernel) -> [HalfPanel; 3] {
        let Operands { key, score, value, .. } = Operands::of(kernel);
        let (block, head) = ((Role::Key, self.keys), |role| (role, padded(kernel, role)));
        let halves = |panel, start| HalfPanel::new(panel, self.format, start);
        let keys = halves(Panel::new(kernel, key, block, head(Role::Depth)), 0);
        let values = halves(Panel::new(kernel, value, head(Role::Column), block), keys.end());
        let weights = Panel::computed(score, self.subgroups * self.rows, self.step);
        [keys, values, halves(weights, values.end())]
    }

    /// A format that is scaled has a [`RangeGuard`], which writes to `flags`.
    pub fn generate(&self, prepared: &Prepared, flags: Option<Slot>) -> ShaderPass {
        let kernel = &prepared.kernel;
        let shader = &mut Shader::new(prepared, self.threads());
        let [keys, values, weights] = self.halves(kernel);
        declare_memory(shader, self.format, weights.end(), self.subgroups * self.spill().quads());
        softmax::declare(shader);
        let tile =
            Tile { rows: weights.panel.outer, columns: values.panel.outer, depth: self.keys };
        let frame = Frame::new(shader, tile);
        let loaders = [keys, values].map(|halves| Loader::new(shader, halves));
        let depth = Span::new(Role::Depth, "0u", keys.panel.depth);
        let fetch = |shader: &mut Shader, block: &Span| {
            loaders[0].fetch(shader, &frame.origin, [block, &depth]);
            loaders[1].fetch(shader, &frame.origin, [&frame.columns, block]);
        };
        frame.fetch_first(shader, fetch);

        let subgroup = Subgroup::new(shader, *self, &frame, weights);
        let mut query = subgroup.read_query(shader, &depth);
        let guard =
            flags.and_then(|flags| RangeGuard::new(shader, &loaders, &mut query, flags, self.rows));
        let queries = subgroup.query_fragments(shader, &query);

        let put = |shader: &mut Shader| {
            guard.iter().for_each(|guard| guard.observe_panels(shader));
            loaders.iter().for_each(|loader| loader.put(shader));
        };
        frame.pipeline(shader, put, fetch, |shader, counter| {
            let first = shader.open_loop(i64::from(self.keys), self.step);
            let mut products = subgroup.products(shader, &queries, &keys, &first);
            if let Some(guard) = &guard {
                products = guard.unscale_products(shader, &products);
            }
            let scores = subgroup.scores(shader, &frame.depth(counter), &first, &products);
            subgroup.make_room(shader, &scores, &format!("{counter} + {first} > 0u"));
            let weigh = |quad: &String| subgroup.state.weigh(shader, quad, &subgroup.state.total);
            let weights: Vec<_> = scores.iter().map(weigh).collect();
            guard.iter().for_each(|guard| guard.observe_weights(shader, &weights));
            subgroup.add_values(shader, &weights, &values, &first);
            shader.close();
        });

        subgroup.store(shader, guard.as_ref());
        shader.finish(frame.groups)
    }
}

impl<'a> Subgroup<'a> {
    fn new(
        shader: &mut Shader,
        schedule: Cooperative,
        frame: &'a Frame,
        weights: HalfPanel,
    ) -> Self {
        let first_row = shader.bind(format!("subgroup_id * {}u", schedule.rows));
        let row = shader.bind(format!("subgroup_invocation_id / {}u", SUBGROUP / schedule.rows));
        let spot = frame.rows.spot(shader, &frame.origin, &format!("{first_row} + {row}"));
        let sums =
            new_sums(shader, schedule.rows / FRAGMENT, frame.tile.columns / FRAGMENT, NO_SUMS);
        let (spot, state, spill) = (spot.unconditional(), Row::new(shader), schedule.spill());
        Self { schedule, frame, weights, spill, first_row, row, spot, state, sums }
    }

    /// The offsets of this thread's quads among `length` elements of its row.
    fn offsets(&self, length: u32) -> Vec<String> {
        let threads = SUBGROUP / self.schedule.rows;
        let own = length / threads;
        (0..own)
            .step_by(4)
            .map(|at| format!("subgroup_invocation_id % {threads}u * {own}u + {at}u"))
            .collect()
    }

    /// This thread's quads of `length` elements of its row in the spill.
    fn take_quads(&self, shader: &mut Shader, length: u32) -> Vec<String> {
        let quad =
            |offset: &String| format!("pool[{}]", self.spill.position(shader, &self.row, offset));
        self.offsets(length).iter().map(quad).collect()
    }

    /// This thread's quads of its query, a fragment's depth at a time.
    fn read_query(&self, shader: &mut Shader, depth: &Span) -> Vec<String> {
        let mut spots = Vec::new();
        for first in (0..depth.size).step_by(FRAGMENT as usize) {
            let offsets = self.offsets(FRAGMENT);
            let offset = format!("{first}u + {}", offsets[0]);
            spots.extend(depth.spots(shader, &self.spot, &offset, 4 * offsets.len() as u32));
        }
        let query = span::evaluate(shader, &spots, Operands::of(shader.kernel()).query, "0f");
        let format = self.schedule.format;
        let quad = |values| {
            if format == Format::Half {
                rounded(shader, values)
            } else {
                shader.snapshot(&quad(values))
            }
        };
        query.chunks(4).map(quad).collect()
    }

    fn query_fragments(&self, shader: &mut Shader, query: &[String]) -> Fragments {
        let mut fragments = vec![Vec::new(); self.sums.len()];
        for quads in query.chunks(self.offsets(FRAGMENT).len()) {
            for (all, more) in fragments.iter_mut().zip(self.to_fragments(shader, quads, FRAGMENT))
            {
                all.extend(more);
            }
            synchronize(shader);
        }
        fragments
    }

    /// The subgroup's rows of `length` elements, of which this thread has `quads`.
    fn to_fragments(&self, shader: &mut Shader, quads: &[String], length: u32) -> Fragments {
        let row = format!("{} + {}", self.first_row, self.row);
        let position = self.weights.position(shader, &row, &self.offsets(length)[0]);
        for (step, quad) in (0..).zip(quads) {
            let planes = self.schedule.format.convert(shader, quad);
            self.weights.put(shader, &position, step, &planes);
        }
        synchronize(shader);
        let position = self.weights.position(shader, &self.first_row, "0u");
        let load =
            |row| self.weights.load(shader, Side::Left, &position, row, 0..length / FRAGMENT);
        (0..self.schedule.rows / FRAGMENT).map(load).collect()
    }

    /// This thread's quads of the products with the step of `keys` from `first`.
    fn products(
        &self,
        shader: &mut Shader,
        queries: &Fragments,
        keys: &HalfPanel,
        first: &str,
    ) -> Vec<String> {
        let position = keys.position(shader, first, "0u");
        for column in 0..self.schedule.step / FRAGMENT {
            let depths = 0..keys.panel.depth / FRAGMENT;
            let rights = keys.load(shader, Side::Right, &position, column, depths);
            for (row, lefts) in (0..).zip(queries) {
                let products = product(shader, lefts, &rights);
                self.spill.put(shader, row, column, &products);
            }
        }
        synchronize(shader);
        self.take_quads(shader, self.schedule.step)
            .iter()
            .map(|quad| shader.snapshot(quad))
            .collect()
    }

    /// The scores for this thread's quads of `products`, in the step of `block` from `first`.
    fn scores(
        &self,
        shader: &mut Shader,
        block: &Span,
        first: &str,
        products: &[String],
    ) -> Vec<String> {
        let score = |(offset, products): (&String, &String)| {
            let keys = (block, &format!("{first} + {offset}")[..]);
            softmax::scores(shader, &self.spot, keys, products)
        };
        self.offsets(self.schedule.step).iter().zip(products).map(score).collect()
    }

    /// Raises the tops of the subgroup's rows if any of `scores` needs it.
    fn make_room(&self, shader: &mut Shader, scores: &[String], has_sums: &str) {
        let greatest = softmax::fold(shader, scores, "max", "softmax_greatest");
        // Loops that run once, because naga refuses cooperative matrices under such conditions.
        shader.open("loop");
        emit!(
            shader,
            "if !subgroupAny({greatest} - {} > {HEADROOM}f) {{ break; }}",
            self.state.top
        );
        let greatest =
            across_row(shader, self.schedule.rows, &greatest, |a, b| format!("max({a}, {b})"));
        let shrink = self.state.raise(shader, &greatest);
        emit!(shader, "{} *= {shrink};", self.state.total);
        emit!(shader, "if !({has_sums}) {{ break; }}");
        for column in 0..self.sums[0].len() {
            let quads = self.unload(shader, column);
            quads.iter().for_each(|quad| emit!(shader, "{quad} *= {shrink};"));
            synchronize(shader);
            for (row, sums) in (0..).zip(&self.sums) {
                let shrunk = self.spill.take(shader, row, 0);
                emit!(shader, "{} = {shrunk};", sums[column]);
            }
        }
        shader.line("break;");
        shader.close();
    }

    /// Puts one `column` of fragments of the sums in the spill, and gives this thread's quads there.
    fn unload(&self, shader: &mut Shader, column: usize) -> Vec<String> {
        synchronize(shader);
        (0..).zip(&self.sums).for_each(|(row, sums)| self.spill.put(shader, row, 0, &sums[column]));
        synchronize(shader);
        self.take_quads(shader, FRAGMENT)
    }

    /// Adds the step of `values` from `first` to the sums, by this thread's quads of `weights`.
    fn add_values(&self, shader: &mut Shader, weights: &[String], values: &HalfPanel, first: &str) {
        let scaled = |weights| shader.snapshot(&format!("{weights} * 0x1p{WEIGHT_EXPONENT}f"));
        let scaled: Vec<_> = weights.iter().map(scaled).collect();
        let weights = self.to_fragments(shader, &scaled, self.schedule.step);
        let position = values.position(shader, "0u", first);
        for column in 0..self.sums[0].len() {
            let depths = 0..self.schedule.step / FRAGMENT;
            let rights = values.load(shader, Side::Right, &position, column as u32, depths);
            for (sums, lefts) in self.sums.iter().zip(&weights) {
                multiply_add(shader, &sums[column], lefts, &rights);
            }
        }
    }

    fn store(&self, shader: &mut Shader, guard: Option<&RangeGuard>) {
        let frame = self.frame;
        let total =
            across_row(shader, self.schedule.rows, &self.state.total, |a, b| format!("{a} + {b}"));
        let factor = softmax::factor(shader, &total);
        let factor = shader.snapshot(&format!("{factor} * 0x1p-{WEIGHT_EXPONENT}f"));
        let threshold = guard.map(|guard| (guard, guard.threshold(shader, &total)));
        let row = format!("{} + {}", self.first_row, self.row);
        for column in 0..self.sums[0].len() {
            let mut results = Vec::new();
            for (sums, offset) in self.unload(shader, column).iter().zip(self.offsets(FRAGMENT)) {
                let offset = shader.bind(format!("{}u + {offset}", column as u32 * FRAGMENT));
                let mut quad = shader.snapshot(&format!("{sums} * {factor}"));
                if let Some((guard, threshold)) = &threshold {
                    quad = guard.unscale_results(shader, sums, threshold, &quad);
                }
                results.extend(frame.results(shader, &row, &offset, &quad));
            }
            span::store(shader, &results, &shader.kernel().stores);
        }
        guard.iter().for_each(|guard| guard.report(shader, frame));
    }
}

/// The size of a head along `role`, in whole fragments.
fn padded(kernel: &Kernel, role: Role) -> u32 {
    head_size(kernel, role).next_multiple_of(FRAGMENT)
}
