//! The lexer. Line breaks are white space, and `#` starts a comment.

use std::collections::BTreeMap;
use std::fmt;

use super::{ParseError, Parsed};
use crate::Tensor;

/// Refuses a file that is not a graph before it is quoted in an error. Constants span many lines.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Bounds the parser's recursion, far below what overflows a small stack.
const MAX_NESTING: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Token<'t> {
    Word(&'t str),
    /// What is between the quotes, still escaped.
    Quoted(&'t str),
    /// What follows a `%`. Such names are apart from all others, so no input can clash with one.
    Temporary(&'t str),
    /// Without its sign.
    Number(&'t str),
    Mark(char),
    End,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(text) | Self::Number(text) => write!(f, "`{text:.80}`"),
            Self::Quoted(text) => write!(f, "\"{text:.80}\""),
            Self::Temporary(text) => write!(f, "`%{text:.80}`"),
            Self::Mark(mark) => write!(f, "`{}`", mark.escape_debug()),
            Self::End => f.write_str("the end of the text"),
        }
    }
}

/// The name of a value.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Plain(String),
    Temporary(String),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(name) => write!(f, "{name:?}"),
            Self::Temporary(name) => write!(f, "%{name}"),
        }
    }
}

/// A place in the text, with the token that stands there.
#[derive(Clone)]
pub(super) struct Tokens<'t> {
    token: Token<'t>,
    rest: &'t str,
    line: usize,
    nesting: usize,
    /// The tensors that constants may name, if the text was saved beside them.
    pub weights: Option<&'t BTreeMap<String, Tensor>>,
}

impl<'t> Tokens<'t> {
    pub fn new(text: &'t str) -> Parsed<Self> {
        if let Some(index) = text.lines().position(|line| line.len() > MAX_LINE_BYTES) {
            let problem = format!("the line is longer than the limit of {MAX_LINE_BYTES} bytes");
            return Err(ParseError { line: index + 1, problem });
        }
        let mut tokens = Self { token: Token::End, rest: text, line: 1, nesting: 0, weights: None };
        tokens.advance()?;
        Ok(tokens)
    }

