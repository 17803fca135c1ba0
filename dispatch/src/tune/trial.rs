//! A trial: the course on which one piece's candidates really run.
//!
//! Candidates read made-up inputs and the real weights, and write to scratch outputs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pleach_graph::reference::evaluate;
use pleach_graph::{Sizes, Tensor};
use pleach_kernel::{Buffer, Clock, Compiled, DeviceError, Launch, Sequence, Timing};

use super::check::{self, Check, Uncheckable, poison};
use super::{Course, Outcome};
use crate::Dispatcher;
use crate::adopt::Values;
use crate::error::contain;
use crate::select::{Means, Pick};
use crate::weights::{Weight, Weights};

/// Shorter launches are timed in batches that take about this long.
const BATCH_NS: f64 = 300e3;
const MAX_BATCH: usize = 256;

/// An idle GPU runs several times slower, and raises its clock only after this much solid work.
const SPIN_UP: Duration = Duration::from_millis(300);

/// Launches shorter than this leave a GPU half idle, however many there are.
const SOLID_LAUNCH_NS: f64 = 20e3;

/// What the trials of one plan share.
#[derive(Clone, Copy)]
pub(crate) struct Grounds<'a> {
    pub(crate) dispatcher: &'a Dispatcher,
    pub(crate) weights: &'a Weights,
    pub(crate) sizes: &'a Sizes,
}

pub(crate) struct Trial<'a> {
    grounds: Grounds<'a>,
    pick: &'a Pick,
    constants: &'a [Option<Tensor>],
    inputs: Vec<Tensor>,
    /// The inputs on the device, from when a candidate first reads them as they are.
    uploaded: Vec<Option<Buffer>>,
    /// `None` for users' kernels, which bring their own.
    check: Option<Check>,
    /// Where timed launches write.
    scratch: Vec<Buffer>,
    entered: Vec<Option<Entered>>,
}

struct Entered {
    sequence: Box<dyn Sequence>,
    buffers: Vec<Buffer>,
    batch: usize,
    _weights: Vec<Arc<Weight>>,
}

impl<'a> Trial<'a> {
    /// A trial on the first made-up inputs that give the reference enough to go on.
    pub(crate) fn new(
        grounds: Grounds<'a>,
        pick: &'a Pick,
        constants: &'a [Option<Tensor>],
    ) -> Result<Self, Uncheckable> {
        let (structure, sizes) = (&*pick.structure, grounds.sizes);
        for domain in check::domains(structure, sizes) {
            let inputs = || match pick.entry() {
                Some(entry) => {
                    entry.kernel.make_up(&structure.outline, constants, sizes, Values::Signed)
                }
                None => check::inputs(structure, constants, sizes, domain),
            };
            let inputs = grounds.dispatcher.in_parallel(inputs)??;
            let check = match pick.means {
                Means::Generated => match Check::new(structure, &inputs, sizes) {
                    Err(Uncheckable::NotTelling | Uncheckable::Graph(_)) => continue,
                    check => Some(check?),
                },
                _ => None,
            };
            return Ok(Self {
                grounds,
                pick,
                constants,
                uploaded: vec![None; inputs.len()],
                inputs,
                check,
                scratch: Vec::new(),
                entered: pick.schedules.iter().map(|_| None).collect(),
            });
        }
        Err(Uncheckable::NotTelling)
    }

    fn try_enter(&mut self, candidate: usize) -> Result<(), Outcome> {
        let (pick, Grounds { dispatcher, sizes, .. }) = (self.pick, self.grounds);
        dispatcher.counters.measured.fetch_add(1, Relaxed);
        if matches!(pick.means, Means::Host) {
            return Ok(());
        }
        let compiled = pick.compile(dispatcher, candidate).map_err(|error| self.failure(error))?;
        if let Means::Adopted(entry) = &pick.means {
            let site = &pick.structure.outline;
            let checked = entry.kernel.check(&pick.device, site, self.constants, &compiled, sizes);
            checked.map_err(Outcome::Wrong)?;
        }
        let mut entered = self.prepare(compiled).map_err(|error| self.failure(error))?;
        let inputs = entered.buffers.len();
        let results = self.check.as_ref().map(|_| self.results(&mut entered)).transpose();
        let results = results.map_err(|error| self.failure(error))?;
        if let Some((check, results)) = self.check.as_mut().zip(results) {
            let verdict = dispatcher.in_parallel(|| check.judge(results));
            verdict.map_err(|error| self.failure(error))?.map_err(Outcome::Wrong)?;
            entered.buffers.truncate(inputs);
        }
        if self.scratch.is_empty() {
            self.scratch = self.poisoned_outputs().map_err(|error| self.failure(error))?;
        }
        entered.buffers.extend(self.scratch.iter().cloned());
        let warm_up = entered.sequence.time(&entered.buffers, 1);
        let warm_up = warm_up.map_err(|error| self.failure(error))?;
        entered.batch = batch_for(warm_up.ns);
        if warm_up.ns >= SOLID_LAUNCH_NS && pick.device.claim_spin_up() {
            entered.spin_up().map_err(|error| self.failure(error))?;
        }
        self.entered[candidate] = Some(entered);
        Ok(())
    }

