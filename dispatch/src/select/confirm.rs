//! Confirms choices in runs of the whole plan.
//!
//! Timed alone, a kernel finds its operands in a cache and has the device to itself. So a few plans,
//! the *line-ups*, are run in turns with each launch timed in its place, and each contest takes what
//! was fastest there. The plan of those must then beat the untuned one, or that stands.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::flow::Signature;
use pleach_graph::Backing;
use pleach_plan::{Budget, Data, Device, Executor, Run, RunError, Seen, Watcher};
use pleach_platform::{Instant, Stopwatch};

use crate::check::Values;
use crate::{Candidates, Context, Decision, PlanningError, Selection, Standing, assemble};

/// Each plan is run this often at least and at most, and in between for about this long.
const TURNS: [usize; 2] = [7, 41];
const AMPLE: Duration = Duration::from_millis(500);

/// Whole runs are timed in bursts of about this length, with one wait each.
const BURST: Duration = Duration::from_millis(10);

/// The cost model's choice gives way only to what is faster by this factor.
const MARGIN: f64 = 1.01;

/// One way to run a region.
pub(super) struct Contender {
    pub(super) arm: usize,
    pub(super) kernels: Vec<Arc<Candidates>>,
}

/// Regions of one signature, and the ways to run them. The first is the cost model's.
pub(super) struct Contest {
    pub(super) regions: Vec<usize>,
    pub(super) contenders: Vec<Contender>,
}

impl PartialEq for Contender {
    fn eq(&self, other: &Self) -> bool {
        let mut pairs = self.kernels.iter().zip(&other.kernels);
        self.arm == other.arm && pairs.all(|(a, b)| a.schedule().name == b.schedule().name)
    }
}

/// For each contest, the position of its winner; `None` if the plan cannot be run on trial.
/// `inputs` are those of a run, or none.
pub(super) fn confirm(
    context: &Context<'_>,
    taken: &[Decision],
    devices: &[Device],
    contests: &[Contest],
    inputs: &[Data],
) -> Result<Option<Vec<usize>>, PlanningError> {
    if contests.iter().all(|own| own.contenders.len() == 1) {
        return Ok(Some(vec![0; contests.len()]));
    }
    let _alone = context.dispatcher().measuring.lock(context.interrupt)?;
    let inputs = placed_inputs(context, devices, inputs);
    let winners =
        inputs.and_then(|inputs| Track { context, taken, devices, contests, inputs }.winners());
    devices.iter().for_each(|device| device.runtime().trim());
    context.interrupt.check()?;
    let unconfirmed =
        |error: &_| tracing::warn!("choices are not confirmed in the whole plan: {error}");
    Ok(winners.inspect_err(unconfirmed).ok())
}

fn placed_inputs(
    context: &Context<'_>,
    devices: &[Device],
    given: &[Data],
) -> Result<Vec<Data>, PlanningError> {
    let dag = &context.rewrite.regions.dag;
    let count = dag.inputs().len();
    let mut inputs = given.to_vec();
    if inputs.len() != count {
        let whole = Signature::new(dag.clone(), vec![false; count], Backing::Generated);
        let made = context
            .input_maker(&whole, &vec![None; count])
            .make(context.sizes, Values::Positive)?;
        inputs = made.into_iter().map(Data::Host).collect();
    }
    let [device] = devices else { return Ok(inputs) };
    inputs.iter().map(|input| Ok(Data::Device(input.to_device(device)?))).collect()
}

struct Track<'a> {
    context: &'a Context<'a>,
    taken: &'a [Decision],
    devices: &'a [Device],
    contests: &'a [Contest],
    inputs: Vec<Data>,
}

/// Adds up the time of each region.
struct LaunchTimes(RefCell<Vec<f64>>);

impl Watcher for LaunchTimes {
    fn is_timed(&self) -> bool {
        true
    }

    fn see(&self, launch: &Seen<'_>) -> Result<(), RunError> {
        self.0.borrow_mut()[launch.describe().0] += launch.time.map_or(0.0, |time| time.ns);
        Ok(())
    }
}

