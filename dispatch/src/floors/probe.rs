//! Probes: kernels that are bound by one kind of work, and so tell its rate.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::flow::Signature;
use pleach_graph::{Backing, BinaryOp, DType, Dag, GraphError, Op, Origin, Scalar, Sizes, Tensor};
use pleach_graph::{Graph, UnaryOp, Value};
use pleach_kernel::{ProductTypes, Rates, binary_cost, unary_cost};
use pleach_plan::Device;
use pleach_platform::Instant;

use super::Quieten;
use crate::check::{Rig, poison};
use crate::{Candidates, Compiler, Context, Dispatcher, Interrupt, PlanningError, Settings, Table};

/// A probe's launch would take this long at the guessed rates, which are on the high side.
const GUESSED_NS: f64 = 250e3;

/// The best of this many schedules counts.
const SCHEDULES: usize = 2;

/// Each is timed at least this often, and for this long: on a CPU, and on a GPU that raises its clock.
const SAMPLES: usize = 3;
const AMPLE: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(25)];

/// Memory is probed with sets from this many bytes, which any cache holds, to this many, which none does.
pub(super) const FOOTPRINTS: [f64; 2] = [(256 << 10) as f64, (256 << 20) as f64];

const ROW: usize = 1024;

/// The multiply-adds that the probe for plain operations does on each element.
const CHAIN: usize = 16;

/// One piece of work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    /// An addition or the like; a multiply-add is two.
    Plain(DType),
    Unary(UnaryOp, DType),
    Binary(BinaryOp, DType),
    /// Half a multiply-add of a matrix product.
    Product(ProductTypes),
    /// A byte that is read from a set of so many.
    Byte(usize),
}

impl Unit {
    pub(super) fn byte_among(bytes: f64) -> Self {
        let power = (bytes.clamp(FOOTPRINTS[0], FOOTPRINTS[1]) as usize).ilog2();
        Self::Byte(1 << (power / 2 * 2))
    }

    /// What the cost model counts it as, in plain operations.
    pub(super) fn cost(self) -> f64 {
        match self {
            Self::Unary(op, _) => unary_cost(op).into(),
            Self::Binary(op, _) => binary_cost(op).into(),
            _ => 1.0,
        }
    }

    pub(super) fn guessed_ns(self, rates: Rates) -> f64 {
        match self {
            Self::Byte(_) => rates.memory_gbps.recip(),
            Self::Product(types) if types.operands.iter().all(|own| own.size() < 4) => {
                rates.half_gflops.recip()
            }
            _ => self.cost() / rates.gflops,
        }
    }

    /// Its time on `device` in nanoseconds, and whether no run disturbed the measurement.
    pub(super) fn probe(
        self,
        dispatcher: &Arc<Dispatcher>,
        device: &Device,
        quieten: &Quieten<'_>,
    ) -> Result<(f64, bool), PlanningError> {
        device.loss().map_or(Ok(()), Err)?;
        let (body, count) = self.graph(GUESSED_NS / self.guessed_ns(device.info().rates))?;
        let (compiler, sizes) = (Compiler::new(dispatcher, Settings::default()), Sizes::default());
        let rewrite = compiler.rewrite(&Dag::default(), &Table::default())?;
        let context = Context::new(&compiler, &rewrite, &sizes, Interrupt::NEVER)?;
        let constant = (0..body.inputs().len()).map(|input| input == 1).collect();
        let signature = Signature::new(body, constant, Backing::Generated);
        let inputs = signature
            .input_types()
            .map(|ty| sizes.shape(&ty.shape).map(|shape| filled(ty.dtype, &shape)));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;

        let candidates = Candidates::new(&context, &signature, device)?;
        let (mut least, mut was_quiet) = (f64::INFINITY, true);
        for schedule in 0..candidates.schedules.len().min(SCHEDULES) {
            let kernel = candidates.compile(&context, schedule)?;
            let mut rig = Rig::new(&kernel, &inputs, &compiler.weights, &sizes)?;
            let (outputs, mut timed) = (rig.outputs(poison)?, Ok(f64::INFINITY));
            let ample = AMPLE[usize::from(!device.is_cpu())];
            was_quiet &=
                quieten(&mut || timed = quickest(|n| Ok(rig.time(&outputs, n, false)?.ns), ample));
            least = least.min(timed?);
        }
        Ok((least / count, was_quiet))
    }

