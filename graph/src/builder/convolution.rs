//! Convolution and pooling.
//!
//! Values are *channels-first*: `[batch, channels, spatial...]`. A *tap* is one place in a window.
//! Each function permutes its operand to channels-last, where a window's taps are contiguous runs,
//! and permutes its result back. Between two layers the permutes cancel. A pool or a convolution in narrow
//! groups does too little work to pay for them, so if its operand lies in *planes*, it takes those as they are.

use super::Value;
use super::phases::{self, PhaseRun};
use crate::{Composite, Dim, Op, OpClass, ReduceOp, Scalar, Shape};

/// A group with more filters than this is multiplied as a matrix.
const NARROW_GROUP: i64 = 8;

/// The rows of a plane must be this long to fill half a vector.
const LONG_ROW: i64 = 8;

/// How far back a value's layout is traced.
const MAX_TRACED_OPS: usize = 32;

/// How a window slides over the spatial axes. By default: one step at a time, with no padding.
///
/// Each setting takes one value for every spatial axis, or a single value for all of them.
///
/// ```
/// # use pleach_graph::{DType, Graph, Sliding, shape};
/// let g = Graph::new();
/// let image = g.input("image", DType::F32, shape!["batch", 3, 224, 224]);
/// let weights = g.input("weights", DType::F32, [64, 3, 7, 7]);
/// let features = image.conv(weights, None, &Sliding::new().stride([2]).padding([3])).relu();
/// let pooled = features.max_pool(&[3, 3], &Sliding::new().stride([2]).padding([1]));
/// assert_eq!(pooled.shape(), shape!["batch", 64, 56, 56]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sliding {
    strides: Vec<usize>,
    dilations: Vec<usize>,
    padding: Vec<(Dim, Dim)>,
}

/// A window's size and movement along one axis.
#[derive(Clone)]
struct Slide {
    size: usize,
    stride: usize,
    dilation: usize,
    before: Dim,
    after: Dim,
}

impl Sliding {
    /// One step at a time, with no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance from one window to the next.
    pub fn stride(self, strides: impl IntoIterator<Item = usize>) -> Self {
        Self { strides: strides.into_iter().collect(), ..self }
    }

    /// The distance from one tap of a window to the next.
    pub fn dilation(self, dilations: impl IntoIterator<Item = usize>) -> Self {
        Self { dilations: dilations.into_iter().collect(), ..self }
    }

    /// The same padding at both ends of an axis.
    pub fn padding(self, amounts: impl IntoIterator<Item = usize>) -> Self {
        self.uneven_padding(amounts.into_iter().map(|amount| (amount, amount)))
    }

    /// The padding before and after an axis. A negative amount crops.
    pub fn uneven_padding<D: Into<Dim>>(self, amounts: impl IntoIterator<Item = (D, D)>) -> Self {
        let padding = amounts.into_iter().map(|(before, after)| (before.into(), after.into()));
        Self { padding: padding.collect(), ..self }
    }

    fn slides(&self, x: &Shape, window: &[Dim]) -> Result<Vec<Slide>, String> {
        fn pick<T: Clone>(
            name: &str,
            values: &[T],
            default: T,
            n: usize,
        ) -> Result<Vec<T>, String> {
            match values {
                [] => Ok(vec![default; n]),
                [only] => Ok(vec![only.clone(); n]),
                _ if values.len() == n => Ok(values.to_vec()),
                _ => Err(format!("the {name} has {} values for {n} spatial axes", values.len())),
            }
        }
        let axes = window.len();
        if axes == 0 || x.len() != axes + 2 {
            return Err(format!("{x} is not a batch of channels for the window {window:?}"));
        }
        let strides = pick("stride", &self.strides, 1, axes)?;
        let dilations = pick("dilation", &self.dilations, 1, axes)?;
        let padding = pick("padding", &self.padding, (Dim::ZERO, Dim::ZERO), axes)?;
        let slide = |(axis, (before, after)): (usize, _)| {
            let size = window[axis].known().and_then(|size| usize::try_from(size).ok());
            let size = size.ok_or(format!("the window {window:?} must be given in numbers"))?;
            let (stride, dilation) = (strides[axis], dilations[axis]);
            if [size, stride, dilation].contains(&0) {
                return Err("a size, stride or dilation is 0".to_owned());
            }
            Ok(Slide { size, stride, dilation, before, after })
        };
        padding.into_iter().enumerate().map(slide).collect()
    }
}