impl Track<'_> {
    fn winners(&self) -> Result<Vec<usize>, PlanningError> {
        let (untuned, best) = (vec![0; self.contests.len()], self.fastest_in_place()?);
        let is_faster = best != untuned && self.is_faster(&best, &untuned)?;
        Ok(if is_faster { best } else { untuned })
    }

    fn fastest_in_place(&self) -> Result<Vec<usize>, PlanningError> {
        let counts = Vec::from_iter(self.contests.iter().map(|own| own.contenders.len()));
        let line_up = |nth: usize| Vec::from_iter(counts.iter().map(|count| nth % count));
        let line_ups = Vec::from_iter((0..counts.iter().copied().max().unwrap_or(0)).map(line_up));
        let mut times = Vec::from_iter(counts.iter().map(|&count| vec![Vec::new(); count]));
        self.in_turns(&line_ups, |nth, plan| {
            let launch_times = LaunchTimes(vec![0.0; self.taken.len()].into());
            self.run(plan, Some(&launch_times), 1)?;
            let by_region = launch_times.0.into_inner();
            for ((contest, times), &pick) in
                self.contests.iter().zip(&mut times).zip(&line_ups[nth])
            {
                times[pick].push(contest.regions.iter().map(|&region| by_region[region]).sum());
            }
            Ok(())
        })?;
        let fastest = |times: Vec<Vec<f64>>| {
            let mut typical = Vec::from_iter(times.into_iter().map(typical));
            typical[0] /= MARGIN;
            (0..typical.len()).min_by(|&a, &b| typical[a].total_cmp(&typical[b])).unwrap_or(0)
        };
        Ok(times.into_iter().map(fastest).collect())
    }

    fn is_faster(&self, line_up: &[usize], other: &[usize]) -> Result<bool, PlanningError> {
        let (mut times, mut runs) = ([Vec::new(), Vec::new()], [1; 2]);
        self.in_turns(&[line_up.to_vec(), other.to_vec()], |nth, plan| {
            let each = self.run(plan, None, runs[nth])? / runs[nth];
            runs[nth] = (BURST.div_duration_f64(each) as u32).clamp(1, 1000);
            times[nth].push(each.as_secs_f64());
            Ok(())
        })?;
        let [own, other] = times.map(typical);
        Ok(own < other)
    }

    /// Gives `sample` the plan of each of `line_ups` in turn, with its position, many times.
    fn in_turns(
        &self,
        line_ups: &[Vec<usize>],
        mut sample: impl FnMut(usize, &Executor) -> Result<(), PlanningError>,
    ) -> Result<(), PlanningError> {
        let plans = line_ups.iter().map(|own| self.plan(own)).collect::<Result<Vec<_>, _>>()?;
        let (start, [least, most]) = (Instant::now(), TURNS);
        let has_time = || start.elapsed() < AMPLE * plans.len() as u32;
        for _ in (0..most).take_while(|&turn| turn < least || has_time()) {
            self.context.interrupt.check()?;
            plans.iter().enumerate().try_for_each(|(nth, plan)| sample(nth, plan))?;
        }
        Ok(())
    }

    /// The plan with the contender at each position of `line_up`.
    fn plan(&self, line_up: &[usize]) -> Result<Executor, PlanningError> {
        let mut decisions = Vec::from_iter(self.taken.iter().map(|own| vec![own.clone()]));
        for (contest, &pick) in self.contests.iter().zip(line_up) {
            let Contender { arm, kernels } = &contest.contenders[pick];
            for &region in &contest.regions {
                decisions[region][0].set(*arm, Standing::Ready(kernels.clone()));
                decisions[region][0].winner = Some(*arm);
            }
        }
        let places = std::iter::repeat(0);
        let selection = Selection::settle(self.context, self.devices.into(), decisions, places)?;
        let plans = assemble(self.context, &selection.choices, &Arc::default())?;
        Ok(Executor::new(plans.plain.into(), Default::default(), &Budget::new(None)))
    }

    /// The time of so many `runs` in a row.
    fn run(
        &self,
        plan: &Executor,
        watcher: Option<&dyn Watcher>,
        runs: u32,
    ) -> Result<Duration, RunError> {
        let start = Stopwatch::start();
        for _ in 0..runs {
            let mut run = Run { watcher, ignores_faults: true, ..Run::new(self.context.sizes) };
            plan.with_workspace(|own| own.run(&mut run, &self.inputs, &mut |_| Ok(())))?;
        }
        self.devices.iter().try_for_each(|device| device.runtime().wait())?;
        Ok(start.elapsed())
    }
}

/// The lower quartile. Disturbances only ever add time, and the first run is cold.
fn typical(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 4]
}
