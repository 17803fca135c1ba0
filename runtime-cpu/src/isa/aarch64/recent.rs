//! A few registers that keep what they were last filled with, for the statements that follow. Those
//! of an unrolled loop share their addresses and constants like this.

/// Each register and what it holds, the longest unused first.
pub(super) struct Recent<T, const N: usize>([(u8, Option<T>); N]);

impl<T: Copy, const N: usize> Recent<T, N> {
    pub(super) fn new(registers: [u8; N]) -> Self {
        Self(registers.map(|register| (register, None)))
    }

    /// A register whose contents are `wanted`, and those.
    pub(super) fn find(&mut self, wanted: impl Fn(T) -> bool) -> Option<(u8, T)> {
        let position = self.0.iter().position(|(_, held)| held.is_some_and(&wanted))?;
        self.0[position..].rotate_left(1);
        let (register, held) = self.0[N - 1];
        Some((register, held?))
    }

    /// The register to fill with `contents`. It is none of the last `N - 1` that were given out.
    pub(super) fn claim(&mut self, contents: T) -> u8 {
        self.0.rotate_left(1);
        self.0[N - 1].1 = Some(contents);
        self.0[N - 1].0
    }

    pub(super) fn forget(&mut self, is_stale: impl Fn(T) -> bool) {
        self.0.iter_mut().for_each(|(_, held)| _ = held.take_if(|held| is_stale(*held)));
    }
}
