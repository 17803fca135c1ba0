//! Panels of `f16`s in workgroup memory, and their products in cooperative matrices.
//!
//! An operand has one *plane* of `f16`s, or a high and a low one if it is [split](super::scale).

use std::ops::Range;

use pleach_graph::DType;
use pleach_kernel::ProductTypes;

use super::panel::Panel;
use super::scale::LOW_WEIGHT;
use crate::codegen::wgsl::{Shader, emit};
use crate::codegen::{Capabilities, MatrixUnits};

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
        caps.matrix_units.map(|_| match types {
            _ if types == ProductTypes::of(DType::F16) => Self::Half,
            _ if caps.reduced_precision => Self::Scaled,
            _ => Self::Split,
        })
    }

    /// The same and the units, if it is worth offering. A software adapter's units are only for tests:
    /// a shader for them takes seconds to build.
    pub fn offered(types: ProductTypes, caps: &Capabilities) -> Option<(Self, MatrixUnits)> {
        let both = Self::for_product(types, caps).zip(caps.matrix_units);
        both.filter(|&(format, units)| {
            !caps.software && (format != Self::Split || units.outrun_f32)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Half => "half",
            Self::Scaled => "scaled",
            Self::Split => "split",
        }
    }

    /// Declares the functions that scale and split operands, if it needs them.
    pub fn declare(self, shader: &mut Shader) {
        if self != Self::Half {
            shader.declare(include_str!("scale.wgsl"));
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

/// A panel in `halves`. The planes of a line follow one another.
#[derive(Clone, Copy)]
pub(crate) struct HalfPanel {
    pub panel: Panel,
    units: MatrixUnits,
    pub format: Format,
    pub start: u32,
}

impl HalfPanel {
    /// The bytes of an element of `halves`.
    pub const QUAD_BYTES: u32 = 8;

    /// `panel` from `start`. Operands that are not scaled are fetched in pieces as wide as a load.
    pub fn new(panel: Panel, units: MatrixUnits, format: Format, start: u32) -> Self {
        let (_, length) = panel.oriented(panel.outer, panel.depth);
        let widest = if format == Format::Half { panel.layout.lanes() } else { 4 };
        let lanes = widest.min(1 << length.trailing_zeros());
        let spacing = if matches!(length, 16 | 32) { length / 8 } else { 1 };
        Self { panel: Panel { lanes, spacing, ..panel }, units, format, start }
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
            let offset = step + plane * self.plane_quads();
            emit!(shader, "halves_put({position} + {offset}u, {quad});");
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
        let (units, stride) = (self.units, self.line_quads());
        let load = format!("{function}<{}>", units.fragment("f16", role));
        let fragment = |depth| {
            let (line, within) = self.panel.oriented(outer * units.side, depth * units.side);
            let plane = |plane| {
                let offset = line * stride + within / 4 + plane * self.plane_quads();
                let at = shader.bind(format!("{position} + {offset}u"));
                shader.snapshot(&format!("{load}({})", units.place("halves", &at, stride)))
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

/// The sum of the products of `lefts` and `rights`, each the planes of a fragment.
pub(crate) fn product(
    shader: &mut Shader,
    units: MatrixUnits,
    lefts: &[Vec<String>],
    rights: &[Vec<String>],
) -> String {
    let mut sums = units.no_sums();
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
    units: MatrixUnits,
    sums: &str,
    lefts: &[Vec<String>],
    rights: &[Vec<String>],
) {
    // Matrix units truncate as they add, which would bias a long `f32` sum. A plain addition rounds.
    let total = match lefts[0].len() {
        1 => chain(shader, sums.to_owned(), lefts, rights, [0, 0]),
        _ => format!("{sums} + {}", product(shader, units, lefts, rights)),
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
