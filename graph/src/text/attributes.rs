//! The `key=value` pairs that follow a call's operands.

use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::literal::Literal;
use super::tokens::{Token, Tokens};
use super::{Parsed, terms};
use crate::{Dim, Shape, Type};

/// A word or a whole number is read as the dimension that it spells.
enum Attribute {
    Dim(Dim),
    List(Shape),
    Type(Type),
    Float(f64),
}

/// The attributes of one call. Its op takes those that it needs, and any left over is an error.
#[derive(Default)]
pub(super) struct Attributes<'t>(IndexMap<&'t str, Attribute>);

type Taken<T> = Result<T, String>;

impl<'t> Attributes<'t> {
    pub fn read_one(&mut self, tokens: &mut Tokens<'t>) -> Parsed<()> {
        let key = tokens.word("an attribute", Some)?;
        tokens.expect('=')?;
        let value = match key {
            "type" => Attribute::Type(terms::ty(tokens)?),
            "epsilon" => Attribute::Float(Literal::read(tokens)?.to_element()?),
            _ if tokens.peek() == Token::Mark('[') => Attribute::List(terms::shape(tokens)?),
            _ => Attribute::Dim(terms::dim(tokens)?),
        };
        match self.0.insert(key, value) {
            Some(_) => Err(tokens.error(format!("`{key}` is given twice"))),
            None => Ok(()),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn finish(self) -> Taken<()> {
        self.0.first().map_or(Ok(()), |(key, _)| Err(format!("it has no attribute `{key}`")))
    }

    pub fn dim(&mut self, key: &str) -> Taken<Dim> {
        self.single(key, "a dimension", Some)
    }

    pub fn integer<T: TryFrom<i64>>(&mut self, key: &str) -> Taken<T> {
        self.single(key, "a whole number in range", |dim| dim.known()?.try_into().ok())
    }

    /// A whole number that is 1 unless it is given.
    pub fn integer_or_one<T: TryFrom<i64> + From<u8>>(&mut self, key: &str) -> Taken<T> {
        if self.has(key) { self.integer(key) } else { Ok(1.into()) }
    }

    pub fn word<T>(&mut self, key: &str, what: &str, read: fn(&str) -> Option<T>) -> Taken<T> {
        self.single(key, what, |dim| read(dim.as_name()?))
    }

    pub fn name(&mut self, key: &str) -> Taken<String> {
        self.word(key, "a name", |name| Some(name.into()))
    }

    pub fn names(&mut self, key: &str) -> Taken<Vec<Arc<str>>> {
        let name = |dim: &Dim| dim.as_shared_name().cloned().ok_or(format!("{dim} is no name"));
        self.shape(key)?.iter().map(name).collect()
    }

    /// The attribute `axis`, counted from the start of `rank` axes.
    pub fn axis(&mut self, rank: usize) -> Taken<usize> {
        from_start(self.integer("axis")?, rank)
    }

    pub fn axes(&mut self, key: &str, rank: usize) -> Taken<SmallVec<[usize; 4]>> {
        let axis = |dim: &Dim| from_start(dim.known().ok_or(format!("{dim} is no axis"))?, rank);
        self.shape(key)?.iter().map(axis).collect()
    }

    pub fn shape(&mut self, key: &str) -> Taken<Shape> {
        match self.0.swap_remove(key) {
            Some(Attribute::List(shape)) => Ok(shape),
            _ => Err(needs(key, "a list in square brackets")),
        }
    }

    pub fn ty(&mut self) -> Taken<Type> {
        match self.0.swap_remove("type") {
            Some(Attribute::Type(ty)) => Ok(ty),
            _ => Err(needs("type", "the type of its result")),
        }
    }

    pub fn epsilon(&mut self) -> Taken<f64> {
        match self.0.swap_remove("epsilon") {
            Some(Attribute::Float(epsilon)) => Ok(epsilon),
            _ => Err(needs("epsilon", "a number")),
        }
    }

    fn single<T>(&mut self, key: &str, what: &str, read: impl Fn(Dim) -> Option<T>) -> Taken<T> {
        match self.0.swap_remove(key) {
            Some(Attribute::Dim(dim)) => read(dim).ok_or_else(|| needs(key, what)),
            _ => Err(needs(key, what)),
        }
    }
}

fn needs(key: &str, what: &str) -> String {
    format!("it needs `{key}=` with {what}")
}

fn from_start(axis: i64, rank: usize) -> Taken<usize> {
    let counted = if axis < 0 { axis + rank as i64 } else { axis };
    let counted = usize::try_from(counted).ok().filter(|&counted| counted < rank);
    counted.ok_or_else(|| format!("an operand with {rank} axes has no axis {axis}"))
}
