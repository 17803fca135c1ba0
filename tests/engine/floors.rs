//! The feed's floors follow from rates that are measured.

use pleach::telemetry::{Demand, Filter, Ranking, Reason};
use pleach::{DType, DeviceKind, Engine, Feed, Graph, Tensor, TuningMode};
use pleach_dispatch::{Cache, Dispatcher, Settings};
use pleach_graph::UnaryOp;
use pleach_kernel::{Inst, Kernel, Role};
use pleach_telemetry::recording::Recorder;

use crate::fake::Fake;

const SIDE: usize = 512;

/// The misses of one run of `graph`, on a device whose kernels take `ns`.
fn misses(graph: &Graph, ns: fn(&Kernel, &str) -> f64) -> Vec<Demand> {
    let (feed, records) = Feed::channel(64);
    let sources = vec![Fake::new(DeviceKind::Cpu, &["plain"], ns).source()];
    let settings = Settings { tuning: TuningMode::Off.into(), ..Settings::default() };
    let dispatcher = Dispatcher::new(sources, Cache::default(), None);
    let engine = Engine::from_parts(dispatcher, settings, Recorder::start(feed).unwrap());
    let x = Tensor::from_fn(&[SIDE, SIDE], |_| 1.0_f32);
    engine.compile(graph).unwrap().run([("x", x)]).unwrap();
    engine.flush_telemetry().unwrap();
    let mut ranking = Ranking::new(Filter::new());
    records.try_iter().for_each(|record| ranking.add(&record));
    ranking.rows()
}

fn work(kernel: &Kernel) -> pleach_kernel::Work {
    kernel.work(&Default::default()).unwrap()
}

#[test]
fn a_function_that_is_slow_on_this_device_is_no_miss() {
    /// Sines take a hundred times as long as the cost model thinks.
    fn fair(kernel: &Kernel, _: &str) -> f64 {
        let has_sine =
            kernel.body.iter().any(|(_, own)| matches!(own, Inst::Unary(UnaryOp::Sin, _)));
        let work = work(kernel);
        (work.bytes / 100.0).max(work.operations * if has_sine { 1.0 } else { 0.01 })
    }
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [SIDE, SIDE]).sin());
    assert!(misses(&g, fair).is_empty());

    let slow_maps = |kernel: &Kernel, name: &str| {
        fair(kernel, name) * if kernel.axes_of(Role::Reduced).is_empty() { 10.0 } else { 1.0 }
    };
    let [row] = &misses(&g, slow_maps)[..] else { panic!("there should be one miss") };
    let lag = row.measured_ns.unwrap() as f64 / row.floor_ns.unwrap() as f64;
    assert!(row.reason == Some(Reason::AboveFloor) && (8.0..11.0).contains(&lag), "{row}");
}

#[test]
fn neighbours_that_are_bound_by_the_value_between_them_are_one_pattern() {
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [SIDE, SIDE]).scan(pleach::ReduceOp::Sum, 1).sum(0));
    let by_bytes = |kernel: &Kernel, _: &str| work(kernel).bytes / 10.0;
    let [row] = &misses(&g, by_bytes)[..] else { panic!("there should be one miss") };
    let pattern = row.pattern.as_deref().unwrap();
    assert!(pattern.contains("scan(") && pattern.contains("reduce("), "{pattern}");
    assert_eq!(row.reason, Some(Reason::Unfused));

    let by_scan = |kernel: &Kernel, _: &str| {
        work(kernel).bytes / if kernel.axes_of(Role::Serial).is_empty() { 10.0 } else { 1.0 }
    };
    let reasons = Vec::from_iter(misses(&g, by_scan).iter().map(|row| row.reason));
    assert_eq!(reasons, [Some(Reason::AboveFloor)]);
}
