//! The code generator: a function as machine code.
//!
//! This module [allocates](allocate) the registers, walks the statements, and owns the [pages] of code.
//! An [`InstructionSet`] spells each statement. To add one, put it in a folder beside `x64`, and give
//! it a variant of [`Isa`] and an arm in [`generator`].

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod allocate;
mod pages;
mod pieces;
#[cfg(target_arch = "x86_64")]
mod x64;

use std::fmt::Display;
use std::io::ErrorKind;

use pleach_kernel::DeviceError;

use self::allocate::{Home, Homes, Registers};
use self::pages::Pages;
use crate::evaluator::Invocation;
use crate::machine::{Isa, Machine};
use crate::memory::LINE;
use crate::vector_ir::{Access, Address, Class, Function, Op, Reg, Runnable, Statement, Tables};

/// Writes the instructions of one function, whose values have their homes. A vector is one register.
trait InstructionSet<'a>: Sized {
    type Error: Display;
    /// What it must remember of a loop until that is closed.
    type Loop;

    /// The registers that values may have.
    fn registers(isa: Isa) -> Registers;

    /// Starts an [`Entry`] with its prologue.
    fn start(function: &'a Function, homes: Homes, machine: &Machine) -> Result<Self, Self::Error>;

    /// Is told of each statement, and of the one after it, before the statement is written.
    fn look_ahead(&mut self, _statement: &Statement, _next: &Statement) -> Result<(), Self::Error> {
        Ok(())
    }

    fn set_integer(&mut self, reg: Reg, op: Op) -> Result<(), Self::Error>;

    fn set_vector(&mut self, reg: Reg, op: Op) -> Result<(), Self::Error>;

    fn store(&mut self, access: Access, value: Reg) -> Result<(), Self::Error>;

    /// See [`Statement::Prefetch`].
    fn prefetch(&mut self, address: Address, size: usize) -> Result<(), Self::Error>;

    /// See [`Statement::Report`].
    fn report(&mut self, failed: Reg, address: Reg, code: Reg) -> Result<(), Self::Error>;

    /// See [`Statement::Loop`].
    fn open_loop(&mut self, counter: Reg, range: [Reg; 2]) -> Result<Self::Loop, Self::Error>;

    /// See [`Statement::Repeat`].
    fn close_loop(
        &mut self,
        open: Self::Loop,
        counter: Reg,
        end: Reg,
        by: i32,
    ) -> Result<(), Self::Error>;

    /// Writes the epilogue.
    fn finish(self) -> Result<(Vec<u8>, Companions), Self::Error>;
}

/// What is kept beside a function's code.
struct Companions {
    constants: Vec<Line>,
    /// For the statements that have no instruction, and are handed to the evaluator.
    invocations: Vec<Invocation>,
    /// Spells out the instructions, for people.
    listing: Box<dyn Fn() -> String + Send + Sync>,
}

/// A constant, with room for the widest vector.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// Given the tables, the workspace, the constants and the invocations.
#[cfg(target_arch = "x86_64")]
type Entry = unsafe extern "sysv64" fn(&Tables, *mut u8, *const Line, *const Invocation);
#[cfg(not(target_arch = "x86_64"))]
type Entry = unsafe extern "C" fn(&Tables, *mut u8, *const Line, *const Invocation);

type Generator = fn(&Function, &Machine) -> Result<MachineCode, DeviceError>;

/// A function's code, in pages of its own that can be run and not written.
pub(crate) struct MachineCode {
    pages: Pages,
    companions: Companions,
    workspace: usize,
}

/// The code generator for `isa`, if there is one.
pub(crate) fn generator(isa: Isa) -> Option<Generator> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 | Isa::Avx512 => {
            Some(|function, machine| generate::<x64::Emitter>(function, machine))
        }
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => Some(|function, machine| generate::<aarch64::Emitter>(function, machine)),
        _ => None,
    }
}

/// Whether there is a code generator for `isa`, and the system lets its code run.
pub(crate) fn can_generate_code(isa: Isa) -> bool {
    generator(isa).is_some() && Pages::new(&[0]).is_ok()
}

fn generate<'a, I: InstructionSet<'a>>(
    function: &'a Function,
    machine: &Machine,
) -> Result<MachineCode, DeviceError> {
    let homes = Homes::assign(function, &I::registers(machine.isa));
    let workspace = homes.workspace;
    let (code, companions) = write::<I>(function, homes, machine)
        .map_err(|error| DeviceError::Compile(error.to_string()))?;
    let pages = Pages::new(&code).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => DeviceError::OutOfMemory { bytes: code.len() as u64 },
        _ => DeviceError::Compile(error.to_string()),
    })?;
    Ok(MachineCode { pages, companions, workspace })
}

fn write<'a, I: InstructionSet<'a>>(
    function: &'a Function,
    homes: Homes,
    machine: &Machine,
) -> Result<(Vec<u8>, Companions), I::Error> {
    let (mut set, mut open_loops) = (I::start(function, homes.clone(), machine)?, Vec::new());
    for (at, statement) in function.statements.iter().enumerate() {
        set.look_ahead(statement, function.statements.get(at + 1).unwrap_or(statement))?;
        match *statement {
            Statement::Set(reg, _) if homes.of(reg) == Home::Constant => {}
            Statement::Set(reg, op) if function[reg].class == Class::Integer => {
                set.set_integer(reg, op)?
            }
            Statement::Set(reg, op) => set.set_vector(reg, op)?,
            Statement::Store(access, value) => set.store(access, value)?,
            Statement::Prefetch(address, size) => set.prefetch(address, size)?,
            Statement::Report { failed, address, code } => set.report(failed, address, code)?,
            Statement::Loop { counter, start, end } => {
                open_loops.push(set.open_loop(counter, [start, end])?)
            }
            Statement::Repeat { counter, end, step } => {
                set.close_loop(open_loops.pop().expect("loops nest"), counter, end, step)?;
            }
        }
    }
    set.finish()
}

impl Runnable for MachineCode {
    fn workspace(&self) -> usize {
        self.workspace
    }

    fn code(&self) -> String {
        (self.companions.listing)()
    }

    unsafe fn run(&self, tables: &Tables, workspace: *mut u8) {
        let Companions { constants, invocations, .. } = &self.companions;
        // SAFETY: the pages hold an entry, in instructions that the processor has. It does what the
        // function does, which the caller vouches for.
        unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(self.pages.entry());
            entry(tables, workspace, constants.as_ptr(), invocations.as_ptr());
        }
    }
}
