//! The vector IR: a [`Function`] is loops over vectors, with unlimited registers. Machine code and the
//! evaluator both start from one.
//!
//! A register holds an `i64` or a vector. All vectors of a function have the same number of *lanes*.
//! A *mask* is a vector of 32-bit lanes, each all ones or all zeros; it is how a `bool` is held.
//! A register is set once, except for loop counters and accumulators.

mod accumulator;
mod arithmetic;
mod builder;
mod composed;
mod integers;
mod linear;
mod liveness;

use std::fmt;

use pleach_graph::{BinaryOp, DType, ReduceOp, UnaryOp};
use pleach_kernel::Ty;
use smallvec::{SmallVec, smallvec};

pub(crate) use accumulator::Accumulator;
pub(crate) use builder::{Builder, Vector};
pub(crate) use linear::Linear;
pub(crate) use liveness::Life;

/// The lanes of the widest register. The evaluator works on this many at a time, so a vector's
/// memory has room for a multiple of it.
pub(crate) const GROUP: usize = 16;

/// A function that is ready to run.
pub(crate) trait Runnable: Send + Sync {
    /// The bytes of workspace in which it holds its registers.
    fn workspace(&self) -> usize;

    /// Its instructions, to read.
    fn code(&self) -> String;

    /// # Safety
    /// The tables must have the words that the function reads, and lead it only to valid memory.
    /// `workspace` must be as large as asked for, initialised, and start on a cache line.
    unsafe fn run(&self, tables: &Tables, workspace: *mut u8);
}

/// What a function is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) lanes: usize,
    /// Whether a vector is one machine register, which can [shuffle](Op::Shuffle) its lanes.
    pub(crate) in_registers: bool,
}

pub(crate) struct Function {
    pub(crate) lanes: usize,
    pub(crate) registers: Vec<Register>,
    pub(crate) statements: Vec<Statement>,
}

/// The tables of words that a function is called with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Table {
    /// The addresses of the kernel's inputs and outputs. Its words are as wide as a pointer.
    Operands,
    /// The values of dimensions that are not numbers.
    Dimensions,
    /// What differs from call to call within a launch.
    Locals,
}

/// The start of each [`Table`].
pub(crate) type Tables = [*const i64; 3];

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Reg(u32);

impl Reg {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Register {
    pub(crate) class: Class,
    /// Whether all its lanes are known to be equal.
    pub(crate) is_uniform: bool,
    /// The bits of the [`Op::Number`] or [`Op::Constant`] that sets it.
    pub(crate) constant: Option<u64>,
    /// How many loops it is set within.
    depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Integer,
    /// A vector of 32-bit lanes.
    Narrow,
    /// A vector of 64-bit lanes.
    Wide,
}

impl Class {
    pub(crate) fn of(ty: Ty) -> Self {
        if matches!(ty, Ty::F64 | Ty::I64) { Self::Wide } else { Self::Narrow }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IntegerOp {
    Add,
    Sub,
    Mul,
    /// By at least 1.
    Div,
    And,
    Min,
    Max,
    /// -1 if the first is below the second, both taken as unsigned; else 0.
    Below,
}

/// A way to move lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shuffle {
    /// Lane `i` takes lane `i ^ distance`.
    Swap(usize),
    /// Lane `i` takes lane `i - distance`, if there is one.
    Up(usize),
    /// Every lane takes the last.
    Last,
    /// Each lane takes the one that is listed for it.
    Listed([u8; GROUP]),
}

impl Shuffle {
    /// The one of so many `lanes` that `lane` takes.
    pub(crate) fn source(self, lane: usize, lanes: usize) -> usize {
        match self {
            Self::Swap(distance) => lane ^ distance,
            Self::Up(distance) => lane.saturating_sub(distance),
            Self::Last => lanes - 1,
            Self::Listed(sources) => sources[lane].into(),
        }
    }
}

/// `base + index * size + offset`, where `size` is that of the elements accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub(crate) base: Reg,
    pub(crate) index: Option<Reg>,
    pub(crate) offset: i32,
}

/// Which element each lane accesses. Lanes that access none load anything, or 0 under a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lanes {
    /// The first `count` lanes, `stride` elements apart.
    Strided { stride: i32, count: usize },
    /// Adjacent elements, where the mask holds.
    Masked(Reg),
    /// The elements at `I32` offsets, where the mask holds.
    Scattered { offsets: Reg, mask: Reg },
}

/// Elements in memory. A `bool` is accessed as a `u8`, and a `bf16` is stored without rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub(crate) dtype: DType,
    pub(crate) address: Address,
    pub(crate) lanes: Lanes,
    /// A hint that a store had best go past the caches.
    pub(crate) streams: bool,
}

