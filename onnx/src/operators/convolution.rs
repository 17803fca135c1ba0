//! Convolution and pooling: ONNX's attributes, as the builder's [`Sliding`].

use pleach_graph::{DType, Dim, ReduceOp, Scalar, Shape, Sliding, Value};

use super::Expansion::{Many, One};
use super::reduction::order;
use super::{Output, Outputs, Table, moved, number, positions};
use crate::Node;

pub const OPERATORS: Table = &[
    ("Conv", One(|node| conv(node, node.input(0)?, node.input(1)?, node.optional_input(2)))),
    ("ConvTranspose", One(conv_transpose)),
    ("AveragePool", One(|node| averaged(node, node.input(0)?))),
    ("LpPool", One(norm_pool)),
    ("MaxPool", Many(max_pool)),
    ("com.microsoft.NhwcMaxPool", One(channels_last_max_pool)),
];

/// A window along one spatial axis.
struct Axis {
    /// The size of the input along it.
    size: Dim,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: Dim,
    after: Dim,
}

impl Axis {
    /// The distance that a window covers.
    fn span(&self) -> Dim {
        (Dim::from(self.taps) - 1) * self.dilation + 1
    }

    /// Shares out `total` padding, with the odd element after the axis or else before it.
    fn pad_by(&mut self, total: &Dim, odd_after: bool) {
        let half = total.floor_div(2);
        self.before = if odd_after { half } else { total - half };
        self.after = total - &self.before;
    }

    /// What more the end needs to fit a last, partial window that starts before the padding there.
    fn overhang(&self) -> Dim {
        let most = (self.span() - 1 - &self.after).at_most(self.stride - 1).at_least(0);
        let slack = &self.size + &self.before + &self.after - self.span();
        let needed = (&slack + &most).floor_div(self.stride) * self.stride - slack;
        needed.known().map_or(most, |needed| needed.max(0).into())
    }

    /// Drops the taps in the overhang, if there is only one window. Some models ask for a global
    /// pool with a window that is hundreds of times the size of the picture.
    fn clip_lone_window(&mut self) {
        let padded = &self.size + &self.before + &self.after;
        if self.dilation == 1 && &padded + self.overhang() == self.span() {
            self.taps = padded.known().filter(|&taps| taps > 0).map_or(self.taps, |n| n as usize);
        }
    }
}

/// The node's window of `taps` over `x`, with the padding that is written out.
fn axes(node: &Node, x: Value, taps: &[Dim]) -> Result<Vec<Axis>, String> {
    let (shape, count) = (x.shape(), taps.len());
    require!(
        shape.len() == count + 2,
        "{shape} is not a batch of channels for the window {taps:?}"
    );
    let (strides, dilations) =
        (list(node, "strides", count, 1)?, list(node, "dilations", count, 1)?);
    let pads = list(node, "pads", 2 * count, 0)?;
    let positive = |value: i64| {
        require!(value > 0, "a window's size, stride or dilation is {value}");
        Ok(value as usize)
    };
    let axis = |i: usize| {
        Ok(Axis {
            size: shape[i + 2].clone(),
            taps: positive(number(&taps[i])?)?,
            stride: positive(strides[i])?,
            dilation: positive(dilations[i])?,
            before: pads[i].into(),
            after: pads[count + i].into(),
        })
    };
    (0..count).map(axis).collect()
}

/// The attribute `name`, which has `count` numbers that are each `default` if it is absent.
pub fn list(node: &Node, name: &str, count: usize, default: i64) -> Result<Vec<i64>, String> {
    match node.ints(name) {
        None | Some([]) => Ok(vec![default; count]),
        Some(values) if values.len() == count => Ok(values.to_vec()),
        Some(values) => Err(format!("its {name} {values:?} are not {count} numbers")),
    }
}

/// Whether the padding is to keep the size, and if so whether an odd element goes after the axis.
fn same_padding(node: &Node) -> Result<Option<bool>, String> {
    match node.string("auto_pad").unwrap_or_default() {
        "" | "NOTSET" | "VALID" => Ok(None),
        "SAME_UPPER" => Ok(Some(true)),
        "SAME_LOWER" => Ok(Some(false)),
        other => Err(format!("the auto_pad {other:?} is not supported")),
    }
}

