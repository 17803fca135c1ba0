//! A workspace: the buffers and sequences with which one run at a time carries out a plan.

use pleach_graph::reference::evaluate;
use pleach_graph::{GraphError, Sizes, Tensor};
use pleach_kernel::{Buffer, Clock, Timing};
use pleach_telemetry::recording::Counter;

use super::layout::{Launcher, Supply, Work};
use super::shelf::Share;
use super::stage::{Bound, port_at};
use super::{Failure, Plan, Run};
use crate::Error;
use crate::error::contain;
use crate::tensor::Data;

pub(crate) struct Workspace {
    /// What everything below is sized for.
    sizes: Option<Sizes>,
    /// Each with its bytes.
    slots: Vec<Option<(Buffer, usize)>>,
    /// For the stages that launch.
    stages: Vec<Bound>,
    ports: Vec<Option<Data>>,
    counter: Counter,
    share: Share,
}

impl Workspace {
    pub(super) fn new(plan: &Plan) -> Result<Self, Error> {
        let stages = plan.layout.launches().map(|stage| Bound::new(stage, plan.observer.is_some()));
        Ok(Self {
            sizes: None,
            slots: vec![None; plan.layout.slots.len()],
            stages: stages.collect::<Result<_, _>>()?,
            ports: vec![None; plan.layout.ports],
            counter: Counter::default(),
            share: Share::new(&plan.budget),
        })
    }

    pub(super) fn is_sized(&self) -> bool {
        self.sizes.is_some()
    }

    /// Makes it ready for `sizes`. Slots only ever grow.
    fn resize(&mut self, plan: &Plan, sizes: &Sizes) -> Result<(), Error> {
        if self.sizes.as_ref() == Some(sizes) {
            return Ok(());
        }
        plan.check_sizes(sizes)?;
        let kept = plan.layout.slots.iter().zip(&self.slots).map(|(slot, held)| {
            held.as_ref()
                .map_or(0, |(_, capacity)| capacity.saturating_sub(slot.bytes(sizes)) as u64)
        });
        self.share.resize(plan.layout.peak_bytes(sizes) + kept.sum::<u64>())?;
        self.sizes = None;
        for (slot, held) in plan.layout.slots.iter().zip(&mut self.slots) {
            let bytes = slot.bytes(sizes);
            if held.as_ref().is_none_or(|(_, capacity)| *capacity < bytes) {
                *held = Some((slot.device.runtime().allocate(bytes)?, bytes));
            }
        }
        for (stage, bound) in plan.layout.launches().zip(&mut self.stages) {
            let slot = |slot: usize| &self.slots[slot].as_ref().expect("allocated above").0;
            bound.resize(stage, slot, sizes)?;
        }
        self.counter =
            plan.counter.counter(&sizes.iter().map(|(_, size)| size as u64).collect::<Vec<_>>());
        self.sizes = Some(sizes.clone());
        Ok(())
    }

    /// Runs the plan, and gives `take` each result. Its shape is that of the value in memory, which
    /// may since have been reshaped.
    pub(crate) fn run<'a>(
        &mut self,
        plan: &Plan,
        run: &mut Run<'_>,
        inputs: impl IntoIterator<Item = &'a Data>,
        take: &mut dyn FnMut(&Data) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        self.resize(plan, run.sizes)?;
        self.ports.iter_mut().zip(inputs).for_each(|(port, input)| *port = Some(input.clone()));
        let outcome = self.run_stages(plan, run).and_then(|()| {
            self.counter.add(1);
            Ok(plan.layout.results.iter().try_for_each(|result| match result {
                Supply::Port(port) => take(port_at(&self.ports, *port)),
                Supply::Constant(tensor) => take(&Data::Host(tensor.clone())),
            })?)
        });
        self.ports.fill(None);
        outcome
    }

    /// Issues the launches of the runs that were [deferred](super::Issue::Deferred).
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        Ok(self.stages.iter_mut().try_for_each(Bound::flush)?)
    }

    fn run_stages(&mut self, plan: &Plan, run: &mut Run<'_>) -> Result<(), Failure> {
        let mut bound = self.stages.iter_mut();
        for stage in &plan.layout.stages {
            match &stage.work {
                Work::Launches(launches) => {
                    let bound = bound.next().expect("one for each stage that launches");
                    bound.run(launches, &mut self.ports, run, plan.observer.as_ref())?;
                }
                Work::Host { launcher, inputs, outputs } => {
                    let start = std::time::Instant::now();
                    let results = run_on_host(launcher, inputs, &self.ports, run.sizes)?;
                    for (port, result) in outputs.iter().zip(results) {
                        port.iter()
                            .for_each(|&port| self.ports[port] = Some(Data::Host(result.clone())));
                    }
                    if let Some(observer) = &plan.observer {
                        let time =
                            Timing { ns: start.elapsed().as_nanos() as f64, clock: Clock::Wall };
                        launcher.show(observer, observer.timed.then_some(time));
                    }
                }
            }
            stage.releases.iter().for_each(|&port| self.ports[port] = None);
        }
        Ok(())
    }
}

fn run_on_host(
    launcher: &Launcher,
    inputs: &[Supply],
    ports: &[Option<Data>],
    sizes: &Sizes,
) -> Result<Vec<Tensor>, Error> {
    let structure = &launcher.pick.structure;
    let operands = inputs.iter().zip(structure.input_types()).map(|(supply, ty)| {
        let tensor = match supply {
            Supply::Port(port) => port_at(ports, *port).to_host()?,
            Supply::Constant(tensor) => tensor.clone(),
        };
        Ok(tensor.reshape(&ty.shape.evaluate(sizes).unwrap_or_default())?)
    });
    let operands = operands.collect::<Result<Vec<_>, Error>>()?;
    let results =
        contain(|| evaluate(structure.body(), &operands, sizes)).unwrap_or_else(|panic| {
            Err(GraphError::op(&structure.fingerprint().summary, &Default::default(), panic))
        });
    Ok(results?)
}
