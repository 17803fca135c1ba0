//! Calls of the evaluator, for the loads and stores that have no instruction.

use iced_x86::code_asm::*;

use super::Emitted;
use super::emitter::{
    CALLEE_SAVED, Emitter, INTEGERS, INVOCATIONS, SAVED_INTEGERS, SAVED_VECTORS, T1, WORKSPACE,
    exchange, slot, vector_registers,
};
use crate::evaluator::Invocation;
use crate::memory::LINE;
use crate::vector_ir::{Access, Class, Statement};

/// # Safety
/// That of [`Invocation::call`].
unsafe extern "sysv64" fn invoke(invocation: &Invocation, workspace: *mut u8, memory: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { invocation.call(workspace, memory) }
}

impl Emitter<'_> {
    /// Has the evaluator do `statement`, which makes `access`. A load's result is left in the first
    /// [`exchange`].
    pub(super) fn delegate(&mut self, statement: &Statement, access: &Access) -> Emitted {
        let function = self.function;
        let operands = Vec::from_iter(
            statement.reads().into_iter().filter(|&reg| function[reg].class != Class::Integer),
        );
        for (position, &operand) in operands.iter().enumerate() {
            let register = self.held(operand, T1)?;
            self.spill(slot(exchange(position + 1)), register)?;
        }
        let address = self.address(access.address, access.dtype.size())?;
        self.asm.lea(rdx, address)?;
        let home = |reg| exchange(1 + operands.iter().take_while(|&&other| other != reg).count());
        let position = self.invocations.len();
        let invocation = Invocation::of(function, statement, self.level, &home, exchange(0));
        self.invocations.push(invocation.expect("the statement is on vectors"));
        self.borrowed = None;
        self.call(position)
    }

    /// Calls an invocation, with its memory in `rdx`.
    fn call(&mut self, invocation: usize) -> Emitted {
        let vectors =
            vector_registers(self.isa).map(|n| (n, slot(SAVED_VECTORS + usize::from(n) * LINE)));
        let integers = INTEGERS.into_iter().filter(|register| !CALLEE_SAVED.contains(register));
        let integers = integers.zip((SAVED_INTEGERS..).step_by(8).map(slot));
        vectors.clone().try_for_each(|(register, saved)| self.spill(saved, register))?;
        integers.clone().try_for_each(|(register, saved)| self.asm.mov(saved, register))?;
        self.asm.mov(rdi, rsp + INVOCATIONS)?;
        self.asm.add(rdi, (invocation * size_of::<Invocation>()) as i32)?;
        self.asm.mov(rsi, WORKSPACE)?;
        self.asm.mov(rax, (invoke as *const ()).expose_provenance() as u64)?;
        self.asm.vzeroupper()?;
        self.asm.call(rax)?;
        integers.into_iter().try_for_each(|(register, saved)| self.asm.mov(register, saved))?;
        vectors.into_iter().try_for_each(|(register, saved)| self.copy(register, saved))
    }
}
