//! OpenGL does not report a failed allocation.

use std::process::Command;

use pleach_graph::{DType, Tensor};
use pleach_kernel::{DeviceError, Runtime};
use pleach_runtime_wgpu::{GpuOptions, WgpuRuntime};

use crate::harness::{OWN_DEVICES, skip};

const IN_CHILD: &str = "PLEACH_TEST_IN_CHILD";

/// It runs again in a process of its own, whose address space is smaller than the allocation.
#[test]
fn a_failed_allocation_is_an_error_that_leaves_the_device_usable() {
    let open_gl = || WgpuRuntime::open(&GpuOptions::default().adapter("llvmpipe@gl"));
    if std::env::var_os(IN_CHILD).is_some() {
        let (runtime, bytes) = (open_gl().unwrap(), 3 << 29);
        assert_eq!(runtime.allocate(bytes as _).err(), Some(DeviceError::OutOfMemory { bytes }));
        let buffer = runtime.upload(&Tensor::scalar(7)).unwrap();
        assert_eq!(runtime.download(&buffer, DType::I32, &[]), Ok(Tensor::scalar(7)));
        return;
    }
    if OWN_DEVICES.is_none() || open_gl().is_err() {
        return skip("Mesa's OpenGL is not installed");
    }
    let output = Command::new("sh")
        .args(["-c", "ulimit -v 1500000 && exec \"$@\"", "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .envs([(IN_CHILD, "1"), ("LP_NUM_THREADS", "2"), ("MALLOC_ARENA_MAX", "1")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}\n{report}", output.status);
}
