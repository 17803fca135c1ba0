//! The fused operators that ONNX Runtime's optimizer and model builder write, in `com.microsoft`.

pub mod attention;
pub mod block_weights;
pub mod fused;
pub mod grouped_query;
pub mod normalization;
pub mod quantized;
