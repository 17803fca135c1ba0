//! From choices to plans.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pleach_fusion::flow::bucket;
use pleach_graph::Sizes;
use pleach_plan::{Launchable, Overwriting, Plan, SizeRules, Tasks, lay_out};
use rustc_hash::FxHashMap;

use crate::{Auditor, Choices, Context, PlanningError};

/// The plans for one set of choices. They share their kernels and weights.
pub struct Plans {
    /// The one that leaves its inputs alone.
    pub plain: Plan,
    /// One that writes state in place, if any can be.
    pub in_place: Option<Plan>,
    /// One for each signature that an adopted kernel computes.
    pub auditors: Vec<Auditor>,
}

/// The plans that carry out `choices`, for the sizes that `rules` allow.
pub fn assemble(
    context: &Context<'_>,
    choices: &Choices,
    rules: &Arc<SizeRules>,
) -> Result<Plans, PlanningError> {
    let (regions, mut arms, mut known) =
        (&context.rewrite.regions, Vec::new(), FxHashMap::default());
    let mut auditors = Vec::new();
    for (region, choice) in regions.iter().zip(&choices.regions) {
        let mut kernels = Vec::with_capacity(choice.kernels.len());
        for (call, chosen) in region.calls(choice.arm)?.nodes.iter().zip(&choice.kernels) {
            kernels.push(Arc::clone(match known.entry(Arc::as_ptr(chosen)) {
                Entry::Occupied(kernel) => kernel.into_mut(),
                Entry::Vacant(place) => {
                    let kernel =
                        context.launchable(&call.work, &choice.device, &chosen.schedule)?;
                    let Launchable { signature, device, .. } = &kernel;
                    if context.rewrite.entry(signature.backing()).is_some() {
                        let dispatcher = &context.compiler.dispatcher;
                        auditors.push(Auditor::new(dispatcher, signature, device, context.sizes));
                    }
                    let (guard, expected_ns) =
                        (context.guard(signature, device)?, chosen.expected_ns);
                    place.insert(Arc::new(Launchable { guard, expected_ns, ..kernel }))
                }
            }));
        }
        arms.push((choice.arm, kernels));
    }
    let (tasks, weights) = (Tasks::new(regions, arms.into_iter())?, &context.compiler.weights);
    let (tasks, plain) = fitted(context, tasks.tidied(context.sizes)?, rules)?;
    let (limit, has_state) = (context.compiler.max_memory, !regions.dag.updates().is_empty());
    let journal = |writer: &_, kernel: &_| context.compile_journal(writer, kernel);
    let overwriting =
        if context.keeps_journal { Overwriting::Journaled(&journal) } else { Overwriting::Freely };
    let in_place = has_state.then(|| lay_out(&tasks, weights, rules, context.sizes, overwriting));
    let fits = |plan: &Plan| {
        limit.is_none_or(|limit| plan.peak_bytes(context.sizes).is_ok_and(|own| own <= limit))
    };
    let in_place =
        in_place.transpose()?.filter(|plan| !plan.overwritten_inputs().is_empty() && fits(plan));
    context.dispatcher().counters.planned.fetch_add(1, Relaxed);
    Ok(Plans { plain, in_place, auditors })
}

/// `tasks` and their plan, with as little computed again as keeps the largest sizes of the bucket within
/// the limit on memory, or else these sizes. If nothing does, they stay as they are.
fn fitted(
    context: &Context<'_>,
    tasks: Tasks,
    rules: &Arc<SizeRules>,
) -> Result<(Tasks, Plan), PlanningError> {
    let plan = |tasks: &Tasks| {
        lay_out(tasks, &context.compiler.weights, rules, context.sizes, Overwriting::Never)
    };
    let plain = plan(&tasks)?;
    let Some(limit) = context.compiler.max_memory else { return Ok((tasks, plain)) };
    let largest: Sizes =
        context.sizes.iter().map(|(name, size)| (name.clone(), bucket(size))).collect();
    for sizes in [&largest, context.sizes] {
        let (Ok(mut needed), Ok(mut alive)) = (plain.peak_bytes(sizes), tasks.peak_bytes(sizes))
        else {
            continue;
        };
        if needed <= limit {
            break;
        }
        // Buffers do not fit their values exactly, so the excess may have to come off several times.
        while let Some(lower) =
            alive.checked_sub((needed - limit).clamp(alive / 32 + 1, alive / 4 + 1))
            && let Some(leaner) = tasks.within(lower, sizes)?
        {
            let plan = plan(&leaner)?;
            (needed, alive) = (plan.peak_bytes(sizes)?, lower);
            if needed <= limit {
                return Ok((leaner, plan));
            }
        }
    }
    Ok((tasks, plain))
}
