//! Selection: a device, an arm and kernels for every site, at one set of sizes.
//!
//! Each site is first decided on each device from what is on record. Tuning then goes over the
//! devices, the most promising first, and over the sites, the costliest first. Placement comes last.

mod decide;
mod gates;
mod measure;
mod pick;
mod picker;
mod placement;
mod replay;

use std::sync::Arc;

pub(crate) use decide::{Decision, Effort, Standing};
pub(crate) use pick::{Means, Pick, bytes_of};
pub(crate) use placement::Residence;
use pleach_graph::Sizes;
use pleach_kernel::DeviceError;
pub(crate) use replay::replay;
use rustc_hash::{FxHashMap, FxHashSet};

use self::picker::Picker;
use self::placement::{place, transfer_ns};
use crate::site::{Optimized, Site};
use crate::tune::Grounds;
use crate::{Device, Error, Placement, Progress, Settings};

/// A graph whose floor on the CPU is below this stays there, and no GPU is opened for it: going to
/// a GPU and back takes about as long.
const SMALL_GRAPH_NS: f64 = 150e3;

/// What was decided at one site.
pub(crate) struct Choice {
    /// The decision on each device that was considered.
    pub(crate) decisions: Vec<Decision>,
    /// Which of them runs.
    pub(crate) chosen: usize,
}

impl Choice {
    pub(crate) fn decision(&self) -> &Decision {
        &self.decisions[self.chosen]
    }

    pub(crate) fn arm(&self) -> usize {
        self.decision().winner.expect("a site is only placed where it can run")
    }
}

pub(crate) struct Selection {
    pub(crate) choices: Vec<Choice>,
    pub(crate) devices: Vec<Device>,
    /// Whether tuning might change it.
    pub(crate) is_open: bool,
}

pub(crate) fn select(
    grounds: Grounds<'_>,
    settings: &Settings,
    optimized: &Optimized,
    residence: &Residence,
    effort: Effort,
    cancelled: &(dyn Fn() -> bool + Sync),
) -> Result<Selection, Error> {
    let mut picker = Picker::new(grounds, settings, optimized, cancelled);
    let devices = picker.devices(residence)?;
    let sites = &optimized.sites.steps;
    let recall =
        |site| devices.iter().map(|device| picker.decide(site, device, Effort::Recall)).collect();
    let mut decisions: Vec<Vec<Decision>> = sites.iter().map(recall).collect::<Result<_, _>>()?;
    let is_open =
        |decisions: &[Vec<Decision>]| decisions.iter().flatten().any(|decision| decision.is_open);
    if effort == Effort::Measure && is_open(&decisions) {
        picker.tune_all(&devices, &mut decisions)?;
    }
    for (site, decisions) in sites.iter().zip(&decisions) {
        if decisions.iter().all(|decision| decision.winner.is_none()) {
            return Err(cannot_run(&site.work, decisions));
        }
    }
    let places = match devices.len() {
        1 => vec![0; sites.len()],
        _ => place(&optimized.sites, &devices, residence, grounds.sizes, |site, device| {
            let own = &decisions[site][device];
            let is_outpinned = decisions[site].iter().any(|other| other.pins() > own.pins());
            if is_outpinned { f64::INFINITY } else { own.expected_ns() }
        }),
    };
    let is_open = effort == Effort::Recall && is_open(&decisions);
    let choices =
        decisions.into_iter().zip(places).map(|(decisions, chosen)| Choice { decisions, chosen });
    Ok(Selection { choices: choices.collect(), devices, is_open })
}

