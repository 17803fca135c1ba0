//! Reads the parts of the grammar that refer to no value: dimensions, types and gates.

use super::Parsed;
use super::tokens::{Token, Tokens};
use crate::dim::MAX_DIM_SYMBOLS;
use crate::{Condition, DType, DeviceKind, Dim, Gate, Shape, Type};

pub(super) fn dim(tokens: &mut Tokens<'_>) -> Parsed<Dim> {
    let negated = tokens.accept(Token::Mark('-'))?;
    let first = product(tokens)?;
    let mut sum = if negated { -first } else { first };
    while let Token::Mark(sign @ ('+' | '-')) = tokens.peek() {
        tokens.advance()?;
        let term = product(tokens)?;
        let result = if sign == '+' { &sum + &term } else { &sum - &term };
        sum = within_limits(tokens, result, [&sum, &term])?;
    }
    Ok(sum)
}

fn product(tokens: &mut Tokens<'_>) -> Parsed<Dim> {
    let mut product = Dim::ONE;
    loop {
        let factor = factor(tokens)?;
        product = within_limits(tokens, &product * &factor, [&product, &factor])?;
        if !tokens.accept(Token::Mark('*'))? {
            return Ok(product);
        }
    }
}

/// `dim` is the sum or product of `operands`. The greatest number may be written, but not reached by saturating.
fn within_limits(tokens: &Tokens<'_>, dim: Dim, operands: [&Dim; 2]) -> Parsed<Dim> {
    let greatest = dim.greatest_coefficient();
    if greatest >= i64::MAX as u64
        && operands.iter().all(|own| own.greatest_coefficient() < greatest)
    {
        return Err(tokens.error("a dimension is too large: over the limit of 64 bits"));
    }
    if dim.symbols() > MAX_DIM_SYMBOLS {
        let problem = format!("a dimension expands past the limit of {MAX_DIM_SYMBOLS} symbols");
        return Err(tokens.error(problem));
    }
    Ok(dim)
}

fn factor(tokens: &mut Tokens<'_>) -> Parsed<Dim> {
    match tokens.peek() {
        Token::Number(_) => tokens.integer::<i64>().map(Dim::from),
        Token::Mark('(') => {
            tokens.advance()?;
            let inner = dim(tokens)?;
            tokens.expect(')')?;
            Ok(inner)
        }
        Token::Word(function) if tokens.peek_second()? == Token::Mark('(') => {
            let apply: fn(&Dim, Dim) -> Dim = match function {
                "div" => Dim::floor_div,
                "min" => Dim::at_most,
                "max" => Dim::at_least,
                _ => return Err(tokens.expected("`div`, `min` or `max`")),
            };
            tokens.advance()?;
            tokens.expect('(')?;
            let left = dim(tokens)?;
            let right = after_comma(tokens, dim)?;
            tokens.expect(')')?;
            Ok(apply(&left, right))
        }
        Token::Word(_) | Token::Quoted(_) => Ok(Dim::named(&tokens.string()?)),
        _ => Err(tokens.expected("a dimension")),
    }
}

pub(super) fn shape(tokens: &mut Tokens<'_>) -> Parsed<Shape> {
    tokens.expect('[')?;
    tokens.list(']', dim).map(Shape::from)
}

/// A scalar's type may leave out its empty shape.
pub(super) fn ty(tokens: &mut Tokens<'_>) -> Parsed<Type> {
    let dtype = dtype(tokens)?;
    let shape = if tokens.peek() == Token::Mark('[') { shape(tokens)? } else { Shape::default() };
    Ok(Type { dtype, shape })
}

fn dtype(tokens: &mut Tokens<'_>) -> Parsed<DType> {
    tokens.word("a dtype such as `f32`", DType::from_name)
}

pub(super) fn gate(tokens: &mut Tokens<'_>) -> Parsed<Gate> {
    let mut gate = Gate::default();
    if tokens.accept(Token::Word("always"))? {
        return Ok(gate);
    }
    loop {
        gate = gate.and(condition(tokens)?);
        if !tokens.accept(Token::Word("and"))? {
            return Ok(gate);
        }
    }
}

fn condition(tokens: &mut Tokens<'_>) -> Parsed<Condition> {
    let start = tokens.clone();
    let name = tokens.word("a condition", Some)?;
    tokens.expect('(')?;
    let condition = match name {
        "device" => Condition::Device(tokens.word("`cpu` or `wgpu`", DeviceKind::from_name)?),
        "dtype" if matches!(tokens.peek(), Token::Word(_)) => {
            Condition::DType { input: None, dtype: dtype(tokens)? }
        }
        "dtype" => {
            Condition::DType { input: Some(tokens.integer()?), dtype: after_comma(tokens, dtype)? }
        }
        "rank" => Condition::Rank {
            input: tokens.integer()?,
            rank: after_comma(tokens, Tokens::integer)?,
        },
        "multiple_of" => Condition::MultipleOf {
            input: tokens.integer()?,
            axis: after_comma(tokens, Tokens::integer)?,
            factor: after_comma(tokens, Tokens::integer)?,
        },
        "between" => Condition::Between {
            input: tokens.integer()?,
            axis: after_comma(tokens, Tokens::integer)?,
            least: after_comma(tokens, Tokens::integer)?,
            greatest: after_comma(tokens, Tokens::integer)?,
        },
        "constant" => Condition::Constant { input: tokens.integer()? },
        "max_bytes" => Condition::MaxBytes(tokens.integer()?),
        _ => {
            return Err(
                start.expected("device, dtype, rank, multiple_of, between, constant or max_bytes")
            );
        }
    };
    tokens.expect(')')?;
    Ok(condition)
}

fn after_comma<'t, T>(
    tokens: &mut Tokens<'t>,
    read: impl FnOnce(&mut Tokens<'t>) -> Parsed<T>,
) -> Parsed<T> {
    tokens.expect(',')?;
    read(tokens)
}
