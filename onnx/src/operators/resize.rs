//! Resizing, one axis at a time. Each place in the result has a *coordinate* in the input, and is
//! a weighted sum of the elements near it.
//!
//! Which element is the nearest can turn on the last bit of a coordinate. Exported models mean what
//! PyTorch and ONNX Runtime pick, so those coordinates are worked out as theirs are, in `f32`.

use pleach_graph::{DType, Dim, MAX_RANK, Op, Scalar, Value};

use super::Expansion::One;
use super::interpolation::cubic;
use super::{Output, Table, along, floating, number, repeated, scalar};
use crate::Node;
use crate::known::comes_from_data;

pub const OPERATORS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// Fewer channels than this are an image's, and would not fill a vector.
const FEATURE_CHANNELS: i64 = 8;

/// A coordinate this close to the middle between two elements counts as a tie.
const TIE: f64 = 1e-6;

/// How one axis is resized.
struct Stretch<'g> {
    axis: usize,
    from: Dim,
    to: Dim,
    /// `None` for the ratio of the two sizes.
    scale: Option<Real<'g>>,
    /// The part of the axis to take, as fractions of it.
    region: [Real<'g>; 2],
}

/// A number that may be left to the run.
#[derive(Clone, Copy)]
enum Real<'g> {
    Fixed(f64),
    Computed(Value<'g>),
}

impl<'g> Real<'g> {
    /// The elements of the short vector `list`. Often only some of them come from data.
    fn each(node: &Node<'_, 'g>, list: Value<'g>) -> Result<Vec<Self>, String> {
        if let Some(tensor) = node.known.if_constant(list)? {
            return Ok(tensor.scalars().map(|own| Self::Fixed(own.to_f64())).collect());
        }
        if let (Op::Concat { .. }, parts) = list.definition() {
            let parts = parts.iter().map(|&part| Self::each(node, part));
            return Ok(parts.collect::<Result<Vec<_>, _>>()?.concat());
        }
        let count = number(&list.shape().elements())?;
        require!(count <= 2 * MAX_RANK as i64, "{} has too many elements", list.ty());
        Ok((0..count).map(|at| Self::Computed(scalar(list.flattened().slice(0, at, 1)))).collect())
    }

    fn fixed(self) -> Option<f64> {
        if let Self::Fixed(number) = self { Some(number) } else { None }
    }

    /// It, in the dtype of `other`.
    fn like(self, other: Value<'g>) -> Value<'g> {
        match self {
            Self::Fixed(number) => other.scalar_like(number),
            Self::Computed(value) => value.cast(other.dtype()),
        }
    }
}

fn resize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let input = node.input(0)?;
    let mode = node.string("mode").unwrap_or("nearest");
    let mut stretches = stretches(node, input)?;
    if stretches.iter().all(|stretch| stretch.from == stretch.to && stretch.is_whole()) {
        return Ok(input);
    }
    stretches.retain(|stretch| stretch.from != stretch.to || !stretch.is_plain());
    let order = layout(input, &stretches);
    // Along the innermost axis each element is picked by itself, so that is done while they are fewest.
    let grows_last = |own: &Stretch| {
        order.last() == Some(&own.axis) && (&own.to - &own.from).is_never_negative()
    };
    stretches.sort_by_key(|stretch| !grows_last(stretch));
    let place = |axis| order.iter().position(|&other| other == axis).expect("a permutation");
    stretches.iter_mut().for_each(|stretch| stretch.axis = place(stretch.axis));
    let mut x = if mode == "nearest" { input } else { floating(input) }.permute(&order);
    let mut inside = None;
    for stretch in stretches {
        if let Some(times) = stretch.repeats(node).filter(|_| mode == "nearest") {
            x = repeated(x, stretch.axis, &times);
            continue;
        }
        let at = stretch.coordinates(node, mode)?;
        x = match mode {
            "nearest" => stretch.pick(node, x, nearest(node, &stretch, at)?),
            "linear" | "bilinear" => stretch.filter(node, x, at, 1, |distance| 1.0 - distance),
            "cubic" => {
                let a = node.float("cubic_coeff_a").unwrap_or(-0.75);
                stretch.filter(node, x, at, 2, |distance| cubic(a, distance))
            }
            _ => return Err(format!("the mode {mode:?} is not supported")),
        };
        if transformation(node) == "tf_crop_and_resize" {
            let here = along(node.known.precomputed(stretch.holds(at)), stretch.axis, x.rank());
            inside = Some(inside.map_or(here, |inside: Value| inside & here));
        }
    }
    if let Some(inside) = inside {
        let outside = Scalar::Float(node.float("extrapolation_value").unwrap_or(0.0));
        x = inside.select(x, outside.cast(x.dtype()));
    }
    let x = if x.dtype().is_float() && !input.dtype().is_float() { x.round() } else { x };
    Ok(x.cast(input.dtype()).permute(&Vec::from_iter((0..x.rank()).map(place))))
}

