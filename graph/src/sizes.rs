//! The values of named dimensions.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

/// A value for each of some names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes(SmallVec<[(Arc<str>, i64); 4]>);

impl Sizes {
    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<i64> {
        self.0.iter().find(|(other, _)| **other == *name).map(|&(_, value)| value)
    }

    /// Gives `name` a value, in place of any that it had.
    pub fn set(&mut self, name: impl Into<Arc<str>>, value: i64) {
        let name = name.into();
        match self.0.binary_search_by(|(other, _)| other.cmp(&name)) {
            Ok(position) => self.0[position].1 = value,
            Err(position) => self.0.insert(position, (name, value)),
        }
    }

    /// The names and their values, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, i64)> {
        self.0.iter().map(|(name, value)| (name, *value))
    }
}

/// As in `batch = 2, length = 7`.
impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<_> = self.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        f.write_str(&if values.is_empty() { "no named sizes".into() } else { values.join(", ") })
    }
}

impl<N: Into<Arc<str>>> FromIterator<(N, i64)> for Sizes {
    fn from_iter<I: IntoIterator<Item = (N, i64)>>(pairs: I) -> Self {
        let mut sizes = Self::default();
        pairs.into_iter().for_each(|(name, value)| sizes.set(name, value));
        sizes
    }
}
