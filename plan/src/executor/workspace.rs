//! A workspace, and the interpreter of a plan's steps.

use std::sync::Arc;

use pleach_graph::reference::evaluate;
use pleach_graph::{GraphError, Origin, Sizes, Tensor};
use pleach_kernel::{Buffer, Clock, DeviceError, Timing};
use pleach_platform::Instant;
use pleach_telemetry::recording::{Counter, PlanCounter};

use super::budget::Share;
use super::launches::{BoundLaunches, port_at};
use super::{Relay, Run, Seen};
use crate::plan::{Call, Step, Supply};
use crate::{Data, Plan, RunError, contain};

/// The buffers and sequences with which one run at a time carries out a plan.
pub struct Workspace {
    plan: Arc<Plan>,
    /// What everything below is sized for.
    sizes: Option<Sizes>,
    /// Each with its bytes.
    slots: Vec<Option<(Buffer, usize)>>,
    /// For the steps that launch.
    bound: Vec<BoundLaunches>,
    ports: Vec<Option<Data>>,
    counters: PlanCounter,
    counter: Counter,
    share: Share,
}

impl Workspace {
    pub(super) fn new(plan: &Arc<Plan>, counters: &PlanCounter, share: Share) -> Self {
        Self {
            plan: Arc::clone(plan),
            sizes: None,
            slots: vec![None; plan.slots.len()],
            bound: plan.launches().map(BoundLaunches::new).collect(),
            ports: vec![None; plan.ports],
            counters: counters.clone(),
            counter: Counter::default(),
            share,
        }
    }

    pub(super) fn is_sized(&self) -> bool {
        self.sizes.is_some()
    }

    /// Makes it ready for `sizes`. Slots only ever grow.
    fn resize(&mut self, sizes: &Sizes) -> Result<(), RunError> {
        let plan = &*self.plan;
        plan.check_sizes(sizes)?;
        let mut unused = 0;
        for (slot, held) in plan.slots.iter().zip(&self.slots) {
            let bytes = slot.bytes(sizes)?;
            unused += held.as_ref().map_or(0, |(_, capacity)| capacity.saturating_sub(bytes));
        }
        self.share.resize(plan.peak_bytes(sizes)? + unused as u64)?;
        self.sizes = None;
        for (slot, held) in plan.slots.iter().zip(&mut self.slots) {
            let bytes = slot.bytes(sizes)?;
            if held.as_ref().is_none_or(|(_, capacity)| *capacity < bytes) {
                *held = Some((slot.device.runtime().allocate(bytes)?, bytes));
            }
        }
        for (step, bound) in plan.launches().zip(&mut self.bound) {
            bound.resize(step, |slot| &self.slots[slot].as_ref().expect("allocated above").0);
        }
        let values: Vec<u64> = sizes.iter().map(|(_, size)| size as u64).collect();
        self.counter = self.counters.counter(&values);
        self.sizes = Some(sizes.clone());
        Ok(())
    }

    /// Runs the plan, and gives `take` each result. Its shape is that of the value in memory, which
    /// may since have been reshaped.
    pub fn run<'a>(
        &mut self,
        run: &mut Run<'_>,
        inputs: impl IntoIterator<Item = &'a Data>,
        take: &mut dyn FnMut(&Data) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        if self.sizes.as_ref() != Some(run.sizes) {
            self.resize(run.sizes)?;
        }
        self.ports.iter_mut().zip(inputs).for_each(|(port, input)| *port = Some(input.clone()));
        let outcome = self.run_steps(run).and_then(|()| {
            self.counter.add(1);
            self.plan.results.iter().try_for_each(|result| match result {
                Supply::Port(port) => take(port_at(&self.ports, *port)),
                Supply::Constant(tensor) => take(&Data::Host(tensor.clone())),
            })
        });
        self.ports.fill(None);
        outcome
    }

    /// Takes up to `most` trips of the plan's `relay`, right after a [run](Self::run) at the same sizes,
    /// and gives how many. `inputs` are on the CPU, and nothing else has those that are carried. They
    /// are left as the last trip that succeeded made them.
    pub fn repeat(
        &mut self,
        run: &mut Run<'_>,
        inputs: &mut [Data],
        relay: &Relay,
        most: usize,
    ) -> Result<usize, RunError> {
        let (moves, step) = self.plan.only_launches().expect("it has a relay");
        moves.iter().for_each(|&(from, to)| self.ports[to] = Some(inputs[from].clone()));
        let (bound, mut taken) = (&mut self.bound[0], 0);
        let outcome = bound.repeat(step, &self.ports, run, (relay, most), &mut taken);
        self.ports.fill(None);
        bound.hand_back(step, inputs, run, relay, taken);
        self.counter.add(taken as u64);
        outcome.map(|()| taken)
    }

    /// Issues the launches of the runs that were [deferred](super::Issue::Deferred).
    pub fn flush(&mut self) -> Result<(), DeviceError> {
        self.bound.iter_mut().zip(self.plan.launches()).try_for_each(|(own, step)| own.flush(step))
    }

    fn run_steps(&mut self, run: &mut Run<'_>) -> Result<(), RunError> {
        let (ports, mut bound, mut has_moved) = (&mut self.ports, self.bound.iter_mut(), false);
        for step in &self.plan.steps {
            match step {
                Step::Transfer { device, ports: pairs } => {
                    for &(from, to) in pairs {
                        let data = port_at(ports, from);
                        has_moved |= data.device() != Some(device);
                        ports[to] = Some(Data::Device(data.to_device(device)?));
                    }
                }
                Step::Launch(launches) => {
                    if launches.renews_from.is_some() {
                        // An earlier stage on a GPU may have met a bad index.
                        ports.iter().flatten().try_for_each(Data::check)?;
                    }
                    let bound = bound.next().expect("one for each step that launches");
                    bound.run(launches, ports, run, has_moved)?;
                }
                Step::HostCall { call, inputs, outputs } => {
                    for (port, result) in
                        outputs.iter().zip(call_on_host(call, inputs, ports, run)?)
                    {
                        if let Some(port) = *port {
                            ports[port] = Some(Data::Host(result));
                        }
                    }
                }
                Step::Release(dead) => dead.iter().for_each(|&port| ports[port] = None),
            }
        }
        Ok(())
    }
}

fn call_on_host(
    call: &Call,
    inputs: &[Supply],
    ports: &[Option<Data>],
    run: &Run<'_>,
) -> Result<Vec<Tensor>, RunError> {
    let (start, signature, sizes) = (Instant::now(), &call.kernel.signature, run.sizes);
    let operands = inputs.iter().zip(signature.input_types()).map(|(supply, ty)| {
        let tensor = match supply {
            Supply::Port(port) => port_at(ports, *port).to_host()?,
            Supply::Constant(tensor) => tensor.clone(),
        };
        Ok(tensor.reshape(&sizes.shape(&ty.shape)?)?)
    });
    let operands = operands.collect::<Result<Vec<_>, RunError>>()?;
    let results = contain(|| evaluate(signature.body(), &operands, sizes));
    let results =
        results.map_err(|panic| GraphError::op(signature.summary(), &Origin::Unknown, panic))??;
    if let Some(watcher) = run.watcher {
        let time = Timing { ns: start.elapsed().as_nanos() as f64, clock: Clock::Wall };
        watcher.see(&Seen {
            time: watcher.is_timed().then_some(time),
            call,
            buffers: None,
            sizes,
        })?;
    }
    Ok(results)
}
