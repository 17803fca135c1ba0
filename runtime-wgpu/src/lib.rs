//! The wgpu runtime of Pleach.