    /// The candidate's launch and the buffers that it reads. Its outputs are to follow those.
    fn prepare(&mut self, compiled: Arc<dyn Compiled>) -> Result<Entered, DeviceError> {
        let Pick { wiring, device, structure, .. } = self.pick;
        let (mut buffers, mut weights) = (Vec::new(), Vec::new());
        for (position, &input) in wiring.inputs.iter().enumerate() {
            buffers.push(match &self.constants[input] {
                Some(tensor) => {
                    let weight = self.grounds.weights.get(device, &*compiled, position, tensor)?;
                    let buffer = weight.buffer.clone();
                    weights.push(weight);
                    buffer
                }
                None => self.upload(input)?,
            });
        }
        let (inputs, mut launches) = ((0..buffers.len()).collect(), Vec::new());
        if let Some((base, copy)) = wiring.starts_as.zip(self.pick.copy.as_ref()) {
            buffers.push(self.upload(base)?);
            let compiled = Arc::clone(&copy.build(self.grounds.dispatcher)?.compiled);
            launches.push(Launch {
                compiled,
                inputs: vec![buffers.len() - 1],
                outputs: vec![buffers.len()],
            });
        }
        let outputs =
            (buffers.len()..).take(structure.output_types().len() + usize::from(wiring.faults));
        launches.push(Launch { compiled, inputs, outputs: outputs.collect() });
        let mut sequence = device.runtime().sequence(&launches)?;
        sequence.resize(self.grounds.sizes)?;
        Ok(Entered { sequence, buffers, batch: 1, _weights: weights })
    }

    fn upload(&mut self, input: usize) -> Result<Buffer, DeviceError> {
        if let Some(buffer) = &self.uploaded[input] {
            return Ok(buffer.clone());
        }
        let buffer = self.pick.device.runtime().upload(&self.inputs[input])?;
        Ok(self.uploaded[input].insert(buffer).clone())
    }

    fn poisoned_outputs(&self) -> Result<Vec<Buffer>, DeviceError> {
        let runtime = self.pick.device.runtime();
        let outputs = self.pick.structure.output_types().map(|ty| {
            (ty.bytes().evaluate(self.grounds.sizes).unwrap_or(0) as usize, poison(ty.dtype))
        });
        let flag = self.pick.wiring.faults.then_some((size_of::<u32>(), 0));
        let buffers = outputs.chain(flag).map(|(bytes, byte)| {
            let buffer = runtime.allocate(bytes)?;
            runtime.fill(&buffer, byte).map(|()| buffer)
        });
        buffers.collect()
    }

    /// Runs the candidate on outputs of its own, and reads them back.
    fn results(&self, entered: &mut Entered) -> Result<Vec<Tensor>, DeviceError> {
        let outputs = self.poisoned_outputs()?;
        entered.buffers.extend(outputs.iter().cloned());
        entered.sequence.run(&entered.buffers)?;
        let results = self.pick.structure.output_types().zip(&outputs).map(|(ty, buffer)| {
            let shape = ty.shape.evaluate(self.grounds.sizes).unwrap_or_default();
            self.pick.device.runtime().download(buffer, ty.dtype, &shape)
        });
        results.collect()
    }

    fn try_sample(&mut self, candidate: usize) -> Result<Timing, Outcome> {
        let Some(entered) = &mut self.entered[candidate] else { return self.time_on_host() };
        let batch = if self.pick.cold { 1 } else { entered.batch };
        if self.pick.cold {
            self.pick.device.runtime().flush_caches(&entered.buffers);
        }
        match entered.sequence.time(&entered.buffers, batch) {
            Ok(Timing { ns, clock }) => {
                let ns = (ns / batch as f64).max(1.0);
                entered.batch = batch_for(ns);
                Ok(Timing { ns, clock })
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    fn time_on_host(&self) -> Result<Timing, Outcome> {
        let start = Instant::now();
        evaluate(self.pick.structure.body(), &self.inputs, self.grounds.sizes)
            .map_err(|error| Outcome::Failed(error.to_string()))?;
        Ok(Timing { ns: start.elapsed().as_nanos() as f64, clock: Clock::Wall })
    }

    fn failure(&self, error: DeviceError) -> Outcome {
        if let (Some(entry), DeviceError::Launch { message, .. }) = (self.pick.entry(), &error) {
            self.grounds.dispatcher.quarantine(entry, message);
        }
        let is_limit =
            matches!(error, DeviceError::Unsupported(_) | DeviceError::OutOfMemory { .. });
        let cause = error.to_string();
        if is_limit { Outcome::Unsupported(cause) } else { Outcome::Failed(cause) }
    }
}

impl Entered {
    fn spin_up(&mut self) -> Result<(), DeviceError> {
        let (start, mut launches) = (Instant::now(), self.batch);
        while start.elapsed() < SPIN_UP {
            let burst = self.sequence.time(&self.buffers, launches)?;
            launches *= if burst.ns < 10e6 && launches < MAX_BATCH { 2 } else { 1 };
        }
        Ok(())
    }
}

fn batch_for(launch_ns: f64) -> usize {
    ((BATCH_NS / launch_ns) as usize).clamp(1, MAX_BATCH)
}

impl Course for Trial<'_> {
    fn enter(&mut self, candidate: usize) -> Result<(), Outcome> {
        contain(|| self.try_enter(candidate)).map_err(Outcome::Failed)?
    }

    fn sample(&mut self, candidate: usize) -> Result<Timing, Outcome> {
        contain(|| self.try_sample(candidate)).map_err(Outcome::Failed)?
    }

    fn leave(&mut self, candidate: usize) {
        self.entered[candidate] = None;
    }
}
