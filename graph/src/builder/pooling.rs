//! Pools, over the [sliding windows](super::sliding) of channels-first values.

use super::Value;
use super::sliding::{Slide, Sliding, or_fail, tap_axes};
use crate::{Composite, Dim, ReduceOp, Scalar, Shape};

impl Value<'_> {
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

    #[track_caller]
    fn without_taps(self, spatial_axes: usize) -> Self {
        let shape = self.shape();
        self.reshape(shape.iter().take(spatial_axes + 1).chain(shape.last()).collect::<Shape>())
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
