//! The kernel IR and runtime interface of Pleach.
//!
//! A [`Kernel`] says what a region computes: [`Axis`]es with a [`Role`] each, a scalar [`Body`]
//! whose loads go through guarded [`Index`] maps, and the stores. It gives no loop order. A
//! [`Runtime`] supplies that, as one of several [`Schedule`]s. One kernel may be rewritten as a
//! [`MultiPass`] of several.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod axes;
mod body;
mod cost;
mod error;
mod extent;
mod files;
mod in_place;
mod index;
mod kernel;
mod math;
mod passes;
mod product;
mod quantised;
mod rewrite;
mod runtime;
mod scatter;
mod schedule;
mod user;
mod value;
mod variation;

pub use body::{Body, Inst};
pub use cost::{RANDOM_COST, Rates, Work, binary_cost, unary_cost};
pub use error::{DeviceError, panic_message};
pub use extent::{Extent, Role};
pub use files::replace_file;
pub use index::{Axis, AxisSet, Bound, Guard, Index, Term};
pub use kernel::{Form, Kernel, MAX_INDEX, Operand, Store};
pub use passes::{MultiPass, Pass, Slot, Stores};
pub use product::ProductTypes;
pub use quantised::Quantised;
pub use runtime::{
    Buffer, Clock, Compiled, DeviceInfo, Launch, MemoryUse, Reading, Runtime, Sequence, Timing,
};
pub use scatter::Scatter;
pub use schedule::Schedule;
pub use user::{Port, Preparation, Repack, UserRegion};
pub use value::{Ty, Value};
pub use variation::{Variation, combinations};
