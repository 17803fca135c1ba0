//! Writing integer arithmetic, and the addresses that it makes.

use super::{Address, Builder, Class, IntegerOp, Linear, Op, Reg, Table};

impl Builder {
    pub(crate) fn argument(&mut self, table: Table, position: usize) -> Reg {
        self.pure(Class::Integer, Op::Argument(table, position))
    }

    fn number(&mut self, number: i64) -> Reg {
        self.pure(Class::Integer, Op::Number(number))
    }

    fn on_registers(&mut self, op: IntegerOp, a: Reg, b: Reg) -> Reg {
        self.pure(Class::Integer, Op::Integer(op, a, b))
    }

    /// `sum` in a register. The terms that change least often are added first.
    pub(crate) fn materialise(&mut self, sum: &Linear) -> Reg {
        let mut terms = sum.terms.clone();
        terms.sort_unstable_by_key(|&(reg, _)| (self.depth_of(reg), reg));
        let mut total = (sum.offset != 0).then(|| self.number(sum.offset));
        for (reg, factor) in terms {
            total = Some(match (total, factor) {
                (Some(total), -1) => self.on_registers(IntegerOp::Sub, total, reg),
                _ => {
                    let by = self.number(factor);
                    let term =
                        if factor == 1 { reg } else { self.on_registers(IntegerOp::Mul, reg, by) };
                    total.map_or(term, |total| self.on_registers(IntegerOp::Add, term, total))
                }
            });
        }
        total.unwrap_or_else(|| self.number(0))
    }

    pub(crate) fn product(&mut self, a: &Linear, b: &Linear) -> Linear {
        if let Some(number) = b.known() {
            return a.clone() * number;
        }
        let b = self.materialise(b);
        a.terms.iter().fold(Linear::from(b) * a.offset, |sum, &(reg, factor)| {
            sum + Linear::from(self.on_registers(IntegerOp::Mul, reg, b)) * factor
        })
    }

    pub(crate) fn integer(&mut self, op: IntegerOp, a: &Linear, b: &Linear) -> Linear {
        if let (Some(a), Some(b)) = (a.known(), b.known()) {
            return op.apply(a, b).into();
        }
        let (a, b) = (self.materialise(a), self.materialise(b));
        self.on_registers(op, a, b).into()
    }

    /// The quotient by `divisor`, or by 1 if that is less.
    pub(crate) fn quotient(&mut self, dividend: &Linear, divisor: &Linear) -> Linear {
        let divisor = self.integer(IntegerOp::Max, divisor, &1.into());
        self.integer(IntegerOp::Div, dividend, &divisor)
    }

    /// The greatest multiple of `unit` in `length`, which is not negative.
    pub(crate) fn round_down(&mut self, length: &Linear, unit: usize) -> Linear {
        match unit {
            1 => length.clone(),
            _ if unit.is_power_of_two() => {
                self.integer(IntegerOp::And, length, &(-(unit as i64)).into())
            }
            _ => self.quotient(length, &(unit as i64).into()) * unit as i64,
        }
    }

    /// The address of `element` in an array at `start` of elements of `size` bytes.
    pub(crate) fn address(&mut self, start: Linear, mut element: Linear, size: usize) -> Address {
        let size = size as i64;
        // Half the range is left for what a renderer adds.
        let fits = element.offset.unsigned_abs() < (1 << 30) / size as u64;
        let offset = if fits { (std::mem::take(&mut element.offset) * size) as i32 } else { 0 };
        let deepest = element.terms.iter().map(|&(reg, _)| self.depth_of(reg)).max();
        let (mut changing, mut steady) = (Linear::default(), Linear::from(element.offset));
        for term in element.terms {
            let is_deepest = Some(self.depth_of(term.0)) == deepest;
            if is_deepest { &mut changing } else { &mut steady }.terms.push(term);
        }
        let index = (!changing.terms.is_empty()).then(|| self.materialise(&changing));
        Address { base: self.materialise(&(start + steady * size)), index, offset }
    }
}

impl IntegerOp {
    #[inline]
    pub(crate) fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a / b,
            Self::And => a & b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Below => -i64::from((a as u64) < b as u64),
        }
    }
}
