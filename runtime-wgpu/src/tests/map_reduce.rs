use pleach_fusion::lower;
use pleach_graph::{DType, Dim, Graph, ReduceOp, Scalar, Sizes, Tensor, Value, shape};
use pleach_harness::Subject;
use pleach_kernel::Schedule;

use super::harness::{Both, Full};
use crate::codegen::map_reduce::{Map, MapReduce, Reduce, Scan, Window};

type Case = pleach_harness::Case<Both>;
type FullCase = pleach_harness::Case<Full>;

fn map(map: Map) -> Schedule {
    MapReduce::Map(map).into()
}

fn reduce(reduce: Reduce) -> Schedule {
    MapReduce::Reduce(reduce).into()
}

fn split(reduce: Reduce, chunks: u32) -> Schedule {
    MapReduce::Split(reduce, chunks).into()
}

fn scan(scan: Scan) -> Schedule {
    MapReduce::Scan(scan).into()
}

/// Checks `schedules` on a matrix of each of `shapes`: as numbers, and for the last also as names.
#[track_caller]
fn check_matrices(
    dtype: DType,
    shapes: &[[i64; 2]],
    schedules: &[Schedule],
    build: impl for<'g> Fn(&'g Graph, Value<'g>) -> Vec<Value<'g>>,
) {
    let numbered = shapes.iter().map(|&shape| (shape, shape.map(Dim::from)));
    for ([rows, columns], shape) in
        numbered.chain(shapes.last().map(|&last| (last, ["r", "c"].map(Dim::named))))
    {
        let sizes = [("r", rows), ("c", columns)];
        let mut case = FullCase::new(&sizes, |g| {
            build(g, g.input("x", dtype, shape![shape[0].clone(), shape[1].clone()]))
        });
        case.also = schedules.to_vec();
        case.check();
    }
}

#[test]
fn maps_with_broadcasts() {
    let schedules = [
        map(Map { lanes: 4, rows: 4, ..Map::PLAIN }),
        map(Map { lanes: 4, repeats: 2, ..Map::PLAIN }),
    ];
    check_matrices(DType::F32, &[[0, 8], [70, 64], [9, 37]], &schedules, |g, x| {
        let (bias, gain) = (
            g.input("b", DType::F32, shape![x.dim(1)]),
            g.input("g", DType::F32, shape![x.dim(0), 1]),
        );
        vec![(x + bias) * gain, x.less(bias)]
    });
}

#[test]
fn stencils() {
    check_matrices(
        DType::F32,
        &[[23, 36], [11, 13]],
        &[map(Map { lanes: 4, rows: 4, ..Map::PLAIN })],
        |_, x| {
            let padded = x.pad(0, 1, 1, 0.0).pad(1, 1, 1, 2.0);
            let tap =
                |row: i64, column: i64| padded.slice(0, row, x.dim(0)).slice(1, column, x.dim(1));
            vec![tap(0, 1) + tap(2, 1) + tap(1, 0) + tap(1, 2) - x * 4.0]
        },
    );
}

#[test]
fn windows_that_slide_over_channels() {
    for (dtype, width, stride) in [(DType::F32, 11, 1), (DType::F16, 13, 2)] {
        let mut case = FullCase::new(&[], |g| {
            let x = g.input("x", dtype, [2, 5, width, 12]).pad(1, 1, 1, 0).pad(2, 1, 1, 0);
            let taps = x.windows(2, 3, stride, 1).windows(1, 3, 1, 1).cast(DType::F32);
            let sums =
                (taps * g.input("w", DType::F32, [3, 1, 3, 12])).reduce(ReduceOp::Sum, &[2, 4]);
            let skip = g.input("skip", DType::F32, sums.shape());
            vec![(sums + skip).cast(dtype), taps.reduce(ReduceOp::Max, &[2, 4])]
        });
        let windows = [Window { lanes: 4, places: 4 }, Window { lanes: 1, places: 16 }];
        case.also = windows.map(|own| MapReduce::Window(own).into()).into();
        case.check();
    }
}

#[test]
fn groups_of_channels_are_read_side_by_side() {
    let norm = |places: usize| {
        FullCase::new(&[], |g| {
            vec![g.input("x", DType::F16, [2, places, 6, 4]).layer_norm_over(&[1, 3], 1e-5)]
        })
    };
    norm(300).check();
    // One thread for each of these rows would loop for longer than a software adapter allows.
    let mut large = norm(12_000);
    large.also.clear();
    large.check();
    for runtime in Full::runtimes() {
        let offered = runtime.schedules(&lower(&large.dag).unwrap().kernel, &large.sizes).unwrap();
        assert_eq!(offered[0].group, "split-column");
    }
}

