//! The code generator: a routine as x86-64 machine code, for AVX2 or AVX-512.
//!
//! A vector is one machine register. A routine with 64-bit lanes has half as many lanes, and its
//! 32-bit vectors fill only the lower half of theirs. Masks are vectors on both instruction sets.

#[macro_use]
mod emitter;
#[macro_use]
mod integer;
mod allocate;
mod arithmetic;
mod call;
mod control;
mod convert;
mod transfer;

use std::io::ErrorKind;

use iced_x86::{Code, IcedError, Instruction};
use memmap2::{Mmap, MmapMut};
use pleach_kernel::DeviceError;

use self::emitter::{Emitter, Line};
use crate::evaluator::Invocation;
use crate::machine::Machine;
use crate::render::Runnable;
use crate::routine::{Routine, Tables};

type Emitted<T = ()> = Result<T, IcedError>;

/// Given the tables, the workspace, the constants and the invocations.
type Entry = unsafe extern "sysv64" fn(&Tables, *mut u8, *const Line, *const Invocation);

/// A routine's code, in pages of its own that can be run and not written.
pub(crate) struct MachineCode {
    pages: Mmap,
    listing: Vec<Instruction>,
    constants: Vec<Line>,
    /// For the steps that are handed to the evaluator.
    invocations: Vec<Invocation>,
    workspace: usize,
}

/// Whether the system lets generated code run.
pub(crate) fn is_permitted() -> bool {
    executable(&[0]).is_ok()
}

fn executable(code: &[u8]) -> std::io::Result<Mmap> {
    let mut pages = MmapMut::map_anon(code.len())?;
    pages.copy_from_slice(code);
    pages.make_exec()
}

impl MachineCode {
    pub(crate) fn new(routine: &Routine, machine: &Machine) -> Result<Self, DeviceError> {
        let failed = |error: &dyn std::error::Error| DeviceError::Compile(error.to_string());
        let mut emitter =
            Emitter::new(routine, machine.isa, machine.level).map_err(|e| failed(&e))?;
        let code = emitter.routine().map_err(|error| failed(&error))?;
        Ok(Self {
            pages: executable(&code).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => DeviceError::OutOfMemory { bytes: code.len() as u64 },
                _ => failed(&error),
            })?,
            listing: emitter.asm.take_instructions(),
            workspace: emitter.homes.workspace,
            constants: emitter.constants.into_iter().collect(),
            invocations: emitter.invocations,
        })
    }
}

impl Runnable for MachineCode {
    fn workspace(&self) -> usize {
        self.workspace
    }

    fn code(&self) -> String {
        let line = |instruction: &Instruction| match instruction.code() {
            Code::Zero_bytes => format!("{:016X}h:\n", instruction.ip()),
            _ => format!("  {instruction}\n"),
        };
        self.listing.iter().map(line).collect()
    }

    unsafe fn run(&self, tables: &Tables, workspace: *mut u8) {
        // SAFETY: the pages hold a function of this type, in instructions that the processor has.
        // It does what the routine does, which the caller vouches for.
        unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(self.pages.as_ptr());
            entry(tables, workspace, self.constants.as_ptr(), self.invocations.as_ptr());
        }
    }
}
