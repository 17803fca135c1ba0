//! The text form of graphs, dimensions and gates. `docs/graphs.md` has the grammar.
//!
//! ```text
//! pleach 1
//! input x: f32[batch, 2]
//! %0 = f32[2] {0.5, -1.0}
//! %1 = add(x, %0)
//! %2 = max(%1, 0.0)
//! output y = %2
//! ```
//!
//! Printing depends on nothing but the nodes, in their order, and parsing the print gives an equal
//! graph. The parser reads each token once, and drives the builder, so text is held to the same
//! rules as Rust. It recurses only on brackets, whose depth the lexer limits.

mod attributes;
mod gradients;
mod literal;
mod ops;
mod parse;
mod print;
mod terms;
mod tokens;
mod undefined;
mod weights;

use std::str::FromStr;

use self::tokens::{Token, Tokens};
pub(crate) use self::weights::{parse_saved, weights_named_by};
use crate::{Dag, Dim, Gate, Graph};

/// The version that is printed, and the newest that is read.
const VERSION: i64 = 1;

/// Text could not be read.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: usize,
    problem: String,
}

crate::debug_as_display!(ParseError);

impl ParseError {
    /// The line of the fault, counted from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// The cause, without the line.
    pub fn problem(&self) -> &str {
        &self.problem
    }
}

type Parsed<T> = Result<T, ParseError>;

fn whole<T>(text: &str, read: impl FnOnce(&mut Tokens<'_>) -> Parsed<T>) -> Parsed<T> {
    let text = crate::without_mark(text);
    let mut tokens = Tokens::new(&text)?;
    let value = read(&mut tokens)?;
    if tokens.peek() == Token::End { Ok(value) } else { Err(tokens.expected("nothing more")) }
}

impl FromStr for Dag {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        whole(text, parse::document)
    }
}

impl FromStr for Graph {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        text.parse::<Dag>().map(Self::from)
    }
}

impl FromStr for Dim {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        whole(text, terms::dim)
    }
}

impl FromStr for Gate {
    type Err = ParseError;

    fn from_str(text: &str) -> Parsed<Self> {
        whole(text, terms::gate)
    }
}
