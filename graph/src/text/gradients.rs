//! Finds the gradients of one loss in the rest of a text, so that one sweep can serve them all.

use super::Parsed;
use super::tokens::{Name, Token, Tokens};

/// The two names of each `gradient(LOSS, TARGET)` from `tokens` to the end of the graph.
pub(super) fn ahead(tokens: &Tokens<'_>) -> Vec<[Name; 2]> {
    let (mut tokens, mut found) = (tokens.clone(), Vec::new());
    // A fault only ends the search early. The parser reports it when it gets there.
    while tokens.peek() != Token::End {
        if tokens.peek() == Token::Word("gradient") {
            found.extend(operands(tokens.clone()));
        }
        if tokens.advance().is_err() {
            break;
        }
    }
    found
}

fn operands(mut tokens: Tokens<'_>) -> Parsed<[Name; 2]> {
    tokens.advance()?;
    tokens.expect('(')?;
    let loss = tokens.name()?;
    tokens.expect(',')?;
    let target = tokens.name()?;
    tokens.expect(')')?;
    Ok([loss, target])
}
