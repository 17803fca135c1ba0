//! Choices that are weighed, by measurement and by the cost model.
//!
//! Each region is first decided on each device from what is on record. Tuning then goes over the
//! devices, the most promising first, and over the regions, the costliest first. Placement comes last.

mod decide;
mod measure;
mod placement;
mod recall;

use std::sync::Arc;
use std::time::{Duration, Instant};

use pleach_fusion::flow::{KernelCall, Region, Wired, bytes_of};
use pleach_graph::{Sizes, Tensor};
use pleach_kernel::DeviceError;
use pleach_plan::{Data, Device};
use rustc_hash::{FxHashMap, FxHashSet};

use self::measure::Spent;
use self::placement::{place, transfer_ns};
use self::recall::weights_read;
use crate::candidates::known_operands;
use crate::choices::cannot_run;
use crate::context::Identity;
use crate::{Candidates, Context, Decision, Placement, PlanningError, Progress, Residence};
use crate::{Selection, Standing};

/// A graph whose floor on the CPU is below this stays there, and no GPU is opened for it: going to
/// a GPU and back takes about as long.
const SMALL_GRAPH_NS: f64 = 150e3;

/// From this size up, trials read a run's own input, since a made-up one would double its memory.
const LARGE_INPUT_BYTES: usize = 32 << 20;

/// How much is done to choose well.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Use what is on record.
    Recall,
    /// Also tune what is not.
    Measure,
}

struct Selector<'a> {
    context: &'a Context<'a>,
    /// By input of the program: the run's own value, where trials are to read that.
    large_inputs: Vec<Option<Tensor>>,
    /// The budget, or the time to the deadline if that is less.
    allowed: Option<Duration>,
    /// The bytes of constants that one run reads.
    weight_bytes: f64,
    kernels: FxHashMap<Identity, Result<Arc<Candidates>, DeviceError>>,
    floors: FxHashMap<Identity, f64>,
    spent: Spent,
}

/// The best choices that `effort` finds within `placement`. `inputs` are those of the run that
/// waits for them, if there is one.
pub fn select(
    context: &Context<'_>,
    placement: Placement,
    residence: &Residence,
    effort: Effort,
    inputs: &[Data],
) -> Result<Selection, PlanningError> {
    let (mut selector, flow) = (Selector::new(context, inputs), &context.rewrite.regions.flow);
    let devices = selector.devices(placement, residence)?;
    let recall = |region| {
        devices.iter().map(|device| selector.decide(region, device, Effort::Recall)).collect()
    };
    let mut decisions: Vec<Vec<_>> = flow.nodes.iter().map(recall).collect::<Result<_, _>>()?;
    let is_open = decisions.iter().flatten().any(|decision| decision.is_open);
    if effort == Effort::Measure && is_open {
        selector.tune_all(&devices, &mut decisions)?;
    }
    for (region, decisions) in flow.nodes.iter().zip(&decisions) {
        if decisions.iter().all(|decision| decision.winner.is_none()) {
            return Err(cannot_run(&region.work, decisions));
        }
    }
    let places = match devices.len() {
        1 => vec![0; flow.nodes.len()],
        _ => place(flow, &devices, residence, context.sizes, |region, device| {
            let (all, own) = (&decisions[region], &decisions[region][device]);
            let must_yield = all.iter().any(|other| other.forced_kernels() > own.forced_kernels());
            if must_yield { f64::INFINITY } else { own.expected_ns() }
        }),
    };
    let selection = Selection::settle(context, devices, decisions, places.into_iter())?;
    Ok(Selection { is_open: is_open && effort == Effort::Recall, ..selection })
}

impl<'a> Selector<'a> {
    fn new(context: &'a Context<'a>, inputs: &[Data]) -> Self {
        let large_inputs = inputs.iter().map(|input| match input {
            Data::Host(tensor) if input.bytes() >= LARGE_INPUT_BYTES => Some(tensor.clone()),
            _ => None,
        });
        let left = context.interrupt.deadline.map(|end| end.duration_since(Instant::now()));
        let allowed = context.settings().tuning.budget.into_iter().chain(left).min();
        let regions = context.rewrite.regions.iter();
        let weight_bytes = regions.map(|own| weights_read(&own.signature, context.sizes)).sum();
        let (large_inputs, (kernels, floors, spent)) = (large_inputs.collect(), Default::default());
        Self { context, large_inputs, allowed, weight_bytes, kernels, floors, spent }
    }

