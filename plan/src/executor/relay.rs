//! Runs in a row on the CPU, each on the results of the one before.
//!
//! Binding a run's values takes longer than small kernels do. So they are bound once, and after each
//! trip a carried value and its next version trade buffers.

use smallvec::SmallVec;

use crate::Plan;
use crate::plan::Binding;

/// How the trips of a loop follow one another in some plan.
pub struct Relay {
    pub(super) carried: SmallVec<[Carried; 8]>,
    /// The position among those of a `bool` that must be true for a trip to begin.
    pub(super) going: Option<usize>,
}

/// An input whose next value is a result.
pub(super) struct Carried {
    pub(super) input: usize,
    /// The bindings of the two, which are one if it is written in place.
    pub(super) read: usize,
    pub(super) written: usize,
}

impl Plan {
    /// The relay in which each result at the first position of a pair becomes the input at the second,
    /// while the input `going` is true. Only plain launches on the CPU have one.
    pub fn relay(&self, pairs: &[(usize, usize)], going: Option<usize>) -> Option<Relay> {
        let (moves, own) = self.only_launches()?;
        let is_plain = own.saves.is_empty() && own.renews_from.is_none() && !self.has_guards();
        if !own.device.is_cpu() || !is_plain {
            return None;
        }
        let mut carried = SmallVec::<[Carried; 8]>::new();
        for &(result, input) in pairs {
            let (port, (_, moved)) =
                (self.port_of(result)?, moves.iter().find(|own| own.0 == input)?);
            let reads = |binding: &Binding| matches!(binding, Binding::Read(own) if own == moved);
            let read = own.bindings.iter().position(reads)?;
            let written = own.exports.iter().find(|export| export.port == port)?.binding;
            let is_own = read == written || matches!(own.bindings[written], Binding::Write { .. });
            if !is_own || carried.iter().any(|other| other.written == written) {
                return None;
            }
            carried.push(Carried { input, read, written });
        }
        let going = match going {
            Some(going) => Some(carried.iter().position(|own| own.input == going)?),
            None => None,
        };
        Some(Relay { carried, going })
    }
}

impl Relay {
    /// The inputs whose buffers the trips write over.
    pub fn inputs(&self) -> impl Iterator<Item = usize> {
        self.carried.iter().map(|own| own.input)
    }
}
