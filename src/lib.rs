//! A dataflow graph optimizer and JIT-fusion engine.
