//! One step over vectors that are in memory. The code generator borrows these for the few ops that
//! have no instruction.

use fearless_simd::{Level, dispatch};

use super::{lanewise, transfer};
use crate::routine::{Access, Lanes, Op, Reg, Routine, Step};

/// Lanes are worked on this many at a time, so a vector's memory has room for a multiple of it.
pub(crate) const GROUP: usize = 16;

pub(super) type Function = fn(&Operands<'_>);

/// A function, and where its operands are in the workspace.
pub(crate) struct Invocation {
    function: Function,
    result: usize,
    inputs: [usize; 3],
    /// For each input of arithmetic: 0 if its lanes are all equal, and otherwise all ones.
    varying: [usize; 3],
    lanes: usize,
    word: i64,
    level: Level,
}

/// What a [`Function`] is called with. That one exists means that its memory is valid.
pub(super) struct Operands<'a> {
    invocation: &'a Invocation,
    workspace: *mut u8,
    /// What a load or store accesses first.
    pub(super) memory: *mut u8,
}

impl Invocation {
    /// That of `step`, with its operands at `home`; none if it sets an integer or steers the routine.
    pub(crate) fn of(
        routine: &Routine,
        step: &Step,
        level: Level,
        home: &dyn Fn(Reg) -> usize,
        result: usize,
    ) -> Option<Self> {
        let (mut inputs, mut varying) = ([0; 3], [usize::MAX; 3]);
        let (mut lanes, mut word) = (routine.lanes, 0);
        let mut describe = |access: &Access| match access.lanes {
            Lanes::Strided { stride, count } => (word, lanes) = (stride.into(), count),
            Lanes::Masked(mask) => inputs[1] = home(mask),
            Lanes::Scattered { offsets, mask } => inputs = [0, home(mask), home(offsets)],
        };
        let function = match *step {
            Step::Set(_, Op::Load(access)) => {
                describe(&access);
                transfer::load(access.dtype, access.lanes)
            }
            Step::Store(access, value) => {
                describe(&access);
                inputs[0] = home(value);
                transfer::store(access.dtype, access.lanes)
            }
            Step::Set(reg, op) => {
                for (position, read) in op.reads().into_iter().enumerate() {
                    inputs[position] = home(read);
                    varying[position] = if routine[read].is_uniform { 0 } else { usize::MAX };
                }
                word = routine[reg].constant.unwrap_or(0) as i64;
                lanewise::function(op, routine[reg].class, level)?
            }
            _ => return None,
        };
        Some(Self { function, result, inputs, varying, lanes, word, level })
    }

    /// # Safety
    /// `workspace` must hold the step's registers at their homes, each aligned and with room for
    /// whole [`GROUP`]s. A result may share its home only with an operand of its own width. For a
    /// load or store, the elements that its lanes reach from `memory` must be valid.
    #[inline]
    pub(crate) unsafe fn call(&self, workspace: *mut u8, memory: *mut u8) {
        (self.function)(&Operands { invocation: self, workspace, memory });
    }
}

impl Operands<'_> {
    #[inline]
    pub(super) fn lanes(&self) -> usize {
        self.invocation.lanes
    }

    /// A constant's bits, or a stride.
    #[inline]
    pub(super) fn word(&self) -> i64 {
        self.invocation.word
    }

    #[inline]
    pub(super) fn result<T>(&self) -> *mut T {
        self.workspace.wrapping_add(self.invocation.result).cast()
    }

    #[inline]
    pub(super) fn input<T>(&self, position: usize) -> *const T {
        self.workspace.wrapping_add(self.invocation.inputs[position]).cast()
    }

    #[inline]
    pub(super) fn groups<T>(&self, position: usize) -> Groups<T> {
        Groups { start: self.input(position), varying: self.invocation.varying[position] }
    }

    /// Calls `body` with the first lane of each group, compiled for the processor's widest vectors.
    #[inline(always)]
    pub(super) fn for_each_group(&self, body: impl Fn(usize)) {
        let groups = self.lanes().div_ceil(GROUP);
        dispatch!(self.invocation.level, _ => for group in 0..groups {
            body(group * GROUP);
        });
    }
}

/// An input, to be read a group at a time. If its lanes are all equal only the first group is
/// read, so constants take little of the cache.
#[derive(Clone, Copy)]
pub(super) struct Groups<T> {
    start: *const T,
    varying: usize,
}

impl<T> Groups<T> {
    /// # Safety
    /// The input must have lanes of this type, and a group of them from `first`.
    #[inline(always)]
    pub(super) unsafe fn at(&self, first: usize) -> [T; GROUP] {
        // SAFETY: the caller's promise.
        unsafe { self.start.add(first & self.varying).cast::<[T; GROUP]>().read() }
    }
}
