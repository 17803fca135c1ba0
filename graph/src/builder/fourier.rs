//! Fourier transforms. A complex value has a last axis of size 2, for its real and imaginary parts.

use super::Value;
use crate::{Dim, Op};

impl Value<'_> {
    /// The discrete Fourier transform of complex numbers along `axis`, of any length.
    ///
    /// Their real and imaginary parts are a last axis of size 2, which `axis` does not count: -1 is
    /// the one before it. One NaN or infinity may spoil its whole line.
    ///
    /// ```
    /// # use pleach_graph::{DType, Graph, shape};
    /// let g = Graph::new();
    /// let frames = g.input("sound", DType::F32, shape![16_000]).windows(0, 400, 160, 1);
    /// let spectra = frames.rfft(-1);
    /// assert_eq!(spectra.shape(), shape![98, 201, 2]);
    /// assert_eq!(spectra.irfft(-1, 400).shape(), frames.shape());
    /// ```
    #[track_caller]
    pub fn fft(self, axis: isize) -> Self {
        self.widened().transformed(axis).cast(self.dtype())
    }

    /// The inverse of [`fft`](Self::fft).
    #[track_caller]
    pub fn ifft(self, axis: isize) -> Self {
        // With the parts swapped, before and after, the transform turns the other way.
        let sums = self.widened().flip(-1).transformed(axis).flip(-1);
        let length = self.graph.size(self.dim(beside_parts(axis)));
        (sums / length.cast(sums.dtype())).cast(self.dtype())
    }

    /// The [`fft`](Self::fft) of real numbers, as far as it does not repeat: `n / 2 + 1` of `n`.
    #[track_caller]
    pub fn rfft(self, axis: isize) -> Self {
        let kept = self.dim(axis).floor_div(2) + 1;
        self.real_spectrum(axis, kept)
    }

    /// The first `count` frequencies of real numbers. Those that are their own mirror image are real.
    #[doc(hidden)]
    #[track_caller]
    pub fn real_spectrum(self, axis: isize, count: Dim) -> Self {
        let (along, length) = (beside_parts(axis), self.dim(axis));
        let spectrum = self.unsqueeze(-1).pad(-1, 0, 1, 0).fft(axis).slice(along, 0, count);
        let is_real = !spectrum.has_mirror_image(along, &length);
        (is_real & self.graph.iota(2).equal(1)).select(0, spectrum)
    }

    /// The `length` real numbers of which it is the [`rfft`](Self::rfft). Frequencies that they do not
    /// have are left out, and those that it lacks are 0.
    #[track_caller]
    pub fn irfft(self, axis: isize, length: impl Into<Dim>) -> Self {
        let (length, along) = (length.into(), beside_parts(axis));
        let kept = self.dim(along).at_most(length.floor_div(2) + 1);
        let half = self.slice(along, 0, &kept).widened();
        // The real part gets as much from a frequency's mirror image as from itself.
        let whole = half.has_mirror_image(along, &length).select(half + half, half);
        let whole = whole.pad(along, 0, length - kept, 0);
        whole.ifft(axis).slice(-1, 0, 1).squeeze(-1).cast(self.dtype())
    }

    /// Whether each frequency along `axis` has another as its mirror image, in a spectrum of `length`.
    #[track_caller]
    fn has_mirror_image(self, axis: isize, length: &Dim) -> Self {
        let frequencies = self.positions("fft", axis);
        let (last_low, first_high) = ((length - 1).floor_div(2), length.floor_div(2) + 1);
        let is_low = frequencies.greater(0) & frequencies.less_equal(self.graph.size(last_low));
        is_low | frequencies.greater_equal(self.graph.size(first_high))
    }

    #[track_caller]
    fn transformed(self, axis: isize) -> Self {
        if axis >= self.rank() as isize - 1 || self.rank() < 2 {
            return self.graph.fail("fft", format!("{} has no complex axis {axis}", self.shape()));
        }
        self.swapped(beside_parts(axis), -2).apply(Op::Dft).swapped(beside_parts(axis), -2)
    }
}

/// An axis of complex numbers, as an axis of the value that holds their parts.
fn beside_parts(axis: isize) -> isize {
    if axis < 0 { axis.saturating_sub(1) } else { axis }
}
