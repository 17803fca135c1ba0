//! A tensor's raw data is most of a model. Decoding notes where it is, and passes over it.

use std::ops::Range;

use bytes::{Buf, BufMut};
use prost::DecodeError;
use prost::encoding::{self, DecodeContext, WireType};

/// The place of the field's bytes. Its methods are those that `prost` calls on a `oneof`.
#[derive(Debug)]
pub struct RawData {
    /// The distance from the first of them to the end of the file.
    from_end: usize,
    length: usize,
}

impl RawData {
    /// The bytes' positions in a file of `size` bytes.
    pub fn range(&self, size: usize) -> Range<usize> {
        let start = size - self.from_end;
        start..start + self.length
    }

    pub fn merge(
        field: &mut Option<Self>,
        tag: u32,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
        let length = prost::decode_length_delimiter(&mut *input)?;
        let from_end = input.remaining();
        if length > from_end {
            // With nothing left to read, the decoder reports a message that is cut off.
            input.advance(from_end);
            return encoding::skip_field(wire_type, tag, input, context);
        }
        input.advance(length);
        *field = Some(Self { from_end, length }).filter(|_| length > 0);
        Ok(())
    }

    pub fn encode(&self, _: &mut impl BufMut) {
        unreachable!("models are only read")
    }

    pub fn encoded_len(&self) -> usize {
        unreachable!("models are only read")
    }
}
