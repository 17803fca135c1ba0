//! Sums of integers. They stay symbolic until they are needed, so that their invariant parts can
//! leave the loops and their constant parts can become offsets of addresses.

use std::ops::{Add, Mul, Sub};

use smallvec::{SmallVec, smallvec};

use super::Reg;

/// A sum of integer registers, each times a number, plus a number. It wraps.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Linear {
    pub(super) terms: SmallVec<[(Reg, i64); 4]>,
    pub(super) offset: i64,
}

impl Linear {
    /// Its value, if it is a number.
    pub(crate) fn known(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.offset)
    }

    /// The part of it that is a number.
    pub(crate) fn offset(&self) -> i64 {
        self.offset
    }
}

impl From<i64> for Linear {
    fn from(offset: i64) -> Self {
        Self { terms: SmallVec::new(), offset }
    }
}

impl From<Reg> for Linear {
    fn from(reg: Reg) -> Self {
        Self { terms: smallvec![(reg, 1)], offset: 0 }
    }
}

impl<T: Into<Self>> Add<T> for Linear {
    type Output = Self;

    fn add(mut self, other: T) -> Self {
        let other = other.into();
        self.offset = self.offset.wrapping_add(other.offset);
        for (reg, factor) in other.terms {
            match self.terms.iter_mut().find(|(own, _)| *own == reg) {
                Some((_, own)) => *own = own.wrapping_add(factor),
                None => self.terms.push((reg, factor)),
            }
        }
        self.terms.retain(|(_, factor)| *factor != 0);
        self
    }
}

impl<T: Into<Self>> Sub<T> for Linear {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + other.into() * -1
    }
}

impl Mul<i64> for Linear {
    type Output = Self;

    fn mul(mut self, by: i64) -> Self {
        self.terms.iter_mut().for_each(|(_, factor)| *factor = factor.wrapping_mul(by));
        self.terms.retain(|(_, factor)| *factor != 0);
        self.offset = self.offset.wrapping_mul(by);
        self
    }
}
