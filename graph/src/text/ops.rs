//! How each op is spelled: the attributes that it prints, and the same read back.

use std::fmt;
use std::sync::Arc;

use super::attributes::Attributes;
use crate::{
    Backing, BinaryOp, Bind, DType, Dag, Dim, Distribution, If, KernelId, Loop, Op, Opaque,
    ReduceOp, Shape, Trips, UnaryOp, Value,
};

const COMBINERS: &str = "sum, product, max or min";

/// Among the sizes of a conditional's results, one that is the same in both branches.
const SAME: &str = "_";

/// Writes the attributes of `op`. Each starts with a comma if the op has operands.
pub(super) fn write_attributes(f: &mut fmt::Formatter<'_>, op: &Op, comma: &str) -> fmt::Result {
    let attributes = match op {
        Op::Size(dim) => format!("of={dim}"),
        Op::Iota(length) => format!("length={length}"),
        Op::Cast(dtype) | Op::Bitcast(dtype) => format!("to={dtype}"),
        Op::Reduce { op, axes } => format!("op={op}, axes={axes:?}"),
        Op::Scan { op, axis } => format!("op={op}, axis={axis}"),
        Op::Random(distribution) => format!("of={distribution}"),
        Op::Order { count } => format!("count={count}"),
        Op::Reshape(shape) | Op::Broadcast(shape) => format!("shape={shape}"),
        Op::Permute(order) => format!("order={order:?}"),
        Op::Slice { axis, start, length, step } => {
            format!("axis={axis}, start={start}, length={length}{}", unless_one("step", *step))
        }
        Op::Pad { axis, before, after } => format!("axis={axis}, before={before}, after={after}"),
        Op::Concat { axis } | Op::Gather { axis } | Op::UpdateSlice { axis } => {
            format!("axis={axis}")
        }
        Op::Window { axis, size, stride, dilation } => {
            let [stride, dilation] =
                [unless_one("stride", *stride), unless_one("dilation", *dilation)];
            format!("axis={axis}, size={size}{stride}{dilation}")
        }
        Op::Scatter { combine: Some(op) } => format!("op={op}"),
        Op::Opaque { op, ty } => format!("name={}, type={ty}", Dim::named(op.name())),
        Op::If(own) if own.sizes.iter().all(Option::is_none) => return Ok(()),
        Op::If(own) => {
            let sizes = own.sizes.iter().map(|name| Dim::named(name.as_deref().unwrap_or(SAME)));
            format!("sizes={}", Shape::from_iter(sizes))
        }
        Op::Loop(own) => {
            let sequences = (own.sequences > 0).then(|| format!(", sequences={}", own.sequences));
            let varying = own.varying.first().map(|_| format!(", varying={}", list(&own.varying)));
            let rest: String = sequences.into_iter().chain(varying).collect();
            format!("trips={}, carried={}{rest}", own.count(), own.carried)
        }
        Op::Bind(own) => {
            let most = own.at_most.as_ref().map(|most| format!(", at_most={most}"));
            format!("names={}{}", list(&own.names), most.unwrap_or_default())
        }
        Op::Output(position) => format!("position={position}"),
        Op::Fused(fused) => match &fused.backing {
            Backing::Adopted { id, name, arguments } => {
                let arguments = (!arguments.is_empty()).then(|| format!(", arguments={arguments}"));
                format!("kernel={}, id={}{}", Dim::named(name), id.0, arguments.unwrap_or_default())
            }
            Backing::Generated => return Ok(()),
        },
        Op::Input { .. }
        | Op::Constant(_)
        | Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Scatter { combine: None }
        | Op::Dft
        | Op::MatMul
        | Op::WithGradient
        | Op::Branch(_) => return Ok(()),
    };
    write!(f, "{comma}{attributes}")
}

fn list(names: &[Arc<str>]) -> Shape {
    names.iter().map(|name| Dim::named(name)).collect()
}

fn unless_one<T: fmt::Display + PartialEq + From<u8>>(key: &str, value: T) -> String {
    if value == 1.into() { String::new() } else { format!(", {key}={value}") }
}

