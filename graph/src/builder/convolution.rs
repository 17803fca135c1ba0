//! Convolution and its transpose, over the [sliding windows](super::sliding) of channels-first values.

use super::Value;
use super::phases::{self, PhaseRun};
use super::sliding::{Slide, Sliding, or_fail, tap_axes};
use crate::{Composite, Dim, ReduceOp, Scalar, Shape};

/// A group with more filters than this is multiplied as a matrix.
const NARROW_GROUP: i64 = 8;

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

    #[track_caller]
    fn biased(self, bias: Option<Self>) -> Self {
        match bias {
            Some(bias) => self + bias.reshape([self.dim(-1)]),
            None => self,
        }
    }
}
