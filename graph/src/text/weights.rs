//! Text whose weights are apart from it. A constant then has a tensor's name for its elements.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use super::parse::{self, WEIGHTS_VERSION};
use super::print::Elements;
use super::tokens::Tokens;
use super::{Parsed, VERSION};
use crate::{Dag, Tensor};

/// A graph's text without its heading.
pub(crate) struct Statements(String);

impl Statements {
    /// The whole text, for weights that have this `hash`.
    pub fn naming(&self, hash: &str) -> String {
        format!("pleach {VERSION}\nweights {WEIGHTS_VERSION} {hash:?}\n{}", self.0)
    }
}

impl Dag {
    /// Its statements, and the tensors that they name: the constants that are large or have names.
    pub(crate) fn with_weights_apart(&self) -> (Statements, BTreeMap<String, Tensor>) {
        let tensors = RefCell::default();
        let text = fmt::from_fn(|f| self.write_statements(f, Elements::Apart(&tensors)));
        (Statements(text.to_string()), tensors.into_inner())
    }
}

/// The hash of the weights that `text` was saved beside, if it was.
pub(crate) fn weights_named_by(text: &str) -> Parsed<Option<String>> {
    parse::heading(&mut Tokens::new(text)?)
}

pub(crate) fn parse_saved(text: &str, weights: &BTreeMap<String, Tensor>) -> Parsed<Dag> {
    let mut tokens = Tokens::new(text)?;
    tokens.weights = Some(weights);
    parse::document(&mut tokens)
}
