//! A device that drops command buffers in silence.

use std::cell::Cell;

use pleach_graph::{DType, Sizes, Tensor};
use pleach_kernel::{DeviceError, Runtime};

use crate::tests::harness::open;
use crate::{GpuOptions, WgpuRuntime};

thread_local! {
    /// How many more of this thread's command buffers run before one does not.
    static UNTIL_FAILURE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Whether to drop the next command buffer in silence, as a failing device would.
pub fn fails_now() -> bool {
    UNTIL_FAILURE.replace(UNTIL_FAILURE.get().and_then(|left| left.checked_sub(1))) == Some(0)
}

fn with_receipts() -> Option<WgpuRuntime> {
    let runtime = open(GpuOptions::default())?;
    if runtime.gpu.receipts.get().is_none() {
        runtime.gpu.keep_receipts().unwrap();
    }
    Some(runtime)
}

/// Moves `number` through a large upload, a small one, a fill and a kernel, and reads it back.
fn round_trips(runtime: &WgpuRuntime, number: u8) -> Result<(), DeviceError> {
    let tensors = [300_000, 8].map(|length| Tensor::from_fn(&[length], |_| number));
    let small = &tensors[1];
    let mut sequence = runtime.sequence(&[pleach_harness::copy(runtime, small, 1, 3)])?;
    let buffers = [
        runtime.upload(&tensors[0])?,
        runtime.upload(small)?,
        runtime.allocate(8)?,
        runtime.allocate(8)?,
    ];
    runtime.fill(&buffers[2], number)?;
    sequence.resize(&Sizes::default())?;
    sequence.run(&buffers)?;
    for buffer in &buffers {
        assert_eq!(runtime.download(buffer, DType::U8, &[8])?, *small);
    }
    sequence.run(&buffers)?;
    runtime.wait()
}

#[test]
fn whichever_command_buffer_is_dropped_the_device_is_lost() {
    for survivors in 0.. {
        let Some(runtime) = with_receipts() else { return };
        round_trips(&runtime, 1).unwrap();
        UNTIL_FAILURE.set(Some(survivors));
        let outcome = round_trips(&runtime, 2);
        if UNTIL_FAILURE.take().is_some() {
            assert!(outcome.is_ok() && survivors > 8, "{outcome:?} after {survivors}");
            return;
        }
        assert!(matches!(outcome, Err(DeviceError::DeviceLost(_))), "{survivors}: {outcome:?}");
        assert!(runtime.is_lost());
    }
}

#[test]
fn a_dropped_write_loses_the_device() {
    let Some(runtime) = with_receipts() else { return };
    round_trips(&runtime, 1).unwrap();
    runtime.gpu.receipts.get().unwrap().lock().sign_write(|_, _| ());
    assert!(matches!(runtime.wait(), Err(DeviceError::DeviceLost(_))));
}
