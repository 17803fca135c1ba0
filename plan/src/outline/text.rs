//! An outline as text: `r` is a register.

use std::fmt::{self, Display, Formatter};

use super::{Control, Outline};
use crate::text::list;

fn registers<'a>(registers: impl IntoIterator<Item = &'a usize>) -> String {
    list(registers.into_iter().map(|register| format!("r{register}")))
}

impl Display for Outline {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write(f, &self.steps, 0)?;
        write!(f, "return {}", registers(&self.results))
    }
}

impl Outline {
    fn write(&self, f: &mut Formatter<'_>, steps: &[Control], depth: usize) -> fmt::Result {
        let margin = "  ".repeat(depth);
        for step in steps {
            f.write_str(&margin)?;
            match step {
                Control::Run(position) => {
                    let block = &self.blocks[*position];
                    let [inputs, results] = [&block.inputs, &block.results].map(registers);
                    writeln!(f, "{results} = block {position} ({inputs})")
                }
                Control::Require(rule) => {
                    let sizes = rule.nodes().map(|(_, node)| node.ty.shape.elements());
                    writeln!(f, "require {} >= 0", list(sizes))
                }
                Control::Bind { register, bind, .. } => {
                    writeln!(f, "{} = sizes in r{register}", list(&bind.names))
                }
                Control::Pass { registers, sizes } => {
                    let values = registers.iter().map(|(from, to)| format!("r{to} = r{from}"));
                    let sizes = sizes.iter().map(|(name, size)| format!("{name} = {size}"));
                    writeln!(f, "{}", list(values.chain(sizes)))
                }
                Control::If { condition, branches: [then, otherwise] } => {
                    writeln!(f, "if r{condition}")?;
                    self.write(f, then, depth + 1)?;
                    writeln!(f, "{margin}else")?;
                    self.write(f, otherwise, depth + 1)
                }
                Control::Repeat { count, body } => {
                    writeln!(f, "repeat {count}").and_then(|()| self.write(f, body, depth + 1))
                }
                Control::While { going, body, .. } => {
                    writeln!(f, "while r{going}").and_then(|()| self.write(f, body, depth + 1))
                }
                Control::Release(dead) => writeln!(f, "release {}", registers(dead)),
            }?;
        }
        Ok(())
    }
}
