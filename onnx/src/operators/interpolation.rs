//! Reads images between their pixels. A *tap* is a pixel near a coordinate, with its weight.

use pleach_graph::{DType, Dim, Value};

use super::{Output, Outputs, moved};

/// The most taps of one sample, each of which is a gather: a cubic in four dimensions.
const MAX_TAPS: usize = 256;

#[derive(Clone, Copy)]
pub enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// What lies beyond the edges.
#[derive(Clone, Copy)]
pub enum Beyond {
    Zeros,
    Edge,
    /// A mirror image, in which the outermost pixel appears again or does not.
    Mirror {
        repeats_edge: bool,
    },
}

#[derive(Clone, Copy)]
struct Tap<'g> {
    index: Value<'g>,
    weight: Value<'g>,
    is_inside: Value<'g>,
}

/// Keys' cubic kernel with the coefficient `a`, for distances up to 2.
pub fn cubic(a: f64, distance: Value) -> Value {
    let d = distance;
    let near = ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0;
    d.less_equal(1).select(near, a * (((d - 5.0) * d + 8.0) * d - 4.0))
}

/// The samples of `images`, which are `[batch, channels, spatial...]`. `which` picks an image, and
/// `at` has a coordinate in pixels for each spatial axis. These broadcast, and the result has their
/// shape and then the channels.
pub fn sample<'g>(
    images: Value<'g>,
    which: Value<'g>,
    at: &[Value<'g>],
    filter: Filter,
    beyond: Beyond,
) -> Output<'g> {
    let terms = weighted_taps(images, which, at, filter, beyond)?;
    Ok(terms[1..].iter().fold(terms[0], |sum, &term| sum + term))
}

/// The terms that [`sample`] adds up.
pub fn weighted_taps<'g>(
    images: Value<'g>,
    which: Value<'g>,
    at: &[Value<'g>],
    filter: Filter,
    beyond: Beyond,
) -> Outputs<'g> {
    let (graph, shape) = (images.graph(), images.shape());
    require!(shape.len() == at.len() + 2, "{shape} are not images of {} axes", at.len());
    let mut taps = vec![Tap {
        index: which.cast(DType::I32),
        weight: images.scalar_like(1),
        is_inside: graph.scalar(DType::Bool, 1),
    }];
    for (size, &at) in shape[2..].iter().zip(at) {
        let (near, stride) = (taps_along(size, at, filter, beyond), graph.size(size));
        let joined = |outer: &Tap<'g>, inner: &Tap<'g>| Tap {
            index: outer.index * stride.cast(DType::I32) + inner.index,
            weight: outer.weight * inner.weight.cast(images.dtype()),
            is_inside: outer.is_inside & inner.is_inside,
        };
        taps = taps.iter().flat_map(|a| near.iter().map(move |b| joined(a, b))).collect();
        require!(taps.len() <= MAX_TAPS, "a sample would read more than {MAX_TAPS} pixels");
    }

    let count = shape.with_axis(1, [Dim::ONE]).elements();
    let pixels = moved(images, 1, shape.len() - 1).reshape([&count, &shape[1]]);
    let term = |tap: Tap<'g>| {
        let term = pixels.gather(0, tap.index) * tap.weight.unsqueeze(-1);
        let is_masked = matches!(beyond, Beyond::Zeros);
        if is_masked { tap.is_inside.unsqueeze(-1).select(term, 0) } else { term }
    };
    Ok(taps.into_iter().map(term).collect())
}

fn taps_along<'g>(size: &Dim, at: Value<'g>, filter: Filter, beyond: Beyond) -> Vec<Tap<'g>> {
    let last = at.graph().size(size - 1).cast(at.dtype());
    let at = match (beyond, filter) {
        (Beyond::Edge, Filter::Linear) => at.clamp(0, last),
        _ => at,
    };
    let tap = |place: Value<'g>, weight| {
        let within = match beyond {
            Beyond::Zeros | Beyond::Edge => place,
            Beyond::Mirror { repeats_edge } => {
                let margin = if repeats_edge { 0.5 } else { 0.0 };
                let period = (2.0 * (last + 2.0 * margin)).maximum(1);
                let phase = (place + margin).abs() % period;
                phase.minimum(period - phase) - margin
            }
        };
        let is_inside = place.greater_equal(0) & place.less_equal(last);
        Tap { index: within.clamp(0, last).cast(DType::I32), weight, is_inside }
    };
    let (before, past) = (at.floor(), at - at.floor());
    match filter {
        Filter::Nearest => vec![tap(at.round(), at.scalar_like(1))],
        Filter::Linear => vec![tap(before, 1.0 - past), tap(before + 1, past)],
        Filter::Cubic => {
            (-1..=2).map(|i| tap(before + i, cubic(-0.75, (past - i).abs()))).collect()
        }
    }
}
