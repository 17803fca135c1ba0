//! Choices that are dictated, not weighed. Nothing is measured and no record is read, but gates
//! still hold, and a user's kernel is still checked.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use pleach_fusion::flow::{KernelCall, Region, Wired};
use pleach_plan::Device;
use rustc_hash::FxHashMap;

use crate::candidates::known_operands;
use crate::choices::cannot_run;
use crate::context::{Identity, identity};
use crate::{Candidates, Context, Decision, PlanningError, Selection, Standing};

/// Puts the wanted schedule first among the candidates for an arm's nth call, or says why it cannot.
pub(crate) type Wish<'a> = dyn Fn(usize, &mut Candidates) -> Result<(), String> + 'a;

pub(crate) struct Dictation<'a> {
    context: &'a Context<'a>,
    kernels: FxHashMap<Identity, Result<Arc<Candidates>, String>>,
}

impl<'a> Dictation<'a> {
    pub(crate) fn new(context: &'a Context<'a>) -> Self {
        Self { context, kernels: FxHashMap::default() }
    }

    /// The first of `arms` that can run, on the first of `devices` where one can. It is the last of
    /// the decisions, and the others say why not.
    pub(crate) fn first_runnable<'d>(
        &mut self,
        region: &Wired<Region>,
        devices: impl IntoIterator<Item = &'d Device>,
        arms: &[usize],
        wish: &Wish<'_>,
    ) -> Result<Vec<Decision>, PlanningError> {
        let mut decisions = Vec::new();
        for device in devices {
            let mut decision = Decision::unweighed(device, region.work.arms().len());
            for &arm in arms {
                decision.set(arm, self.stand(region, arm, device, wish)?);
                if let Standing::Ready(_) = decision.standings[arm] {
                    decisions.push(Decision { winner: Some(arm), ..decision });
                    return Ok(decisions);
                }
            }
            decisions.push(decision);
        }
        Ok(decisions)
    }

    fn stand(
        &mut self,
        region: &Wired<Region>,
        arm: usize,
        device: &Device,
        wish: &Wish<'_>,
    ) -> Result<Standing, PlanningError> {
        let context = self.context;
        if let Some((miss, why)) = context.refusal(region, arm, device)? {
            return Ok(Standing::refused(miss, why));
        }
        let mut kernels = Vec::new();
        for (position, call) in region.work.calls(arm)?.nodes.iter().enumerate() {
            let kernel = match self.kernels.entry(identity(&call.work, device)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let wish = |own: &mut Candidates| wish(position, own);
                    place.insert(wished(context, region, call, device, &wish)?)
                }
            };
            match kernel {
                Ok(kernel) => kernels.push(Arc::clone(kernel)),
                Err(why) => return Ok(Standing::refused(None, &*why)),
            }
        }
        Ok(Standing::Ready(kernels))
    }
}

/// The candidates for `call` as `wish` orders them, or why it cannot run on `device`.
fn wished(
    context: &Context<'_>,
    region: &Wired<Region>,
    call: &KernelCall,
    device: &Device,
    wish: &dyn Fn(&mut Candidates) -> Result<(), String>,
) -> Result<Result<Arc<Candidates>, String>, PlanningError> {
    let offered = Candidates::new(context, &call.work, device).map_err(|error| error.to_string());
    let mut kernel = match offered.and_then(|mut own| wish(&mut own).map(|()| own)) {
        Ok(kernel) => kernel,
        Err(why) => return Ok(Err(why)),
    };
    if let Some(entry) = kernel.entry().cloned() {
        kernel.schedules.truncate(1);
        let (variant, constants) = (kernel.compile(context, 0)?, known_operands(region, call, &[]));
        if let Err(cause) = context.check_adopted(&entry.kernel, &variant, &constants)? {
            return Ok(Err(format!("{} fails its check: {cause}", entry.kernel.name())));
        }
    }
    Ok(Ok(Arc::new(kernel)))
}

/// The selection that takes the last of each region's `decisions`.
pub(crate) fn take_last(
    context: &Context<'_>,
    devices: Vec<Device>,
    decisions: Vec<Vec<Decision>>,
) -> Result<Selection, PlanningError> {
    let mut regions = context.rewrite.regions.iter().zip(&decisions);
    if let Some((region, own)) = regions.find(|(_, all)| all.iter().all(|d| d.winner.is_none())) {
        return Err(cannot_run(region, own));
    }
    let places: Vec<usize> = decisions.iter().map(|all| all.len() - 1).collect();
    Selection::settle(context, devices, decisions, places.into_iter())
}

/// For tests: an arm and a schedule, each modulo how many there are.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Forced {
    pub arm: usize,
    pub schedule: usize,
    /// Whether the cuts and variations that only a search tries are among them.
    pub is_wide: bool,
}

/// For tests: what is `forced`, wherever it can run.
pub fn force(context: &Context<'_>, forced: Forced) -> Result<Selection, PlanningError> {
    let Forced { arm, schedule, is_wide } = forced;
    let devices = context.dispatcher().devices.usable(context.settings().placement)?;
    let wish = |_, kernel: &mut Candidates| {
        let offered = kernel.offered_at(context.sizes).into_iter().filter(|_| is_wide);
        let varied = Vec::from_iter(offered.flat_map(|own| kernel.variations(&own, context.sizes)));
        kernel.schedules.extend(varied.into_iter().map(|own| own.schedule));
        kernel.schedules = vec![kernel.schedules[schedule % kernel.schedules.len()].clone()];
        Ok(())
    };
    let mut dictation = Dictation::new(context);
    let decisions = context.rewrite.regions.flow.nodes.iter().map(|region| {
        let mut arms = context.arms_in_order(&region.work);
        let count = if is_wide { region.work.cuts().end } else { arms.len() };
        arms.insert(0, arm % count);
        dictation.first_runnable(region, &devices, &arms, &wish)
    });
    let decisions = decisions.collect::<Result<_, _>>()?;
    take_last(context, devices, decisions)
}
