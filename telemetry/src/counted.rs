use std::fmt;

/// Shows a number with its noun: "1 launch", "2 launches".
#[derive(Clone, Copy, Debug)]
pub struct Counted<N>(pub N, pub &'static str);

impl<N: fmt::Display + PartialEq + From<u8>> fmt::Display for Counted<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(count, noun) = self;
        let plural = if noun.ends_with("ch") { "es" } else { "s" };
        write!(formatter, "{count} {noun}{}", if *count == N::from(1) { "" } else { plural })
    }
}
