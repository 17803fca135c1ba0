//! One subgroup's rows of attention on matrix units.
//!
//! It keeps the fragments of its queries and its sums. Threads cannot reach their elements, so
//! products are spilled a *patch* at a time, and each thread takes a quad from each fragment in a few
//! of the rows. Weights come back the same way.
//!
//! Shrinking the sums takes the same detour, so a row's top is raised only when a weight would
//! otherwise outgrow `f16`. Values in the range of `f16` cannot overflow the sums, so those are not
//! scaled by the total, and each thread keeps its own part of that.

use std::ops::Range;
use std::slice::from_ref;

use pleach_kernel::Role;

use super::Operands;
use super::range_guard::RangeGuard;
use super::softmax::{self, Row, WEIGHT_EXPONENT, across_row};
use crate::codegen::tiles::{
    Format, Frame, HalfPanel, Seat, Side, Span, Spill, Spot, multiply_add, new_sums, product, quad,
    spaced, span, subgroup_if, synchronize,
};
use crate::codegen::wgsl::{Shader, emit};

/// A weight, once it is scaled, stays below 2 to this power.
const GREATEST_EXPONENT: i32 = 15;

const BELOW_LN_2: f32 = 0.68;

/// Where things are in workgroup memory.
pub(super) struct Memory {
    pub keys: HalfPanel,
    pub values: HalfPanel,
    /// Where the queries, and then the weights, become fragments.
    pub weights: HalfPanel,
    /// Like the subgroup's part of `weights`, it holds one patch.
    pub spill: Spill,
}

/// One thread's view of its subgroup's work.
pub(super) struct Subgroup<'a> {
    pub frame: &'a Frame,
    pub seat: Seat,
    pub memory: Memory,
    pub rows: Vec<OwnRow>,
    /// The offsets of this thread's first quad in a patch.
    row: String,
    column: String,
    /// For each fragment of rows, one for each fragment of columns.
    sums: Vec<Vec<String>>,
    /// Whether a step has been added to them.
    has_sums: String,
    /// If scores are just products times this, they and the tops are kept without it.
    scale: Option<f32>,
}

/// A row in which this thread has a share.
pub(super) struct OwnRow {
    /// Its offset in the tile.
    offset: String,
    spot: Spot,
    pub state: Row,
}

/// The fragments of a matrix that pass through workgroup memory together.
struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
    /// Those of this thread's rows that are in it.
    own_rows: Range<usize>,
}

impl Patch {
    /// The row and column of each fragment: in the patch, and in the matrix.
    fn fragments(&self) -> impl Iterator<Item = ([u32; 2], [usize; 2])> {
        (0..).zip(self.rows.clone()).flat_map(|(down, row)| {
            (0..)
                .zip(self.columns.clone())
                .map(move |(across, column)| ([down, across], [row, column]))
        })
    }
}

/// For each of a thread's rows, its quads.
pub(super) type Quads = Vec<Vec<String>>;

/// For each fragment of rows, the planes of each fragment in depth.
type Fragments = Vec<Vec<Vec<String>>>;

impl<'a> Subgroup<'a> {
    pub fn new(
        shader: &mut Shader,
        frame: &'a Frame,
        seat: &Seat,
        count: u32,
        memory: Memory,
    ) -> Self {
        let (kernel, units) = (shader.kernel(), seat.units);
        let (mut seat, at_once) = (seat.clone(), softmax::rows_side_by_side(units));
        let first_row = shader.bind(format!("{} * {count}u", seat.subgroup));
        let place = format!("{} + {first_row}", frame.rows.first);
        seat.is_working.extend(shader.clamp(&place, &kernel.extent(Role::Row), frame.tile.rows).1);

        let scale = softmax::scale(kernel).filter(|_| memory.keys.format == Format::Half);
        let threads = units.lanes / at_once;
        let column = shader.bind(format!("{} % {threads}u * 4u", seat.lane));
        let row = shader.bind(format!("{} / {threads}u", seat.lane));
        let row =
            if at_once.is_multiple_of(8) { spaced(shader, &row, units.side / 8) } else { row };
        let rows = Vec::from_iter((0..count).step_by(at_once as usize).map(|first| {
            let offset = shader.bind(format!("{first_row} + {row} + {first}u"));
            let spot = frame.rows.spot(shader, &frame.origin, &offset);
            OwnRow { offset, spot: spot.unconditional(), state: Row { scale, ..Row::new(shader) } }
        }));
        let keys = kernel.axes_of(Role::Key);
        for row in rows.iter().filter(|_| !keys.is_empty()) {
            shader.hoist(from_ref(&row.spot.point), &[Operands::of(kernel).score], keys);
        }
        let columns = frame.tile.columns / units.side;
        let sums = new_sums(shader, count / units.side, columns, &units.no_sums());
        let has_sums = shader.variable("false");
        Self { frame, seat, memory, rows, row, column, sums, has_sums, scale }
    }