/// Like [`axes`], with the padding that `auto_pad` asks for.
fn padded_axes(node: &Node, x: Value, taps: &[Dim]) -> Result<Vec<Axis>, String> {
    let mut axes = axes(node, x, taps)?;
    if let Some(odd_after) = same_padding(node)? {
        for axis in &mut axes {
            let last_start = (&axis.size - 1).floor_div(axis.stride) * axis.stride;
            axis.pad_by(&(last_start + axis.span() - &axis.size).at_least(0), odd_after);
        }
    }
    Ok(axes)
}

fn sliding(axes: &[Axis], padding: impl Fn(&Axis) -> (Dim, Dim)) -> Sliding {
    Sliding::new()
        .stride(axes.iter().map(|axis| axis.stride))
        .dilation(axes.iter().map(|axis| axis.dilation))
        .uneven_padding(axes.iter().map(padding))
}

fn own_padding(axis: &Axis) -> (Dim, Dim) {
    (axis.before.clone(), axis.after.clone())
}

pub fn conv<'g>(
    node: &Node,
    x: Value<'g>,
    weights: Value<'g>,
    bias: Option<Value<'g>>,
) -> Output<'g> {
    let axes = padded_axes(node, x, weights.shape().get(2..).unwrap_or_default())?;
    let (groups, channels) = (node.int("group").unwrap_or(1), x.dim(1));
    node.sizes().equate(&(weights.dim(1) * groups), &channels);
    require!(
        weights.dim(1) * groups == channels,
        "{} are not weights for {channels} channels in {groups} groups",
        weights.shape()
    );
    Ok(x.conv(weights, bias, &sliding(&axes, own_padding)))
}

fn conv_transpose<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let (x, weights) = (node.input(0)?, node.input(1)?);
    let mut axes = axes(node, x, weights.shape().get(2..).unwrap_or_default())?;
    let extras = list(node, "output_padding", axes.len(), 0)?;
    let asked = node.ints("output_shape").filter(|sizes| !sizes.is_empty());
    let asked = asked.map(|sizes| sizes.rchunks_exact(axes.len().max(1)).next());
    let asked = asked.map(|sizes| sizes.ok_or("its output_shape is too short")).transpose()?;
    let same = same_padding(node)?;
    for (i, axis) in axes.iter_mut().enumerate() {
        let whole = (&axis.size - 1) * axis.stride + axis.span() + extras[i];
        let kept = same.map(|_| &axis.size * axis.stride);
        if let Some(size) = asked.map(|sizes| sizes[i].into()).or(kept) {
            let total = whole - size;
            axis.pad_by(&total.at_least(0), same == Some(true));
            axis.after = total - &axis.before;
        }
        axis.after = &axis.after - extras[i];
    }
    let groups = node.int("group").unwrap_or(1).max(0) as usize;
    Ok(x.conv_transpose(weights, node.optional_input(2), groups, &sliding(&axes, own_padding)))
}

/// A pooling node's window.
struct Pool {
    axes: Vec<Axis>,
    window: Vec<usize>,
    rounds_up: bool,
}

impl Pool {
    fn of(node: &Node, x: Value) -> Result<Self, String> {
        let taps = Shape::from(node.ints("kernel_shape").ok_or("it has no kernel_shape")?);
        let mut axes = padded_axes(node, x, &taps)?;
        let is_explicit = matches!(node.string("auto_pad"), None | Some("" | "NOTSET"));
        let rounds_up = node.flag("ceil_mode") && is_explicit;
        if rounds_up {
            axes.iter_mut().for_each(Axis::clip_lone_window);
        }
        Ok(Self { window: axes.iter().map(|axis| axis.taps).collect(), axes, rounds_up })
    }

    fn overhang(&self, axis: &Axis) -> Dim {
        if self.rounds_up { axis.overhang() } else { Dim::ZERO }
    }

