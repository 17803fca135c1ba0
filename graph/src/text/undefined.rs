//! Says why a name has no value: it is never defined, defined too late, or part of a cycle.

use std::collections::HashMap;

use super::Parsed;
use super::tokens::{Name, Token, Tokens};

struct Definition {
    line: usize,
    uses: Vec<Name>,
}

/// The cause of `name` being unknown within the statement that starts at `statement`.
pub(super) fn explain(name: &Name, statement: &Tokens<'_>) -> String {
    let mut definitions = HashMap::new();
    // A later fault only ends the search early: this one comes first, and is the one to report.
    let _ = collect(statement.clone(), &mut definitions);
    let Some(line) = definitions.get(name).map(|definition| definition.line) else {
        return format!("{name} is undefined");
    };
    let mut pending = vec![name.clone()];
    while let Some(next) = pending.pop() {
        let Some(Definition { uses, .. }) = definitions.remove(&next) else { continue };
        if uses.contains(name) {
            return format!("there is a cycle: {name}, defined on line {line}, depends on itself");
        }
        pending.extend(uses);
    }
    format!("{name} is used before it is defined, on line {line}")
}

/// Finds the definitions from here to the end of the graph, without making sense of them.
fn collect(mut tokens: Tokens<'_>, definitions: &mut HashMap<Name, Definition>) -> Parsed<()> {
    let (level, mut current) = (tokens.nesting(), None);
    while tokens.peek() != Token::End && tokens.nesting() >= level {
        let (line, outermost) = (tokens.line(), tokens.nesting() == level);
        match (tokens.peek(), tokens.peek_second()?) {
            (Token::Mark('{'), _) => {
                let outside = tokens.nesting();
                tokens.advance()?;
                while tokens.nesting() > outside && tokens.peek() != Token::End {
                    tokens.advance()?;
                }
            }
            (Token::Word("output" | "update"), Token::Word(_) | Token::Quoted(_)) if outermost => {
                tokens.advance()?;
                tokens.advance()?;
                current = None;
            }
            (Token::Mark(_) | Token::Number(_), _) | (_, Token::Mark('(')) => tokens.advance()?,
            (_, Token::Mark('=' | ':')) if outermost => {
                let name = tokens.name()?;
                definitions.entry(name.clone()).or_insert(Definition { line, uses: Vec::new() });
                current = (tokens.peek() == Token::Mark('=')).then_some(name);
            }
            (_, Token::Mark('=')) => tokens.advance()?,
            _ => {
                let used = tokens.name()?;
                if let Some(definition) =
                    current.as_ref().and_then(|name| definitions.get_mut(name))
                {
                    definition.uses.push(used);
                }
            }
        }
    }
    Ok(())
}