/// The order of axes to work in. Feature maps are resized channels-last, which is how the
/// convolutions around them keep them, unless they come in planes.
fn layout(x: Value, stretches: &[Stretch]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..x.rank());
    if x.rank() > 2
        && x.dim(1).known().is_some_and(|channels| channels >= FEATURE_CHANNELS)
        && stretches.iter().all(|stretch| stretch.axis >= 2)
        && !x.lies_in_planes()
    {
        order[1..].rotate_left(1);
    }
    order
}

fn transformation<'a>(node: &Node<'a, '_>) -> &'a str {
    let default = if node.opset < 11 { "asymmetric" } else { "half_pixel" };
    node.string("coordinate_transformation_mode").unwrap_or(default)
}

fn stretches<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Result<Vec<Stretch<'g>>, String> {
    let given =
        |position| node.optional_input(position).filter(|x| x.shape().elements() != Dim::ZERO);
    let floats = |list: Option<Value<'g>>| list.map(|list| Real::each(node, list)).transpose();
    let crops = transformation(node) == "tf_crop_and_resize";
    let (region, sizes) =
        (floats(given(1).filter(|_| crops)), given(3).map(|x| node.known_dims(x)));
    let planar = node.float("height_scale").zip(node.float("width_scale"));
    let scales = match (node.floats("scales"), planar) {
        (Some(scales), _) => Some(scales.iter().map(|&scale| Real::Fixed(scale.into())).collect()),
        (None, Some((height, width))) => Some([1.0, 1.0, height, width].map(Real::Fixed).into()),
        (None, None) => floats(given(if node.opset < 11 { 1 } else { 2 }))?,
    };
    let axes = node.axes(usize::MAX, x.rank())?.unwrap_or((0..x.rank()).collect());
    let count = axes.len();
    let region = region?.unwrap_or([0.0, 1.0].map(|end| vec![Real::Fixed(end); count]).concat());
    require!(
        region.len() == 2 * count,
        "{} numbers are not a region of {count} axes",
        region.len()
    );
    let from: Vec<_> = axes.iter().map(|&axis| x.dim(axis as isize)).collect();
    let targets = match (sizes.transpose()?, scales) {
        (Some(sizes), _) if sizes.len() == count => fitted(node, &from, sizes)?,
        (None, Some(scales)) if scales.len() == count => {
            let target = |(from, scale)| Ok::<_, String>((scaled(node, from, scale)?, Some(scale)));
            from.iter().zip(scales).map(target).collect::<Result<_, _>>()?
        }
        _ => return Err(format!("it needs {count} scales or {count} sizes")),
    };
    let stretch = |(i, (from, (to, scale)))| Stretch {
        axis: axes[i],
        from,
        to,
        scale,
        region: [region[i], region[count + i]],
    };
    Ok(from.into_iter().zip(targets).enumerate().map(stretch).collect())
}

fn scaled<'g>(node: &Node<'_, 'g>, size: &Dim, scale: Real<'g>) -> Result<Dim, String> {
    let real = node.graph().size(size).cast(DType::F32);
    let product = (real * scale.like(real)).cast(DType::I64);
    let Real::Fixed(scale) = scale else { return Ok(node.known.dim(product)) };
    require!(scale > 0.0 && scale.is_finite(), "the scale {scale} is not a positive number");
    let is_denominator = |power: &i64| (scale * *power as f64).fract() == 0.0;
    Ok(match (size.known(), (0..=10).map(|bits| 1 << bits).find(is_denominator)) {
        (None, Some(power)) => (size * (scale * power as f64) as i64).floor_div(power),
        _ if comes_from_data(size) => node.known.dim(product),
        _ => node.known_dims(product)?.remove(0),
    })
}

