//! Measures one device by running small graphs on it, each checked against its known result.

use std::error::Error;

use pleach_platform::Instant;
use serde::{Deserialize, Serialize};

use crate::capabilities::{BUILD, CPU, Figures};
use crate::{
    DType, Device, DeviceKind, DeviceTensor, Engine, Fusion, Graph, Placement, Program,
    ProgramOptions, Scalar, Tensor, TuningMode, Value,
};

/// Matrices grow until a product takes this long, or they reach the greatest side.
const AMPLE_SECONDS: f64 = 0.01;
const GREATEST_SIDE: usize = 4096;

/// The side of the `f32` matrix that streams through memory: 256 MiB, well past any cache.
const STREAMED_SIDE: usize = 8192;

/// A software adapter has smaller buffers, and would take long over the full size.
const SOFTWARE_STREAMED_SIDE: usize = 2048;

const CHAIN: usize = 64;

/// Launches with fewer elements than this may be merged on a GPU, and so would not be counted.
const UNMERGED_ELEMENTS: usize = 1 << 15;

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Probed {
    pub(super) name: String,
    pub(super) driver: String,
    pub(super) figures: Figures,
}

pub(super) fn probe(selector: &str) -> Result<Probed, String> {
    Probe::open(selector).and_then(|probe| probe.measure()).map_err(|error| error.to_string())
}

struct Probe {
    engine: Engine,
    device: Device,
}

/// -1, 0 or 1, so that sums of products are exact in `f32`.
fn trit(position: usize) -> i64 {
    ((position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as i64 % 3 - 1
}

fn trits(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_scalars(dtype, shape, |position| Scalar::Int(trit(position)))
}

impl Probe {
    fn open(selector: &str) -> Outcome<Self> {
        let (builder, kind) = match selector {
            CPU => (Engine::builder().placement(Placement::Cpu), DeviceKind::Cpu),
            _ => (Engine::builder().placement(Placement::Wgpu), DeviceKind::Wgpu),
        };
        #[cfg(feature = "wgpu")]
        let builder = match kind {
            DeviceKind::Cpu => builder,
            _ => builder.gpu_options(crate::gpu::GpuOptions::default().adapter(selector)),
        };
        let engine = builder.tuning(TuningMode::Blocking).build()?;
        Ok(Self { device: engine.device(kind)?, engine })
    }

    fn measure(&self) -> Outcome<Probed> {
        let info = self.device.info();
        let side = if info.software { SOFTWARE_STREAMED_SIDE } else { STREAMED_SIDE };
        let side = side.min((info.max_buffer_bytes as usize / 4).isqrt());
        let (matrix, is_gpu) = (trits(DType::F32, &[side, side]), info.kind != DeviceKind::Cpu);
        let gigabytes = matrix.bytes().len() as f64 / 1e9;
        let there = self.device.upload(&matrix)?;
        let upload = least_seconds(1, || Ok(self.device.upload(&matrix)?.wait()?))?;
        let download = least_seconds(1, || Ok(there.to_host().map(drop)?))?;
        let stream = self.time(&there, |x| x + 1.0, |position| trit(position) + 1)?;
        let small = self
            .device
            .upload(&trits(DType::F32, &[if is_gpu { UNMERGED_ELEMENTS } else { 1 }]))?;
        let chain = self.compile(&small, Fusion::Off, |x| (0..CHAIN).fold(x, |x, _| x + 1.0))?;
        let single = self.compile(&small, Fusion::On, |x| x + 1.0)?;
        let figures = Figures {
            gflops: self.matrix_rate(DType::F32)?,
            half_gflops: self.matrix_rate(DType::F16)?,
            matvec_gflops: 2e-9 * (side * side) as f64 / self.product_seconds(1, matrix)?,
            memory_gbps: 2.0 * gigabytes / stream,
            upload_gbps: is_gpu.then_some(gigabytes / upload),
            download_gbps: is_gpu.then_some(gigabytes / download),
            launch_us: 1e6 * run_seconds(&chain, &small, 16)? / CHAIN as f64,
            round_trip_us: 1e6
                * least_seconds(16, || Ok(single.run([("x", &small)]).map(drop)?))?,
            configuration: info.configuration.clone() + BUILD,
        };
        Ok(Probed { name: info.name.clone(), driver: info.driver.clone(), figures })
    }

    fn matrix_rate(&self, dtype: DType) -> Outcome<f64> {
        let mut side = 256;
        loop {
            let seconds = self.product_seconds(side, trits(dtype, &[side, side]))?;
            if seconds >= AMPLE_SECONDS || side >= GREATEST_SIDE {
                return Ok(2e-9 * (side as f64).powi(3) / seconds);
            }
            side *= if seconds * 64.0 < AMPLE_SECONDS && side * 4 <= GREATEST_SIDE { 4 } else { 2 };
        }
    }

    /// The time of `rows` rows times the square `matrix` of trits.
    fn product_seconds(&self, rows: usize, matrix: Tensor) -> Outcome<f64> {
        let side = matrix.shape()[0];
        let left = self.device.upload(&trits(matrix.dtype(), &[rows, side]))?;
        let expected = |position: usize| {
            let (row, column) = (position / side, position % side);
            (0..side).map(|k| trit(row * side + k) * trit(k * side + column)).sum()
        };
        self.time(&left, |x| x.matmul(x.graph().constant(matrix)), expected)
    }

    fn compile(
        &self,
        x: &DeviceTensor,
        fusion: Fusion,
        build: impl FnOnce(Value<'_>) -> Value<'_>,
    ) -> Outcome<Program> {
        let g = Graph::new();
        g.output("y", build(g.input("x", x.dtype(), x.shape())));
        Ok(self.engine.compile_with(&g, ProgramOptions::new().fusion(fusion))?)
    }

    fn time(
        &self,
        x: &DeviceTensor,
        build: impl FnOnce(Value<'_>) -> Value<'_>,
        expected: impl Fn(usize) -> i64,
    ) -> Outcome<f64> {
        let program = self.compile(x, Fusion::On, build)?;
        let y = &program.run([("x", x)])?["y"];
        for position in (0..y.len()).rev().step_by(y.len() / 16 + 1) {
            let (got, expected) =
                (y.get(position), Scalar::Int(expected(position)).cast(y.dtype()));
            if got.to_f64() != expected.to_f64() {
                return Err(
                    format!("a wrong result: element {position} is {got}, not {expected}").into()
                );
            }
        }
        let once = run_seconds(&program, x, 1)?;
        run_seconds(&program, x, ((AMPLE_SECONDS / once) as usize).clamp(1, 64))
    }
}

/// The time of one of `runs` runs that are issued back to back.
fn run_seconds(program: &Program, x: &DeviceTensor, runs: usize) -> Outcome<f64> {
    let burst = least_seconds(1, || {
        (1..runs).try_for_each(|_| program.run_on_device([("x", x)]).map(drop))?;
        Ok(program.run_on_device([("x", x)])?.wait()?)
    });
    Ok(burst? / runs as f64)
}

/// The best of a few timings of `calls` calls, per call. A ceiling is wanted, not a typical time.
fn least_seconds(calls: usize, mut work: impl FnMut() -> Outcome<()>) -> Outcome<f64> {
    (0..4).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        Ok(least.min(start.elapsed().as_secs_f64().max(1e-9) / calls as f64))
    })
}