    /// The offsets of this thread's quads among `length` elements of a row.
    fn offsets(&self, length: u32) -> impl Iterator<Item = String> {
        let firsts = (0..length).step_by(self.seat.units.side as usize);
        firsts.map(|first| format!("{} + {first}u", self.column))
    }

    /// The patches of a matrix of the subgroup's rows that is so many fragments `wide`, a column of
    /// them at a time.
    fn patches(&self, wide: usize) -> Vec<Patch> {
        let Spill { rows, columns, .. } = self.memory.spill;
        let [high, width] = [rows, columns].map(|size| (size / self.seat.units.side) as usize);
        let own = self.rows.len() * high / self.sums.len();
        let column = |first: usize| {
            (0..self.sums.len() / high).map(move |band| Patch {
                rows: band * high..(band + 1) * high,
                columns: first..wide.min(first + width),
                own_rows: band * own..(band + 1) * own,
            })
        };
        (0..wide).step_by(width).flat_map(column).collect()
    }

    /// The offsets of this thread's quads in `patch`, row by row, and their places among its [`Quads`].
    fn quads(&self, patch: &Patch) -> Vec<([String; 2], [usize; 2])> {
        let (at_once, side) = (softmax::rows_side_by_side(self.seat.units), self.seat.units.side);
        let of_row = |(down, row): (u32, usize)| {
            (0..).zip(patch.columns.clone()).map(move |(across, column): (u32, usize)| {
                let offsets = [(&self.row, down * at_once), (&self.column, across * side)];
                (offsets.map(|(own, more)| format!("{own} + {more}u")), [row, column])
            })
        };
        (0..).zip(patch.own_rows.clone()).flat_map(of_row).collect()
    }

    /// Spills `patch` of the matrix that has these `fragments`. Gives the positions of this thread's
    /// quads there, and their places among its [`Quads`].
    fn spill(
        &self,
        shader: &mut Shader,
        patch: &Patch,
        fragments: impl Fn([usize; 2]) -> String,
    ) -> Vec<(String, [usize; 2])> {
        let spill = &self.memory.spill;
        synchronize(shader);
        for (at, place) in patch.fragments() {
            spill.put(shader, &self.seat, at, &fragments(place));
        }
        synchronize(shader);
        let position = |([row, column], place): ([String; 2], _)| {
            (spill.position(shader, &self.seat, &row, &column), place)
        };
        self.quads(patch).into_iter().map(position).collect()
    }

    /// The left fragments of `patch`, in a matrix of which this thread has `quads`.
    fn to_fragments(&self, shader: &mut Shader, patch: &Patch, quads: &Quads) -> Fragments {
        let weights = &self.memory.weights;
        let first = shader.bind(format!("{} * {}u", self.seat.subgroup, self.memory.spill.rows));
        synchronize(shader);
        for ([row, column], [own_row, own_column]) in self.quads(patch) {
            let position = weights.position(shader, &format!("{first} + {row}"), &column);
            let planes = weights.format.convert(shader, &quads[own_row][own_column]);
            weights.put(shader, &position, 0, &planes);
        }
        synchronize(shader);
        let (position, wide) = (weights.position(shader, &first, "0u"), patch.columns.len() as u32);
        let load = |row| weights.load(shader, Side::Left, &position, row, 0..wide);
        (0..patch.rows.len() as u32).map(load).collect()
    }

    pub fn read_queries(&self, shader: &mut Shader) -> Quads {
        let depth = Span::new(Role::Depth, "0u", self.memory.keys.panel.depth);
        let query = Operands::of(shader.kernel()).query;
        let of_row = |row: &OwnRow| {
            let read = |offset: String| {
                let spots = depth.spots(shader, &row.spot, &offset, 4);
                let values = span::evaluate(shader, &spots, query, "0f");
                shader.snapshot(&quad(&values))
            };
            self.offsets(depth.size).map(read).collect()
        };
        self.rows.iter().map(of_row).collect()
    }

