//! The elements of constants, to and from text, with every bit kept.
//!
//! A float is written in the fewest digits that read back the same, or as `inf` or `nan`. Any NaN
//! but the usual one is written as its bits, in hexadecimal.

use std::fmt;

use super::tokens::{Token, Tokens};
use super::{ParseError, Parsed, terms};
use crate::{DType, Element, Scalar, Sizes, Tensor, bf16, f16, with_element};

/// A number whose dtype is not known yet.
pub(super) struct Literal<'t> {
    negative: bool,
    text: &'t str,
    line: usize,
}

/// Whether `word` stands for a number, and so must be quoted to be a name.
pub(super) fn is_literal_word(word: &str) -> bool {
    matches!(word, "inf" | "nan" | "true" | "false")
}

impl<'t> Literal<'t> {
    pub fn starts_with(token: Token<'_>) -> bool {
        match token {
            Token::Word(word) => is_literal_word(word),
            _ => matches!(token, Token::Number(_) | Token::Mark('-')),
        }
    }

    pub fn read(tokens: &mut Tokens<'t>) -> Parsed<Self> {
        let negative = tokens.accept(Token::Mark('-'))?;
        let text = match tokens.peek() {
            Token::Number("...") => {
                return Err(tokens.error("the elements of this constant were left out in print"));
            }
            Token::Number(text) => text,
            Token::Word(word) if is_literal_word(word) => word,
            _ => return Err(tokens.expected("a number")),
        };
        let line = tokens.line();
        tokens.advance()?;
        Ok(Self { negative, text, line })
    }

    pub fn to_tensor(&self, dtype: DType) -> Parsed<Tensor> {
        with_element!(dtype, T => self.to_element::<T>().map(Tensor::scalar))
    }

    pub fn to_element<T: Element>(&self) -> Parsed<T> {
        let element = match self.text.strip_prefix("0x") {
            Some(digits) if T::DTYPE.is_float() && !self.negative => {
                u64::from_str_radix(digits, 16).ok().and_then(from_bits)
            }
            None if self.text == "nan" && !self.negative => usual_nan(T::DTYPE).and_then(from_bits),
            _ => self.to_scalar(T::DTYPE).map(T::from_scalar),
        };
        element.ok_or_else(|| {
            let sign = if self.negative { "-" } else { "" };
            let problem = format!("{sign}{:.80} is not a value of {}", self.text, T::DTYPE);
            ParseError { line: self.line, problem }
        })
    }

    fn to_scalar(&self, dtype: DType) -> Option<Scalar> {
        let Some((least, greatest)) = dtype.integer_range() else {
            // Rounding to f64 on the way to f32 would round twice.
            let magnitude: f64 = match dtype {
                DType::F32 => self.text.parse::<f32>().ok()?.into(),
                _ => self.text.parse().ok()?,
            };
            return Some(Scalar::Float(if self.negative { -magnitude } else { magnitude }));
        };
        let magnitude: i128 = match self.text {
            "false" if dtype == DType::Bool => 0,
            "true" if dtype == DType::Bool => 1,
            digits => digits.parse().ok()?,
        };
        let value = if self.negative { -magnitude } else { magnitude };
        if dtype == DType::U64 {
            return u64::try_from(value).ok().map(Scalar::from);
        }
        let value = i64::try_from(value).ok()?;
        (least..=greatest).contains(&value).then_some(Scalar::Int(value))
    }
}

/// Reads a type, and its elements in braces.
pub(super) fn constant(tokens: &mut Tokens<'_>) -> Parsed<Tensor> {
    let start = tokens.clone();
    let ty = terms::ty(tokens)?;
    let shape = ty.shape.evaluate(&Sizes::default()).ok_or_else(|| {
        start.error(format!("the sizes of a constant must be whole numbers, not {}", ty.shape))
    })?;
    tokens.expect('{')?;
    if let Token::Quoted(_) = tokens.peek() {
        let name = tokens.string()?;
        tokens.expect('}')?;
        return match tokens.weights.and_then(|weights| weights.get(&name)) {
            Some(tensor) if tensor.ty() == ty => Ok(tensor.clone()),
            Some(other) => {
                Err(start.error(format!("the weight {name:?} is {}, not {ty}", other.ty())))
            }
            None => Err(start.error(format!("there is no weight {name:?}"))),
        };
    }
    with_element!(ty.dtype, T => {
        let elements = tokens.list('}', |tokens| Literal::read(tokens)?.to_element::<T>())?;
        Tensor::new(&shape, elements).map_err(|error| start.error(error.to_string()))
    })
}

pub(super) fn write_element(
    f: &mut fmt::Formatter<'_>,
    tensor: &Tensor,
    position: usize,
) -> fmt::Result {
    let dtype = tensor.dtype();
    match tensor.get(position) {
        Scalar::Int(value) if dtype == DType::Bool => write!(f, "{}", value != 0),
        value @ Scalar::Int(_) => f.write_str(&value.display(dtype)),
        Scalar::Float(value) if value.is_nan() => {
            match to_bits(&tensor.bytes()[position * dtype.size()..][..dtype.size()]) {
                bits if Some(bits) == usual_nan(dtype) => f.write_str("nan"),
                bits => write!(f, "{bits:#x}"),
            }
        }
        Scalar::Float(value) if dtype == DType::F64 => write!(f, "{value:?}"),
        Scalar::Float(value) => write!(f, "{:?}", value as f32),
    }
}

fn usual_nan(dtype: DType) -> Option<u64> {
    match dtype {
        DType::F16 => Some(f16::NAN.to_bits().into()),
        DType::BF16 => Some(bf16::NAN.to_bits().into()),
        DType::F32 => Some(0x7fc0_0000),
        DType::F64 => Some(0x7ff8_0000_0000_0000),
        _ => None,
    }
}

fn from_bits<T: Element>(bits: u64) -> Option<T> {
    let read = |bytes: &[u8]| bytemuck::checked::try_pod_read_unaligned(bytes).ok();
    match size_of::<T>() {
        2 => read(&u16::try_from(bits).ok()?.to_ne_bytes()),
        4 => read(&u32::try_from(bits).ok()?.to_ne_bytes()),
        _ => read(&bits.to_ne_bytes()),
    }
}

fn to_bits(float: &[u8]) -> u64 {
    match float.len() {
        2 => bytemuck::pod_read_unaligned::<u16>(float).into(),
        4 => bytemuck::pod_read_unaligned::<u32>(float).into(),
        _ => bytemuck::pod_read_unaligned(float),
    }
}
