//! One statement over vectors that are in memory. The code generator borrows these for the few ops that
//! have no instruction.

use fearless_simd::{Level, dispatch};

use crate::vector_ir::GROUP;

pub(super) type Handler = fn(&Operands<'_>);

/// A handler, and where its operands are in the workspace.
pub(crate) struct Invocation {
    pub(super) handler: Handler,
    pub(super) result: usize,
    pub(super) inputs: [usize; 3],
    /// For each input of arithmetic: 0 if its lanes are all equal, and otherwise all ones.
    pub(super) varying: [usize; 3],
    pub(super) lanes: usize,
    pub(super) word: i64,
    pub(super) level: Level,
}

/// What a [`Handler`] is called with. That one exists means that its memory is valid.
pub(super) struct Operands<'a> {
    invocation: &'a Invocation,
    workspace: *mut u8,
    /// What a load or store accesses first.
    pub(super) memory: *mut u8,
}

impl Invocation {
    /// # Safety
    /// `workspace` must hold the statement's registers at their homes, each aligned and with room for
    /// whole [`GROUP`]s. A result may share its home only with an operand of its own width. For a
    /// load or store, the elements that its lanes reach from `memory` must be valid.
    #[inline]
    pub(crate) unsafe fn call(&self, workspace: *mut u8, memory: *mut u8) {
        (self.handler)(&Operands { invocation: self, workspace, memory });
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
