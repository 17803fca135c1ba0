//! Dynamic quantisation, which the CPU joins to the launch that makes its input.

use pleach::{DType, Engine, Graph, Placement, Program, Tensor, TuningMode, Value, shape};

use crate::wave;

const WIDTH: usize = 96;

type Producer = for<'g> fn(&'g Graph, Value<'g>) -> Value<'g>;

const PRODUCERS: [Producer; 6] = [
    |g, x| x.matmul(g.constant(wave(&[WIDTH, 320]))),
    |g, x| x.matmul(g.constant(wave(&[WIDTH, 3]))).gelu(),
    |g, x| {
        let weights = Tensor::from_fn(&[WIDTH, 70], |at| at as i8);
        x.matmul(g.constant(weights).dequantize(g.scalar(DType::F32, 0.01), None))
    },
    |_, x| x.layer_norm(-1, 1e-5),
    |_, x| x.softmax(0),
    |_, x| {
        let heads = x.reshape(shape!["rows", 3, WIDTH / 3]).transpose(0, 1);
        heads.attention(heads, heads, None).transpose(0, 1).reshape(x.shape())
    },
];

/// Outputs `y` as codes that span its range, or if `is_symmetric` its greatest size.
fn quantise<'g>(graph: &'g Graph, y: Value<'g>, is_symmetric: bool) {
    let (scale, zero, dtype) = if is_symmetric {
        (y.abs().max_all() / 127, None, DType::I8)
    } else {
        let (least, greatest) = (y.min_all().minimum(0), y.max_all().maximum(0));
        let scale = (greatest - least) / 255;
        (scale, Some((-least / scale).clamp(0, 255).round()), DType::U8)
    };
    graph.output("codes", y.quantize(scale, zero, dtype));
    graph.output("scale", scale);
}

fn compile(build: impl FnOnce(&Graph)) -> Program {
    let builder = Engine::builder().placement(Placement::Cpu).tuning(TuningMode::Off).threads(3);
    let graph = Graph::new();
    build(&graph);
    builder.memory_checks(true, true).build().unwrap().compile(&graph).unwrap()
}

fn input(graph: &Graph) -> Value<'_> {
    graph.input("x", DType::F32, shape!["rows", WIDTH])
}

#[test]
fn it_takes_no_launch_of_its_own() {
    for (nth, producer) in PRODUCERS[..4].iter().enumerate() {
        let program = compile(|g| quantise(g, producer(g, input(g)), nth % 2 == 0));
        program.run([("x", wave(&[100, WIDTH]))]).unwrap();
        assert_eq!(program.explain().unwrap().plan.unwrap().launches, 1, "{nth}");
    }
}

#[test]
fn it_gives_what_it_would_alone_wherever_the_extremes_lie() {
    for (nth, producer) in PRODUCERS.into_iter().enumerate() {
        let is_symmetric = nth % 2 == 1;
        let joined = compile(|g| {
            let y = producer(g, input(g));
            g.output("y", y);
            quantise(g, y, is_symmetric);
        });
        let alone =
            compile(|g| quantise(g, g.input("y", DType::F32, shape!["r", "c"]), is_symmetric));
        // Each peak is less than the one before, so that no run can get by on an earlier one's.
        let peaks = [f32::NAN, f32::NEG_INFINITY, 900.0, -300.0, 90.0, -30.0, 9.0];
        for rows in [0, 1, 7, 150, 333] {
            for (turn, peak) in peaks.into_iter().enumerate() {
                let place = (rows * WIDTH).saturating_sub(1) * (turn % 5) / 4;
                let element = |at: usize| if at == place { peak } else { (at as f32).sin() };
                let got = joined.run([("x", Tensor::from_fn(&[rows, WIDTH], element))]).unwrap();
                let want = alone.run([("y", got["y"].clone())]).unwrap();
                let [own, other] = [&got, &want].map(|all| all["scale"].get(0).to_f64());
                assert!(own == other || (own.is_nan() && other.is_nan()), "{nth}, {rows}, {peak}");
                assert_eq!(got["codes"].bytes(), want["codes"].bytes(), "{nth}, {rows}, {peak}");
            }
        }
    }
}