impl Slide {
    /// One that leaves its axis as it is.
    const STILL: Self =
        Self { size: 1, stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO };

    /// The distance from the first tap to the last.
    fn reach(&self) -> Dim {
        Dim::from(self.size - 1) * self.dilation
    }

    /// How many strides a transposed convolution of `size` elements spans.
    fn places(&self, size: &Dim) -> Dim {
        size + self.reach().floor_div(self.stride)
    }

    fn is_padded(&self) -> bool {
        self.before != Dim::ZERO || self.after != Dim::ZERO
    }

    /// About how many of `size` elements there are for each window.
    fn shrinkage(&self, size: &Dim) -> f64 {
        let starts = size + &self.before + &self.after - self.reach();
        let sizes = size.known().zip(starts.known());
        self.stride as f64 * sizes.map_or(1.0, |(size, starts)| size as f64 / starts.max(1) as f64)
    }
}

/// The passes of a pool over axes of these `sizes`: one for each axis, from the last, if that reads
/// under half as many taps.
fn pool_passes(slides: Vec<Slide>, sizes: &[Dim]) -> Vec<Vec<Slide>> {
    let (mut apart, mut together, mut lines) = (0.0, 1.0, 1.0);
    for (slide, size) in slides.iter().zip(sizes) {
        (apart, together) = (apart + lines * slide.size as f64, together * slide.size as f64);
        lines *= slide.shrinkage(size);
    }
    if 2.0 * apart >= together {
        return vec![slides];
    }
    let along = |axis: usize| {
        let mut pass = vec![Slide::STILL; slides.len()];
        pass[axis] = slides[axis].clone();
        pass
    };
    (0..slides.len()).rev().map(along).collect()
}

/// Gives the problem that `$result` holds to the graph, as an error of `$op`.
macro_rules! or_fail {
    ($value:expr, $op:expr, $result:expr) => {
        match $result {
            Ok(fine) => fine,
            Err(problem) => return $value.graph.fail($op, problem),
        }
    };
}

