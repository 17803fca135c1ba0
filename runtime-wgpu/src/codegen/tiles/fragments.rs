//! Panels of `f16`s in workgroup memory, and their products in cooperative matrices.
//!
//! A *fragment* is a 16 x 16 matrix that one subgroup holds. An operand has one *plane* of `f16`s,
//! or a high and a low one if it is [split](super::scale).

use std::ops::Range;

use pleach_graph::DType;
use pleach_kernel::ProductTypes;

use super::panel::{Panel, Piece};
use super::scale::{LOW_WEIGHT, Scale};
use super::span::{Span, Spot, quad};
use crate::codegen::Capabilities;
use crate::codegen::wgsl::{Shader, emit};

/// The rows, and the columns, of a fragment.
pub(crate) const FRAGMENT: u32 = 16;

/// The threads of a subgroup.
pub(crate) const SUBGROUP: u32 = 32;

/// A fragment of zeros to add products to.
pub(crate) const NO_SUMS: &str = "coop_mat16x16<f32, C>()";

/// How operands become `f16`s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    /// Rounded as they are.
    Half,
    /// Scaled into range and rounded.
    Scaled,
    /// Scaled into range, and split to keep the precision of `f32`.
    Split,
}

impl Format {
    /// The cheapest format that a product of `types` may use, if the device can use any.
    pub fn for_product(types: ProductTypes, caps: &Capabilities) -> Option<Self> {
        let half = ProductTypes::of(DType::F16);
        caps.tiles.contains(&half).then_some(match types {
            _ if types == half => Self::Half,
            _ if caps.reduced_precision => Self::Scaled,
            _ => Self::Split,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Half => "half",
            Self::Scaled => "scaled",
            Self::Split => "split",
        }
    }

    pub fn planes(self) -> u32 {
        if self == Self::Split { 2 } else { 1 }
    }

    /// The planes of `values`, as quads of `f16`s.
    pub fn convert(self, shader: &mut Shader, values: &str) -> Vec<String> {
        let high = shader.snapshot(&format!("vec4<f16>({values})"));
        let low = (self == Self::Split).then(|| format!("split_low({values}, {high})"));
        [high].into_iter().chain(low).collect()
    }
}

/// Declares `halves`, the memory for operands, and `pool`, that for sums.
pub(crate) fn declare_memory(shader: &mut Shader, format: Format, halves: u32, pool: u32) {
    shader.use_matrix_units();
    shader.declare(&format!("var<workgroup> halves: array<vec4<f16>, {halves}>;"));
    super::registers::declare_pool(shader, pool);
    if format != Format::Half {
        shader.declare(include_str!("scale.wgsl"));
    }
}

/// A panel in `halves`. The planes of a line follow one another.
#[derive(Clone, Copy)]
pub(crate) struct HalfPanel {
    pub panel: Panel,
    pub format: Format,
    pub start: u32,
}

impl HalfPanel {
    /// The bytes of an element of `halves`.
    pub const QUAD_BYTES: u32 = 8;

    /// `panel` from `start`. Operands that are not scaled are fetched in pieces as wide as a load.
    pub fn new(panel: Panel, format: Format, start: u32) -> Self {
        let lanes = if format == Format::Half { panel.layout.lanes() } else { 4 };
        Self { panel: Panel { lanes, ..panel }, format, start }
    }

    /// Where the next thing in `halves` can start.
    pub fn end(&self) -> u32 {
        self.start + self.panel.oriented(self.panel.outer, self.panel.depth).0 * self.line_quads()
    }

    /// Padding puts neighbouring lines in different banks.
    fn line_quads(&self) -> u32 {
        self.plane_quads() * self.format.planes() + 2
    }

    fn plane_quads(&self) -> u32 {
        self.panel.oriented(self.panel.outer, self.panel.depth).1 / 4
    }

