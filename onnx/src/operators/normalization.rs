//! Normalizations. Each takes the mean off before it squares, so a large mean costs no accuracy.

use pleach_graph::{DType, Dim, ReduceOp, Shape, Value};

use super::Expansion::{Many, One};
use super::reduction::{mean, reduce, signed, sum_of_squares};
use super::{Output, Outputs, Table, along, share};
use crate::Node;

pub const OPERATORS: Table = &[
    ("BatchNormalization", Many(batch)),
    ("GroupNormalization", One(group)),
    ("ImageScaler", One(scaled_image)),
    ("InstanceNormalization", One(instance)),
    ("LayerNormalization", Many(layer)),
    ("LpNormalization", One(unit_length)),
    ("LRN", One(local_response)),
    ("MeanVarianceNormalization", One(mean_variance)),
    ("RMSNormalization", Many(root_mean_square)),
    ("SimplifiedLayerNormalization", Many(root_mean_square)),
];

fn epsilon(node: &Node) -> f64 {
    node.float("epsilon").unwrap_or(1e-5)
}

fn standardized<'g>(node: &Node, x: Value<'g>, axes: &[usize]) -> Value<'g> {
    x.layer_norm_over(&signed(axes), epsilon(node))
}

/// The input at `position`, which has one element for each index along axis 1 of `x`.
fn per_channel<'g>(node: &Node<'_, 'g>, position: usize, x: Value<'g>) -> Output<'g> {
    Ok(along(node.input(position)?.cast(x.dtype()), 1, x.rank()))
}

fn scaled_per_channel<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Output<'g> {
    Ok(x * per_channel(node, 1, x)? + per_channel(node, 2, x)?)
}

fn scaled_image<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)? * node.float("scale").unwrap_or(1.0);
    let Some(bias) = node.floats("bias") else { return Ok(x) };
    Ok(x + along(node.graph().constant(bias.to_vec()).cast(x.dtype()), 1, x.rank()))
}

/// In training, it takes the statistics of the batch, and gives the running ones with those mixed in.
fn batch<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?.widened();
    require!(x.rank() > 0, "its input has no axes");
    let is_spatial = node.int("spatial") != Some(0) || node.opset < 7;
    let statistic = |position| {
        if is_spatial {
            return per_channel(node, position, x);
        }
        let (given, sample) = (node.input(position)?, x.shape().with_axis(0, [Dim::ONE; 0]));
        require!(
            given.rank() == sample.len(),
            "with spatial = 0 its parameters must be of the shape {sample}, not {}",
            given.shape()
        );
        Ok(given.cast(x.dtype()))
    };
    let shifted = |y: Value<'g>| Ok::<_, String>((y + statistic(2)?).cast(node.input(0)?.dtype()));
    let trains = if node.opset < 14 {
        node.wants(1) && !node.flag("is_test")
    } else {
        node.flag("training_mode")
    };
    if !trains {
        let gain = statistic(1)? / (statistic(4)? + epsilon(node)).sqrt();
        return Ok(vec![shifted((x - statistic(3)?) * gain)?]);
    }
    let axes = Vec::from_iter((0..x.rank()).filter(|&axis| axis == 0 || (is_spatial && axis > 1)));
    let centre = mean(x, &axes);
    let variance = mean((x - centre) * (x - centre), &axes);
    let momentum = node.float("momentum").unwrap_or(0.9);
    let running = |position, current: Value<'g>| {
        let (old, mixed) =
            (node.input(position)?, momentum * statistic(position)? + (1.0 - momentum) * current);
        Ok::<_, String>(mixed.reshape(old.shape()).cast(old.dtype()))
    };
    let y = shifted(standardized(node, x, &axes) * statistic(1)?)?;
    Ok(vec![y, running(3, centre)?, running(4, variance)?])
}