    /// Variables with the fragments of `queries`.
    pub fn query_fragments(&self, shader: &mut Shader, queries: &Quads) -> Fragments {
        let (depth, planes) = (queries[0].len(), self.memory.weights.format.planes());
        let empty = self.seat.units.fragment("f16", "A") + "()";
        let variables = |_| new_sums(shader, depth as u32, planes, &empty);
        let all: Fragments = self.sums.iter().map(variables).collect();
        self.seat.work(shader, |shader| {
            for patch in self.patches(depth) {
                for (variables, loaded) in
                    all[patch.rows.clone()].iter().zip(self.to_fragments(shader, &patch, queries))
                {
                    let pairs =
                        variables[patch.columns.clone()].iter().flatten().zip(loaded.concat());
                    pairs
                        .for_each(|(variable, fragment)| emit!(shader, "{variable} = {fragment};"));
                }
            }
        });
        all
    }

    /// Takes in the staged block of keys, which starts at `counter`.
    pub fn attend(
        &self,
        shader: &mut Shader,
        counter: &str,
        queries: &Fragments,
        guard: Option<&RangeGuard>,
    ) {
        let spots = self.key_spots(shader, &self.frame.depth(counter));
        let mut products = self.products(shader, queries);
        if let Some(guard) = guard {
            let unscale =
                |(row, own): (usize, &Vec<String>)| guard.unscale_products(shader, row, own);
            products = products.iter().enumerate().map(unscale).collect();
        }
        let score = |shader: &mut Shader, spots: &mut [Spot], products: &str| match self.scale {
            Some(_) => softmax::unscaled_scores(shader, spots, products),
            None => softmax::scores_at(shader, spots, products),
        };
        let of_row = |(mut spots, products): (Vec<Spot>, &Vec<String>)| {
            spots
                .chunks_mut(4)
                .zip(products)
                .map(|(spots, own)| score(shader, spots, own))
                .collect()
        };
        let scores = spots.into_iter().zip(&products).map(of_row).collect();
        self.make_room(shader, &scores);
        let weights = self.weigh(shader, &scores, guard);
        self.add_values(shader, &weights);
    }

    /// For each of this thread's rows, its spots in `block`. It starts the loads that their scores need.
    pub fn key_spots(&self, shader: &mut Shader, block: &Span) -> Vec<Vec<Spot>> {
        let score = Operands::of(shader.kernel()).score;
        let of_row = |row: &OwnRow| {
            let mut spots = Vec::new();
            for offset in self.offsets(block.size) {
                let quad = block.spots(shader, &row.spot, &offset, 4);
                shader.preload(&span::points(&quad), &[score]);
                spots.extend(quad);
            }
            spots
        };
        self.rows.iter().map(of_row).collect()
    }

    /// This thread's products of `queries` with the staged keys.
    fn products(&self, shader: &mut Shader, queries: &Fragments) -> Quads {
        let (keys, units) = (&self.memory.keys, self.seat.units);
        let (position, depths) =
            (keys.position(shader, "0u", "0u"), 0..keys.panel.depth / units.side);
        let (mut quads, patches) = (
            vec![Vec::new(); self.rows.len()],
            self.patches((keys.panel.outer / units.side) as usize),
        );
        for patches in patches.chunk_by(|a, b| a.columns == b.columns) {
            let columns = patches[0].columns.clone();
            let products = Vec::from_iter(columns.clone().map(|column| {
                let rights =
                    keys.load(shader, Side::Right, &position, column as u32, depths.clone());
                Vec::from_iter(queries.iter().map(|lefts| product(shader, units, lefts, &rights)))
            }));
            for patch in patches {
                let fragment =
                    |[row, column]: [usize; 2]| products[column - columns.start][row].clone();
                for (at, [row, _]) in self.spill(shader, patch, fragment) {
                    quads[row].push(shader.snapshot(&format!("pool_get({at})")));
                }
            }
        }
        quads
    }

    /// The power of two by which weights are scaled.
    fn weight_exponent(&self) -> i32 {
        if self.memory.weights.format == Format::Half { 0 } else { WEIGHT_EXPONENT }
    }

    /// Raises the tops of the subgroup's rows if any of `scores` needs it.
    fn make_room(&self, shader: &mut Shader, scores: &Quads) {
        let headroom = (GREATEST_EXPONENT - self.weight_exponent()) as f32 * BELOW_LN_2;
        let headroom = headroom / self.scale.unwrap_or(1.0);
        let of_row = |own: &Vec<String>| softmax::fold(shader, own, "max", "softmax_greatest");
        let greatest = Vec::from_iter(scores.iter().map(of_row));
        let rows = || self.rows.iter().map(|row| &row.state).zip(&greatest);
        let is_high =
            rows().map(|(row, greatest)| format!("({greatest} - {} > {headroom:e}f)", row.top));
        let is_any_high = format!("subgroupAny({})", Vec::from_iter(is_high).join(" | "));
        subgroup_if(shader, &is_any_high, |shader| {
            let shrinks = Vec::from_iter(rows().map(|(row, greatest)| {
                let greatest = across_row(shader, greatest, |a, b| format!("max({a}, {b})"));
                let shrink = row.raise(shader, &greatest);
                emit!(shader, "{} *= {shrink};", row.total);
                shrink
            }));
            emit!(shader, "if !{} {{ break; }}", self.has_sums);
            for patch in self.patches(self.sums[0].len()) {
                let quads = self.spill_sums(shader, &patch);
                shader.when(&[&self.seat.is_needed], |shader| {
                    for (at, [row, _]) in quads {
                        emit!(shader, "pool_put({at}, pool_get({at}) * {});", shrinks[row]);
                    }
                });
                synchronize(shader);
                for (at, [row, column]) in patch.fragments() {
                    let shrunk = self.memory.spill.take(shader, &self.seat, at);
                    emit!(shader, "{} = {shrunk};", self.sums[row][column]);
                }
            }
        });
        emit!(shader, "{} = true;", self.has_sums);
    }

