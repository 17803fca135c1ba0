//! Resizing, one axis at a time. Each place in the result has a *coordinate* in the input, and is
//! a weighted sum of the elements near it.
//!
//! Which element is the nearest can turn on the last bit of a coordinate. Exported models mean what
//! PyTorch and ONNX Runtime pick, so those coordinates are worked out as theirs are, in `f32`.

use pleach_graph::{DType, Dim, Scalar, Value};

use super::Expansion::One;
use super::interpolation::cubic;
use super::{Output, Table, along, floating, number, repeated};
use crate::Node;
use crate::known::comes_from_data;

pub const OPERATORS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// Fewer channels than this are an image's, and would not fill a vector.
const FEATURE_CHANNELS: i64 = 8;

/// A coordinate this close to the middle between two elements counts as a tie.
const TIE: f64 = 1e-6;

/// How one axis is resized.
struct Stretch {
    axis: usize,
    from: Dim,
    to: Dim,
    /// `None` for the ratio of the two sizes.
    scale: Option<f64>,
    /// The part of the axis to take, as fractions of it.
    region: [f64; 2],
}

fn resize<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let input = node.input(0)?;
    let mode = node.string("mode").unwrap_or("nearest");
    let mut stretches = stretches(node, input)?;
    if stretches.iter().all(|stretch| stretch.from == stretch.to && stretch.region == [0.0, 1.0]) {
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

fn stretches<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Result<Vec<Stretch>, String> {
    let given =
        |position| node.optional_input(position).filter(|x| x.shape().elements() != Dim::ZERO);
    let floats = |list: Option<Value<'g>>| {
        let tensor = list.map(|list| node.known_tensor(list)).transpose();
        tensor.map(|tensor| Some(Vec::from_iter(tensor?.scalars().map(Scalar::to_f64))))
    };
    let crops = transformation(node) == "tf_crop_and_resize";
    let (region, sizes) =
        (floats(given(1).filter(|_| crops)), given(3).map(|x| node.known_dims(x)));
    let planar = node.float("height_scale").zip(node.float("width_scale"));
    let scales = match (node.floats("scales"), planar) {
        (Some(scales), _) => Some(scales.iter().map(|&scale| scale.into()).collect()),
        (None, Some((height, width))) => Some(vec![1.0, 1.0, height, width]),
        (None, None) => floats(given(if node.opset < 11 { 1 } else { 2 }))?,
    };
    let axes = node.axes(usize::MAX, x.rank())?.unwrap_or((0..x.rank()).collect());
    let count = axes.len();
    let region = region?.unwrap_or([vec![0.0; count], vec![1.0; count]].concat());
    require!(region.len() == 2 * count, "{region:?} is not a region of {count} axes");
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

fn scaled(node: &Node, size: &Dim, scale: f64) -> Result<Dim, String> {
    require!(scale > 0.0 && scale.is_finite(), "the scale {scale} is not a positive number");
    let is_denominator = |power: &i64| (scale * *power as f64).fract() == 0.0;
    Ok(match (size.known(), (0..=10).map(|bits| 1 << bits).find(is_denominator)) {
        (None, Some(power)) => (size * (scale * power as f64) as i64).floor_div(power),
        _ => {
            let product = (node.graph().size(size).cast(DType::F32) * scale).cast(DType::I64);
            match comes_from_data(size) {
                true => node.known.dim(product),
                false => node.known_dims(product)?.remove(0),
            }
        }
    })
}

/// The size and the scale of each axis, under the node's policy for the aspect ratio.
fn fitted(node: &Node, from: &[Dim], sizes: Vec<Dim>) -> Result<Vec<(Dim, Option<f64>)>, String> {
    let choose = match node.string("keep_aspect_ratio_policy").unwrap_or("stretch") {
        "stretch" => return Ok(sizes.into_iter().map(|size| (size, None)).collect()),
        "not_larger" => f32::min,
        "not_smaller" => f32::max,
        other => return Err(format!("the policy {other:?} is not supported")),
    };
    let mut scale = f32::NAN;
    for (from, to) in from.iter().zip(&sizes) {
        scale = choose(scale, number(to)? as f32 / number(from)? as f32);
    }
    let size = |from| number(from).map(|from| Dim::from((from as f32 * scale).round() as i64));
    from.iter().map(|from| Ok((size(from)?, Some(scale.into())))).collect()
}

impl Stretch {
    /// Whether it neither shifts nor scales beyond what its two sizes say.
    fn is_plain(&self) -> bool {
        let ratio = self.to.exact_div(&self.from).and_then(|ratio| ratio.known());
        self.scale.is_none_or(|scale| Some(scale) == ratio.map(|ratio| ratio as f64))
            && self.region == [0.0, 1.0]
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

    fn coordinates<'g>(&self, node: &Node<'_, 'g>, mode: &str) -> Output<'g> {
        let is_nearest = mode == "nearest";
        // Weights that are worked out now can afford f64.
        let is_wide = !is_nearest && self.from.known().and(self.to.known()).is_some();
        let (graph, dtype) = (node.graph(), if is_wide { DType::F64 } else { DType::F32 });
        let [from, to] = [&self.from, &self.to].map(|size| graph.size(size).cast(dtype));
        let place = graph.iota(&self.to).cast(dtype);
        let unscaled = |x: Value<'g>| match self.scale {
            Some(scale) => x / scale,
            None if is_nearest => x / (to / from),
            None => x * from / to,
        };
        let (centre, is_long) = (unscaled(place + 0.5) - 0.5, to.greater(1));
        Ok(match transformation(node) {
            "asymmetric" => unscaled(place),
            "half_pixel" => centre,
            "pytorch_half_pixel" => is_long.select(centre, 0),
            "half_pixel_symmetric" if is_nearest => {
                let scale = self.scale.map_or(to / from, |scale| to.scalar_like(scale));
                let offset = from / 2 * (1.0 - to / (scale * from));
                let [offset, place, scale] = [offset, place, scale].map(|x| x.cast(DType::F64));
                (offset + (place + 0.5) / scale - 0.5).cast(dtype)
            }
            "half_pixel_symmetric" => centre + (from - unscaled(to)) / 2,
            "tf_half_pixel_for_nn" => unscaled(place + 0.5),
            "align_corners" => is_long.select(place * (from - 1) / (to - 1), 0),
            "tf_crop_and_resize" => {
                let ([start, end], last) = (self.region, from - 1);
                let spread = start * last + place * (end - start) * last / (to - 1);
                is_long.select(spread, (start + end) / 2.0 * last)
            }
            other => return Err(format!("the transformation {other:?} is not supported")),
        })
    }

    fn last<'g>(&self, like: Value<'g>) -> Value<'g> {
        like.graph().size(&self.from - 1).cast(like.dtype())
    }

    fn holds<'g>(&self, places: Value<'g>) -> Value<'g> {
        places.greater_equal(0) & places.less_equal(self.last(places))
    }

    /// The elements at `places`, or at the nearer end for those outside.
    fn pick<'g>(&self, node: &Node<'_, 'g>, x: Value<'g>, places: Value<'g>) -> Value<'g> {
        let indices = places.clamp(0, self.last(places)).cast(DType::I32);
        x.gather(self.axis as isize, node.known.precomputed(indices))
    }

    /// The elements within `radius` of each coordinate, weighted by their distance. To shrink an
    /// axis without aliasing, distances are measured in the result's elements.
    fn filter<'g>(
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
        let (scale, reach) = match self.scale {
            Some(scale) => {
                (at.scalar_like(scale), ((f64::from(radius) / scale).ceil() as i64).into())
            }
            None => (
                real(&self.to) / real(&self.from),
                (&self.from * radius + &self.to - 1).floor_div(&self.to),
            ),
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
        (self.pick(node, x, places) * weights).sum(taps).squeeze(taps)
    }

    /// The elements at `offsets` from the one before each coordinate, weighted by their distance.
    fn blend<'g>(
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
            self.pick(node, x, place) * along(weight, self.axis, x.rank())
        };
        sum(&Vec::from_iter(places.into_iter().zip(weights).map(term)))
    }
}

fn nearest<'g>(node: &Node, stretch: &Stretch, at: Value<'g>) -> Output<'g> {
    let default = match stretch.scale {
        _ if node.opset >= 11 => "round_prefer_floor",
        Some(..1.0) => "ceil",
        _ => "floor",
    };
    let past_middle = at - at.floor() - 0.5;
    let rounded = |is_up: Value<'g>| Ok(at.floor() + is_up.cast(at.dtype()));
    match node.string("nearest_mode").unwrap_or(default) {
        "round_prefer_floor" => rounded(past_middle.greater(TIE)),
        "round_prefer_ceil" => rounded(past_middle.greater_equal(-TIE)),
        "floor" => Ok(at.floor()),
        "ceil" => Ok(at.ceil()),
        other => Err(format!("the nearest_mode {other:?} is not supported")),
    }
}
