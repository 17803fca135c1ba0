//! How many runs a GPU takes *on trust*: before it is known whether they are due.

use crate::Plan;

/// The least that a launch adds to a run on a GPU, in nanoseconds.
const LEAST_RUN_NS: f64 = 10e3;

/// Runs so long that a wait is less than this part of one are not worth losing.
const LEAST_WAIT: f64 = 0.02;

/// How many runs of `plan` take as long as a wait for its GPU, if they can be taken on trust. To keep
/// the way back, so many bytes are `copied`.
pub fn runs_per_wait(plan: &Plan, copied: usize) -> Option<f64> {
    let gpu = plan.devices().find(|own| !own.is_cpu());
    let rates = gpu.filter(|_| plan.host_calls() == 0 && !plan.has_guards())?.rates();
    let run_ns = plan.expected_ns().max(LEAST_RUN_NS) + 2.0 * copied as f64 / rates.memory_gbps;
    Some(rates.round_trip_ns / run_ns).filter(|&runs| runs >= LEAST_WAIT)
}

/// How many runs to take next, after so many were `due`. Two batches are lost in the end, and each look
/// at one costs a part of a wait.
pub fn runs_to_trust(due: usize, runs_per_wait: f64) -> usize {
    (due.max(16) as f64 * runs_per_wait / 8.0).sqrt() as usize + 1
}