    /// The position of the elements at these offsets.
    pub fn position(&self, shader: &mut Shader, outer: &str, depth: &str) -> String {
        let (line, within) = self.panel.oriented(outer, depth);
        let (start, quads) = (self.start, self.line_quads());
        shader.bind(format!("{start}u + ({line}) * {quads}u + ({within}) / 4u"))
    }

    /// Puts a quad in each plane, `step` quads on from `position`.
    pub fn put(&self, shader: &mut Shader, position: &str, step: u32, planes: &[String]) {
        for (plane, quad) in (0..).zip(planes) {
            emit!(shader, "halves[{position} + {}u] = {quad};", step + plane * self.plane_quads());
        }
    }

    /// The planes of each fragment that is `outer`, and one of `depths`, fragments on from `position`.
    pub fn load(
        &self,
        shader: &mut Shader,
        side: Side,
        position: &str,
        outer: u32,
        depths: Range<u32>,
    ) -> Vec<Vec<String>> {
        let (role, is_row_major) = match side {
            Side::Left => ("A", self.panel.layout.along_depth),
            Side::Right => ("B", !self.panel.layout.along_depth),
        };
        let function = if is_row_major { "coopLoadT" } else { "coopLoad" };
        let (load, stride) = (format!("{function}<coop_mat16x16<f16, {role}>>"), self.line_quads());
        let fragment = |depth| {
            let (line, within) = self.panel.oriented(outer * FRAGMENT, depth * FRAGMENT);
            let plane = |plane| {
                let offset = line * stride + within / 4 + plane * self.plane_quads();
                let at = shader.bind(format!("{position} + {offset}u"));
                shader.snapshot(&format!("{load}(&halves[{at}], {stride}u)"))
            };
            (0..self.format.planes()).map(plane).collect()
        };
        depths.map(fragment).collect()
    }
}

/// Which factor of a product a fragment is.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Left,
    Right,
}

/// An operand on its way to `halves`, through registers.
pub(crate) struct Loader {
    pub halves: HalfPanel,
    /// Each piece, and the variables that hold it: quads of `f16`s, or one of `f32`s to be scaled.
    pub held: Vec<(Piece, Vec<String>)>,
    pub scale: Option<Scale>,
}

impl Loader {
    pub fn new(shader: &mut Shader, halves: HalfPanel) -> Self {
        let is_scaled = halves.format != Format::Half;
        let nothing = if is_scaled { "vec4(0f)" } else { "vec4(0h)" };
        let pieces = halves.panel.pieces(shader).into_iter();
        let quads = halves.panel.lanes / 4;
        let held =
            pieces.map(|piece| (piece, (0..quads).map(|_| shader.variable(nothing)).collect()));
        Self { halves, held: held.collect(), scale: is_scaled.then(|| Scale::new(shader)) }
    }

    /// Reads the panel that has these outer and depth spans.
    pub fn fetch(&self, shader: &mut Shader, from: &Spot, spans: [&Span; 2]) {
        for (piece, held) in &self.held {
            let values = self.halves.panel.fetch(shader, from, spans, piece);
            for (held, values) in held.iter().zip(values.chunks(4)) {
                let quad =
                    if self.scale.is_some() { quad(values) } else { rounded(shader, values) };
                emit!(shader, "{held} = {quad};");
            }
        }
    }

    /// Has the scale, if there is one, take note of what was read.
    pub fn observe(&self, shader: &mut Shader) {
        if let Some(scale) = &self.scale {
            self.held.iter().for_each(|(_, held)| scale.observe(shader, &held[0]));
        }
    }

    /// Observes what was read, and puts it in `halves`.
    pub fn put(&self, shader: &mut Shader) {
        self.observe(shader);
        for (piece, held) in &self.held {
            let position = self.halves.position(shader, &piece.outer, &piece.depth);
            shader.when(&[&piece.exists], |shader| {
                for (step, held) in (0..).zip(held) {
                    let planes = self.planes(shader, held);
                    self.halves.put(shader, &position, step, &planes);
                }
            });
        }
    }

