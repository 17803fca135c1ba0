//! The crate as its users see it.

mod builder;
mod dims;
mod editing;
mod gradients;
mod judge;
mod narrow;
mod reference;
mod saving;
mod text;
