//! Graph simplification, pattern matching and region search for Pleach.
