//! The cost model: the work that a kernel must do, and the least time that a device needs for it.

use pleach_graph::{BinaryOp, DType, GraphError, Sizes, UnaryOp};
use serde::{Deserialize, Serialize};

use crate::{AxisSet, Form, Inst, Kernel, Role, Store};

/// The plain operations that a math function takes, roughly.
const MATH_COST: u32 = 12;

/// The plain operations for one element, at each of the log n levels of a sort or a transform.
const LEVEL_COST: f64 = 5.0;

/// What a random number costs, in plain operations.
pub const RANDOM_COST: u32 = 120;

/// What `op` costs, in plain operations.
pub fn unary_cost(op: UnaryOp) -> u32 {
    match op {
        UnaryOp::Sqrt => 4,
        _ if op.is_math() => MATH_COST,
        _ => 1,
    }
}

/// What `op` costs, in plain operations.
pub fn binary_cost(op: BinaryOp) -> u32 {
    match op {
        BinaryOp::Div => 4,
        BinaryOp::Rem | BinaryOp::Pow => 2 * MATH_COST,
        _ => 1,
    }
}

impl Inst {
    /// What it costs in plain operations, for each element that it gives or combines.
    pub fn cost(&self) -> u32 {
        match *self {
            Self::Unary(op, _) => unary_cost(op),
            Self::Binary(op, ..) => binary_cost(op),
            Self::ExactSqrt(_) => unary_cost(UnaryOp::Sqrt),
            Self::ExactDiv(..) => binary_cost(BinaryOp::Div),
            Self::Narrow(DType::F32 | DType::F64, _) => 0,
            _ => 1,
        }
    }
}

/// What one launch must do, however it is scheduled.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Bytes read and written, each element once.
    pub bytes: f64,
    /// Operations; a multiply-add is two.
    pub operations: f64,
    /// Whether its products may run on units for 16-bit floats.
    pub half_precision: bool,
}

/// The ceilings of a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Billions of f32 operations a second.
    pub gflops: f64,
    /// The same for products of 16-bit floats.
    pub half_gflops: f64,
    /// Memory bandwidth, reads and writes together, in GB/s.
    pub memory_gbps: f64,
    /// Host to device, in GB/s.
    pub upload_gbps: f64,
    /// Device to host, in GB/s.
    pub download_gbps: f64,
    /// What one more launch adds to a run, in nanoseconds.
    pub launch_ns: f64,
    /// Starting a run and waiting for it, in nanoseconds.
    pub round_trip_ns: f64,
}

impl Rates {
    /// The least time for `work`, in nanoseconds.
    pub fn floor_ns(&self, work: Work) -> f64 {
        let peak = if work.half_precision { self.half_gflops } else { self.gflops };
        (work.bytes / self.memory_gbps).max(work.operations / peak).max(self.launch_ns)
    }
}

impl Kernel {
    /// For each instruction of its body, the plain operations that it comes to at these sizes.
    pub fn operations(&self, sizes: &Sizes) -> Result<Vec<f64>, GraphError> {
        let (count, dependence) = (self.counter(sizes)?, self.dependence());
        let operations = self.body.iter().map(|(value, inst)| {
            let axes = dependence[value.index()];
            match *inst {
                Inst::Load { .. } => 0.0,
                Inst::Const(..) | Inst::Index(_) | Inst::Holds(_) | Inst::Bitcast(..) => 0.0,
                Inst::Reduce(..) => count(axes | self.axes_of(Role::Reduced)),
                Inst::Product(_) => 2.0 * count(axes | self.axes_of(Role::Depth)),
                Inst::Attended => 2.0 * count(axes | self.axes_of(Role::Key)),
                _ => f64::from(inst.cost()) * count(axes),
            }
        });
        Ok(operations.collect())
    }

    /// What gives the positions over some of its axes.
    fn counter(&self, sizes: &Sizes) -> Result<impl Fn(AxisSet) -> f64, GraphError> {
        let lengths = self.axes.iter().map(|axis| sizes.size(&axis.size));
        let lengths = lengths.collect::<Result<Vec<_>, _>>()?;
        Ok(move |axes: AxisSet| axes.iter().map(|axis| lengths[axis.0] as f64).product::<f64>())
    }

    /// Its work at these sizes.
    pub fn work(&self, sizes: &Sizes) -> Result<Work, GraphError> {
        let (count, dependence) = (self.counter(sizes)?, self.dependence());
        let mut loaded = vec![0.0; self.inputs.len()];
        for (value, inst) in self.body.iter() {
            if let Inst::Load { input, .. } = *inst {
                loaded[input] += count(dependence[value.index()]);
            }
        }
        let (mut bytes, mut operations) = (0.0, self.operations(sizes)?.iter().sum::<f64>());
        for (input, loaded) in self.inputs.iter().zip(loaded) {
            bytes += (sizes.size(&input.elements)? as f64).min(loaded) * input.dtype.size() as f64;
        }
        for Store { index, output, .. } in &self.stores {
            bytes += count(index.axes(&dependence)) * self.outputs[*output].dtype.size() as f64;
        }
        if let Form::Sort { .. } | Form::Fourier { .. } = self.form {
            let [rows, depth, kept] =
                [Role::Row, Role::Depth, Role::Column].map(|role| count(self.axes_of(role)));
            let ordered = if let Form::Sort { .. } = self.form { kept } else { depth };
            operations += rows * (depth + LEVEL_COST * ordered * ordered.max(1.0).log2());
            bytes += sizes.size(&self.outputs[0].bytes())? as f64;
        }
        let half_precision = match self.form {
            Form::Contraction { types, .. } => types.operands.into_iter().all(DType::is_half),
            Form::Attention { precision, .. } => precision.is_half(),
            _ => false,
        };
        Ok(Work { bytes, operations, half_precision })
    }
}