/// The size and the scale of each axis, under the node's policy for the aspect ratio.
fn fitted<'g>(
    node: &Node<'_, 'g>,
    from: &[Dim],
    sizes: Vec<Dim>,
) -> Result<Vec<(Dim, Option<Real<'g>>)>, String> {
    let choose: fn(Value<'g>, Value<'g>) -> Value<'g> =
        match node.string("keep_aspect_ratio_policy").unwrap_or("stretch") {
            "stretch" => return Ok(sizes.into_iter().map(|size| (size, None)).collect()),
            "not_larger" => Value::minimum,
            "not_smaller" => Value::maximum,
            other => return Err(format!("the policy {other:?} is not supported")),
        };
    let real = |size: &Dim| node.graph().size(size).cast(DType::F32);
    let ratios = from.iter().zip(&sizes).map(|(from, to)| real(to) / real(from));
    let Some(scale) = ratios.reduce(choose) else { return Ok(Vec::new()) };
    let is_open = from.iter().chain(&sizes).any(comes_from_data);
    let own = if is_open { Real::Computed(scale) } else { Real::each(node, scale)?[0] };
    let fit = |from: &Dim| {
        let size = (real(from) * scale + 0.5).cast(DType::I64);
        let size = if is_open { node.known.dim(size) } else { node.known_dims(size)?.remove(0) };
        Ok((size, Some(own)))
    };
    from.iter().map(fit).collect()
}

impl<'g> Stretch<'g> {
    fn is_whole(&self) -> bool {
        self.region.map(Real::fixed) == [Some(0.0), Some(1.0)]
    }

    /// Whether it neither shifts nor scales beyond what its two sizes say.
    fn is_plain(&self) -> bool {
        let ratio = self.to.exact_div(&self.from).and_then(|ratio| ratio.known());
        let is_ratio = |scale: Real| ratio.is_some_and(|own| scale.fixed() == Some(own as f64));
        self.scale.is_none_or(is_ratio) && self.is_whole()
    }

    /// How often each element is taken, if taking the nearest ones only repeats them.
    fn repeats(&self, node: &Node) -> Option<Dim> {
        let rounding = node.string("nearest_mode").unwrap_or("round_prefer_floor");
        let is_even = match transformation(node) {
            "asymmetric" => node.opset < 11 || rounding == "floor",
            "half_pixel" | "pytorch_half_pixel" => rounding.starts_with("round_prefer_"),
            _ => false,
        };
        self.to.exact_div(&self.from).filter(|_| is_even && self.is_plain())
    }

