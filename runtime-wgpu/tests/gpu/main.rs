//! The wgpu runtime against the reference interpreter, on the best adapter.

mod algebra;
mod application;
mod chains;
mod decode;
mod faults;
mod harness;
mod joints;
mod limits;
#[cfg(target_os = "linux")]
mod opengl;
mod ops;
mod quantised;
