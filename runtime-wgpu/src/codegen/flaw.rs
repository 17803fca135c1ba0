//! What a driver may get wrong, that generated code can do without.

/// A part of WGSL that a driver was found to get wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flaw {
    /// It regroups floats, or takes a result to be finite. Every result then has a barrier.
    Algebra,
    /// These five of `f32`s are then done by functions of the library.
    Comparisons,
    Division,
    Sqrt,
    Exp,
    Round,
    /// The rounding of large integers to `f32`.
    IntegerCasts,
    /// Packing and unpacking `f16`s.
    Halves,
    /// These three features are then not used.
    U16,
    F64,
    Subgroups,
}

impl Flaw {
    pub const ALL: [Self; 11] = [
        Self::Algebra,
        Self::Comparisons,
        Self::Division,
        Self::Sqrt,
        Self::Exp,
        Self::Round,
        Self::IntegerCasts,
        Self::Halves,
        Self::U16,
        Self::F64,
        Self::Subgroups,
    ];
}
