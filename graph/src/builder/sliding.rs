//! The sliding windows that convolution and pooling share.
//!
//! Values are *channels-first*: `[batch, channels, spatial...]`. A *tap* is one place in a window.
//! Each layer permutes its operand to channels-last, where a window's taps are contiguous runs,
//! and permutes its result back. Between two layers the permutes cancel. A pool or a convolution in narrow
//! groups does too little work to pay for them, so if its operand lies in *planes*, it takes those as they are.

use super::Value;
use crate::{Dim, Op, OpClass, Scalar, Shape};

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
pub(super) struct Slide {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: Dim,
    pub after: Dim,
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

    pub(super) fn slides(&self, x: &Shape, window: &[Dim]) -> Result<Vec<Slide>, String> {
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
    pub const STILL: Self =
        Self { size: 1, stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO };

    /// The distance from the first tap to the last.
    pub fn reach(&self) -> Dim {
        Dim::from(self.size - 1) * self.dilation
    }

    /// How many strides a transposed convolution of `size` elements spans.
    pub fn places(&self, size: &Dim) -> Dim {
        size + self.reach().floor_div(self.stride)
    }

    pub fn is_padded(&self) -> bool {
        self.before != Dim::ZERO || self.after != Dim::ZERO
    }

    /// About how many of `size` elements there are for each window.
    pub fn shrinkage(&self, size: &Dim) -> f64 {
        let starts = size + &self.before + &self.after - self.reach();
        let sizes = size.known().zip(starts.known());
        self.stride as f64 * sizes.map_or(1.0, |(size, starts)| size as f64 / starts.max(1) as f64)
    }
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
pub(super) use or_fail;

impl Value<'_> {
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

    /// `[batch, spatial..., channels]` as `[batch, windows..., taps..., channels]`.
    #[track_caller]
    pub(super) fn taps(self, slides: &[Slide], fill: Scalar) -> Self {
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
    pub(super) fn channels_last(self) -> Self {
        self.permute(&[0].into_iter().chain(2..self.rank()).chain([1]).collect::<Vec<_>>())
    }

    #[track_caller]
    pub(super) fn channels_first(self) -> Self {
        let last = self.rank().saturating_sub(1);
        self.permute(&[0, last].into_iter().chain(1..last).collect::<Vec<_>>())
    }
}

pub(super) fn tap_axes(spatial_axes: usize) -> Vec<isize> {
    let n = spatial_axes as isize;
    (n + 1..=2 * n).collect()
}
