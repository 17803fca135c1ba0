//! What the random primitive draws, and the constants that define it.
//!
//! A draw starts as the two words of Threefry-2x32 with 20 rounds, joined by `xor`. Floats are made
//! from that by additions and multiplications of `f32`s alone, each rounded, so that every device
//! gives the same bits. `reference/random.rs` has the steps. The polynomials come from
//! `tools/random_coefficients.py`, and start at their constant term.

named_enum! {
    /// What a random number is drawn from.
    pub enum Distribution {
        /// Any `u32`.
        Bits = "bits",
        /// An `f32` of mean 0 and variance 1.
        Normal = "normal",
        /// `-log(-log u)` of a uniform `u`, as an `f32`.
        Gumbel = "gumbel",
    }
}

impl Distribution {
    /// How far each round of Threefry rotates. Its five groups of rounds take these in turn.
    pub const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    /// What the third word of Threefry's key adds to the other two.
    pub const KEY_PARITY: u32 = 0x1bd1_1bda;
    /// `P` in log(1 + f) = f P(f) for √½ ≤ 1 + f ≤ √2, to 1.7e-07.
    pub const LOG: &[f32] = &[
        0.99999994,
        -0.50000364,
        0.33335057,
        -0.24969906,
        0.19900179,
        -0.17250873,
        0.16222513,
        -0.10106694,
    ];
    /// `P` in √2 erf⁻¹(x) = x P(log((5 - log(1 - x²)) / 8)), to 1.3e-06.
    pub const QUANTILE: &[f32] = &[
        2.2960374,
        2.7337074,
        0.84714234,
        -0.6678425,
        0.04154242,
        0.7842352,
        -0.24000731,
        -0.74049944,
        0.4646079,
        0.35778815,
        -0.43144876,
        0.116679534,
    ];
}