/// The primitive called `name`, whose first operand has `rank` axes.
pub(super) fn primitive(name: &str, rank: usize, given: &mut Attributes<'_>) -> Result<Op, String> {
    Ok(match name {
        "size" => Op::Size(given.dim("of")?),
        "iota" => Op::Iota(given.dim("length")?),
        "select" => Op::Select,
        "cast" => Op::Cast(given.word("to", "a dtype", DType::from_name)?),
        "reduce" => {
            let mut axes = given.axes("axes", rank)?;
            axes.sort_unstable();
            Op::Reduce { op: combiner(given)?, axes }
        }
        "scan" => Op::Scan { op: combiner(given)?, axis: given.axis(rank)? },
        "random" => {
            Op::Random(given.word("of", "bits, normal or gumbel", Distribution::from_name)?)
        }
        "order" => Op::Order { count: given.dim("count")? },
        "dft" => Op::Dft,
        "reshape" => Op::Reshape(given.shape("shape")?),
        "permute" => Op::Permute(given.axes("order", rank)?),
        "broadcast" => Op::Broadcast(given.shape("shape")?),
        "slice" => Op::Slice {
            axis: given.axis(rank)?,
            start: given.dim("start")?,
            length: given.dim("length")?,
            step: given.integer_or_one("step")?,
        },
        "pad" => Op::Pad {
            axis: given.axis(rank)?,
            before: given.dim("before")?,
            after: given.dim("after")?,
        },
        "concat" => Op::Concat { axis: given.axis(rank)? },
        "window" => Op::Window {
            axis: given.axis(rank)?,
            size: given.integer("size")?,
            stride: given.integer_or_one("stride")?,
            dilation: given.integer_or_one("dilation")?,
        },
        "gather" => Op::Gather { axis: given.axis(rank)? },
        "scatter" => Op::Scatter { combine: given.has("op").then(|| combiner(given)).transpose()? },
        "update_slice" => Op::UpdateSlice { axis: given.axis(rank)? },
        "matmul" => Op::MatMul,
        "with_gradient" => Op::WithGradient,
        "opaque" => opaque(given)?,
        "bind" => {
            let at_most = given.has("at_most").then(|| given.dim("at_most")).transpose()?;
            Op::Bind(Arc::new(Bind { names: given.names("names")?, at_most }))
        }
        "result" => Op::Output(given.integer("position")?),
        _ => (UnaryOp::from_name(name).map(Op::Unary))
            .or(BinaryOp::from_name(name).map(Op::Binary))
            .ok_or("there is no such op")?,
    })
}

