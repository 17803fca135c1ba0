//! Products with weights that are packed into planes.

use std::any::Any;

use pleach_fusion::lower;
use pleach_graph::DType::{F32, I8, U8};
use pleach_graph::{BlockFormat, Graph, Scalar, Tensor, Value, f16, shape};
use pleach_harness::{Case, Subject};
use pleach_runtime_wgpu::WgpuRuntime;

use crate::harness::{Both, Full};

const COLUMNS: usize = 30;
const DEPTH: usize = 768;

/// Random blocks, whose scales are all finite: any two bytes of theirs are a small `f16`.
fn blocks(graph: &Graph, format: BlockFormat) -> Value<'_> {
    let mut random = fastrand::Rng::with_seed(format.bytes() as u64);
    let byte = |at: usize| match at % format.bytes() {
        0 if format == BlockFormat::MXFP4 => random.u8(120..130),
        at if at % 2 == 1 => random.u8(..) & 0xbf,
        _ => random.u8(..),
    };
    let bytes = Tensor::from_fn(&[COLUMNS, DEPTH / format.elements() * format.bytes()], byte);
    graph.constant(bytes).dequantize_blocks(format).transpose(0, 1)
}

/// Rows of codes with a scale for each block of `size`.
fn codes(graph: &Graph, size: usize) -> Value<'_> {
    let codes = graph.input("codes", I8, shape!["rows", DEPTH]);
    codes.dequantize(graph.input("scales", F32, shape!["rows", DEPTH / size]), None)
}

fn floats(graph: &Graph) -> Value<'_> {
    graph.input("x", F32, shape!["rows", DEPTH])
}

/// Checks the product of `rows` rows, and gives the bytes of its packed weights and its code.
fn check(rows: i64, build: impl for<'g> Fn(&'g Graph) -> Value<'g>) -> Option<(u64, String)> {
    let mut case = Case::<Both>::new(&[("rows", rows)], |graph| vec![build(graph)]);
    let codes = case.inputs.iter_mut().filter(|input| input.dtype() == I8);
    codes.for_each(|codes| *codes = Tensor::from_fn(codes.shape(), |at| (at * at / 3) as i8));
    case.also.clear();
    case.check();
    let (runtime, lowered) = (Full::runtimes().pop()?, lower(&case.dag).unwrap());
    let schedule = runtime.schedules(&lowered.kernel, &case.sizes).unwrap().remove(0);
    let compiled = runtime.compile(&lowered.kernel, &schedule).unwrap();
    let input =
        (0..lowered.sources.len()).find(|&input| compiled.packing(input).is_some()).unwrap();
    let packed = compiled.pack(input, &case.source(lowered.sources[input])).unwrap();
    let runtime: &WgpuRuntime = (&*runtime as &dyn Any).downcast_ref().unwrap();
    Some((runtime.raw_buffer(&packed).unwrap().size(), compiled.code()))
}

#[test]
fn block_formats_are_multiplied_as_integers_and_stay_small() {
    use BlockFormat::*;
    for format in [Q2_0, Q4_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q6_K, MXFP4] {
        let Some((bytes, code)) = check(1, |g| codes(g, 32).matmul(blocks(g, format))) else {
            return;
        };
        let stored = (COLUMNS * DEPTH / format.elements() * format.bytes()) as f64;
        // Codes that are looked up take a byte, or as many bits as their range.
        let growth = if format == MXFP4 { 1.6 } else { 1.25 };
        assert!(bytes as f64 <= growth * stored, "{format}: {bytes} bytes for {stored}");
        assert!(code.contains("dot4I8Packed"), "{format}");
    }
}

#[test]
fn floats_and_tiles_read_the_same_planes() {
    for format in [BlockFormat::Q4_0, BlockFormat::Q5_K] {
        check(1, |g| floats(g).matmul(blocks(g, format)));
        check(21, |g| codes(g, 32).matmul(blocks(g, format)));
    }
    check(3, |g| codes(g, 16).matmul(blocks(g, BlockFormat::Q4_1)).relu());
}

#[test]
fn scales_and_zero_points_may_be_constants_of_their_own() {
    fn weights(graph: &Graph) -> Value<'_> {
        let constant = |dtype, shape: &[usize]| {
            graph.constant(Tensor::from_scalars(dtype, shape, |at| {
                Scalar::Int((at * at % 251) as i64)
            }))
        };
        let scales = Tensor::from_fn(&[DEPTH / 64, COLUMNS], |at| f16::from_f32(at as f32 - 99.5));
        let zeros = constant(U8, &[DEPTH / 64, COLUMNS]);
        constant(U8, &[DEPTH, COLUMNS]).dequantize(graph.constant(scales).cast(F32), Some(zeros))
    }
    check(2, |g| floats(g).matmul(weights(g)));
    let code = check(2, |g| codes(g, DEPTH).matmul(weights(g)));
    assert!(code.is_none_or(|(_, code)| code.contains("dot4I8Packed")));
}
