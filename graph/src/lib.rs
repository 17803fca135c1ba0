//! Tensors, op graphs and the reference interpreter of Pleach.
//!
//! A [`Graph`] is what users build. It finishes into a [`Dag`]: plain data, with every node typed
//! and listed after its operands, which is what the other crates read and rewrite.
//!
//! This crate is not a stable interface; use `pleach`.

#![forbid(unsafe_code)]

#[macro_use]
mod named_enum;
#[macro_use]
mod require;

mod builder;
mod composite;
mod dag;
mod dim;
mod distribution;
mod dtype;
mod encoding;
mod error;
mod gate;
mod gradient;
mod opaque;
mod origin;
pub mod reference;
mod saved;
mod shape;
mod sizes;
mod tensor;
mod text;

pub use builder::{
    BlockFormat, FloatFields, Graph, Layer, Looping, Narrow, Operand, Operation, Random, Results,
    Sliding, Unique, Value, Values,
};
pub use composite::{Composite, Instance};
pub use dag::{
    Arm, Backing, BinaryOp, Bind, Branch, Dag, Fused, If, IndexUse, KernelId, Loop, Node, NodeId,
    Op, OpClass, ReduceOp, Rounding, Table, Trips, UnaryOp, Update,
};
pub use dim::Dim;
pub use distribution::Distribution;
pub use dtype::{DType, Element, Scalar};
pub use encoding::{decode_text, read_text, without_mark};
pub use error::{GraphError, TensorError};
pub use gate::{Condition, DeviceKind, Gate, GateOperand};
pub use half::{bf16, f16};
pub use opaque::Opaque;
pub use origin::Origin;
pub use saved::{FileError, TensorFile, load_tensors, rename_over, save_tensors};
pub use shape::{MAX_ELEMENTS, MAX_RANK, Shape, Type};
pub use sizes::Sizes;
pub use tensor::{Storage, Tensor};
pub use text::ParseError;
