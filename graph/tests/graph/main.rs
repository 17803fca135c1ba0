//! The crate as its users see it.

mod reference;
mod text;