#[test]
fn lanes_share_the_taps_of_a_repeated_stencil() {
    let case = FullCase::new(&[], |g| {
        fn smooth(x: Value<'_>) -> Value<'_> {
            let tap = |first: i64| x.slice(0, first, x.dim(0) - 2);
            (tap(0) + tap(1) + tap(2)) * 0.3
        }
        vec![smooth(smooth(g.input("x", DType::F32, shape![1028])))]
    });
    let (kernel, schedule) =
        (lower(&case.dag).unwrap().kernel, map(Map { lanes: 8, ..Map::PLAIN }));
    for runtime in Full::runtimes() {
        let code = runtime.compile(&kernel, &schedule).unwrap().code();
        assert_eq!(code.matches(" * f32_fenced(").count(), 10 + 8, "{code}");
    }
}

#[test]
fn transposes_of_each_element_size() {
    for dtype in [DType::F32, DType::F16, DType::U8, DType::I64] {
        let schedules = [
            map(Map { lanes: 8, rows: 4, width: 8, ..Map::PLAIN }),
            map(Map { lanes: 4, rows: 4, ..Map::PLAIN }),
        ];
        check_matrices(dtype, &[[48, 132], [35, 19]], &schedules, |_, x| vec![x.transpose(0, 1)]);
    }
}

#[test]
fn concats_flips_and_gathers_in_wide_lanes() {
    for dtype in [DType::F32, DType::BF16, DType::I8] {
        check_matrices(
            dtype,
            &[[6, 16], [5, 6]],
            &[map(Map { lanes: 8, ..Map::PLAIN })],
            |g, x| {
                let picked = x.gather(0, g.input("i", DType::I64, shape![x.dim(0)]));
                vec![g.concat(&[-x, x.flip(1), picked, x.slice(1, 1, 3).pad(1, 2, 3, 7)], 1)]
            },
        );
    }
}

#[test]
fn a_flip_of_rows_whose_length_is_a_difference() {
    FullCase::new(&[("n", 6)], |g| {
        let length = Dim::named("n") - 2;
        let x = g.input("x", DType::F32, shape!["n"]).slice(0, 1, length.clone());
        let two = x.broadcast(shape![2, length.clone()]).reshape(shape![&length * 2]);
        vec![g.concat(&[two, -x], 0).reshape(shape![3, length]).flip(0)]
    })
    .check();
}

#[test]
fn softmax_along_rows() {
    let schedules = [
        reduce(Reduce { along: 64, lanes: 4, unroll: 2, ..Reduce::plain(2) }),
        reduce(Reduce { along: 4, spread: 2, unroll: 2, shuffles: false, ..Reduce::plain(16) }),
        split(Reduce { along: 64, lanes: 4, ..Reduce::plain(1) }, 4),
    ];
    let labels = schedules.each_ref().map(|schedule| &schedule.name);
    assert_eq!(labels[1], "row/along4/across16/spread2/unroll2/memory");
    assert_eq!(labels[2], "split-row/along64/lanes4/chunks4");
    check_matrices(DType::F32, &[[3, 0], [6, 400], [5, 1301]], &schedules, |_, x| {
        vec![x.softmax(1), x.max(1)]
    });
}

#[test]
fn short_rows_and_small_products_leave_no_thread_idle() {
    let many = 1 << 19;
    for runtime in Full::runtimes() {
        let first = |build: &dyn for<'g> Fn(&'g Graph) -> Value<'g>| {
            let graph = Graph::new();
            graph.output("y", build(&graph));
            let kernel = lower(&graph.finish().unwrap()).unwrap().kernel;
            runtime.schedules(&kernel, &Sizes::default()).unwrap().remove(0).name
        };
        let name = first(&|g| g.input("x", DType::F32, [many, 19]).softmax(1));
        assert!(name.starts_with("row/along4/"), "{name}");
        let name = first(&|g| {
            g.input("a", DType::F32, [many, 7]).matmul(g.input("b", DType::F32, [7, 3]))
        });
        assert!(name.starts_with("contraction/sweep/row/across"), "{name}");
        assert!(name.contains("/spread4/"), "{name}");
        let name = first(&|g| g.input("x", DType::F32, [many, 5, 7]).transpose(1, 2));
        assert!(name.starts_with("map"), "{name}");
    }
}

#[test]
fn norms_along_columns() {
    let schedules = [
        reduce(Reduce { along: 32, spread: 4, unroll: 2, columns: true, ..Reduce::plain(2) }),
        split(Reduce { along: 8, spread: 4, unroll: 2, columns: true, ..Reduce::plain(8) }, 4),
    ];
    check_matrices(DType::F32, &[[0, 4], [130, 44], [77, 3]], &schedules, |_, x| {
        vec![x.layer_norm(0, 1e-5), x.sum(0)]
    });
}

#[test]
fn reductions_without_subgroups() {
    for axis in [0, 1] {
        Case::new(&[], |g| vec![g.input("x", DType::F16, shape![24, 520]).softmax(axis)]).check();
    }
}

