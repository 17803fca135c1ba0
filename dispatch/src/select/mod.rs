//! Choices that are weighed, by measurement and by the cost model.
//!
//! Each region is first decided on each device from what is on record. Tuning then goes over the
//! devices, the most promising first, and over the regions, the costliest first. Placement follows,
//! and then any [search].

mod confirm;
mod decide;
mod measure;
mod placement;
mod recall;
mod search;

use std::sync::Arc;
use std::time::Duration;

use pleach_fusion::flow::{KernelCall, Region, Wired, bytes_of};
use pleach_graph::{Sizes, Tensor};
use pleach_kernel::DeviceError;
use pleach_plan::{Data, Device};
use pleach_platform::Instant;
use rustc_hash::{FxHashMap, FxHashSet};

use self::measure::Spent;
use self::placement::{place, transfer_ns};
use crate::candidates::known_operands;
use crate::choices::cannot_run;
use crate::context::{Identity, identity};
use crate::floors::calibrate;
use crate::{Candidates, Context, Decision, Placement, PlanningError, Progress, Residence};
use crate::{Selection, Standing, TuningRecord};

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
    /// Also tune the regions in which an adopted kernel is on offer.
    Contests,
    /// Also tune all that is not on record.
    Measure,
}

/// What choices are asked for.
#[derive(Clone, Copy)]
pub struct Brief<'a> {
    /// Where regions may run.
    pub placement: Placement,
    /// Where the inputs and outputs are.
    pub residence: &'a Residence,
    /// How much to do.
    pub effort: Effort,
    /// Those of the run that waits for the choices, if there is one.
    pub inputs: &'a [Data],
    /// The selection for a bucket beside this one. Its winners go before the cost model's.
    pub neighbour: Option<&'a Selection>,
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
    /// By region's signature: what runs of a whole plan have said of its arms.
    verdicts: FxHashMap<Identity, Option<Arc<TuningRecord>>>,
    spent: Spent,
    /// The neighbour's winners.
    nearby: FxHashMap<Identity, &'a str>,
    /// Whether its pace has kept it from tuning some kernel.
    has_left_some: bool,
}

/// The best choices that `brief` allows.
pub fn select(context: &Context<'_>, brief: Brief<'_>) -> Result<Selection, PlanningError> {
    let Brief { placement, residence, effort, .. } = brief;
    let (mut selector, flow) = (Selector::new(context, brief), &context.rewrite.regions.flow);
    let devices = selector.devices(placement, residence)?;
    devices.iter().for_each(|device| calibrate(context, device, false));
    let recall = |region| {
        devices.iter().map(|device| selector.decide(region, device, Effort::Recall)).collect()
    };
    let mut decisions: Vec<Vec<_>> = flow.nodes.iter().map(recall).collect::<Result<_, _>>()?;
    let is_open = decisions.iter().flatten().any(|decision| decision.is_open);
    if effort != Effort::Recall && is_open {
        selector.tune_all(&devices, &mut decisions, effort)?;
        let has_choice = effort == Effort::Measure && devices.len() > 1;
        devices.iter().for_each(|device| calibrate(context, device, has_choice));
    }
    // Regions that a full effort leaves open are hopeless on their device.
    let open = flow.nodes.iter().zip(&decisions).filter(|(region, all)| {
        let was_reached = effort.reaches(&region.work) && !selector.has_left_some;
        !was_reached && all.iter().any(|decision| decision.is_open)
    });
    let has_open_contests = open.clone().any(|(region, _)| region.work.offers_adopted());
    let is_open = open.count() > 0;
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
    let is_patient = effort == Effort::Measure && context.interrupt.pace.is_none();
    if is_patient && context.settings().tuning.search {
        let mut taken =
            Vec::from_iter(decisions.iter().zip(&places).map(|(all, &i)| all[i].clone()));
        selector.search(&mut taken, &devices, brief.inputs)?;
        for ((all, &place), own) in decisions.iter_mut().zip(&places).zip(taken) {
            all[place] = own;
        }
    }
    let selection = Selection::settle(context, devices, decisions, places.into_iter())?;
    Ok(Selection { is_open, has_open_contests, ..selection })
}

impl Effort {
    fn reaches(self, region: &Region) -> bool {
        self == Self::Measure || self == Self::Contests && region.offers_adopted()
    }
}

impl<'a> Selector<'a> {
    fn new(context: &'a Context<'a>, brief: Brief<'a>) -> Self {
        // A search must know the cost model's own choice.
        let neighbour = brief.neighbour.filter(|_| !context.settings().tuning.search);
        let nearby = neighbour.into_iter().flat_map(|own| &own.decisions).flatten();
        let nearby = nearby.flat_map(Decision::kernels).filter(|own| own.time().is_some());
        let nearby =
            nearby.map(|own| (identity(&own.signature, &own.device), &*own.schedule().name));
        let large_inputs = brief.inputs.iter().map(|input| match input {
            Data::Host(tensor) if input.bytes() >= LARGE_INPUT_BYTES => Some(tensor.clone()),
            _ => None,
        });
        let left = context.interrupt.deadline.map(|end| end.duration_since(Instant::now()));
        let allowed = context.settings().tuning.budget.into_iter().chain(left).min();
        let weight_bytes = context.rewrite.regions.weights_read(context.sizes);
        let (large_inputs, (kernels, floors, verdicts, spent)) =
            (large_inputs.collect(), Default::default());
        Self {
            context,
            large_inputs,
            allowed,
            weight_bytes,
            kernels,
            floors,
            verdicts,
            spent,
            nearby: nearby.collect(),
            has_left_some: false,
        }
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
        effort: Effort,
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
                    && effort.reaches(&regions[region].work)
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
