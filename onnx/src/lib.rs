//! The ONNX importer of Pleach.
