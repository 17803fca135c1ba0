//! The whole loop on one screen: a graph, its arms, what its feed asks for, and a kernel that
//! answers. `docs/tutorial.md` goes through it step by step.

use std::error::Error;
use std::time::{Duration, Instant};

use pleach::telemetry::{Filter, Ranking};
use pleach::{
    DType, Engine, Feed, Graph, Kernel, Pattern, PatternError, Placement, Program, Tensor, Value,
    shape,
};

const RUNS: u32 = 20;

fn median(x: Value<'_>) -> Value<'_> {
    x.sort(-1).slice(-1, x.dim(-1) / 2, 1)
}

/// Finds each row's middle element without sorting the others, once each is made `tidy`.
fn select_median(
    tidy: impl Fn(f32) -> f32 + Send + Sync + 'static,
) -> Result<Kernel, PatternError> {
    let pattern = Pattern::new(|[x]| median(x))?;
    Ok(Kernel::cpu("select_median", pattern, move |call| {
        let rows = call.input::<f32>(0).chunks(call.size("columns"));
        call.parallel(call.output::<f32>(0).iter_mut().zip(rows), |(y, row)| {
            let mut copy = Vec::from_iter(row.iter().map(|&x| tidy(x)));
            *y = *copy.select_nth_unstable_by(row.len() / 2, f32::total_cmp).1;
        });
    }))
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("1. A graph takes each row's median away, and squashes the rest: tanh(x - median(x))");
    let g = Graph::new();
    let x = g.input("x", DType::F32, shape!["batch", 10_001]);
    g.output("y", (x - median(x)).tanh());

    let (feed, records) = Feed::channel(64);
    let engine = Engine::builder().placement(Placement::Cpu).telemetry(feed).build()?;
    let program = engine.compile(&g)?;
    program.prepare(&[("batch", 32)])?;

    println!(
        "\n2. Pleach cuts it into regions, and times ways to compute each. * marks the winners."
    );
    show_arms(&program)?;

    let input = Tensor::from_fn(&[32, 10_001], |i| (i as f32).sin());
    let (before, time_before) = timed(&program, &input)?;
    engine.flush_telemetry()?;
    let mut ranking = Ranking::new(Filter::new());
    records.try_iter().for_each(|record| ranking.add(&record));
    let wanted = ranking.rows().into_iter().next().ok_or("the feed asks for nothing")?;
    println!("\n3. After {RUNS} runs, the feed says where time is to be won.");
    wanted.to_string().lines().take(3).for_each(|line| println!("   {line}"));

    println!("\n4. A median needs no full sort, so we offer a kernel. The first draft has a bug:");
    let refusal = engine.adopt(select_median(|x| x)?).err();
    println!("   {}", refusal.ok_or("the check missed the bug")?);

    println!("\n5. The second gives every NaN one sign. It joins the race in the running program.");
    engine.adopt(select_median(|x| if x.is_nan() { f32::NAN } else { x })?)?;
    show_arms(&program)?;
    let (after, time_after) = timed(&program, &input)?;
    assert_eq!(after, before);
    println!(
        "\nThe results are the same. A run took {time_before:.2?}, and takes {time_after:.2?}."
    );
    Ok(())
}

fn show_arms(program: &Program) -> Result<(), pleach::Error> {
    for region in program.explain()?.regions {
        println!("   {}", region.ops);
        for standing in region.arms.iter().flat_map(|arm| &arm.standings) {
            let Some(ns) = standing.time_ns else { continue };
            let time = Duration::from_nanos(ns as u64);
            let kernels = Vec::from_iter(standing.kernels.iter().map(|kernel| &*kernel.name));
            let mark = if standing.chosen { '*' } else { ' ' };
            println!("   {mark} {time:>9.2?}  {}", kernels.join(" + "));
        }
    }
    Ok(())
}

/// The result, and the mean time of a run.
fn timed(program: &Program, x: &Tensor) -> Result<(Tensor, Duration), pleach::Error> {
    let start = Instant::now();
    (1..RUNS).try_for_each(|_| program.run([("x", x)]).map(drop))?;
    let y = program.run([("x", x)])?["y"].clone();
    Ok((y, start.elapsed() / RUNS))
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_runs() {
        super::main().unwrap();
    }

    #[test]
    fn the_tutorial_quotes_it() {
        let lines = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let (tour, tutorial) =
            (lines(include_str!("tour.rs")), include_str!("../docs/tutorial.md"));
        let blocks = Vec::from_iter(tutorial.split("```rust").skip(1));
        assert!(!blocks.is_empty());
        for block in blocks {
            for part in lines(block.split_once("```").unwrap().0.trim()).split("\n\n") {
                assert!(tour.contains(part), "the tour lacks:\n{part}");
            }
        }
    }
}
