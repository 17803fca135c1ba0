//! From a program and its newest plan to an explanation.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pleach_dispatch::{Candidates, Compiler, Decision, Floors, Needs, Rewrite, Standing};
use pleach_fusion::flow::{Wire, adopted_in, kernel_count};
use pleach_graph::Backing;
use pleach_plan::Outline;

use super::text::Time;
use super::{
    ArmReport, ChoiceReport, Explanation, KernelReport, PlanReport, RegionReport, StandingReport,
    UnmatchedReport,
};
use crate::Error;
use crate::planner::{Bucket, Planner};

impl Explanation {
    /// That of a program with these `planners`, which are for the blocks of `outline` if there is one.
    /// Unless it `measures_rates`, floors rest on those that are on record, and on guesses.
    pub(crate) fn new(
        planners: &[Arc<Planner>],
        outline: Option<&Outline>,
        measures_rates: bool,
    ) -> Result<Self, Error> {
        let Some(outline) = outline else { return Self::of(&planners[0], measures_rates) };
        let mut whole = Self { graph: outline.to_string(), ..Self::default() };
        for (number, planner) in planners.iter().enumerate() {
            whole.add_block(number, Self::of(planner, measures_rates)?, outline);
        }
        Ok(whole)
    }

    fn add_block(&mut self, number: usize, mut block: Self, outline: &Outline) {
        let reads = block.regions.iter_mut().flat_map(|region| &mut region.reads);
        reads.for_each(|read| *read += self.regions.len());
        self.regions.append(&mut block.regions);
        self.refusals.append(&mut block.refusals);
        let is_missed =
            |own: &UnmatchedReport| self.unmatched.iter().any(|it| it.kernel == own.kernel);
        block.unmatched.retain(|own| number == 0 || is_missed(own));
        (self.unmatched, self.memory) = (block.unmatched, block.memory);
        self.graph += &format!("\n\nblock {number}:\n{}", block.graph.trim_end());
        let Some(plan) = block.plan else { return };
        let all = self.plan.get_or_insert_with(|| PlanReport {
            sizes: BTreeMap::new(),
            launches: 0,
            peak_bytes: 0,
            steps: outline.to_string(),
        });
        all.sizes.extend(plan.sizes);
        (all.launches, all.peak_bytes) =
            (all.launches + plan.launches, all.peak_bytes + plan.peak_bytes);
        all.steps += &format!("\n\nblock {number}:\n{}", plan.steps);
    }

    fn of(planner: &Planner, measures_rates: bool) -> Result<Self, Error> {
        let rewrite = planner.rewrite()?;
        let bucket = planner.newest().filter(|bucket| Arc::ptr_eq(&bucket.rewrite, &rewrite));
        let (regions, bucket) = (&rewrite.regions.flow.nodes, bucket.as_deref());
        let quieten = |timing: &mut dyn FnMut()| planner.shared.traffic.undisturbed(timing);
        let floors = Floors {
            dispatcher: &planner.shared.dispatcher,
            weight_bytes: bucket
                .map_or(0.0, |own| rewrite.regions.weights_read(&own.request.sizes)),
            quieten: measures_rates.then_some(&quieten),
        };
        let report = |i| region_report(&planner.compiler, &rewrite, i, &floors, bucket);
        Ok(Self {
            regions: (0..regions.len()).map(report).collect(),
            refusals: rewrite.regions.refusals.iter().map(ToString::to_string).collect(),
            unmatched: unmatched(planner, &rewrite)?,
            plan: bucket.map(plan_report).transpose()?,
            memory: planner.shared.memory_records.lock().iter().cloned().collect(),
            graph: rewrite.regions.dag.abridged().to_string(),
        })
    }
}

/// Why each adopted kernel that `rewrite` does not offer has no place in the graph.
fn unmatched(planner: &Planner, rewrite: &Rewrite) -> Result<Vec<UnmatchedReport>, Error> {
    let table = planner.shared.dispatcher.table.load_full();
    let entries = table.entries.values().filter(|entry| !rewrite.offers(entry.id));
    let templates: Vec<_> = entries.clone().map(|entry| &*entry.kernel.template).collect();
    let not_offered =
        "it matches, but is not offered: fusion is off, or the match cannot be cut out";
    let near_misses = pleach_fusion::near_misses(&planner.source, &templates)?;
    let reports = entries.zip(near_misses).map(|(entry, near_miss)| UnmatchedReport {
        kernel: entry.kernel.name().into(),
        why: near_miss.map_or_else(|| not_offered.into(), |near_miss| near_miss.to_string()),
    });
    Ok(reports.collect())
}

