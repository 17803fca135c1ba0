//! The kernel IR and runtime interface of Pleach.
//!
//! A [`Kernel`] says what a region computes: [`Axis`]es with a [`Role`] each, a scalar [`Body`]
//! whose loads go through guarded [`Index`] maps, and the stores. It gives no loop order. A
//! [`Runtime`] supplies that, as one of several [`Schedule`]s.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

mod axes;
mod body;
mod cost;
mod error;
mod index;
mod kernel;
mod math;
mod rewrite;
mod runtime;
mod schedule;
mod user;

pub use body::{Body, Inst, Ty, Value};
pub use cost::{Rates, Work, binary_cost, unary_cost};
pub use error::{DeviceError, panic_message};
pub use index::{Axis, AxisSet, Bound, Guard, Index, Term};
pub use kernel::{Extent, Form, Kernel, MAX_INDEX, Operand, Role, Store};
pub use runtime::{
    Buffer, Clock, Compiled, DeviceInfo, Launch, MemoryUse, Runtime, Sequence, Timing,
};
pub use schedule::Schedule;
pub use user::{Port, Preparation, Repack, UserSite};
