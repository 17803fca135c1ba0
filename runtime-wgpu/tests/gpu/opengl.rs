//! What OpenGL leaves unsaid: that an allocation failed, or that it has no compute shaders.

use std::process::Command;

use pleach_graph::{DType, Tensor};
use pleach_kernel::{DeviceError, Runtime};
use pleach_runtime_wgpu::{Api, GpuError, GpuOptions, WgpuRuntime, adapters};

use crate::harness::{OWN_DEVICES, skip};

const IN_CHILD: &str = "PLEACH_TEST_IN_CHILD";

fn open_gl() -> Result<WgpuRuntime, GpuError> {
    WgpuRuntime::open(&GpuOptions::default().adapter("llvmpipe@gl"))
}

/// Runs the calling test again in a process of its own, after the shell's command `setup`.
fn run_in_child(setup: &str) {
    if OWN_DEVICES.is_none() || open_gl().is_err() {
        return skip("Mesa's OpenGL is not installed");
    }
    let output = Command::new("sh")
        .args(["-c", &format!("{setup} && exec \"$@\""), "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .envs([(IN_CHILD, "1"), ("LP_NUM_THREADS", "2"), ("MALLOC_ARENA_MAX", "1")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}\n{report}", output.status);
}

#[test]
fn a_failed_allocation_is_an_error_that_leaves_the_device_usable() {
    if std::env::var_os(IN_CHILD).is_none() {
        return run_in_child("ulimit -v 1500000");
    }
    let (runtime, bytes) = (open_gl().unwrap(), 3 << 29);
    assert_eq!(runtime.allocate(bytes as _).err(), Some(DeviceError::OutOfMemory { bytes }));
    let buffer = runtime.upload(&Tensor::scalar(7)).unwrap();
    assert_eq!(runtime.download(&buffer, DType::I32, &[]), Ok(Tensor::scalar(7)));
}

/// Mesa can pose as NVIDIA's driver, which gives version 3.3 and the extension for compute shaders.
#[test]
fn an_adapter_without_compute_shaders_is_not_offered() {
    if std::env::var_os(IN_CHILD).is_none() {
        return run_in_child("export MESA_GL_VERSION_OVERRIDE=3.3 MESA_GLSL_VERSION_OVERRIDE=330");
    }
    assert!(adapters().iter().all(|adapter| adapter.api != Api::Gl));
    let Err(GpuError::DeviceRefused { cause, .. }) = open_gl() else {
        panic!("it was not refused")
    };
    assert!(cause.contains("3.3") && cause.ends_with("has no compute shaders"), "{cause}");
}
