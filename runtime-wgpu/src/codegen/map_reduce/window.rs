//! Reductions over a sliding window, such as depthwise convolutions and pools.
//!
//! A thread computes `lanes` channels at each of `places` neighbouring places. It loops over the rows
//! of the window, but not over the *taps* of one, so its places share the loads and the weights.

use pleach_graph::Dim;
use pleach_kernel::{Axis, AxisSet, Inst, Kernel, Role};

use super::reduce::reductions_by_stage;
use super::{Map, fit_lanes};
use crate::codegen::wgsl::{Linear, Point, Shader};

/// A wider window would unroll into too long a loop.
const MAX_TAPS: i64 = 16;

/// A longer sum is taken in blocks, which keeps its rounding errors small.
const MAX_TERMS: i64 = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub lanes: u32,
    pub places: u32,
}

/// How a kernel's window slides.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    /// The parallel axis along which neighbouring windows overlap, and its size.
    axis: Axis,
    pub places: u32,
    /// The innermost reduced axis, and its size.
    tap_axis: Axis,
    pub taps: u32,
}

impl Slide {
    /// That of a kernel with one stage of reductions, whose innermost parallel axis is another.
    pub fn of(kernel: &Kernel) -> Option<Self> {
        let (reduced, dependence) = (kernel.axes_of(Role::Reduced), kernel.dependence());
        let size = |axis: Axis| kernel.axes[axis.0].size.known();
        let tap_axis = reduced.iter().next_back()?;
        let taps = size(tap_axis).filter(|taps| (2..=MAX_TAPS).contains(taps))?;
        let overlaps = |axis: &Axis| {
            kernel.body.iter().any(|(_, inst)| {
                let Inst::Load { index, .. } = inst else { return false };
                let [stride, step] = [*axis, tap_axis].map(|axis| index.coefficient(axis));
                step != Dim::ZERO && (1..taps).any(|taps| stride == &step * taps)
            })
        };
        let axis = kernel.axes_of(Role::Parallel).iter().rev().skip(1).find(overlaps)?;
        let places = size(axis).filter(|&places| places > 1)?;
        let is_plain = kernel.positions(reduced).known().is_some_and(|terms| terms <= MAX_TERMS)
            && reductions_by_stage(kernel).len() == 1
            && kernel.stores.iter().all(|store| !store.index.axes(&dependence).meets(reduced));
        is_plain.then_some(Self { axis, places: places as u32, tap_axis, taps: taps as u32 })
    }
}

impl Window {
    pub(super) fn emit(self, shader: &mut Shader) -> Dim {
        let kernel = shader.kernel();
        let slide = Slide::of(kernel).expect("it suits the kernel");
        let parallel = kernel.axes_of(Role::Parallel);
        let (lanes, places) =
            (fit_lanes(kernel, parallel, self.lanes), self.places.min(slide.places));
        let (mut tiles, groups) =
            Map { lanes, rows: places, ..Map::PLAIN }.tiles(shader, Some(slide.axis));
        let mut tile = tiles.remove(0);

        // A last tile that would reach past the end moves back, and does not store what it repeats.
        let repeated = (!slide.places.is_multiple_of(places)).then(|| {
            let own = shader.sum(&tile.point.coordinates[slide.axis.0]);
            let moved = shader.bind(format!("min({own}, {}u)", slide.places - places));
            tile.point.coordinates[slide.axis.0] = Linear::scaled(moved.clone(), 1);
            shader.bind(format!("{own} - {moved}"))
        });
        let points = |first: &Point| {
            let places = first.lanes(Some(slide.axis), places).into_iter();
            Vec::from_iter(places.flat_map(|place| place.lanes(parallel.iter().next_back(), lanes)))
        };

        let (reductions, mut results) =
            (reductions_by_stage(kernel).remove(0), points(&tile.point));
        let totals = Vec::from_iter(reductions.iter().map(|&(value, op, _)| {
            Vec::from_iter(results.iter().map(|_| shader.start(op, kernel.body.ty(value))))
        }));
        let outer = kernel.axes_of(Role::Reduced).without(AxisSet::from_iter([slide.tap_axis]));
        let row = shader.open_loop(kernel.positions(outer), 1);
        for tap in
            shader.locate(&tile.point, outer, &row, 1).lanes(Some(slide.tap_axis), slide.taps)
        {
            for (&(.., operand), totals) in reductions.iter().zip(&totals) {
                let terms = shader.evaluate_terms(&points(&tap), operand);
                totals.iter().zip(terms).for_each(|(total, term)| shader.update(total, &term));
            }
        }
        shader.close();

        for (&(value, ..), totals) in reductions.iter().zip(&totals) {
            let each = results.iter_mut().zip(totals);
            each.for_each(|(point, total)| shader.give(point, value, &total.value));
        }
        shader.precompute(&results, &kernel.stores);
        for (place, points) in results.chunks(lanes as usize).enumerate() {
            let is_new = repeated.as_ref().map(|repeated| format!("{repeated} <= {place}u"));
            shader.when(&[&tile.live[0], &is_new], |shader| shader.store(points, &kernel.stores));
        }
        groups
    }
}
