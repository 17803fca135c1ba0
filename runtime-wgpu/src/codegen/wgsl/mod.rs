//! Renders kernels as WGSL.
//!
//! A schedule writes its loops into a [`Shader`], and asks it for the values of its [`Prepared`]
//! kernel at [`Point`]s. The points of one request are its *lanes*. Arithmetic is scalar, as GPUs run
//! it, but lanes that are neighbours in memory share a wide load or store. Equal expressions within a
//! block are computed once, so whatever lanes, taps or passes over a row have in common is shared.
//!
//! Indices are `u32` and wrap, so a negative one fails its bound. An `i64` is a `vec2<u32>`, low
//! word first, on every device.
//!
//! The built-ins alone do not keep to a graph's numerics. So NaN is found by its bits, `exp` is the
//! only math function that is left to the driver, and [`barriers`] stop the compiler's algebra. Where
//! the rounding of `/` and `sqrt` matters, integer arithmetic corrects them. No float is added atomically.

/// Adds a formatted line to a shader.
macro_rules! emit {
    ($shader:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $shader.line(&line)
    }};
}

mod ahead;
mod barriers;
mod evaluate;
mod exchange;
mod library;
mod memory;
mod point;
mod prepared;
mod scalar;
mod shader;

pub(crate) use ahead::Request;
pub(crate) use emit;
pub(crate) use exchange::{Partial, Team};
pub(crate) use point::{Linear, Point};
pub(crate) use prepared::Prepared;
pub(crate) use scalar::float;
pub(crate) use shader::{Shader, argument};
