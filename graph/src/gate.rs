//! Gates: what must hold of a region for a kernel to run there.

use std::fmt;

use crate::DType;

named_enum! {
    /// The runtime behind a device.
    #[non_exhaustive]
    pub enum DeviceKind {
        Cpu = "cpu",
        Wgpu = "wgpu",
    }
}

/// Conditions that must all hold. The default gate has none, and admits everything.
///
/// ```
/// # use pleach_graph::{Condition, DType, Gate};
/// let gate = Gate::dtype(DType::F16).inner_multiple_of(8).and(Condition::Constant { input: 1 });
/// assert_eq!(gate, "dtype(f16) and multiple_of(0, -1, 8) and constant(1)".parse()?);
/// # Ok::<(), pleach_graph::ParseError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Gate {
    conditions: Vec<Condition>,
}

/// One requirement of a [`Gate`]. Inputs count from 0, and negative axes from the end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc describes its fields")]
pub enum Condition {
    /// The kernel runs on this kind of device.
    Device(DeviceKind),
    /// The input has this dtype; with no input named, every input has.
    DType { input: Option<usize>, dtype: DType },
    /// The input has exactly this many axes.
    Rank { input: usize, rank: usize },
    /// The size of the input's axis is a multiple of `factor`.
    MultipleOf { input: usize, axis: isize, factor: usize },
    /// The size of the input's axis is in `least..=greatest`.
    Between { input: usize, axis: isize, least: usize, greatest: usize },
    /// The input is a constant.
    Constant { input: usize },
    /// No input takes more bytes than this.
    MaxBytes(u64),
}

/// What a gate sees of an input.
#[derive(Clone, Copy, Debug)]
pub struct GateOperand<'a> {
    /// The type of its elements.
    pub dtype: DType,
    /// Its exact shape.
    pub shape: &'a [usize],
    /// Whether it is the same in every run.
    pub constant: bool,
}

impl Gate {
    /// Admits inputs that are all of `dtype`.
    pub fn dtype(dtype: DType) -> Self {
        Self::default().and(Condition::DType { input: None, dtype })
    }

    /// Also requires `condition`.
    pub fn and(mut self, condition: Condition) -> Self {
        if !self.conditions.contains(&condition) {
            self.conditions.push(condition);
        }
        self
    }

    /// Also requires the last axis of the first input to be a multiple of `factor`.
    pub fn inner_multiple_of(self, factor: usize) -> Self {
        self.and(Condition::MultipleOf { input: 0, axis: -1, factor })
    }

    /// Its conditions.
    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    /// The kind of device that it requires, if any.
    pub fn device(&self) -> Option<DeviceKind> {
        self.conditions.iter().find_map(|condition| match condition {
            Condition::Device(device) => Some(*device),
            _ => None,
        })
    }

    /// The first condition that does not hold for these inputs on this device.
    #[doc(hidden)]
    pub fn refusal(&self, device: DeviceKind, inputs: &[GateOperand<'_>]) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.holds(device, inputs) != Some(true))
    }
}

impl Condition {
    /// `None` if it speaks of an input or axis that is not there.
    fn holds(&self, device: DeviceKind, inputs: &[GateOperand<'_>]) -> Option<bool> {
        let size = |input: usize, axis: isize| {
            let shape = inputs.get(input)?.shape;
            let start = if axis < 0 { shape.len() } else { 0 };
            shape.get(start.checked_add_signed(axis)?).copied()
        };
        Some(match *self {
            Self::Device(required) => device == required,
            Self::DType { input: Some(input), dtype } => inputs.get(input)?.dtype == dtype,
            Self::DType { input: None, dtype } => inputs.iter().all(|input| input.dtype == dtype),
            Self::Rank { input, rank } => inputs.get(input)?.shape.len() == rank,
            Self::MultipleOf { input, axis, factor } => size(input, axis)?.is_multiple_of(factor),
            Self::Between { input, axis, least, greatest } => {
                (least..=greatest).contains(&size(input, axis)?)
            }
            Self::Constant { input } => inputs.get(input)?.constant,
            Self::MaxBytes(limit) => inputs.iter().all(|input| {
                (input.shape.iter().product::<usize>() * input.dtype.size()) as u64 <= limit
            }),
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(device) => write!(f, "device({device})"),
            Self::DType { input: Some(input), dtype } => write!(f, "dtype({input}, {dtype})"),
            Self::DType { input: None, dtype } => write!(f, "dtype({dtype})"),
            Self::Rank { input, rank } => write!(f, "rank({input}, {rank})"),
            Self::MultipleOf { input, axis, factor } => {
                write!(f, "multiple_of({input}, {axis}, {factor})")
            }
            Self::Between { input, axis, least, greatest } => {
                write!(f, "between({input}, {axis}, {least}, {greatest})")
            }
            Self::Constant { input } => write!(f, "constant({input})"),
            Self::MaxBytes(limit) => write!(f, "max_bytes({limit})"),
        }
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions: Vec<_> = self.conditions.iter().map(Condition::to_string).collect();
        f.write_str(&if conditions.is_empty() { "always".into() } else { conditions.join(" and ") })
    }
}
