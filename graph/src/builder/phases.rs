//! The phases of a transposed convolution along one axis.
//!
//! Position `place * stride + phase` of the result is reached only by the taps of that *phase*, so each
//! phase is a plain convolution of the operand, with no zeros put between its elements.

/// Neighbouring phases that have as many taps, and so share one convolution. Tap `t` of the `i`th of
/// them is the window's tap `first_tap + i + t * tap_step`. It reads the operand at
/// `place - delay - t * dilation`.
#[derive(Clone, Copy)]
pub(super) struct PhaseRun {
    pub phases: usize,
    pub taps: usize,
    pub first_tap: usize,
    pub tap_step: usize,
    pub delay: usize,
    pub dilation: usize,
}

/// All the phases of a window of `size` taps, in order. Without dilation there are two runs at most.
pub(super) fn runs(size: usize, stride: usize, dilation: usize) -> Vec<PhaseRun> {
    let common = greatest_common_divisor(stride, dilation);
    let (tap_step, spacing) = (stride / common, dilation / common);
    let empty =
        |phases| PhaseRun { phases, taps: 0, first_tap: 0, tap_step, delay: 0, dilation: spacing };
    let mut firsts =
        Vec::from_iter((0..size.min(tap_step)).map(|tap| (tap * dilation % stride, tap)));
    firsts.sort_unstable();
    let (mut runs, mut end) = (Vec::<PhaseRun>::new(), 0);
    for (phase, first_tap) in firsts {
        runs.extend((phase > end).then(|| empty(phase - end)));
        end = phase + 1;
        let (taps, delay) = ((size - first_tap).div_ceil(tap_step), first_tap * dilation / stride);
        match runs.last_mut() {
            Some(run)
                if (run.taps, run.delay, run.first_tap + run.phases)
                    == (taps, delay, first_tap) =>
            {
                run.phases += 1;
            }
            _ => runs.push(PhaseRun { taps, first_tap, delay, ..empty(1) }),
        }
    }
    runs.extend((stride > end).then(|| empty(stride - end)));
    runs
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