    fn sliding(&self) -> Sliding {
        sliding(&self.axes, |axis| (axis.before.clone(), &axis.after + self.overhang(axis)))
    }
}

pub fn averaged<'g>(node: &Node<'_, 'g>, x: Value<'g>) -> Output<'g> {
    let pool = Pool::of(node, x)?;
    if !node.flag("count_include_pad") {
        return Ok(x.average_pool(&pool.window, &pool.sliding()));
    }
    let sums = x.widened().pool(ReduceOp::Sum, &pool.window, &pool.sliding());
    // ONNX's text leaves open whether an overhang counts. PyTorch, whose models have one, leaves it
    // out. It has no dilated windows, so those follow ONNX's reference code, which counts it.
    let is_dilated = pool.axes.iter().any(|axis| axis.dilation > 1);
    let counts = if is_dilated || pool.axes.iter().all(|axis| pool.overhang(axis) == Dim::ZERO) {
        node.graph().size(Shape::from(&pool.window[..]).elements()).cast(sums.dtype())
    } else {
        let padded = pool.axes.iter().map(|axis| &axis.size + &axis.before + &axis.after);
        let ones = sums
            .scalar_like(1)
            .broadcast([Dim::ONE; 2].into_iter().chain(padded).collect::<Shape>());
        let overhanging = sliding(&pool.axes, |axis| (Dim::ZERO, pool.overhang(axis)));
        ones.pool(ReduceOp::Sum, &pool.window, &overhanging)
    };
    Ok((sums / counts).cast(x.dtype()))
}

fn norm_pool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    let x = node.input(0)?;
    let (pool, p) = (Pool::of(node, x)?, order(node));
    let sums = x.widened().abs().pow(p).pool(ReduceOp::Sum, &pool.window, &pool.sliding());
    Ok(sums.pow(p.recip()).cast(x.dtype()))
}

fn channels_last_max_pool<'g>(node: &Node<'_, 'g>) -> Output<'g> {
    channels_moved(node.input(0)?, |x| {
        Pool::of(node, x).map(|pool| x.max_pool(&pool.window, &pool.sliding()))
    })
}

/// `layer`, which takes and gives channels first, of `x`, which has them last as the result does.
pub fn channels_moved<'g>(x: Value<'g>, layer: impl FnOnce(Value<'g>) -> Output<'g>) -> Output<'g> {
    let last = x.rank().saturating_sub(1);
    if last < 2 {
        return layer(x);
    }
    Ok(moved(layer(moved(x, last, 1))?, 1, last))
}

fn max_pool<'g>(node: &Node<'_, 'g>) -> Outputs<'g> {
    let x = node.input(0)?;
    let pool = Pool::of(node, x)?;
    let (window, sliding) = (&pool.window, &pool.sliding());
    let greatest = x.max_pool(window, sliding);
    if !node.wants(1) {
        return Ok(vec![greatest]);
    }
    let (graph, shape) = (node.graph(), x.shape());
    let nowhere = ReduceOp::Min.identity(DType::I64);
    let places = graph.iota(shape.elements()).reshape(shape.clone());
    let mut is_greatest = x;
    let _ = x.pool_with(window, sliding, ReduceOp::Max.identity(x.dtype()), |taps, axes| {
        let greatest = taps.reduce(ReduceOp::Max, axes);
        is_greatest = taps.equal(greatest) | taps.not_equal(taps);
        greatest
    });
    let first = places.pool_with(window, sliding, nowhere, |taps, axes| {
        is_greatest.select(taps, nowhere).reduce(ReduceOp::Min, axes)
    });
    if !node.flag("storage_order") {
        return Ok(vec![greatest, first]);
    }
    // Column-major order reverses the spatial axes alone.
    let mut by_column = graph.scalar(DType::I64, Scalar::Int(0));
    for axis in [0, 1].into_iter().chain((2..shape.len()).rev()) {
        by_column = by_column * graph.size(&shape[axis]) + positions(x, axis);
    }
    Ok(vec![greatest, by_column.flattened().gather(0, first)])
}