    /// A graph with about `wanted` of it, and how many exactly. Its second input is a constant.
    fn graph(self, wanted: f64) -> Result<(Dag, f64), GraphError> {
        let g = Graph::new();
        let rows =
            |each: usize| ((wanted / (each * ROW) as f64) as usize).next_multiple_of(64).max(64);
        // Two short inputs make many operands, so that memory plays no part.
        let pairs =
            |dtype, rows: usize| g.input("x", dtype, [rows, 1]) + g.input("y", dtype, [ROW]);
        let (result, count) = match self {
            Self::Byte(bytes) => (g.input("x", DType::F32, [bytes / 4 / ROW, ROW]).sum(1), bytes),
            Self::Product(ProductTypes { operands: [left, right], accumulator }) => {
                let side = ((wanted / 2.0).cbrt() as usize).next_multiple_of(256);
                let is_plain = left == right && left.is_float();
                let operand = |name, dtype| {
                    g.input(name, dtype, [side, side]).cast(if is_plain {
                        dtype
                    } else {
                        accumulator.dtype()
                    })
                };
                (operand("x", left).matmul(operand("y", right)), 2 * side.pow(3))
            }
            Self::Plain(dtype) => {
                let (rows, each) = (rows(2 * CHAIN), 2 * CHAIN + 2);
                let x = pairs(dtype, rows);
                ((0..CHAIN).fold(x, |y: Value<'_>, _| y * x + x).sum(1), rows * ROW * each)
            }
            Self::Unary(_, dtype) | Self::Binary(_, dtype) => {
                ((-pairs(dtype, rows(1))).sum(1), rows(1) * ROW)
            }
        };
        g.output("result", result);
        let dag = g.finish()?;
        // The builder has no way to apply an op by its value, so the negation stands in for it.
        let probe = dag.rebuild(|new, id, args| match (&dag[id].op, self) {
            (Op::Unary(_), Self::Unary(op, _)) => new.push(Op::Unary(op), args, Origin::Unknown),
            (Op::Unary(_), Self::Binary(op, _)) => {
                let operands = [new[args[0]].args[1], args[0]];
                new.push(Op::Binary(op), &operands, Origin::Unknown)
            }
            _ => new.push_like(&dag[id], args),
        });
        Ok((probe?, count as f64))
    }
}

/// The least time of one launch. `time` gives that of so many in a row.
fn quickest(
    mut time: impl FnMut(usize) -> Result<f64, PlanningError>,
    ample: Duration,
) -> Result<f64, PlanningError> {
    let (start, mut least) = (Instant::now(), time(1)?);
    for _ in (0..).take_while(|&sample| sample < SAMPLES || start.elapsed() < ample) {
        let launches = ((GUESSED_NS / least) as usize).clamp(1, 64);
        least = least.min(time(launches)? / launches as f64);
    }
    Ok(least)
}

/// Values whose sums lie within every function's domain.
fn filled(dtype: DType, shape: &[usize]) -> Tensor {
    let value = if dtype.is_float() { Scalar::Float(0.25) } else { Scalar::Int(1) };
    let element = Tensor::from_scalars(dtype, &[], |_| value);
    let bytes = element.bytes().repeat(shape.iter().product());
    Tensor::from_bytes(dtype, shape, &bytes).expect("there is one for each position")
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => write!(f, "plain/{dtype}"),
            Self::Unary(op, dtype) => write!(f, "{op:?}/{dtype}"),
            Self::Binary(op, dtype) => write!(f, "{op:?}/{dtype}"),
            Self::Product(types) => write!(f, "product/{types}"),
            Self::Byte(bytes) => write!(f, "read/{bytes}"),
        }
    }
}
