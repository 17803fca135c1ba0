//! Runs a program, asks its telemetry which kernel to write, adopts one, and sees the miss go away.
//!
//! The program clips each row to its median. No primitive gives a median, so that is an opaque op,
//! whose plain reference function runs until there is a kernel for it.

use std::error::Error;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use pleach::telemetry::{Demand, Filter, Ranking, Reason, Record};
use pleach::{
    DType, Engine, Feed, Graph, Kernel, Opaque, Pattern, Placement, Program, Tensor, Type,
};

const SHAPE: [usize; 2] = [256, 1001];
const RUNS: u32 = 20;

fn median() -> Opaque {
    let shape_rule = |types: &[Type]| match types {
        [x] if x.shape.len() == 2 => Ok(Type::new(x.dtype, x.shape.with_axis(1, [1]))),
        _ => Err("it takes one matrix".into()),
    };
    Opaque::new("median", shape_rule, |operands| {
        let (x, columns) = (operands[0].as_slice::<f32>(), operands[0].shape()[1]);
        let x = x.map_err(|error| error.to_string())?;
        Ok(Tensor::from_fn(&[operands[0].shape()[0], 1], |row| {
            let mut sorted = x[row * columns..][..columns].to_vec();
            sorted.sort_by(f32::total_cmp);
            sorted[columns / 2]
        }))
    })
}

/// Selects the middle element without sorting the others, on all the engine's threads.
fn median_kernel() -> Result<Kernel, Box<dyn Error>> {
    let op = median();
    Ok(Kernel::cpu("select_median", Pattern::new(|[x]| x.graph().opaque(&op, &[x]))?, |call| {
        let rows = call.input::<f32>(0).chunks(call.size("columns"));
        call.parallel(call.output::<f32>(0).iter_mut().zip(rows), |(y, row)| {
            *y = *row.to_vec().select_nth_unstable_by(row.len() / 2, f32::total_cmp).1;
        });
    }))
}

/// The result, the time of a run, and what the feed asks for meanwhile.
fn work(
    engine: &Engine,
    program: &Program,
    records: &Receiver<Record>,
) -> Result<(Tensor, Duration, Vec<Demand>), Box<dyn Error>> {
    let input = Tensor::from_fn(&SHAPE, |i| (i as f32).sin());
    let result = program.run([("x", &input)])?["y"].clone();
    let start = Instant::now();
    (0..RUNS).try_for_each(|_| program.run([("x", &input)]).map(drop))?;
    let time = start.elapsed() / RUNS;
    engine.flush_telemetry()?;
    let mut ranking = Ranking::new(Filter::new());
    records.try_iter().for_each(|record| ranking.add(&record));
    Ok((result, time, ranking.rows()))
}

fn main() -> Result<(), Box<dyn Error>> {
    let g = Graph::new();
    let x = g.input("x", DType::F32, SHAPE);
    g.output("y", x.minimum(g.opaque(&median(), &[x])));
    let (feed, records) = Feed::channel(64);
    let engine = Engine::builder().placement(Placement::Cpu).telemetry(feed).build()?;
    let program = engine.compile(&g)?;

    let lacks_a_kernel = |row: &&Demand| row.reason == Some(Reason::GenericSchedule);
    let (expected, before, demand) = work(&engine, &program, &records)?;
    println!("Wanted: {}\n", demand.iter().find(lacks_a_kernel).ok_or("there is no miss")?);

    engine.adopt(median_kernel()?)?;
    let (result, after, demand) = work(&engine, &program, &records)?;
    assert_eq!(result, expected);
    assert_eq!(demand.iter().find(lacks_a_kernel), None);
    println!(
        "With select_median that miss is gone. A run takes {after:.2?}, and took {before:.2?}."
    );
    Ok(())
}