    fn planes(&self, shader: &mut Shader, held: &str) -> Vec<String> {
        let Some(scale) = &self.scale else { return vec![held.to_owned()] };
        let scaled = shader.snapshot(&format!("{held} * {}", scale.factor));
        self.halves.format.convert(shader, &scaled)
    }
}

/// Four values as a quad of `f16`s. Those that were loaded as such are not converted.
pub(crate) fn rounded(shader: &mut Shader, values: &[String]) -> String {
    format!("bitcast<vec4<f16>>(vec2({}))", shader.pack(DType::F16, values).join(", "))
}

/// The sum of the products of `lefts` and `rights`, each the planes of a fragment.
pub(crate) fn product(
    shader: &mut Shader,
    lefts: &[Vec<String>],
    rights: &[Vec<String>],
) -> String {
    let mut sums = NO_SUMS.to_owned();
    if lefts[0].len() > 1 {
        for planes in [[0, 1], [1, 0]] {
            sums = chain(shader, sums, lefts, rights, planes);
        }
        sums = format!("{sums} * {LOW_WEIGHT}");
    }
    chain(shader, sums, lefts, rights, [0, 0])
}

/// Adds that [`product`] to the variable `sums`.
pub(crate) fn multiply_add(
    shader: &mut Shader,
    sums: &str,
    lefts: &[Vec<String>],
    rights: &[Vec<String>],
) {
    // Matrix units truncate as they add, which would bias a long `f32` sum. A plain addition rounds.
    let total = match lefts[0].len() {
        1 => chain(shader, sums.to_owned(), lefts, rights, [0, 0]),
        _ => format!("{sums} + {}", product(shader, lefts, rights)),
    };
    emit!(shader, "{sums} = {total};");
}

fn chain(
    shader: &mut Shader,
    start: String,
    lefts: &[Vec<String>],
    rights: &[Vec<String>],
    [a, b]: [usize; 2],
) -> String {
    lefts.iter().zip(rights).fold(start, |sums, (left, right)| {
        shader.snapshot(&format!("coopMultiplyAdd({}, {}, {sums})", left[a], right[b]))
    })
}

/// A subgroup's own part of `pool`, to which it spills sums so that threads can reach their elements.
#[derive(Clone, Copy)]
pub(crate) struct Spill {
    pub rows: u32,
    pub columns: u32,
}

impl Spill {
    pub fn quads(&self) -> u32 {
        self.rows * self.line_quads()
    }

    fn line_quads(&self) -> u32 {
        self.columns / 4 + 1
    }

    /// The position of the quad at these offsets.
    pub fn position(&self, shader: &mut Shader, row: &str, column: &str) -> String {
        let (quads, line) = (self.quads(), self.line_quads());
        shader.bind(format!("subgroup_id * {quads}u + ({row}) * {line}u + ({column}) / 4u"))
    }

    /// Puts `sums` at these offsets, counted in fragments.
    pub fn put(&self, shader: &mut Shader, row: u32, column: u32, sums: &str) {
        let (at, sums) = (self.fragment(shader, row, column), shader.snapshot(sums));
        emit!(shader, "coopStoreT({sums}, &pool[{at}], {}u);", self.line_quads());
    }

    /// The sums at these offsets, counted in fragments.
    pub fn take(&self, shader: &mut Shader, row: u32, column: u32) -> String {
        let at = self.fragment(shader, row, column);
        format!("coopLoadT<coop_mat16x16<f32, C>>(&pool[{at}], {}u)", self.line_quads())
    }

    fn fragment(&self, shader: &mut Shader, row: u32, column: u32) -> String {
        let [row, column] = [row, column].map(|at| format!("{}u", at * FRAGMENT));
        self.position(shader, &row, &column)
    }
}

/// Makes what a subgroup's threads wrote to workgroup memory visible to one another.
pub(crate) fn synchronize(shader: &mut Shader) {
    shader.line("subgroupBarrier();");
}
