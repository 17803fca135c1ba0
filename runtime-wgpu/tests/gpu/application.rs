//! Running on the application's own device, within its own commands.

use pleach_graph::{DType, Sizes, Tensor, shape};
use pleach_kernel::Runtime;
use pleach_runtime_wgpu::{GpuError, GpuOptions, WgpuRuntime};
use wgpu::BufferUsages;
use wgpu::util::DeviceExt;

use crate::harness::{OWN_DEVICES, launch, open};

#[test]
fn runs_are_recorded_between_the_applications_commands() {
    let Some((device, queue)) = OWN_DEVICES.as_ref().map(|own| own.plain.clone()) else { return };
    let runtime =
        WgpuRuntime::from_device(device.clone(), queue.clone(), &GpuOptions::default()).unwrap();
    let [start, x, y, end] = [1_f32, 0.0, 0.0, 0.0].map(|value| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(&[value; 5]),
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        })
    });
    let increment = launch(&runtime, &[0], 1, |g| g.input("x", DType::F32, shape!["n"]) + 1.0);
    let mut sequence = runtime.sequence(&[increment]).unwrap();

    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(&start, 0, &x, 0, None);
    for (length, buffers) in [(5, [&x, &y]), (3, [&y, &x])] {
        sequence.resize(&[("n", length)].into_iter().collect::<Sizes>()).unwrap();
        sequence
            .record(&buffers.map(|raw| runtime.wrap(raw.clone()).unwrap()), &mut encoder)
            .unwrap();
    }
    encoder.copy_buffer_to_buffer(&y, 12, &x, 12, 4);
    encoder.copy_buffer_to_buffer(&x, 0, &end, 0, None);
    queue.submit([encoder.finish()]);

    let result = runtime.download(&runtime.wrap(end).unwrap(), DType::F32, &[5]).unwrap();
    assert_eq!(result.as_slice::<f32>().unwrap(), [3.0, 3.0, 3.0, 2.0, 1.0]);
    assert_eq!(runtime.memory().in_use, 0);
}

#[test]
fn a_recorded_output_cannot_be_read_until_its_encoder_is_submitted() {
    let Some(runtime) = open(GpuOptions::default()) else { return };
    let increment = launch(&runtime, &[0], 1, |g| g.input("x", DType::I32, shape![]) + 1);
    let mut sequence = runtime.sequence(&[increment]).unwrap();
    sequence.resize(&Sizes::default()).unwrap();
    let [x, y, z] = [1, 0, 0].map(|number| runtime.upload(&Tensor::scalar(number)).unwrap());
    let (first, second) = ([x, y.clone()], [y.clone(), z.clone()]);
    let read = |buffer| runtime.download(buffer, DType::I32, &[]);

    let mut encoder = runtime.device().create_command_encoder(&Default::default());
    sequence.record(&first, &mut encoder).unwrap();
    for refusal in [read(&y).map(drop), sequence.run(&second)] {
        assert!(refusal.unwrap_err().to_string().contains("before its encoder was submitted"));
    }
    runtime.queue().submit([encoder.finish()]);
    sequence.run(&second).unwrap();
    assert_eq!(read(&z), Ok(Tensor::scalar(3)));

    let mut abandoned = runtime.device().create_command_encoder(&Default::default());
    sequence.record(&first, &mut abandoned).unwrap();
    drop(abandoned);
    assert!(read(&y).is_err());
    sequence.run(&first).unwrap();
    assert_eq!(read(&y), Ok(Tensor::scalar(2)));
}

#[test]
fn a_device_without_compute_shaders_is_refused() {
    let Some((device, queue)) = OWN_DEVICES.as_ref().map(|own| own.without_compute.clone()) else {
        return;
    };
    let refusal = WgpuRuntime::from_device(device, queue, &GpuOptions::default()).err();
    assert!(matches!(refusal, Some(GpuError::DeviceRefused { .. })), "{refusal:?}");
}