fn plan_report(bucket: &Bucket) -> Result<PlanReport, Error> {
    let (plan, sizes) = (bucket.plan(), &bucket.request.sizes);
    let in_place = bucket.in_place.as_ref().map(|own| format!("\n\nin a session:\n{}", own.plan()));
    Ok(PlanReport {
        sizes: sizes.iter().map(|(name, size)| (name.to_string(), size)).collect(),
        launches: plan.count_launches(sizes)?,
        peak_bytes: plan.peak_bytes(sizes)?,
        steps: plan.to_string() + &in_place.unwrap_or_default(),
    })
}

fn region_report(
    compiler: &Compiler,
    rewrite: &Rewrite,
    position: usize,
    floors: &Floors<'_>,
    bucket: Option<&Bucket>,
) -> RegionReport {
    let wired = &rewrite.regions.flow.nodes[position];
    let (region, signature) = (&wired.work, &wired.work.signature);
    let reads = wired.inputs.iter().filter_map(|wire| match wire {
        Wire::Made(value) => Some(rewrite.regions.flow.maker(*value)),
        _ => None,
    });
    let choice = bucket.map(|Bucket { selection, request, .. }| {
        let kernels = selection.taken(position).kernels().iter().map(|own| &*own.signature);
        let needs = Needs::of(signature, kernels, &request.sizes);
        let choice = &selection.choices.regions[position];
        ChoiceReport {
            key: signature.key(&request.sizes),
            arm: choice.arm,
            device: choice.device.kind(),
            device_name: choice.device.name().into(),
            time_ns: selection.taken(position).leader().and_then(Standing::measured_ns),
            floor_ns: floors.floor_ns(&choice.device, &needs),
        }
    });
    let standings = |arm: usize, Bucket { selection, .. }: &Bucket| {
        let choice = &selection.choices.regions[position];
        let is_chosen =
            |decision: &Decision| (&decision.device, arm) == (&choice.device, choice.arm);
        let decisions = selection.decisions[position].iter();
        decisions.map(|own| standing_report(compiler, own, arm, is_chosen(own))).collect()
    };
    let name = |backing: &Backing| match backing {
        Backing::Generated => None,
        Backing::Adopted { name, .. } => Some(name.to_string()),
    };
    let weighed = bucket.iter().flat_map(|own| &own.selection.decisions[position]);
    let count = weighed.map(|own| own.standings.len()).fold(region.arms().len(), usize::max);
    let arms =
        (0..count).map(|number| (number, region.arm(number))).map(|(number, arm)| ArmReport {
            gate: arm.gate.clone(),
            kernel_count: kernel_count(arm),
            adopted: adopted_in(arm).filter_map(name).collect(),
            standings: bucket.map_or_else(Vec::new, |bucket| standings(number, bucket)),
        });
    RegionReport {
        ops: signature.summary().into(),
        origin: region.origin.to_string(),
        inputs: signature.input_types().map(ToString::to_string).collect(),
        outputs: signature.output_types().map(ToString::to_string).collect(),
        reads: reads.collect::<BTreeSet<_>>().into_iter().collect(),
        pattern: signature.body().to_string(),
        arms: arms.collect(),
        choice,
    }
}

fn standing_report(
    compiler: &Compiler,
    decision: &Decision,
    arm: usize,
    chosen: bool,
) -> StandingReport {
    let standing = decision.standings.get(arm).unwrap_or(&Standing::Unweighed);
    StandingReport {
        device: decision.device.kind(),
        device_name: decision.device.name().into(),
        chosen,
        time_ns: standing.measured_ns(),
        dismissal: match standing {
            Standing::Ready(_) => None,
            Standing::Behind { floor_ns } => {
                Some(format!("behind: it takes at least {}", Time(*floor_ns)))
            }
            Standing::Refused { why, .. } => Some(format!("refused: {why}")),
            Standing::Unweighed => Some("not weighed".into()),
        },
        kernels: standing.kernels().iter().map(|kernel| kernel_report(compiler, kernel)).collect(),
    }
}

fn kernel_report(compiler: &Compiler, kernel: &Candidates) -> KernelReport {
    let schedule = kernel.schedule();
    KernelReport {
        ops: kernel.signature.summary().into(),
        name: kernel.source(&schedule.name).to_owned(),
        generic: schedule.generic,
        floor_ns: kernel.floor_ns,
        record: kernel.record.clone(),
        compiled: compiler.alive(&kernel.signature, &kernel.device, &schedule.name),
    }
}