/// Expands `name` if it is a function of the builder. These are read, but never printed.
pub(super) fn shorthand<'g>(
    name: &str,
    operands: &[Value<'g>],
    given: &mut Attributes<'_>,
) -> Result<Option<Value<'g>>, String> {
    let operand = |count: usize| match operands {
        [first, ..] if operands.len() == count => Ok(*first),
        _ => Err(format!("it does not take {} operands", operands.len())),
    };
    let random = |count| operand(count).map(|key| crate::Random::new(key, operands[1]));
    let dtype = |given: &mut Attributes<'_>| given.word("dtype", "a dtype", DType::from_name);
    let graph = || operands.first().map(|first| first.graph()).ok_or("it has no operands");
    Ok(Some(match name {
        "gt" => operand(2)?.greater(operands[1]),
        "ge" => operand(2)?.greater_equal(operands[1]),
        "relu" => operand(1)?.relu(),
        "sigmoid" => operand(1)?.sigmoid(),
        "silu" => operand(1)?.silu(),
        "gelu" => operand(1)?.gelu(),
        "gelu_tanh" => operand(1)?.gelu_tanh(),
        "bitcast" => operand(1)?.bitcast(given.word("to", "a dtype", DType::from_name)?),
        "stop_gradient" => operand(1)?.stop_gradient(),
        "transpose" if !given.has("axes") => operand(1)?.transpose(-2, -1),
        "transpose" => match given.axes("axes", operand(1)?.rank())?[..] {
            [a, b] => operands[0].transpose(a as isize, b as isize),
            _ => return Err("it needs `axes=` with two axes".into()),
        },
        "argmax" => operand(1)?.argmax(given.integer("axis")?),
        "argmin" => operand(1)?.argmin(given.integer("axis")?),
        "sum" if !given.has("axis") => operand(1)?.sum_all(),
        "mean" if !given.has("axis") => operand(1)?.mean_all(),
        "sum" => operand(1)?.sum(given.integer("axis")?),
        "mean" => operand(1)?.mean(given.integer("axis")?),
        "softmax" => operand(1)?.softmax(given.integer("axis")?),
        "log_softmax" => operand(1)?.log_softmax(given.integer("axis")?),
        "layer_norm" => operand(1)?.layer_norm(given.integer("axis")?, given.epsilon()?),
        "rms_norm" => operand(1)?.rms_norm(given.integer("axis")?, given.epsilon()?),
        "sort" => operand(1)?.sort(given.integer("axis")?),
        "argsort" => operand(1)?.argsort(given.integer("axis")?),
        "sort_descending" => operand(1)?.sort_descending(given.integer("axis")?),
        "argsort_descending" => operand(1)?.argsort_descending(given.integer("axis")?),
        "top_k" => operand(1)?.top_k(given.integer("axis")?, given.dim("count")?).0,
        "arg_top_k" => operand(1)?.top_k(given.integer("axis")?, given.dim("count")?).1,
        "take_along" => operand(2)?.take_along(given.integer("axis")?, operands[1]),
        "scatter_along" | "scatter_slices" => {
            let scatter =
                if name == "scatter_along" { Value::scatter_along } else { Value::scatter_slices };
            let combine = given.has("op").then(|| combiner(given)).transpose()?;
            scatter(operand(3)?, given.integer("axis")?, operands[1], operands[2], combine)
        }
        "segment_sum" => operand(2)?.segment_sum(operands[1], given.dim("count")?),
        "one_hot" => operand(1)?.one_hot(given.dim("count")?, dtype(given)?),
        "stack" => graph()?.stack(operands, given.integer("axis")?),
        "einsum" => graph()?.einsum(&given.name("equation")?, operands),
        "fft" => operand(1)?.fft(given.integer("axis")?),
        "ifft" => operand(1)?.ifft(given.integer("axis")?),
        "rfft" => operand(1)?.rfft(given.integer("axis")?),
        "irfft" => operand(1)?.irfft(given.integer("axis")?, given.dim("length")?),
        "random_bits" => random(2)?.bits(given.shape("shape")?),
        "uniform" => random(2)?.uniform(dtype(given)?, given.shape("shape")?),
        "normal" => random(2)?.normal(dtype(given)?, given.shape("shape")?),
        "categorical" => random(3)?.categorical(operands[2], given.integer("axis")?),
        _ => return Ok(None),
    }))
}

pub(super) fn conditional(branches: [Dag; 2], given: &mut Attributes<'_>) -> Result<Op, String> {
    let sizes = match given.has("sizes") {
        true => given.names("sizes")?.into_iter().map(|n| (*n != *SAME).then_some(n)).collect(),
        false => vec![None; branches[0].output_types().map(|ty| ty.shape.len()).sum()],
    };
    Ok(Op::If(Arc::new(If { branches, sizes })))
}

/// A `loop`, or else a `while`.
pub(super) fn repetition(name: &str, body: Dag, given: &mut Attributes<'_>) -> Result<Op, String> {
    let trips = match name {
        "loop" => Trips::Counted(given.dim("trips")?),
        _ => Trips::While(given.name("trips")?.into()),
    };
    let sequences = if given.has("sequences") { given.integer("sequences")? } else { 0 };
    let varying = if given.has("varying") { given.names("varying")? } else { Vec::new() };
    let carried = given.integer("carried")?;
    Ok(Op::Loop(Arc::new(Loop { trips, carried, sequences, varying, body })))
}

pub(super) fn backing(given: &mut Attributes<'_>) -> Result<Backing, String> {
    if !given.has("kernel") {
        return Ok(Backing::Generated);
    }
    Ok(Backing::Adopted {
        name: given.name("kernel")?.into(),
        id: KernelId(given.integer("id")?),
        arguments: given
            .has("arguments")
            .then(|| given.shape("arguments"))
            .transpose()?
            .unwrap_or_default(),
    })
}

fn combiner(given: &mut Attributes<'_>) -> Result<ReduceOp, String> {
    given.word("op", COMBINERS, ReduceOp::from_name)
}

/// Text keeps an opaque op's name, which is all that a pattern needs, but not its functions.
fn opaque(given: &mut Attributes<'_>) -> Result<Op, String> {
    let (name, ty) = (given.name("name")?, given.ty()?);
    let result = ty.clone();
    let missing = "it was read from text, which does not keep its reference function";
    let op = Opaque::new(&name, move |_| Ok(result.clone()), move |_| Err(missing.into()));
    Ok(Op::Opaque { op, ty })
}
