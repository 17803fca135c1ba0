//! The crate as its users see it.

mod builder;
mod dims;
mod judge;
mod reference;
mod text;
