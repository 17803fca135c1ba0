//! The instructions that generated code uses, named as in Arm's manual.
//!
//! In a form's text, `%d`, `%n`, `%m` and `%a` are registers, in the fields of those names. `%t` is
//! the shape of the lanes, `4s` or `2d`, and `%i` is a number.

use super::instruction::Field::{Branch, Lane, Left, Offset, PairOffset, Right, Unsigned};
use super::instruction::Form;

/// Declares forms, and arrays of them, and lists them all for the test of their encodings.
macro_rules! forms {
    (
        $($(#[$doc:meta])* $name:ident = $bits:literal $text:literal $($field:expr)?;)*
        --
        $($(#[$docs:meta])* $array:ident = [$($each_bits:literal $each_text:literal $($each_field:expr)?),* $(,)?];)*
    ) => {
        $($(#[$doc])* pub(super) const $name: Form = Form::new($bits, $text)$(.with($field))?;)*
        $($(#[$docs])* pub(super) const $array: &[Form] = &[$(Form::new($each_bits, $each_text)$(.with($each_field))?),*];)*
        #[cfg(test)]
        pub(super) const ALL: &[&[Form]] = &[&[$($name),*], $($array),*];
    };
}

pub(super) const LDR_D: Form = LDR[3];
pub(super) const LDR_Q: Form = LDR[4];
pub(super) const STR_D: Form = STR[3];
pub(super) const STR_Q: Form = STR[4];

forms! {
    // Integers.
    ADD_SHIFTED = 0x8B00_0000 "add x%d, x%n, x%m, lsl #%i" Unsigned { at: 10, bits: 6 };
    ADD_NUMBER = 0x9100_0000 "add x%d, x%n, #%i" Unsigned { at: 10, bits: 12 };
    SUB_NUMBER = 0xD100_0000 "sub x%d, x%n, #%i" Unsigned { at: 10, bits: 12 };
    CMP_NUMBER = 0xF100_001F "cmp x%n, #%i" Unsigned { at: 10, bits: 12 };
    CMN_NUMBER = 0xB100_001F "cmn x%n, #%i" Unsigned { at: 10, bits: 12 };
    ADD_X = 0x8B00_0000 "add x%d, x%n, x%m";
    SUB_X = 0xCB00_0000 "sub x%d, x%n, x%m";
    AND_X = 0x8A00_0000 "and x%d, x%n, x%m";
    MUL_X = 0x9B00_7C00 "mul x%d, x%n, x%m";
    MSUB = 0x9B00_8000 "msub x%d, x%n, x%m, x%a";
    SDIV = 0x9AC0_0C00 "sdiv x%d, x%n, x%m";
    CMP = 0xEB00_001F "cmp x%n, x%m";
    CSEL_LT = 0x9A80_B000 "csel x%d, x%n, x%m, lt";
    CSEL_GT = 0x9A80_C000 "csel x%d, x%n, x%m, gt";
    CSETM_LO = 0xDA9F_23E0 "csetm x%d, lo";
    MOV_X = 0xAA00_03E0 "mov x%d, x%m";
    MOVZ = 0xD280_0000 "movz x%d, #%i" Unsigned { at: 5, bits: 16 };
    MOVN = 0x9280_0000 "movn x%d, #%i" Unsigned { at: 5, bits: 16 };

    // Branches.
    B = 0x1400_0000 "b %i" Branch { at: 0, bits: 26 };
    B_NE = 0x5400_0001 "b.ne %i" Branch { at: 5, bits: 19 };
    B_GE = 0x5400_000A "b.ge %i" Branch { at: 5, bits: 19 };
    B_LT = 0x5400_000B "b.lt %i" Branch { at: 5, bits: 19 };
    CBZ = 0xB400_0000 "cbz x%d, %i" Branch { at: 5, bits: 19 };
    RET = 0xD65F_03C0 "ret";

    // Loads and stores.
    LDR_X = 0xF840_0000 "ldr x%d, [x%n, #%i]" Offset { size: 8 };
    STR_X = 0xF800_0000 "str x%d, [x%n, #%i]" Offset { size: 8 };
    STR_W = 0xB800_0000 "str w%d, [x%n, #%i]" Offset { size: 4 };
    PRFM = 0xF880_0002 "prfm pldl2keep, [x%n, #%i]" Offset { size: 8 };
    LDP = 0xAD40_0000 "ldp q%d, q%a, [x%n, #%i]" PairOffset;
    STP = 0xAD00_0000 "stp q%d, q%a, [x%n, #%i]" PairOffset;

    // Floats.
    FADD = 0x4E20_D400 "fadd v%d.%t, v%n.%t, v%m.%t";
    FSUB = 0x4EA0_D400 "fsub v%d.%t, v%n.%t, v%m.%t";
    FMUL = 0x6E20_DC00 "fmul v%d.%t, v%n.%t, v%m.%t";
    FDIV = 0x6E20_FC00 "fdiv v%d.%t, v%n.%t, v%m.%t";
    FMAX = 0x4E20_F400 "fmax v%d.%t, v%n.%t, v%m.%t";
    FMIN = 0x4EA0_F400 "fmin v%d.%t, v%n.%t, v%m.%t";
    FMLA = 0x4E20_CC00 "fmla v%d.%t, v%n.%t, v%m.%t";
    FMLS = 0x4EA0_CC00 "fmls v%d.%t, v%n.%t, v%m.%t";
    FCMEQ = 0x4E20_E400 "fcmeq v%d.%t, v%n.%t, v%m.%t";
    FCMGE = 0x6E20_E400 "fcmge v%d.%t, v%n.%t, v%m.%t";
    FCMGT = 0x6EA0_E400 "fcmgt v%d.%t, v%n.%t, v%m.%t";
    FNEG = 0x6EA0_F800 "fneg v%d.%t, v%n.%t";
    FSQRT = 0x6EA1_F800 "fsqrt v%d.%t, v%n.%t";
    FRINTN = 0x4E21_8800 "frintn v%d.%t, v%n.%t";
    FRINTM = 0x4E21_9800 "frintm v%d.%t, v%n.%t";
    FRINTP = 0x4EA1_8800 "frintp v%d.%t, v%n.%t";
    FRINTZ = 0x4EA1_9800 "frintz v%d.%t, v%n.%t";

    // Vectors of integers.
    ADD = 0x4EA0_8400 "add v%d.%t, v%n.%t, v%m.%t";
    SUB = 0x6EA0_8400 "sub v%d.%t, v%n.%t, v%m.%t";
    NEG = 0x6EA0_B800 "neg v%d.%t, v%n.%t";
    MUL = 0x4EA0_9C00 "mul v%d.4s, v%n.4s, v%m.4s";
    SMAX = 0x4EA0_6400 "smax v%d.4s, v%n.4s, v%m.4s";
    SMIN = 0x4EA0_6C00 "smin v%d.4s, v%n.4s, v%m.4s";
    UMAX = 0x6EA0_6400 "umax v%d.4s, v%n.4s, v%m.4s";
    UMIN = 0x6EA0_6C00 "umin v%d.4s, v%n.4s, v%m.4s";
    CMEQ = 0x6EA0_8C00 "cmeq v%d.%t, v%n.%t, v%m.%t";
    CMGE = 0x4EA0_3C00 "cmge v%d.%t, v%n.%t, v%m.%t";
    CMGT = 0x4EA0_3400 "cmgt v%d.%t, v%n.%t, v%m.%t";
    CMHS = 0x6EA0_3C00 "cmhs v%d.%t, v%n.%t, v%m.%t";
    CMHI = 0x6EA0_3400 "cmhi v%d.%t, v%n.%t, v%m.%t";
    SSHL = 0x4EA0_4400 "sshl v%d.%t, v%n.%t, v%m.%t";
    USHL = 0x6EA0_4400 "ushl v%d.%t, v%n.%t, v%m.%t";
    SHL = 0x4F00_5400 "shl v%d.%t, v%n.%t, #%i" Left;
    UQSHL = 0x6F00_7400 "uqshl v%d.%t, v%n.%t, #%i" Left;
    SSHR = 0x4F00_0400 "sshr v%d.%t, v%n.%t, #%i" Right;
    USHR = 0x6F00_0400 "ushr v%d.%t, v%n.%t, #%i" Right;

    // Bits.
    AND = 0x4E20_1C00 "and v%d.16b, v%n.16b, v%m.16b";
    ORR = 0x4EA0_1C00 "orr v%d.16b, v%n.16b, v%m.16b";
    EOR = 0x6E20_1C00 "eor v%d.16b, v%n.16b, v%m.16b";
    MVN = 0x6E20_5800 "mvn v%d.16b, v%n.16b";
    BSL = 0x6E60_1C00 "bsl v%d.16b, v%n.16b, v%m.16b";
    BIT = 0x6EA0_1C00 "bit v%d.16b, v%n.16b, v%m.16b";
    BIF = 0x6EE0_1C00 "bif v%d.16b, v%n.16b, v%m.16b";
    MOVI_ZERO = 0x6F00_E400 "movi v%d.2d, #0";

    // Moves of lanes.
    ZIP1 = 0x4E80_3800 "zip1 v%d.4s, v%n.4s, v%m.4s";
    ZIP2 = 0x4E80_7800 "zip2 v%d.4s, v%n.4s, v%m.4s";
    UZP1 = 0x4E80_1800 "uzp1 v%d.4s, v%n.4s, v%m.4s";
    REV64 = 0x4EA0_0800 "rev64 v%d.4s, v%n.4s";
    EXT_HALF = 0x6E00_4000 "ext v%d.16b, v%n.16b, v%m.16b, #8";
    TBL = 0x4E00_0000 "tbl v%d.16b, {v%n.16b}, v%m.16b";
    TBL_OF_TWO = 0x4E00_2000 "tbl v%d.16b, {v0.16b, v1.16b}, v%m.16b";
    DUP_W = 0x4E04_0C00 "dup v%d.4s, w%n";
    DUP_S = 0x4E04_0400 "dup v%d.4s, v%n.s[%i]" Unsigned { at: 19, bits: 2 };
    SMOV = 0x4E04_2C00 "smov x%d, v%n.s[%i]" Unsigned { at: 19, bits: 2 };
    UMOV = 0x4E08_3C00 "umov x%d, v%n.d[%i]" Unsigned { at: 20, bits: 1 };
    INS = 0x4E08_1C00 "ins v%d.d[%i], x%n" Unsigned { at: 20, bits: 1 };

    // Conversions, named for what they give.
    SCVTF = 0x4E21_D800 "scvtf v%d.%t, v%n.%t";
    FCVTZS = 0x4EA1_B800 "fcvtzs v%d.%t, v%n.%t";
    FCVTNS = 0x4E21_A800 "fcvtns v%d.%t, v%n.%t";
    FCVTL_S = 0x0E21_7800 "fcvtl v%d.4s, v%n.4h";
    FCVTL_D = 0x0E61_7800 "fcvtl v%d.2d, v%n.2s";
    FCVTN_H = 0x0E21_6800 "fcvtn v%d.4h, v%n.4s";
    FCVTN_S = 0x0E61_6800 "fcvtn v%d.2s, v%n.2d";
    XTN_B = 0x0E21_2800 "xtn v%d.8b, v%n.8h";
    XTN_H = 0x0E61_2800 "xtn v%d.4h, v%n.4s";
    SHRN_H = 0x0F10_8400 "shrn v%d.4h, v%n.4s, #16";
    SHLL_S = 0x2E61_3800 "shll v%d.4s, v%n.4h, #16";
    SXTL_H = 0x0F08_A400 "sxtl v%d.8h, v%n.8b";
    SXTL_S = 0x0F10_A400 "sxtl v%d.4s, v%n.4h";
    SXTL_D = 0x0F20_A400 "sxtl v%d.2d, v%n.2s";
    UXTL_H = 0x2F08_A400 "uxtl v%d.8h, v%n.8b";
    UXTL_S = 0x2F10_A400 "uxtl v%d.4s, v%n.4h";
    UXTL_D = 0x2F20_A400 "uxtl v%d.2d, v%n.2s";

    --

    /// For the second, third and fourth 16 bits.
    MOVK = [
        0xF2A0_0000 "movk x%d, #%i, lsl #16" Unsigned { at: 5, bits: 16 },
        0xF2C0_0000 "movk x%d, #%i, lsl #32" Unsigned { at: 5, bits: 16 },
        0xF2E0_0000 "movk x%d, #%i, lsl #48" Unsigned { at: 5, bits: 16 },
    ];
    /// For each 16 bits.
    TBZ = [
        0x3600_0000 "tbz w%d, #0, %i" Branch { at: 5, bits: 14 },
        0x3680_0000 "tbz w%d, #16, %i" Branch { at: 5, bits: 14 },
        0xB600_0000 "tbz x%d, #32, %i" Branch { at: 5, bits: 14 },
        0xB680_0000 "tbz x%d, #48, %i" Branch { at: 5, bits: 14 },
    ];

    // The rest are indexed by the logarithm of the bytes that they move.
    LDR = [
        0x3C40_0000 "ldr b%d, [x%n, #%i]" Offset { size: 1 },
        0x7C40_0000 "ldr h%d, [x%n, #%i]" Offset { size: 2 },
        0xBC40_0000 "ldr s%d, [x%n, #%i]" Offset { size: 4 },
        0xFC40_0000 "ldr d%d, [x%n, #%i]" Offset { size: 8 },
        0x3CC0_0000 "ldr q%d, [x%n, #%i]" Offset { size: 16 },
    ];
    STR = [
        0x3C00_0000 "str b%d, [x%n, #%i]" Offset { size: 1 },
        0x7C00_0000 "str h%d, [x%n, #%i]" Offset { size: 2 },
        0xBC00_0000 "str s%d, [x%n, #%i]" Offset { size: 4 },
        0xFC00_0000 "str d%d, [x%n, #%i]" Offset { size: 8 },
        0x3C80_0000 "str q%d, [x%n, #%i]" Offset { size: 16 },
    ];
    LD1 = [
        0x0D40_0000 "ld1 {v%d.b}[%i], [x%n]" Lane { size: 1 },
        0x0D40_4000 "ld1 {v%d.h}[%i], [x%n]" Lane { size: 2 },
        0x0D40_8000 "ld1 {v%d.s}[%i], [x%n]" Lane { size: 4 },
        0x0D40_8400 "ld1 {v%d.d}[%i], [x%n]" Lane { size: 8 },
    ];
    ST1 = [
        0x0D00_0000 "st1 {v%d.b}[%i], [x%n]" Lane { size: 1 },
        0x0D00_4000 "st1 {v%d.h}[%i], [x%n]" Lane { size: 2 },
        0x0D00_8000 "st1 {v%d.s}[%i], [x%n]" Lane { size: 4 },
        0x0D00_8400 "st1 {v%d.d}[%i], [x%n]" Lane { size: 8 },
    ];
    LD1R = [
        0x4D40_C000 "ld1r {v%d.16b}, [x%n]",
        0x4D40_C400 "ld1r {v%d.8h}, [x%n]",
        0x4D40_C800 "ld1r {v%d.4s}, [x%n]",
        0x4D40_CC00 "ld1r {v%d.2d}, [x%n]",
    ];
}
