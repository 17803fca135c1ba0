//! The crate as its users see it.

mod judge;
mod reference;
mod text;
