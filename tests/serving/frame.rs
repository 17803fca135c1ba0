//! Runs inside an application's own frame.

use std::sync::OnceLock;

use pleach::gpu::wgpu::{self, BufferUsages};
use pleach::gpu::{Gpu, GpuOptions};
use pleach::{DType, Engine, Graph, Placement, Tensor, shape};
use pollster::block_on;

use crate::harness::{assert_says, gpu, untuned};

const LENGTH: usize = 64;
const BYTES: u64 = 4 * LENGTH as u64;

/// An engine on a device that the application opened itself.
fn guest_engine() -> Option<Engine> {
    static ADAPTER: OnceLock<wgpu::Adapter> = OnceLock::new();
    // Instances must not be made at the same time, and after this call the engines have theirs.
    gpu()?;
    let adapter = ADAPTER.get_or_init(|| {
        let backends = wgpu::Backends::PRIMARY;
        let plain = wgpu::InstanceDescriptor::new_without_display_handle();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor { backends, ..plain });
        block_on(instance.request_adapter(&Default::default())).unwrap()
    });
    let (device, queue) = block_on(adapter.request_device(&Default::default())).unwrap();
    let builder = untuned().placement(Placement::Wgpu);
    Some(builder.add_wgpu_device(device, queue, GpuOptions::default()).build().unwrap())
}

fn buffer(gpu: &Gpu, usage: BufferUsages) -> wgpu::Buffer {
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: BYTES, usage, mapped_at_creation: false };
    gpu.device().create_buffer(&descriptor)
}

fn storage(gpu: &Gpu) -> wgpu::Buffer {
    buffer(gpu, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
}

/// A pass of the application's, which sets each `data[i]` to `expression`.
fn pass(gpu: &Gpu, encoder: &mut wgpu::CommandEncoder, data: &wgpu::Buffer, expression: &str) {
    let source = format!(
        "@group(0) @binding(0) var<storage, read_write> data: array<i32>;
         @compute @workgroup_size({LENGTH})
         fn main(@builtin(local_invocation_index) i: u32) {{ data[i] = {expression}; }}"
    );
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let module =
        gpu.device().create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let pipeline = gpu.device().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let group = gpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: data.as_entire_binding() }],
    });
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(1, 1, 1);
}

