//! Tensors, op graphs and the reference interpreter of Pleach.
//!
//! A [`Graph`] is what users build. It finishes into a [`Dag`]: plain data, with every node typed
//! and listed after its operands, which is what the other crates read and rewrite.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

#[macro_use]
mod named_enum;

mod branch;
mod builder;
mod dag;
mod dim;
mod dtype;
mod encoding;
mod error;
mod gate;
mod infer;
mod op;
mod opaque;
pub mod reference;
mod rounding;
mod shape;
mod sizes;
mod tensor;
mod text;
mod verify;

pub use branch::{Arm, Backing, Branch, Fused, KernelId};
pub use builder::{Graph, Operand, Sliding, Value};
pub use dag::{Dag, Node, NodeId, Origin, Rounding, Table, Update};
pub use dim::Dim;
pub use dtype::{DType, Element, Scalar};
pub use encoding::{decode_text, read_text};
pub use error::{GraphError, TensorError};
pub use gate::{Condition, DeviceKind, Gate, GateOperand};
pub use half::{bf16, f16};
pub use op::{BinaryOp, Op, OpClass, ReduceOp, UnaryOp};
pub use opaque::Opaque;
pub use shape::{MAX_ELEMENTS, MAX_RANK, Shape, Type};
pub use sizes::Sizes;
pub use tensor::{Storage, Tensor};
pub use text::ParseError;