impl Value<'_> {
    /// The convolution of `[batch, channels, spatial...]` with `weights` of the shape
    /// `[filters, channels / groups, window...]`, plus a `bias` of the shape `[filters]`.
    ///
    /// The number of groups follows from the shapes. As in other frameworks, the weights are not
    /// flipped.
    #[track_caller]
    pub fn conv(self, weights: Self, bias: Option<Self>, sliding: &Sliding) -> Self {
        let _parts = self.expand(Composite::Conv);
        let window = weights.shape();
        let slides = sliding.slides(&self.shape(), window.get(2..).unwrap_or_default());
        let slides = or_fail!(self, "conv", slides);
        if let Some(groups) = self.narrow_groups(&window).filter(|_| self.lies_in_planes()) {
            return self
                .graph
                .attempt("conv", || Ok(self.correlate_planes(weights, bias, &groups, &slides)));
        }
        self.channels_last().correlate(weights, &slides).biased(bias).channels_first()
    }

    /// The transpose of [`conv`](Self::conv), with `weights` of the shape
    /// `[channels, filters / groups, window...]`. Its padding is cut from the result, and a
    /// negative amount extends the result.
    #[track_caller]
    pub fn conv_transpose(
        self,
        weights: Self,
        bias: Option<Self>,
        groups: usize,
        sliding: &Sliding,
    ) -> Self {
        let _parts = self.expand(Composite::ConvTranspose);
        let (shape, filter) = (self.shape(), weights.shape());
        let slides = sliding.slides(&shape, filter.get(2..).unwrap_or_default());
        let slides = or_fail!(self, "conv_transpose", slides);
        let channels = shape[1].exact_div(&groups.into()).filter(|_| shape[1] == filter[0]);
        let problem = || format!("{filter} are not weights for {shape} in {groups} groups");
        let channels = or_fail!(self, "conv_transpose", channels.ok_or_else(problem));

        if slides.iter().any(|slide| slide.size.checked_mul(slide.dilation).is_none()) {
            return self.graph.fail("conv_transpose", "its window is too large");
        }

        let grouped = [groups.into(), channels, filter[1].clone()];
        let weights = weights.reshape([&grouped[..], &filter[2..]].concat());
        let y = self
            .graph
            .attempt("conv_transpose", || Ok(self.channels_last().by_phase(weights, &slides, &[])));
        let n = slides.len();
        let woven = (1..=n).flat_map(|axis| [axis, n + 1 + axis]);
        let order: Vec<_> = [0].into_iter().chain(woven).chain([n + 1, 2 * n + 2]).collect();
        let lengths =
            slides.iter().zip(&shape[2..]).map(|(own, size)| own.places(size) * own.stride);
        let whole: Shape =
            [shape[0].clone()].into_iter().chain(lengths).chain([&filter[1] * groups]).collect();
        let mut y = y.permute(&order).reshape(whole);
        for (axis, (slide, size)) in (1..).zip(slides.iter().zip(&shape[2..])) {
            let end = (size - 1) * slide.stride + slide.reach() + 1 - &slide.after;
            y = y.pad_or_crop(axis, -slide.before.clone(), end - y.dim(axis), y.scalar_like(0));
        }
        y.biased(bias).channels_first()
    }

    /// The greatest element of each `window` over `[batch, channels, spatial...]`.
    #[track_caller]
    pub fn max_pool(self, window: &[usize], sliding: &Sliding) -> Self {
        self.pool(ReduceOp::Max, window, sliding)
    }

    /// The mean of each `window` over `[batch, channels, spatial...]`. Padding is not counted.
    #[track_caller]
    pub fn average_pool(self, window: &[usize], sliding: &Sliding) -> Self {
        let _parts = self.expand(Composite::Pool);
        let (shape, taps) = (self.shape(), Shape::from(window));
        let slides = or_fail!(self, "pool", sliding.slides(&shape, &taps));
        let mut sums = self.summands(&taps.elements());
        let counts = if slides.iter().any(Slide::is_padded) {
            let ones = sums[0].scalar_like(1).broadcast(shape.with_axis(0, [1]).with_axis(1, [1]));
            ones.pool(ReduceOp::Sum, window, sliding)
        } else {
            self.graph.size(taps.elements())
        };
        for sum in &mut sums {
            *sum = sum.pool(ReduceOp::Sum, window, sliding);
        }
        Self::average(&sums, counts).cast(self.dtype())
    }

    /// The elements of each `window` over `[batch, channels, spatial...]`, combined by `op`.
    #[track_caller]
    pub fn pool(self, op: ReduceOp, window: &[usize], sliding: &Sliding) -> Self {
        let _parts = self.expand(Composite::Pool);
        let shape = self.shape();
        let slides = or_fail!(self, "pool", sliding.slides(&shape, &Shape::from(window)));
        let passes = pool_passes(slides, &shape[2..]);
        let rounds = passes.len() > 1 && matches!(op, ReduceOp::Sum | ReduceOp::Product);
        let (mut x, in_planes) =
            (if rounds { self.widened() } else { self }, self.lies_in_planes());
        if in_planes {
            // Each plane is an image of one channel.
            x = x.reshape([&[&shape[0] * &shape[1], Dim::ONE], &shape[2..]].concat());
        }
        for slides in passes {
            x = x.pooled(&slides, op.identity(x.dtype()), |taps, axes| taps.reduce(op, axes));
        }
        if in_planes {
            x = x.reshape(Shape::from_iter(shape[..2].iter().chain(x.shape().iter().skip(2))));
        }
        x.cast(self.dtype())
    }

    /// Pools with `combine`, which is given `[batch, windows..., taps..., channels]` and the axes
    /// of the taps, and must leave those axes with size 1.
    #[doc(hidden)]
    #[track_caller]
    pub fn pool_with(
        self,
        window: &[usize],
        sliding: &Sliding,
        fill: Scalar,
        combine: impl FnOnce(Self, &[isize]) -> Self,
    ) -> Self {
        let _parts = self.expand(Composite::Pool);
        let slides = or_fail!(self, "pool", sliding.slides(&self.shape(), &Shape::from(window)));
        self.pooled(&slides, fill, combine)
    }

    #[track_caller]
    fn pooled(
        self,
        slides: &[Slide],
        fill: Scalar,
        combine: impl FnOnce(Self, &[isize]) -> Self,
    ) -> Self {
        let taps = self.channels_last().taps(slides, fill);
        combine(taps, &tap_axes(slides.len())).without_taps(slides.len()).channels_first()
    }

    /// [`pad`](Self::pad), where a negative number crops instead.
    #[doc(hidden)]
    #[track_caller]
    pub fn pad_or_crop(self, axis: isize, before: Dim, after: Dim, fill: Self) -> Self {
        let [(cut_before, before), (cut_after, after)] = [before, after].map(|amount| {
            if amount.known().is_some_and(|n| n < 0) {
                (-amount, Dim::ZERO)
            } else {
                (Dim::ZERO, amount)
            }
        });
        let mut x = self;
        if before != Dim::ZERO || after != Dim::ZERO {
            x = x.pad(axis, before, after, fill);
        }
        if cut_before != Dim::ZERO || cut_after != Dim::ZERO {
            x = x.slice(axis, &cut_before, x.dim(axis) - &cut_before - cut_after);
        }
        x
    }

    /// Whether it is channels-first in memory too, with long rows: an input, or made from one in place.
    #[doc(hidden)]
    pub fn lies_in_planes(self) -> bool {
        let source = |value: &Self| {
            let (op, operands) = value.definition();
            let keeps_layout = op.class() == OpClass::Elementwise
                || matches!(op, Op::Pad { .. } | Op::Slice { .. });
            let is_as_large = |operand: &Self| {
                op.class() != OpClass::Elementwise || operand.shape() == value.shape()
            };
            operands.into_iter().find(is_as_large).filter(|_| keeps_layout)
        };
        let first = std::iter::successors(Some(self), source).take(MAX_TRACED_OPS).last();
        self.shape().last().is_some_and(|row| row.known().is_none_or(|row| row >= LONG_ROW))
            && first.is_some_and(|first| matches!(first.definition().0, Op::Input { .. }))
    }

    /// How many groups a convolution of floats with these weights has, if they are several and narrow.
    fn narrow_groups(self, weights: &Shape) -> Option<Dim> {
        let groups = self.dim(1).exact_div(&weights[1])?;
        let filters = weights[0].exact_div(&groups)?.known()?;
        (self.dtype().is_float() && groups != Dim::ONE && filters <= NARROW_GROUP).then_some(groups)
    }

    /// The convolution of a channels-first value, as a sum of products of its planes.
    fn correlate_planes(
        self,
        weights: Self,
        bias: Option<Self>,
        groups: &Dim,
        slides: &[Slide],
    ) -> Self {
        let (batch, filters, shared, mut x) = (self.dim(0), weights.dim(0), weights.dim(1), self);
        for (axis, slide) in (2..).zip(slides) {
            x = x.pad_or_crop(axis, slide.before.clone(), slide.after.clone(), x.scalar_like(0));
        }
        for (axis, slide) in (2..).step_by(2).zip(slides) {
            x = x.windows(axis, slide.size, slide.stride, slide.dilation);
        }
        let taps = Vec::from_iter(x.shape().iter().skip(2).cloned());
        let x = x.reshape(
            [&[batch.clone(), groups.clone(), Dim::ONE, shared.clone()], &taps[..]].concat(),
        );
        let window = slides.iter().flat_map(|slide| [Dim::ONE, slide.size.into()]);
        let grouped = [groups.clone(), filters.floor_div(groups), shared];
        let weights = weights.reshape(Shape::from_iter(grouped.into_iter().chain(window)));
        let axes = Vec::from_iter((3..).step_by(2).take(slides.len() + 1));
        let sums =
            (x.widened() * weights.widened()).reduce(ReduceOp::Sum, &axes).cast(self.dtype());
        let each_filter = [&filters].into_iter().chain(slides.iter().map(|_| &Dim::ONE));
        let y = sums.reshape(Shape::from_iter(
            [&batch, &filters].into_iter().chain(taps.iter().step_by(2)),
        ));
        bias.map_or(y, |bias| y + bias.reshape(Shape::from_iter(each_filter)))
    }

    /// The transposed convolution of a channels-last value with `[groups, channels, filters, window...]`,
    /// as `[batch, places..., groups, phases..., filters]`. The first axes have just their `runs`.
    fn by_phase(self, mut weights: Self, slides: &[Slide], runs: &[PhaseRun]) -> Self {
        let (n, [groups, channels, filters]) =
            (slides.len(), [0, 1, 2].map(|axis| weights.dim(axis)));
        if let Some(next) = slides.get(runs.len()) {
            let part = |run| self.by_phase(weights, slides, &[runs, &[run]].concat());
            let all = phases::runs(next.size, next.stride, next.dilation).into_iter();
            return self
                .graph
                .concat(&Vec::from_iter(all.map(part)), (n + 2 + runs.len()) as isize);
        }
        let places =
            Vec::from_iter((1..).zip(slides).map(|(axis, own)| own.places(&self.dim(axis))));
        let phases = Vec::from_iter(runs.iter().map(|run| Dim::from(run.phases)));
        let by_group = [&[groups][..], &phases, &[filters]].concat();
        let shape = [&[self.dim(0)][..], &places, &by_group].concat();
        if runs.iter().any(|run| run.taps == 0) {
            return self.scalar_like(0).broadcast(shape);
        }
        let mut plain = Vec::new();
        for ((axis, run), slide) in (3..).step_by(2).zip(runs).zip(slides) {
            let PhaseRun { phases, taps, first_tap, tap_step, delay, dilation } = *run;
            weights = weights.slice(axis, first_tap, (taps - 1) * tap_step + phases);
            weights = weights.windows(axis, phases, tap_step, 1).flip(axis);
            let (before, after) =
                (Dim::from(taps - 1) * dilation + delay, slide.places(&Dim::ZERO) - delay);
            plain.push(Slide { size: taps, stride: 1, dilation, before, after });
        }
        let (phase_axes, tap_axes) = ((0..n).map(|a| 4 + 2 * a), (0..n).map(|a| 3 + 2 * a));
        let order = Vec::from_iter([0].into_iter().chain(phase_axes).chain([2, 1]).chain(tap_axes));
        let window = runs.iter().map(|run| run.taps.into());
        let stacked: Shape =
            [by_group.iter().product(), channels].into_iter().chain(window).collect();
        self.correlate(weights.permute(&order).reshape(stacked), &plain).reshape(shape)
    }

    /// The convolution of a channels-last value, channels-last.
    #[track_caller]
    fn correlate(self, weights: Self, slides: &[Slide]) -> Self {
        let (n, channels) = (slides.len(), self.dim(-1));
        let (filters, shared) = (weights.dim(0), weights.dim(1));
        let groups = channels.exact_div(&shared);
        let split = groups.and_then(|groups| Some((filters.exact_div(&groups)?, groups)));
        let problem = || format!("{} are not weights for {channels} channels", weights.shape());
        let (per_group, groups) = or_fail!(self, "conv", split.ok_or_else(problem));

        let taps = self.taps(slides, Scalar::Int(0));
        let places: Vec<_> = taps.shape().iter().take(n + 1).cloned().collect();
        let (batch, positions) = (self.dim(0), places.iter().skip(1).product::<Dim>());
        let window: Shape = slides.iter().map(|slide| slide.size).collect();
        let depth = window.elements() * &shared;
        let by_tap: Vec<_> = (2..n + 2).chain([1, 0]).collect();
        let y = if groups == Dim::ONE {
            let weights = weights.permute(&by_tap).reshape([&depth, &filters]);
            taps.reshape([batch, positions, depth]).matmul(weights)
        } else if shared == Dim::ONE {
            let (mut taps, mut weights) = (taps, weights.permute(&by_tap).squeeze(-2));
            if per_group != Dim::ONE {
                taps = taps.unsqueeze(-1);
                weights = weights.reshape([&window[..], &[groups, per_group]].concat());
            }
            (taps.widened() * weights.widened())
                .reduce(ReduceOp::Sum, &tap_axes(n))
                .cast(self.dtype())
        } else {
            let taps = taps.reshape([&batch, &positions, &window.elements(), &groups, &shared]);
            let rows =
                taps.permute(&[0, 3, 1, 2, 4]).reshape([&batch, &groups, &positions, &depth]);
            let weights = weights.reshape([&groups, &per_group, &shared, &window.elements()]);
            let columns = weights.permute(&[0, 3, 2, 1]).reshape([groups, depth, per_group]);
            rows.matmul(columns).permute(&[0, 2, 1, 3])
        };
        y.reshape([places, vec![filters]].concat())
    }

    /// `[batch, spatial..., channels]` as `[batch, windows..., taps..., channels]`.
    #[track_caller]
    fn taps(self, slides: &[Slide], fill: Scalar) -> Self {
        let (n, mut x) = (slides.len(), self);
        for (axis, slide) in (1..).zip(slides).filter(|(_, slide)| slide.is_padded()) {
            x = x.pad_or_crop(axis, slide.before.clone(), slide.after.clone(), x.scalar_like(fill));
        }
        if slides.iter().all(|slide| slide.size == 1 && slide.stride == 1) {
            for _ in slides {
                x = x.unsqueeze(-2);
            }
            return x;
        }
        for (axis, slide) in (1..).step_by(2).zip(slides) {
            x = x.windows(axis, slide.size, slide.stride, slide.dilation);
        }
        let (windows, taps) = ((0..n).map(|axis| 1 + 2 * axis), (0..n).map(|axis| 2 + 2 * axis));
        x.permute(
            &[0].into_iter().chain(windows).chain(taps).chain([2 * n + 1]).collect::<Vec<_>>(),
        )
    }

    #[track_caller]
    fn without_taps(self, spatial_axes: usize) -> Self {
        let shape = self.shape();
        self.reshape(shape.iter().take(spatial_axes + 1).chain(shape.last()).collect::<Shape>())
    }

    #[track_caller]
    fn biased(self, bias: Option<Self>) -> Self {
        match bias {
            Some(bias) => self + bias.reshape([self.dim(-1)]),
            None => self,
        }
    }

    #[track_caller]
    fn channels_last(self) -> Self {
        self.permute(&[0].into_iter().chain(2..self.rank()).chain([1]).collect::<Vec<_>>())
    }

    #[track_caller]
    fn channels_first(self) -> Self {
        let last = self.rank().saturating_sub(1);
        self.permute(&[0, last].into_iter().chain(1..last).collect::<Vec<_>>())
    }
}

fn tap_axes(spatial_axes: usize) -> Vec<isize> {
    let n = spatial_axes as isize;
    (n + 1..=2 * n).collect()
}
