//! One instruction, as 32 bits and as text.

use crate::vector_ir::Class;

/// An instruction without its operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Form {
    bits: u32,
    /// With placeholders: see [`forms`](super::forms).
    pub(super) text: &'static str,
    pub(super) field: Field,
    is_wide: bool,
}

/// How an instruction holds its number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    Absent,
    Unsigned {
        at: u8,
        bits: u8,
    },
    /// How many instructions on it goes.
    Branch {
        at: u8,
        bits: u8,
    },
    /// The bytes from a base to an access of `size` bytes: a few either way, or many sizes onward.
    Offset {
        size: u8,
    },
    /// The same for two vectors.
    PairOffset,
    /// A lane of `size` bytes.
    Lane {
        size: u8,
    },
    /// How far lanes are shifted.
    Left,
    Right,
}

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub(super) form: Form,
    /// In the order of the text.
    pub(super) registers: [u8; 4],
    pub(super) number: i64,
}

fn unsigned(number: i64, bits: u8) -> Option<u32> {
    (0..1 << bits).contains(&number).then_some(number as u32)
}

fn signed(number: i64, bits: u8) -> Option<u32> {
    let half = 1 << (bits - 1);
    (-half..half).contains(&number).then_some((number & (2 * half - 1)) as u32)
}

/// Where the register for a placeholder goes.
fn register_field(placeholder: u8) -> Option<u32> {
    match placeholder {
        b'd' => Some(0),
        b'n' => Some(5),
        b'a' => Some(10),
        b'm' => Some(16),
        _ => None,
    }
}

impl Form {
    pub(super) const fn new(bits: u32, text: &'static str) -> Self {
        Self { bits, text, field: Field::Absent, is_wide: false }
    }

    pub(super) const fn with(self, field: Field) -> Self {
        Self { field, ..self }
    }

    /// The same on lanes of `class`.
    pub(super) fn on(self, class: Class) -> Self {
        Self { is_wide: class == Class::Wide, ..self }
    }

    pub(super) fn holds(&self, number: i64) -> bool {
        self.number_bits(number).is_some()
    }

    fn number_bits(&self, number: i64) -> Option<u32> {
        let lane_bits = if self.is_wide { 64 } else { 32 };
        let in_units = |size: u8| (number % i64::from(size) == 0).then(|| number / i64::from(size));
        Some(match self.field {
            Field::Absent => unsigned(number, 0)?,
            Field::Unsigned { at, bits } => unsigned(number, bits)? << at,
            Field::Branch { at, bits } => signed(number, bits)? << at,
            Field::Offset { size } => match in_units(size).and_then(|units| unsigned(units, 12)) {
                Some(units) => 1 << 24 | units << 10,
                None => signed(number, 9)? << 12,
            },
            Field::PairOffset => signed(in_units(16)?, 7)? << 15,
            Field::Lane { size } => {
                let byte = unsigned(number.checked_mul(size.into())?, 4)?;
                (byte >> 3) << 30 | (byte & 7) << 10
            }
            Field::Left if (0..lane_bits).contains(&number) => ((lane_bits + number) as u32) << 16,
            Field::Right if (1..=lane_bits).contains(&number) => {
                ((2 * lane_bits - number) as u32) << 16
            }
            Field::Left | Field::Right => return None,
        })
    }

    /// Each placeholder of its text, and what follows that.
    fn placeholders(&self) -> impl Iterator<Item = (u8, &'static str)> {
        self.text.split('%').skip(1).map(|part| (part.as_bytes()[0], &part[1..]))
    }
}

impl Instruction {
    /// Its bits, unless its number is too large for them.
    pub(super) fn encode(&self) -> Option<u32> {
        let Self { form, registers, number } = *self;
        let fields = form.placeholders().filter_map(|(placeholder, _)| register_field(placeholder));
        let registers: u32 = fields.zip(registers).map(|(at, name)| u32::from(name) << at).sum();
        Some(form.bits | u32::from(form.is_wide) << 22 | registers | form.number_bits(number)?)
    }

    /// Its text, with `number` for its number.
    pub(super) fn spell(&self, number: &str) -> String {
        let (form, mut registers) = (self.form, self.registers.iter());
        let mut text = form.text.split('%').next().unwrap_or_default().to_owned();
        for (placeholder, rest) in form.placeholders() {
            match placeholder {
                b'i' => text += number,
                b't' => text += if form.is_wide { "2d" } else { "4s" },
                _ => text.extend(registers.next().map(u8::to_string)),
            }
            text += rest;
        }
        text
    }
}