impl Picker<'_> {
    fn devices(&mut self, residence: &Residence) -> Result<Vec<Device>, Error> {
        let (dispatcher, optimized) = (self.grounds.dispatcher, self.optimized);
        if self.settings.placement == Placement::Auto
            && residence.on_gpus.is_empty()
            && !optimized.has_pins()
            && let Ok(cpus) = dispatcher.usable_devices(Placement::Cpu)
        {
            let floors =
                optimized.sites.steps.iter().map(|site| self.floor_ns(&site.work.region, &cpus[0]));
            if floors.sum::<f64>() < SMALL_GRAPH_NS {
                return Ok(cpus);
            }
        }
        dispatcher.usable_devices(self.settings.placement)
    }

    fn tune_all(
        &mut self,
        devices: &[Device],
        decisions: &mut [Vec<Decision>],
    ) -> Result<(), Error> {
        let (sites, sizes) = (&self.optimized.sites.steps, self.grounds.sizes);
        let mut order: Vec<usize> = (0..devices.len()).collect();
        let total =
            |device: usize| decisions.iter().map(|site| site[device].expected_ns()).sum::<f64>();
        order.sort_by(|&a, &b| total(a).total_cmp(&total(b)));
        let mut progress = Progress { done: 0, total: sites.len() * devices.len() };
        for device in order {
            let mut due = self.costliest_first(decisions, device);
            due.retain(|&site| {
                decisions[site][device].is_open
                    && !is_hopeless(&sites[site].work, &decisions[site], device, sizes)
            });
            progress.done += sites.len() - due.len();
            self.report(progress);
            let mut seen = FxHashSet::default();
            let leaders = due.iter().flat_map(|&site| decisions[site][device].picks());
            let leaders: Vec<_> =
                leaders.filter(|pick| seen.insert(Arc::as_ptr(pick))).cloned().collect();
            let compiled = self.compile_ahead(&leaders);
            for &site in &due {
                decisions[site][device] =
                    self.decide(&sites[site], &devices[device], Effort::Measure)?;
                progress.done += 1;
                self.report(progress);
            }
            // Winners are claimed while the candidates are alive, so none is compiled twice.
            for pick in due.iter().flat_map(|&site| decisions[site][device].picks()) {
                if pick.time().is_some() && !matches!(pick.means, Means::Host) {
                    pick.build(self.grounds.dispatcher)?;
                }
            }
            drop(compiled);
        }
        Ok(())
    }

    /// The sites, by the time that all those of the same structure take together.
    fn costliest_first(&self, decisions: &[Vec<Decision>], device: usize) -> Vec<usize> {
        let region = |site: usize| Arc::as_ptr(&self.optimized.sites.steps[site].work.region);
        let mut costs = FxHashMap::<_, f64>::default();
        for (site, decisions) in decisions.iter().enumerate() {
            *costs.entry(region(site)).or_default() += decisions[device].expected_ns();
        }
        let mut order: Vec<usize> = (0..decisions.len()).collect();
        order.sort_by(|&a, &b| costs[&region(b)].total_cmp(&costs[&region(a)]));
        order
    }

    fn report(&self, progress: Progress) {
        if let Some(report) = &self.settings.tuning.progress {
            (report.0)(progress);
        }
    }
}

/// Whether another device was measured to be faster than the floor on `device`, even with all the
/// site's operands moved there and back.
fn is_hopeless(site: &Site, decisions: &[Decision], device: usize, sizes: &Sizes) -> bool {
    let (region, own) = (&site.region, &decisions[device].device);
    let all: f64 =
        region.input_types().chain(region.output_types()).map(|ty| bytes_of(ty, sizes)).sum();
    let moved = all - region.constant_bytes(sizes);
    let floor_ns = own.floor_ns(region.work(sizes));
    decisions.iter().filter(|rival| rival.device != *own).any(|rival| {
        let (there, back) = (Some(&rival.device), Some(own));
        let detour = transfer_ns(moved, back, there).max(transfer_ns(moved, there, back));
        rival.leader().and_then(Standing::measured_ns).is_some_and(|ns| ns + detour < floor_ns)
    })
}

fn cannot_run(site: &Site, decisions: &[Decision]) -> Error {
    let reasons = decisions.iter().map(|decision| match &decision.standings[0] {
        Standing::Refused { why, .. } => format!("on {}: {why}", decision.device.name()),
        _ => format!("on {}", decision.device.name()),
    });
    let (ops, reasons) =
        (&site.region.fingerprint().summary, reasons.collect::<Vec<_>>().join("; nor "));
    DeviceError::Unsupported(format!("{ops} at {} cannot run {reasons}", site.origin)).into()
}