    pub fn peek(&self) -> Token<'t> {
        self.token
    }

    /// The token after the one that [`peek`](Self::peek) gives.
    pub fn peek_second(&self) -> Parsed<Token<'t>> {
        let mut ahead = self.clone();
        ahead.advance()?;
        Ok(ahead.token)
    }

    pub fn line(&self) -> usize {
        self.line
    }

    /// The number of brackets that are open before the current token.
    pub fn nesting(&self) -> usize {
        self.nesting
    }

    pub fn advance(&mut self) -> Parsed<()> {
        match self.token {
            Token::Mark('(' | '[' | '{') if self.nesting == MAX_NESTING => {
                return Err(self.error(format!("brackets nest past the limit of {MAX_NESTING}")));
            }
            Token::Mark('(' | '[' | '{') => self.nesting += 1,
            Token::Mark(')' | ']' | '}') => self.nesting = self.nesting.saturating_sub(1),
            _ => {}
        }
        let line_before = self.line;
        self.skip_blanks();
        let rest = self.rest;
        let word_end = |text: &str| text.find(|c| !is_word_part(c)).unwrap_or(text.len());
        let (token, length) = match rest.chars().next() {
            None => {
                self.line = line_before;
                (Token::End, 0)
            }
            Some('"') => {
                let end = closing_quote(rest).ok_or_else(|| self.error("a quote is not closed"))?;
                (Token::Quoted(&rest[1..end]), end + 1)
            }
            Some('%') if rest[1..].starts_with(is_word_part) => {
                let end = 1 + word_end(&rest[1..]);
                (Token::Temporary(&rest[1..end]), end)
            }
            Some('0'..='9' | '.') => {
                let end = number_end(rest);
                (Token::Number(&rest[..end]), end)
            }
            Some(first) if is_word_part(first) => {
                let end = word_end(rest);
                (Token::Word(&rest[..end]), end)
            }
            Some(mark) => (Token::Mark(mark), mark.len_utf8()),
        };
        (self.token, self.rest) = (token, &rest[length..]);
        Ok(())
    }

    /// Passes `token` if it is next, and says whether it was.
    pub fn accept(&mut self, token: Token<'_>) -> Parsed<bool> {
        let found = self.token == token;
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    pub fn expect(&mut self, mark: char) -> Parsed<()> {
        if self.accept(Token::Mark(mark))? {
            Ok(())
        } else {
            Err(self.expected(&format!("`{mark}`")))
        }
    }

    /// Reads items with commas between them, up to and including `close`.
    pub fn list<T>(
        &mut self,
        close: char,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(Token::Mark(close))? {
            items.push(item(self)?);
            if self.token != Token::Mark(close) && !self.accept(Token::Mark(','))? {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Reads a word that `meaning` knows.
    pub fn word<T>(&mut self, what: &str, meaning: impl Fn(&'t str) -> Option<T>) -> Parsed<T> {
        let known = if let Token::Word(word) = self.token { meaning(word) } else { None };
        let known = known.ok_or_else(|| self.expected(what))?;
        self.advance()?;
        Ok(known)
    }

    /// Reads a word or a quoted string.
    pub fn string(&mut self) -> Parsed<String> {
        let Token::Quoted(escaped) = self.token else {
            return self.word("a name", |word| Some(word.into()));
        };
        let string = unescape(escaped)
            .ok_or_else(|| self.error(format!("{} has an unknown escape", self.token)))?;
        self.advance()?;
        Ok(string)
    }

    pub fn name(&mut self) -> Parsed<Name> {
        let Token::Temporary(name) = self.token else { return self.string().map(Name::Plain) };
        self.advance()?;
        Ok(Name::Temporary(name.into()))
    }

    pub fn integer<T: TryFrom<i128>>(&mut self) -> Parsed<T> {
        let sign = if self.accept(Token::Mark('-'))? { "-" } else { "" };
        let digits = match self.token {
            Token::Number(digits) if digits.bytes().all(|byte| byte.is_ascii_digit()) => digits,
            _ => return Err(self.expected("a whole number")),
        };
        let value = format!("{sign}{digits}").parse::<i128>().ok().and_then(|n| n.try_into().ok());
        let value =
            value.ok_or_else(|| self.error(format!("{sign}{digits:.80} is out of range")))?;
        self.advance()?;
        Ok(value)
    }

    pub fn error(&self, problem: impl Into<String>) -> ParseError {
        ParseError { line: self.line, problem: problem.into() }
    }

    pub fn expected(&self, what: &str) -> ParseError {
        self.error(format!("expected {what}, found {}", self.token))
    }

    fn skip_blanks(&mut self) {
        loop {
            let after = self.rest.trim_start();
            let blanks = &self.rest[..self.rest.len() - after.len()];
            self.line += blanks.bytes().filter(|&byte| byte == b'\n').count();
            self.rest = after;
            if !after.starts_with('#') {
                return;
            }
            self.rest = &after[after.find(['\n', '\r']).unwrap_or(after.len())..];
        }
    }
}

fn is_word_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn number_end(text: &str) -> usize {
    let mut previous = ' ';
    let ends = |c: char| {
        let after_exponent = matches!(std::mem::replace(&mut previous, c), 'e' | 'E');
        !(is_word_part(c) || c == '.' || after_exponent && matches!(c, '+' | '-'))
    };
    text.find(ends).unwrap_or(text.len())
}

fn closing_quote(text: &str) -> Option<usize> {
    let mut escaped = false;
    for (position, byte) in text.bytes().enumerate().skip(1) {
        match byte {
            b'\n' => break,
            b'"' if !escaped => return Some(position),
            _ => escaped = !escaped && byte == b'\\',
        }
    }
    None
}

/// Undoes the escapes of Rust's `{:?}`.
fn unescape(mut escaped: &str) -> Option<String> {
    let mut string = String::new();
    while let Some((plain, rest)) = escaped.split_once('\\') {
        string.push_str(plain);
        let (letter, rest) = rest.split_at_checked(1)?;
        escaped = rest;
        string.push(match letter {
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "0" => '\0',
            "\\" => '\\',
            "\"" => '"',
            "u" => {
                let (code, rest) = rest.strip_prefix('{')?.split_once('}')?;
                escaped = rest;
                char::from_u32(u32::from_str_radix(code, 16).ok()?)?
            }
            _ => return None,
        });
    }
    Some(string + escaped)
}