    fn coordinates(&self, node: &Node<'_, 'g>, mode: &str) -> Output<'g> {
        let is_nearest = mode == "nearest";
        // Weights that are worked out now can afford f64.
        let is_wide = !is_nearest
            && self.from.known().and(self.to.known()).is_some()
            && self.region.iter().chain(&self.scale).all(|own| own.fixed().is_some());
        let (graph, dtype) = (node.graph(), if is_wide { DType::F64 } else { DType::F32 });
        let [from, to] = [&self.from, &self.to].map(|size| graph.size(size).cast(dtype));
        let place = graph.iota(&self.to).cast(dtype);
        let unscaled = |x: Value<'g>| match self.scale {
            Some(scale) => x / scale.like(x),
            None if is_nearest => x / (to / from),
            None => x * from / to,
        };
        let (centre, is_long) = (unscaled(place + 0.5) - 0.5, to.greater(1));
        Ok(match transformation(node) {
            "asymmetric" => unscaled(place),
            "half_pixel" => centre,
            "pytorch_half_pixel" => is_long.select(centre, 0),
            "half_pixel_symmetric" if is_nearest => {
                let scale = self.scale.map_or(to / from, |scale| scale.like(to));
                let offset = from / 2 * (1.0 - to / (scale * from));
                let [offset, place, scale] = [offset, place, scale].map(|x| x.cast(DType::F64));
                (offset + (place + 0.5) / scale - 0.5).cast(dtype)
            }
            "half_pixel_symmetric" => centre + (from - unscaled(to)) / 2,
            "tf_half_pixel_for_nn" => unscaled(place + 0.5),
            "align_corners" => is_long.select(place * (from - 1) / (to - 1), 0),
            "tf_crop_and_resize" => {
                let ([start, end], last) = (self.region.map(|own| own.like(from)), from - 1);
                let spread = start * last + place * (end - start) * last / (to - 1);
                is_long.select(spread, (start + end) / 2.0 * last)
            }
            other => return Err(format!("the transformation {other:?} is not supported")),
        })
    }

    fn last(&self, like: Value<'g>) -> Value<'g> {
        like.graph().size(&self.from - 1).cast(like.dtype())
    }

    fn holds(&self, places: Value<'g>) -> Value<'g> {
        places.greater_equal(0) & places.less_equal(self.last(places))
    }

    /// The elements at `places`, or at the nearer end for those outside.
    fn pick(&self, node: &Node<'_, 'g>, x: Value<'g>, places: Value<'g>) -> Value<'g> {
        let indices = places.clamp(0, self.last(places)).cast(DType::I32);
        x.gather(self.axis as isize, node.known.precomputed(indices))
    }

    /// An axis that a run may leave as it is must not pass NaNs to its neighbours, as from image to image.
    fn weighted(&self, elements: Value<'g>, weights: Value<'g>) -> Value<'g> {
        let may_stay = comes_from_data(&self.to) || self.region[0].fixed().is_none();
        if may_stay { weights.equal(0).select(0, elements * weights) } else { elements * weights }
    }

    /// The elements within `radius` of each coordinate, weighted by their distance. To shrink an
    /// axis without aliasing, distances are measured in the result's elements.
    fn filter(
        &self,
        node: &Node<'_, 'g>,
        x: Value<'g>,
        at: Value<'g>,
        radius: i32,
        weight: impl Fn(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        if !node.flag("antialias") || (&self.to - &self.from).is_never_negative() {
            return self.blend(node, x, at, 1 - radius..=radius, weight);
        }
        let (graph, real) = (node.graph(), |size| node.graph().size(size).cast(at.dtype()));
        let scale =
            self.scale.map_or_else(|| real(&self.to) / real(&self.from), |own| own.like(at));
        let reach: Dim = match self.scale.and_then(Real::fixed) {
            Some(scale) => ((f64::from(radius) / scale).ceil() as i64).into(),
            None => {
                (&self.from * radius + &self.to - 1).floor_div(&self.to)
                    + usize::from(self.scale.is_some())
            }
        };
        let reach = reach.at_least(radius);
        let offsets = (graph.iota(&reach * 2) - graph.size(reach - 1)).cast(at.dtype());
        let places = at.floor().unsqueeze(1) + offsets;
        let distances = (places - at.unsqueeze(1)).abs() * scale.minimum(1);
        let mut counts = distances.less(radius);
        if node.flag("exclude_outside") {
            counts = counts & self.holds(places);
        }
        let weights = counts.select(weight(distances), 0);
        let weights = node.known.precomputed((weights / weights.sum(1)).cast(x.dtype()));
        let weights = (self.axis + 1..x.rank()).fold(weights, |weights, _| weights.unsqueeze(-1));
        let taps = self.axis as isize + 1;
        self.weighted(self.pick(node, x, places), weights).sum(taps).squeeze(taps)
    }

    /// The elements at `offsets` from the one before each coordinate, weighted by their distance.
    fn blend(
        &self,
        node: &Node<'_, 'g>,
        x: Value<'g>,
        at: Value<'g>,
        offsets: impl Iterator<Item = i32>,
        weight: impl Fn(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let sum = |terms: &[Value<'g>]| terms[1..].iter().fold(terms[0], |sum, &term| sum + term);
        let places: Vec<_> = offsets.map(|offset| at.floor() + offset).collect();
        let mut weights: Vec<_> = places.iter().map(|&place| weight((place - at).abs())).collect();
        if node.flag("exclude_outside") {
            for (weight, &place) in weights.iter_mut().zip(&places) {
                *weight = self.holds(place).select(*weight, 0);
            }
            let total = sum(&weights);
            weights.iter_mut().for_each(|weight| *weight /= total);
        }
        let term = |(place, weight): (_, Value<'g>)| {
            let weight = node.known.precomputed(weight.cast(x.dtype()));
            self.weighted(self.pick(node, x, place), along(weight, self.axis, x.rank()))
        };
        sum(&Vec::from_iter(places.into_iter().zip(weights).map(term)))
    }
}

fn nearest<'g>(node: &Node, stretch: &Stretch<'g>, at: Value<'g>) -> Output<'g> {
    if let Some(scale) = stretch.scale.filter(|_| node.opset < 11) {
        return Ok(scale.like(at).less(1).select(at.ceil(), at.floor()));
    }
    let past_middle = at - at.floor() - 0.5;
    let rounded = |is_up: Value<'g>| Ok(at.floor() + is_up.cast(at.dtype()));
    match node.string("nearest_mode").unwrap_or("round_prefer_floor") {
        "round_prefer_floor" => rounded(past_middle.greater(TIE)),
        "round_prefer_ceil" => rounded(past_middle.greater_equal(-TIE)),
        "floor" => Ok(at.floor()),
        "ceil" => Ok(at.ceil()),
        other => Err(format!("the nearest_mode {other:?} is not supported")),
    }
}