#[test]
fn reductions_of_each_type() {
    for dtype in [DType::I64, DType::U32, DType::I8, DType::Bool] {
        let mut case = FullCase::new(&[], |g| {
            let x = g.input("x", dtype, shape![3, 5, 43]);
            let ops = ReduceOp::ALL.iter().filter(|op| op.binary().accepts(dtype));
            ops.map(|&op| x.reduce(op, &[0, 2])).collect()
        });
        case.also = vec![split(Reduce { along: 16, ..Reduce::plain(4) }, 2)];
        case.check();
    }
}

#[test]
fn a_nan_in_any_lane_wins() {
    let mut case = Case::new(&[], |g| {
        let x = g.input("x", DType::F32, shape![100, 100]);
        vec![x.max(1), x.min(1)]
    });
    case.inputs[0] =
        Tensor::from_fn(&[100, 100], |at| if at % 101 == 0 { f32::NAN } else { at as f32 });
    case.check();
}

#[test]
fn long_sums_stay_accurate() {
    let length = 3_000_001;
    let mut case = FullCase::new(&[], |g| vec![g.input("x", DType::F32, shape![length]).mean(0)]);
    case.inputs[0] = Tensor::from_scalars(DType::F32, &[length], |_| Scalar::Float(0.1));
    case.also.clear();
    case.for_each_schedule(|results, _, described| {
        assert!(
            (results[0].get(0).to_f64() - 0.1).abs() < 1e-6,
            "{:?} {}",
            results[0],
            described()
        );
    });
}

#[test]
fn scans() {
    let schedules = [
        Schedule::generic(),
        scan(Scan { along: 32, lanes: 4, chunks: 4 }),
        scan(Scan { along: 1, lanes: 1, chunks: 8 }),
    ];
    check_matrices(DType::F32, &[[3, 700], [11, 37]], &schedules, |_, x| {
        vec![x.scan(ReduceOp::Sum, 1)]
    });
    Case::new(&[], |g| vec![g.input("x", DType::I64, shape![300, 3]).scan(ReduceOp::Max, 0)])
        .check();
}

#[test]
fn scatters_keep_the_order_of_their_updates() {
    for (dtype, combine) in
        [(DType::F32, None), (DType::F32, Some(ReduceOp::Sum)), (DType::I8, Some(ReduceOp::Max))]
    {
        check_matrices(dtype, &[[6, 3]], &[Schedule::generic()], |g, x| {
            let updates = g.input("u", dtype, shape![50, x.dim(1)]);
            vec![x.scatter(g.input("i", DType::I32, shape![50]), updates, combine)]
        });
    }
}

#[test]
fn a_long_scatter_applies_every_update() {
    let length = 1 << 19;
    let mut case = FullCase::new(&[], |g| {
        let [indices, updates] = ["i", "u"].map(|name| g.input(name, DType::I32, shape![length]));
        vec![g.input("x", DType::I32, shape![4]).scatter(indices, updates, Some(ReduceOp::Sum))]
    });
    case.also.clear();
    case.check();
}

#[test]
fn slice_updates_leave_their_neighbours() {
    let mut case = Case::new(&[], |g| {
        let (start, update) =
            (g.input("at", DType::I64, shape![]), g.input("u", DType::F16, shape![4, 3]));
        vec![g.input("x", DType::F16, shape![4, 10]).update_slice(1, update, start)]
    });
    case.inputs[0] = Tensor::scalar(5_i64);
    case.check();
}

#[test]
fn a_bad_index_is_reported_and_not_followed() {
    for (rows, index) in [(5, 5), (5, -6), (5, 1_i64 << 32), (0, 0)] {
        let mut case = FullCase::new(&[("n", rows)], |g| {
            vec![
                g.input("x", DType::F32, shape!["n", 64])
                    .gather(0, g.input("i", DType::I64, shape![2])),
            ]
        });
        case.inputs[1] = Tensor::new(&[2], vec![0, index]).unwrap();
        case.also.clear();
        case.for_each_schedule(|_, fault, _| assert_eq!(i64::from(fault), rows + 1));
    }
}

#[test]
fn the_generic_schedule_runs_products_and_attention() {
    FullCase::new(&[], |g| {
        vec![
            g.input("a", DType::F32, shape![2, 9, 21])
                .matmul(g.input("b", DType::F32, shape![21, 35]))
                .relu(),
        ]
    })
    .check();
    for keys in [0, 19] {
        FullCase::new(&[("n", keys)], |g| {
            let [k, v] = ["k", "v"].map(|name| g.input(name, DType::F32, shape![2, "n", 16]));
            vec![g.input("q", DType::F32, shape![2, 5, 16]).attention(
                k,
                v,
                Some(g.input("m", DType::F32, shape!["n"])),
            )]
        })
        .check();
    }
}