    /// The real operands that trials of `call` read. A user's kernel is tried at other sizes too.
    fn known(&self, region: &Wired<Region>, call: &KernelCall) -> Vec<Option<Tensor>> {
        let is_adopted = self.context.rewrite.entry(call.work.backing()).is_some();
        known_operands(region, call, if is_adopted { &[] } else { &self.large_inputs })
    }

    fn devices(
        &mut self,
        placement: Placement,
        residence: &Residence,
    ) -> Result<Vec<Device>, PlanningError> {
        let (devices, rewrite) = (&self.context.dispatcher().devices, self.context.rewrite);
        if placement == Placement::Auto
            && residence.on_gpus.is_empty()
            && !rewrite.has_constraints()
            && let Ok(cpus) = devices.usable(Placement::Cpu)
        {
            let floors = rewrite.regions.iter().map(|own| self.floor_ns(&own.signature, &cpus[0]));
            if floors.sum::<f64>() < SMALL_GRAPH_NS {
                return Ok(cpus);
            }
        }
        devices.usable(placement)
    }

    fn tune_all(
        &mut self,
        devices: &[Device],
        decisions: &mut [Vec<Decision>],
    ) -> Result<(), PlanningError> {
        let (regions, sizes) = (&self.context.rewrite.regions.flow.nodes, self.context.sizes);
        let mut order: Vec<usize> = (0..devices.len()).collect();
        let total =
            |device: usize| decisions.iter().map(|all| all[device].expected_ns()).sum::<f64>();
        order.sort_by(|&a, &b| total(a).total_cmp(&total(b)));
        let mut progress = Progress { done: 0, total: regions.len() * devices.len() };
        for device in order {
            let mut due = costliest_first(regions, decisions, device);
            due.retain(|&region| {
                decisions[region][device].is_open
                    && !is_hopeless(&regions[region].work, &decisions[region], device, sizes)
            });
            progress.done += regions.len() - due.len();
            self.report(progress);
            let mut seen = FxHashSet::default();
            let leaders = due.iter().flat_map(|&region| decisions[region][device].kernels());
            let leaders = leaders.filter(|kernel| seen.insert(Arc::as_ptr(kernel))).cloned();
            self.compile_ahead(&leaders.collect::<Vec<_>>());
            for &region in &due {
                decisions[region][device] =
                    self.decide(&regions[region], &devices[device], Effort::Measure)?;
                progress.done += 1;
                self.report(progress);
            }
        }
        Ok(())
    }

    fn report(&self, progress: Progress) {
        if let Some(report) = &self.context.settings().tuning.progress {
            (report.0)(progress);
        }
    }
}

/// The regions, by the time that all those of the same signature take together on `device`.
fn costliest_first(
    regions: &[Wired<Region>],
    decisions: &[Vec<Decision>],
    device: usize,
) -> Vec<usize> {
    let signature = |region: usize| Arc::as_ptr(&regions[region].work.signature);
    let mut costs = FxHashMap::<_, f64>::default();
    for (region, decisions) in decisions.iter().enumerate() {
        *costs.entry(signature(region)).or_default() += decisions[device].expected_ns();
    }
    let mut order: Vec<usize> = (0..decisions.len()).collect();
    order.sort_by(|&a, &b| costs[&signature(b)].total_cmp(&costs[&signature(a)]));
    order
}

/// Whether another device was measured to be faster than the floor on `device`, even with all the
/// region's operands moved there and back.
fn is_hopeless(region: &Region, decisions: &[Decision], device: usize, sizes: &Sizes) -> bool {
    let (signature, own) = (&region.signature, &decisions[device].device);
    let all: f64 = signature.operand_types().map(|ty| bytes_of(ty, sizes)).sum();
    let moved = all - signature.constant_bytes(sizes);
    let floor_ns = own.floor_ns(signature.work(sizes));
    decisions.iter().filter(|rival| rival.device != *own).any(|rival| {
        let (there, back) = (Some(&rival.device), Some(own));
        let detour = transfer_ns(moved, back, there).max(transfer_ns(moved, there, back));
        rival.leader().and_then(Standing::measured_ns).is_some_and(|ns| ns + detour < floor_ns)
    })
}