fn group<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, groups) = (node.input(0)?, Dim::from(node.required_int("num_groups")?));
    let shape = x.shape();
    require!(shape.len() >= 2, "{shape} has no axis of channels");
    let row = share(&shape[1], &groups)? * shape[2..].iter().product::<Dim>();
    let rows = standardized(node, x.widened().reshape([&shape[0], &groups, &row]), &[2]);
    // Before opset 21 the scale and the bias have one element for each group.
    let y = if node.opset < 21 && node.input(1)?.shape() == Shape::from([groups]) {
        scaled_per_channel(node, rows)?.reshape(shape)
    } else {
        scaled_per_channel(node, rows.reshape(shape))?
    };
    Ok(y.cast(x.dtype()))
}

fn instance<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let y = standardized(node, x.widened(), &Vec::from_iter(2..x.rank()));
    Ok(scaled_per_channel(node, y)?.cast(x.dtype()))
}

fn layer<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, dtype) = (node.input(0)?.widened(), node.input(0)?.dtype());
    let axes = Vec::from_iter(node.axis(x, -1)?..x.rank());
    let scaled = standardized(node, x, &axes).cast(dtype) * node.input(1)?;
    let y = node.optional_input(2).map_or(scaled, |bias| scaled + bias);
    if node.output_count() == 1 {
        return Ok(vec![y]);
    }
    let stash = node.dtype("stash_type")?.unwrap_or(DType::F32);
    let centre = mean(x, &axes);
    let spread = (mean((x - centre) * (x - centre), &axes) + epsilon(node)).sqrt();
    Ok(vec![y, centre.cast(stash), (1.0 / spread).cast(stash)])
}

fn root_mean_square<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let (x, scale) = (node.input(0)?.widened(), node.input(1)?);
    let axes = Vec::from_iter(node.axis(x, -1)?..x.rank());
    let y = x.rms_norm_over(&signed(&axes), epsilon(node)).cast(scale.dtype()) * scale;
    let inverse = node.wants(1).then(|| 1.0 / (mean(x * x, &axes) + epsilon(node)).sqrt());
    Ok([y].into_iter().chain(inverse).collect())
}

/// Before opset 9 it has two flags in place of its axes.
fn mean_variance<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?.widened();
    let usual = if node.flag("across_channels") { vec![0, 1, 2, 3] } else { vec![0, 2, 3] };
    let mut axes = node.axes(1, x.rank())?.unwrap_or(usual);
    if axes.is_empty() {
        axes.extend(0..x.rank());
    }
    let centred = x - mean(x, &axes);
    if node.int("normalize_variance") == Some(0) {
        return Ok(centred.cast(node.input(0)?.dtype()));
    }
    let deviation = mean(centred * centred, &axes).sqrt();
    Ok((centred / (deviation + node.float("epsilon").unwrap_or(1e-9))).cast(node.input(0)?.dtype()))
}

fn unit_length<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?.widened();
    let axes = [node.axis(x, -1)?];
    let length = match node.int("p").unwrap_or(2) {
        1 => reduce(x.abs(), ReduceOp::Sum, &axes),
        2 => sum_of_squares(x, &axes).sqrt(),
        other => return Err(format!("p is {other}, not 1 or 2")),
    };
    Ok(length.equal(0).select(x.scalar_like(0), x / length).cast(node.input(0)?.dtype()))
}

fn local_response<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, size) = (node.input(0)?.widened(), node.required_int("size")?);
    require!(size > 0, "the size {size} is not positive");
    let neighbours = (x * x).pad(1, (size - 1) / 2, size / 2, 0).windows(1, size as usize, 1, 1);
    let energy = neighbours.sum(2).squeeze(2) * (node.float("alpha").unwrap_or(1e-4) / size as f64);
    let damping =
        (node.float("bias").unwrap_or(1.0) + energy).pow(node.float("beta").unwrap_or(0.75));
    Ok((x / damping).cast(node.input(0)?.dtype()))
}