    fn spill_sums(&self, shader: &mut Shader, patch: &Patch) -> Vec<(String, [usize; 2])> {
        self.spill(shader, patch, |[row, column]| self.sums[row][column].clone())
    }

    /// The weights for `scores`, scaled.
    fn weigh(&self, shader: &mut Shader, scores: &Quads, guard: Option<&RangeGuard>) -> Quads {
        let of_row = |(row, (OwnRow { state, .. }, scores)): (usize, (&OwnRow, &Vec<String>))| {
            let weights = scores.iter().map(|quad| state.weigh(shader, quad, &state.total));
            let mut weights = Vec::from_iter(weights);
            if let Some(guard) = guard {
                guard.observe_weights(shader, row, &weights);
                weights.iter_mut().for_each(|quad| *quad += &format!(" * 0x1p{WEIGHT_EXPONENT}f"));
            }
            // The sums of a row that is to be 0 must stay finite.
            if Operands::of(shader.kernel()).safe {
                for quad in &mut weights {
                    *quad = format!("softmax_capped({quad}, 0x1p{GREATEST_EXPONENT}f)");
                }
            }
            weights.iter().map(|quad| shader.snapshot(quad)).collect()
        };
        self.rows.iter().zip(scores).enumerate().map(of_row).collect()
    }

    /// Adds the staged values to the sums, by this thread's `weights`.
    fn add_values(&self, shader: &mut Shader, weights: &Quads) {
        let (values, patches) = (&self.memory.values, self.patches(weights[0].len()));
        let position = values.position(shader, "0u", "0u");
        for patches in patches.chunk_by(|a, b| a.columns == b.columns) {
            let lefts = patches.iter().flat_map(|patch| self.to_fragments(shader, patch, weights));
            let (lefts, keys) = (Vec::from_iter(lefts), &patches[0].columns);
            for column in 0..self.sums[0].len() {
                let depths = keys.start as u32..keys.end as u32;
                let rights = values.load(shader, Side::Right, &position, column as u32, depths);
                for (sums, lefts) in self.sums.iter().zip(&lefts) {
                    multiply_add(shader, self.seat.units, &sums[column], lefts, &rights);
                }
            }
        }
    }

    pub fn store(&self, shader: &mut Shader, guard: Option<&RangeGuard>) {
        let (frame, side) = (self.frame, self.seat.units.side);
        let ends = Vec::from_iter(self.rows.iter().enumerate().map(|(row, own)| {
            let total = across_row(shader, &own.state.total, |a, b| format!("{a} + {b}"));
            let factor = softmax::factor(shader, &total);
            let factor = shader.snapshot(&format!("{factor} * 0x1p-{}f", self.weight_exponent()));
            (factor, guard.map(|guard| (guard, guard.threshold(shader, row, &total))))
        }));
        for patch in self.patches(self.sums[0].len()) {
            let mut results = Vec::new();
            for (at, [row, column]) in self.spill_sums(shader, &patch) {
                let (sums, (factor, threshold)) =
                    (shader.snapshot(&format!("pool_get({at})")), &ends[row]);
                let mut quad = shader.snapshot(&format!("{sums} * {factor}"));
                if let Some((guard, threshold)) = threshold {
                    quad = guard.unscale_results(shader, &sums, threshold, &quad);
                }
                let column = shader.bind(format!("{} + {}u", self.column, column as u32 * side));
                results.extend(frame.results(shader, &self.rows[row].offset, &column, &quad));
            }
            results.iter_mut().for_each(|spot| spot.inside.extend(self.seat.is_needed.clone()));
            span::store(shader, &results, &shader.kernel().stores);
        }
        guard.iter().for_each(|guard| guard.report(shader, frame, self.sums.len() as u32 * side));
    }
}
