//! The fused operators that ONNX Runtime's optimizer and model builder write, in `com.microsoft`.

pub mod attention;
pub mod fused;
pub mod grouped_query;
pub mod normalization;