/// What a register is set to. No type here is `Bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Number(i64),
    Argument(Table, usize),
    Integer(IntegerOp, Reg, Reg),
    /// The first lane of an `I32` vector.
    FirstLane(Reg),
    /// These bits in every lane.
    Constant(Class, u64),
    /// 0, 1, 2 and so on, as `I32`s.
    LaneNumbers,
    /// An integer in every lane, as an `I32`.
    Splat(Reg),
    Copy(Reg),
    Load(Access),
    /// Four adjacent 32-bit elements for each four lanes, from places that are this many elements
    /// apart. Only for targets in registers.
    LoadQuads {
        address: Address,
        apart: i32,
    },
    /// Within each four 32-bit lanes, the lower or the upper two of `a` and `b` in turns. Only for
    /// targets in registers.
    Interleave {
        upper: bool,
        a: Reg,
        b: Reg,
    },
    /// The 32-bit lanes of `b` whose bits are set in `picked`, and the others of `a`. Only for
    /// targets in registers.
    Blend {
        picked: u16,
        a: Reg,
        b: Reg,
    },
    /// A rounding or square root.
    Unary(UnaryOp, Ty, Reg),
    /// An `F64` rounded towards 0. Only for targets in registers.
    Truncate(Reg),
    /// The `I32` nearest to an `F32`, or the least one if there is none. Only for targets in registers.
    Nearest(Reg),
    /// Anything but `Pow` and a float `Rem`. In registers, the only integers that are divided are
    /// `I64`s, and never by 0 or -1.
    Binary(BinaryOp, Ty, Reg, Reg),
    /// `±(a * b) ± c` of `[a, b, c]`; `negated` says which of the two signs are minus.
    Fma {
        ty: Ty,
        negated: [bool; 2],
        operands: [Reg; 3],
    },
    /// `mask, if_set, if_clear`.
    Select(Reg, Reg, Reg),
    Convert {
        from: Ty,
        to: Ty,
        value: Reg,
    },
    /// An `F32` rounded to the nearest `f16`.
    RoundToHalf(Reg),
    Shuffle(Shuffle, Reg),
    /// All lanes combined, in every lane. Only for targets that are not in registers.
    Fold(ReduceOp, Ty, Reg),
    /// Each lane combined with those before it. Only for targets that are not in registers.
    Prefix(ReduceOp, Ty, Reg),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Statement {
    Set(Reg, Op),
    Store(Access, Reg),
    /// A hint that an element of this size will soon be accessed. The address need not be valid.
    Prefetch(Address, usize),
    /// If any lane of the mask `failed` is set, writes `code` as a `u32` to `address`.
    Report {
        failed: Reg,
        address: Reg,
        code: Reg,
    },
    /// Sets `counter` to `start`, and skips past the matching `Repeat` unless that is below `end`.
    Loop {
        counter: Reg,
        start: Reg,
        end: Reg,
    },
    /// Adds `step` to `counter`, and goes back to just after the `Loop` if it is below `end`.
    Repeat {
        counter: Reg,
        end: Reg,
        step: i32,
    },
}

type Regs = SmallVec<[Reg; 6]>;

impl Address {
    fn reads(&self) -> Regs {
        [self.base].into_iter().chain(self.index).collect()
    }
}

impl Access {
    fn reads(&self) -> Regs {
        let mut reads = self.address.reads();
        match self.lanes {
            Lanes::Strided { .. } => {}
            Lanes::Masked(mask) => reads.push(mask),
            Lanes::Scattered { offsets, mask } => reads.extend([offsets, mask]),
        }
        reads
    }
}

impl Op {
    pub(crate) fn reads(&self) -> Regs {
        match *self {
            Self::Number(_) | Self::Argument(..) | Self::Constant(..) | Self::LaneNumbers => {
                Regs::new()
            }
            Self::FirstLane(a)
            | Self::Splat(a)
            | Self::Copy(a)
            | Self::Unary(_, _, a)
            | Self::Convert { value: a, .. }
            | Self::Truncate(a)
            | Self::Nearest(a)
            | Self::RoundToHalf(a)
            | Self::Shuffle(_, a)
            | Self::Fold(_, _, a)
            | Self::Prefix(_, _, a) => smallvec![a],
            Self::Integer(_, a, b)
            | Self::Binary(_, _, a, b)
            | Self::Interleave { a, b, .. }
            | Self::Blend { a, b, .. } => {
                smallvec![a, b]
            }
            Self::Fma { operands: [a, b, c], .. } | Self::Select(a, b, c) => smallvec![a, b, c],
            Self::Load(access) => access.reads(),
            Self::LoadQuads { address, .. } => address.reads(),
        }
    }
}

impl Statement {
    pub(crate) fn reads(&self) -> Regs {
        match *self {
            Self::Set(_, op) => op.reads(),
            Self::Store(access, value) => access.reads().into_iter().chain([value]).collect(),
            Self::Prefetch(address, _) => address.reads(),
            Self::Report { failed, address, code } => smallvec![failed, address, code],
            Self::Loop { start, end, .. } => smallvec![start, end],
            Self::Repeat { counter, end, .. } => smallvec![counter, end],
        }
    }

    pub(crate) fn writes(&self) -> Option<Reg> {
        match *self {
            Self::Set(reg, _) | Self::Loop { counter: reg, .. } => Some(reg),
            _ => None,
        }
    }
}

impl std::ops::Index<Reg> for Function {
    type Output = Register;

    fn index(&self, reg: Reg) -> &Register {
        &self.registers[reg.index()]
    }
}

impl fmt::Debug for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{}", self.0)
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "vector IR of {} lanes", self.lanes)?;
        let mut depth = 1;
        for statement in &self.statements {
            depth -= usize::from(matches!(statement, Statement::Repeat { .. }));
            write!(f, "{:1$}", "", 2 * depth)?;
            match statement {
                Statement::Set(reg, op) => writeln!(f, "{reg:?} = {op:?}"),
                _ => writeln!(f, "{statement:?}"),
            }?;
            depth += usize::from(matches!(statement, Statement::Loop { .. }));
        }
        Ok(())
    }
}