/// Submits `encoder`, and gives what `data` then holds.
fn finish(gpu: &Gpu, mut encoder: wgpu::CommandEncoder, data: &wgpu::Buffer) -> Vec<i32> {
    let readable = buffer(gpu, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
    encoder.copy_buffer_to_buffer(data, 0, &readable, 0, BYTES);
    gpu.queue().submit([encoder.finish()]);
    readable.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
    let bytes = readable.get_mapped_range(..).unwrap();
    Tensor::from_bytes(DType::I32, &[LENGTH], &bytes).unwrap().as_slice().unwrap().to_vec()
}

/// `y` is `x` reversed, plus its sum.
fn reversal() -> Graph {
    let g = Graph::new();
    let x = g.input("x", DType::I32, shape!["n"]);
    g.output("y", x.flip(0) + x.sum(0));
    g.output("same", x);
    g
}

#[test]
fn a_run_is_recorded_between_two_passes_and_takes_one_submit() {
    let Some(engine) = guest_engine() else { return };
    let (gpu, program) = (engine.gpu().unwrap(), engine.compile(&reversal()).unwrap());
    let (data, mut encoder) =
        (storage(&gpu), gpu.device().create_command_encoder(&Default::default()));
    let x = gpu.wrap(&data, DType::I32, &[LENGTH]).unwrap();

    pass(&gpu, &mut encoder, &data, "i32(i)");
    let outputs = gpu.record(&program, &mut encoder, [("x", &x)], &[]).unwrap();
    let y = gpu.buffer(&outputs["y"]).unwrap();
    pass(&gpu, &mut encoder, &y, "2 * data[i]");

    // Other work before the submit, at other sizes, disturbs nothing.
    drop(outputs);
    let shorter = Tensor::from(vec![1; 40]);
    gpu.record(&program, &mut encoder, [("x", &shorter)], &[]).unwrap();
    assert_eq!(program.run([("x", shorter)]).unwrap()["y"], Tensor::from(vec![41; 40]));
    drop(program);

    let expected: Vec<i32> = (0..64).map(|i| 2 * (63 - i + 2016)).collect();
    assert_eq!(finish(&gpu, encoder, &y), expected);
    assert_eq!(x.to_host().unwrap(), Tensor::from_fn(&[LENGTH], |i| i as i32));
}

#[test]
fn a_counted_loop_is_recorded_whole() {
    let Some(engine) = guest_engine() else { return };
    let g = Graph::new();
    let x = g.input("x", DType::I32, [LENGTH]);
    g.output("y", g.scan(g.scalar(DType::I32, 0), x, |sum, one| (sum + one, sum + one)).1);
    let (gpu, program) = (engine.gpu().unwrap(), engine.compile(&g).unwrap());
    let buffers = [(); 2].map(|()| storage(&gpu));
    let [from, to] = buffers.each_ref().map(|own| gpu.wrap(own, DType::I32, &[LENGTH]).unwrap());
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    pass(&gpu, &mut encoder, &buffers[0], "i32(i)");
    gpu.record(&program, &mut encoder, [("x", &from)], &[("y", &to)]).unwrap();

    g.output("kept", x.compress(0, x.greater(0)));
    let open = gpu.record(&engine.compile(&g).unwrap(), &mut encoder, [("x", &from)], &[]);
    assert_says(open, "depends on data");
    assert_eq!(
        finish(&gpu, encoder, &buffers[1]),
        Vec::from_iter((0..64).map(|n| n * (n + 1) / 2))
    );
}

#[test]
fn state_takes_turns_in_the_applications_buffers() {
    let Some(engine) = guest_engine() else { return };
    let g = Graph::new();
    let (log, at) =
        (g.state("log", DType::I32, shape![LENGTH]), g.input("at", DType::I32, shape![]));
    g.update(log, log.update_slice(0, (at + 1).reshape(shape![1]), at));
    g.output("old", log.flip(0).flip(0) * 1);
    let (gpu, program) = (engine.gpu().unwrap(), engine.compile(&g).unwrap());
    let buffers = [(); 3].map(|()| storage(&gpu));
    let tensors = buffers.each_ref().map(|own| gpu.wrap(own, DType::I32, &[LENGTH]).unwrap());
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    for at in 0..4 {
        let inputs = [
            ("log", pleach::Input::from(&tensors[at % 2])),
            ("at", Tensor::scalar(at as i32).into()),
        ];
        let destinations = [("log", &tensors[1 - at % 2]), ("old", &tensors[2])];
        gpu.record(&program, &mut encoder, inputs, &destinations).unwrap();
    }
    assert_eq!(finish(&gpu, encoder, &buffers[0])[..5], [1, 2, 3, 4, 0]);
    assert_eq!(tensors[2].to_host().unwrap().as_slice::<i32>().unwrap()[..5], [1, 2, 3, 0, 0]);
}

#[test]
fn a_session_never_writes_a_buffer_that_the_application_has() {
    let Some(engine) = guest_engine() else { return };
    let g = Graph::new();
    let count = g.state("count", DType::I32, shape![LENGTH]);
    g.update(count, count + 1);
    let (gpu, program) = (engine.gpu().unwrap(), engine.compile(&g).unwrap());
    let (given, mut session) = (storage(&gpu), program.session(crate::harness::NO_INPUTS).unwrap());
    session.set("count", gpu.wrap(&given, DType::I32, &[LENGTH]).unwrap()).unwrap();
    session.step(5).unwrap();
    let taken = gpu.buffer(&session.state("count").unwrap()).unwrap();
    session.step(5).unwrap();
    for (buffer, count) in [(given, 0), (taken, 5)] {
        let encoder = gpu.device().create_command_encoder(&Default::default());
        assert_eq!(finish(&gpu, encoder, &buffer), [count; LENGTH]);
    }
}

#[test]
fn what_cannot_be_recorded_is_named() {
    let Some(engine) = guest_engine() else { return };
    let (gpu, program) = (engine.gpu().unwrap(), engine.compile(&reversal()).unwrap());
    let encoder = &mut gpu.device().create_command_encoder(&Default::default());
    let wrap = |usage, length| gpu.wrap(&buffer(&gpu, usage), DType::I32, &[length]);
    assert_says(wrap(BufferUsages::COPY_DST, LENGTH), "needs the usage STORAGE");
    assert_says(wrap(BufferUsages::STORAGE, 65), "i32[65] does not fit a buffer of 256 bytes");

    let [x, same, short] = [64, 64, 8].map(|length| wrap(BufferUsages::STORAGE, length).unwrap());
    let mut record = |to| gpu.record(&program, encoder, [("x", &x)], &[to]);
    assert_says(record(("y", &x)), "is also another operand's");
    assert_says(record(("y", &short)), "must be i32[64], not i32[8]");
    assert_says(record(("same", &same)), "needs COPY_SRC and COPY_DST");

    let on_cpu = pleach::ProgramOptions::new().placement(Placement::Cpu);
    let program = engine.compile_with(&reversal(), on_cpu).unwrap();
    let inputs = [("x", Tensor::from(vec![1, 2]))];
    assert_says(gpu.record(&program, encoder, inputs.clone(), &[]), "runs on the CPU");
    assert_eq!(block_on(program.submit(inputs)).unwrap()["y"], Tensor::from(vec![5, 4]));
}
