//! Runs of positions along a role's axes, which may reach past their end.

use pleach_graph::DType;
use pleach_kernel::{AxisSet, Inst, Kernel, Role, Store, Value};

use crate::codegen::wgsl::{Point, Request, Shader};

/// The positions along `role` that one workgroup covers at a time.
#[derive(Clone)]
pub(crate) struct Span {
    pub role: Role,
    /// A multiple of `size`.
    pub first: String,
    pub size: u32,
}

/// A point that stands in for a position. Past the end of an axis it repeats a valid one, so that
/// loads need no branch.
#[derive(Clone)]
pub(crate) struct Spot {
    pub point: Point,
    /// The conditions on which the position exists.
    pub inside: Vec<String>,
}

impl From<Point> for Spot {
    fn from(point: Point) -> Self {
        Self { point, inside: Vec::new() }
    }
}

impl Span {
    /// The span from `first`.
    pub fn new(role: Role, first: &str, size: u32) -> Self {
        Self { role, first: first.to_owned(), size }
    }

    /// `from`, moved to each of `count` neighbouring positions that start at `offset` in the span.
    /// `count` is a power of two that divides `offset`.
    pub fn spots(&self, shader: &mut Shader, from: &Spot, offset: &str, count: u32) -> Vec<Spot> {
        let kernel = shader.kernel();
        let axes = kernel.axes_of(self.role);
        let innermost = axes.iter().next_back();
        let divides = |lanes: &u32| {
            innermost.is_some_and(|axis| kernel.axes[axis.0].size.is_multiple_of((*lanes).into()))
        };
        let lanes = [16, 8, 4, 2].into_iter().filter(|&n| n <= count).find(divides).unwrap_or(1);
        let runs = kernel.positions(axes).floor_div(i64::from(lanes));
        let mut spots = Vec::with_capacity(count as usize);
        for run in 0..count / lanes {
            let run = shader.bind(format!("({} + {offset}) / {lanes}u + {run}u", self.first));
            let (run, exists) = shader.clamp(&run, &runs, self.size / lanes);
            let inside: Vec<_> = from.inside.iter().cloned().chain(exists).collect();
            let start = shader.locate(&from.point, axes, &run, lanes);
            let points = start.lanes(innermost, lanes).into_iter();
            spots.extend(points.map(|point| Spot { point, inside: inside.clone() }));
        }
        spots
    }

    /// The one spot at `offset`.
    pub fn spot(&self, shader: &mut Shader, from: &Spot, offset: &str) -> Spot {
        self.spots(shader, from, offset, 1).swap_remove(0)
    }
}

impl Spot {
    /// The same point, as if its position existed.
    pub fn unconditional(self) -> Self {
        self.point.into()
    }

    /// `value`, or `otherwise` if the position does not exist.
    pub fn masked(&self, shader: &mut Shader, value: &str, otherwise: &str) -> String {
        match &self.inside[..] {
            [] => value.to_owned(),
            inside => shader.bind(format!("select({otherwise}, {value}, {})", inside.join(" & "))),
        }
    }

    /// Makes `expression` the value here of `inst`, which is a product.
    pub fn give(&mut self, shader: &mut Shader, inst: &Inst, expression: &str) {
        if let Some((value, _)) = shader.kernel().body.iter().find(|(_, other)| *other == inst) {
            shader.give(&mut self.point, value, expression);
        }
    }
}

/// `value` at each of `spots`, or `otherwise` where the position does not exist.
pub(crate) fn evaluate(
    shader: &mut Shader,
    spots: &[Spot],
    value: Value,
    otherwise: &str,
) -> Vec<String> {
    let values = shader.evaluate_terms(&points(spots), value);
    values.iter().zip(spots).map(|(value, spot)| spot.masked(shader, value, otherwise)).collect()
}

/// See [`Shader::receive`].
pub(crate) fn receive(shader: &mut Shader, request: &Request, spots: &mut [Spot], roots: &[Value]) {
    shader.receive(
        request,
        &mut Vec::from_iter(spots.iter_mut().map(|spot| &mut spot.point)),
        roots,
    );
}

/// Does `stores` at those of `spots` that exist.
pub(crate) fn store(shader: &mut Shader, spots: &[Spot], stores: &[Store]) {
    shader.precompute(&points(spots), stores);
    for alike in spots.chunk_by(|a, b| a.inside == b.inside) {
        let inside = Some(alike[0].inside.join(" & ")).filter(|all| !all.is_empty());
        shader.when(&[&inside], |shader| shader.store(&points(alike), stores));
    }
}

pub(crate) fn points(spots: &[Spot]) -> Vec<Point> {
    spots.iter().map(|spot| spot.point.clone()).collect()
}

/// Elements this far apart, such as those under one tap of a strided window, still share their loads.
const NEAR_STRIDE: i64 = 4;

/// How an operand lies in memory, going by the widest load that varies with both of its roles.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Whether neighbours in memory are neighbours in the sum.
    pub along_depth: bool,
    pub dtype: DType,
}

impl Layout {
    pub const PLAIN: Self = Self { along_depth: true, dtype: DType::F32 };

    /// The layout of `value`, which is summed over `depth`.
    pub fn of(kernel: &Kernel, value: Value, outer: Role, depth: Role) -> Self {
        let dependence = kernel.dependence();
        let [outer, depth] = [outer, depth].map(|role| kernel.axes_of(role));
        let loads = kernel.body.needed_by([value], |_| false).into_iter().filter_map(|value| {
            let Inst::Load { input, index, .. } = &kernel.body[value] else { return None };
            let varies = dependence[value.index()];
            let axes = varies.iter().filter(|&axis| (outer | depth).contains(axis)).count();
            let is_within = |axes: AxisSet, most: i64| {
                let stride = axes.iter().next_back().and_then(|a| index.stride(a, &dependence));
                stride
                    .and_then(|stride| stride.known())
                    .is_some_and(|stride| (1..=most).contains(&stride.abs()))
            };
            let layout = Self {
                along_depth: is_within(depth, 1) || !is_within(outer, NEAR_STRIDE),
                dtype: kernel.inputs[*input].dtype,
            };
            Some(((axes, layout.dtype.size()), layout))
        });
        let widest = loads.max_by_key(|&(rank, _)| rank);
        widest.map_or(Self::PLAIN, |(_, layout)| layout)
    }

    /// The elements in the widest load, and at least a quad.
    pub fn lanes(self) -> u32 {
        (16 / self.dtype.size() as u32).max(4)
    }
}

/// The components of the `vec4` called `quad`.
pub(crate) fn components(quad: &str) -> [String; 4] {
    ["x", "y", "z", "w"].map(|component| format!("{quad}.{component}"))
}

/// The `vec4` of four values.
pub(crate) fn quad(values: &[String]) -> String {
    format!("vec4({})", values.join(", "))
}
