//! A list of instructions, with branches between them.

use std::collections::BTreeSet;
use std::fmt;

use super::forms::{B, B_GE, B_LT, LDP, LDR_Q, STP, STR_Q};
use super::instruction::{Field, Form, Instruction};

#[derive(Default)]
pub(super) struct Assembler {
    instructions: Vec<Instruction>,
    /// The latest position that a branch goes to.
    entered: usize,
}

/// A branch to a later instruction, which must [land](Assembler::land).
#[must_use]
pub(in crate::isa) struct Forward(usize);

/// An instruction that later ones branch to.
pub(in crate::isa) struct Label(usize);

impl Assembler {
    pub(super) fn emit<const N: usize>(&mut self, form: Form, registers: [u8; N]) {
        self.emit_with(form, registers, 0);
    }

    pub(super) fn emit_with<const N: usize>(&mut self, form: Form, given: [u8; N], number: i64) {
        let registers = std::array::from_fn(|at| if at < N { given[at] } else { 0 });
        let instruction = Instruction { form, registers, number };
        let can_merge = self.entered < self.instructions.len();
        match self.instructions.last_mut().filter(|_| can_merge) {
            Some(last) if let Some(pair) = paired(last, &instruction) => *last = pair,
            _ => self.instructions.push(instruction),
        }
    }

    pub(super) fn branch<const N: usize>(&mut self, form: Form, registers: [u8; N]) -> Forward {
        self.emit(form, registers);
        Forward(self.instructions.len() - 1)
    }

    /// Has a branch go to the next instruction.
    pub(super) fn land(&mut self, Forward(from): Forward) {
        self.instructions[from].number = (self.label().0 - from) as i64;
    }

    pub(super) fn label(&mut self) -> Label {
        self.entered = self.instructions.len();
        Label(self.entered)
    }

    /// Goes back to a label if a comparison found its first operand the less.
    pub(super) fn repeat_if_less(&mut self, Label(to): Label) {
        let distance = to as i64 - self.instructions.len() as i64;
        if B_LT.holds(distance) {
            return self.emit_with(B_LT, [], distance);
        }
        let leave = self.branch(B_GE, []);
        self.emit_with(B, [], distance - 1);
        self.land(leave);
    }

    pub(super) fn assemble(&self) -> Result<Vec<u8>, String> {
        let mut code = Vec::with_capacity(size_of::<u32>() * self.instructions.len());
        for instruction in &self.instructions {
            let too_far =
                || format!("{} is too far for {}", instruction.number, instruction.form.text);
            code.extend(instruction.encode().ok_or_else(too_far)?.to_le_bytes());
        }
        Ok(code)
    }
}

/// One instruction for two that load neighbouring vectors, or that store them.
fn paired(first: &Instruction, second: &Instruction) -> Option<Instruction> {
    let ([a, base, ..], [b, second_base, ..]) = (first.registers, second.registers);
    let are_neighbours = base == second_base && second.number == first.number + 16;
    let form = match [first.form, second.form] {
        _ if !are_neighbours => return None,
        forms if forms == [LDR_Q; 2] && a != b => LDP,
        forms if forms == [STR_Q; 2] => STP,
        _ => return None,
    };
    let pair = Instruction { form, registers: [a, b, base, 0], number: first.number };
    form.holds(pair.number).then_some(pair)
}

/// The listing, which GNU's assembler reads.
impl fmt::Display for Assembler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = |(at, instruction): (i64, &Instruction)| {
            matches!(instruction.form.field, Field::Branch { .. }).then(|| at + instruction.number)
        };
        let targets = BTreeSet::from_iter((0..).zip(&self.instructions).filter_map(target));
        for (at, instruction) in (0..).zip(&self.instructions) {
            if targets.contains(&at) {
                writeln!(f, "L{at}:")?;
            }
            let label = target((at, instruction)).map(|to| format!("L{to}"));
            let number = label.unwrap_or_else(|| instruction.number.to_string());
            writeln!(f, "  {}", instruction.spell(&number))?;
        }
        Ok(())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    use super::super::forms::{ALL, RET};
    use super::*;
    use crate::vector_ir::Class;

    /// Holds the code to what GNU's assembler makes of the listing.
    fn check(assembler: &Assembler) {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("code.s"), assembler.to_string()).unwrap();
        for (tool, arguments) in [("as", "code.s -o code.o"), ("objcopy", "-O binary code.o code")]
        {
            let mut command = Command::new(format!("aarch64-linux-gnu-{tool}"));
            let status = command.args(arguments.split(' ')).current_dir(&folder).status();
            assert!(status.expect("this test needs GNU binutils").success());
        }
        let theirs = std::fs::read(folder.path().join("code")).unwrap();
        let ours = assembler.assemble().unwrap();
        assert_eq!(ours.len(), theirs.len());
        let words = ours.chunks(4).zip(theirs.chunks(4));
        for ((ours, theirs), instruction) in words.zip(&assembler.instructions) {
            assert_eq!(ours, theirs, "{}", instruction.spell(&instruction.number.to_string()));
        }
    }

    #[test]
    fn every_form_is_encoded_as_gnu_does() {
        let mut assembler = Assembler::default();
        let powers = (0..17).flat_map(|power| [1 << power, -1 << power]);
        let numbers = Vec::from_iter(powers.flat_map(|n| [n - 16, n - 1, n, n + 1]));
        for form in ALL.concat() {
            let wide = form.text.contains("%t").then(|| form.on(Class::Wide));
            for form in [form].into_iter().chain(wide) {
                for registers in [[30, 21, 10, 5], [1, 10, 21, 26]] {
                    if matches!(form.field, Field::Branch { .. }) {
                        assembler.emit_with(form, registers, -3);
                        assembler.emit_with(form, registers, 2);
                        continue;
                    }
                    let held = numbers.iter().filter(|&&number| form.holds(number));
                    assert_ne!(held.clone().count(), 0, "{}", form.text);
                    held.for_each(|&number| assembler.emit_with(form, registers, number));
                }
            }
        }
        check(&assembler);
    }

    #[test]
    fn a_loop_may_be_longer_than_a_conditional_branch_reaches() {
        let mut assembler = Assembler::default();
        let top = assembler.label();
        (0..=1 << 18).for_each(|_| assembler.emit(RET, []));
        assembler.repeat_if_less(top);
        assembler.emit(RET, []);
        assert!(assembler.to_string().ends_with("b.ge L262147\n  b L0\nL262147:\n  ret\n"));
        check(&assembler);
    }

    #[test]
    fn neighbours_are_paired_but_not_across_a_label() {
        let mut assembler = Assembler::default();
        for (register, offset) in [(5, 0), (6, 16), (7, 32)] {
            assembler.emit_with(LDR_Q, [register, 3], offset);
        }
        assembler.label();
        assembler.emit_with(LDR_Q, [8, 3], 48);
        let listing = "  ldp q5, q6, [x3, #0]\n  ldr q7, [x3, #32]\n  ldr q8, [x3, #48]\n";
        assert_eq!(assembler.to_string(), listing);
    }
}
