//! One stretch of launches in a workspace: its buffers, and how a run of it is issued.

use std::ops::Range;
use std::sync::Arc;

use pleach_graph::{DType, Sizes, Tensor};
use pleach_kernel::{Buffer, DeviceError, Sequence, Timing};
use smallvec::SmallVec;

use super::relay::Carried;
use super::{Issue, Relay, Run, Seen, Watcher};
use crate::faults::{Faults, Flag};
use crate::journal::Entry;
use crate::plan::{Binding, Export, Launches};
use crate::{Data, DeviceData, RunError};

pub(super) struct BoundLaunches {
    buffers: Vec<Buffer>,
    /// One sequence for each submit.
    together: Sequences,
    /// One for each launch, for runs that are watched.
    singly: Sequences,
    /// The CPU's is kept while it is clear. A GPU's is shared by the runs of one submit.
    flag: Option<Arc<Flag>>,
    /// Stands in the positions that have no buffer between runs.
    nothing: Buffer,
}

/// Made when they are first needed.
#[derive(Default)]
struct Sequences {
    list: Vec<(Range<usize>, Box<dyn Sequence>)>,
    are_sized: bool,
}

impl Sequences {
    fn prepare(
        &mut self,
        step: &Launches,
        sizes: &Sizes,
        cut: impl FnOnce() -> Vec<Range<usize>>,
    ) -> Result<(), DeviceError> {
        if self.list.is_empty() {
            let sequence = |range: Range<usize>| {
                Ok((range.clone(), step.device.sequence(&step.launches[range])?))
            };
            self.list = cut().into_iter().map(sequence).collect::<Result<_, DeviceError>>()?;
        }
        if !self.are_sized {
            self.list.iter_mut().try_for_each(|(_, sequence)| sequence.resize(sizes))?;
            self.are_sized = true;
        }
        Ok(())
    }
}

/// A failure, and how many launches took place before it, if that is known.
type Stopped = (RunError, Option<usize>);

pub(super) fn port_at(ports: &[Option<Data>], port: usize) -> &Data {
    ports[port].as_ref().expect("a port is filled before it is read")
}

impl BoundLaunches {
    pub(super) fn new(step: &Launches) -> Self {
        let nothing = Buffer::Host(Tensor::from(Vec::<u8>::new()));
        let (together, singly, flag) = Default::default();
        Self {
            buffers: vec![nothing.clone(); step.bindings.len()],
            together,
            singly,
            flag,
            nothing,
        }
    }

    pub(super) fn resize<'a>(&mut self, step: &Launches, slot: impl Fn(usize) -> &'a Buffer) {
        for (binding, buffer) in step.bindings.iter().zip(&mut self.buffers) {
            match binding {
                Binding::Weight(weight) => buffer.clone_from(&weight.buffer),
                Binding::Slot(position) => buffer.clone_from(slot(*position)),
                _ => {}
            }
        }
        (self.together.are_sized, self.singly.are_sized) = (false, false);
    }

    pub(super) fn flush(&mut self, step: &Launches) -> Result<(), DeviceError> {
        self.flag.take_if(|_| !step.device.is_cpu());
        self.together.list.iter_mut().try_for_each(|(_, sequence)| sequence.flush())
    }

    /// `has_moved` says whether something that it reads is a copy that ends with the run.
    pub(super) fn run(
        &mut self,
        step: &Launches,
        ports: &mut [Option<Data>],
        run: &mut Run<'_>,
        has_moved: bool,
    ) -> Result<(), RunError> {
        let outcome = self.run_bound(step, ports, run, has_moved);
        self.unbind(step);
        if outcome.is_err() || !step.device.is_cpu() && !matches!(run.issue, Issue::Deferred) {
            self.flag = None;
        }
        outcome
    }

    /// See [`Workspace::repeat`](super::Workspace::repeat). It counts its trips in `taken`.
    pub(super) fn repeat(
        &mut self,
        step: &Launches,
        ports: &[Option<Data>],
        run: &mut Run<'_>,
        (relay, most): (&Relay, usize),
        taken: &mut usize,
    ) -> Result<(), RunError> {
        self.together.prepare(step, run.sizes, || step.submits())?;
        self.bind_inputs(step, ports);
        self.bind_outputs(step, run)?;
        while *taken < most && self.goes_on(step, relay)? {
            self.issue(step, run, false).map_err(|(error, _)| error)?;
            self.flag
                .as_deref()
                .map_or(Ok(()), Flag::read_anew)
                .inspect_err(|_| self.flag = None)?;
            relay.carried.iter().for_each(|own| self.buffers.swap(own.read, own.written));
            *taken += 1;
        }
        Ok(())
    }

    fn goes_on(&self, step: &Launches, relay: &Relay) -> Result<bool, RunError> {
        let Some(going) = relay.going else { return Ok(true) };
        let condition = self.data(step, relay.carried[going].read, DType::Bool, &[]);
        Ok(condition.download()?.as_slice::<bool>()?[0])
    }

    /// After so many trips were `taken`, gives each of the `inputs` that were carried its last value.
    pub(super) fn hand_back(
        &mut self,
        step: &Launches,
        inputs: &mut [Data],
        run: &mut Run<'_>,
        relay: &Relay,
        taken: usize,
    ) {
        let mut spare = SmallVec::<[Data; 8]>::new();
        for &Carried { input, read, written } in relay.carried.iter().filter(|_| taken > 0) {
            if let Data::Device(data) = &mut inputs[input] {
                data.buffer.clone_from(&self.buffers[read]);
                let buffer = self.buffers[written].clone();
                spare.push(Data::Device(DeviceData { buffer, ..data.clone() }));
            }
        }
        self.unbind(step);
        run.spares.iter_mut().for_each(|spares| spare.drain(..).for_each(|own| spares.retire(own)));
    }

    fn unbind(&mut self, step: &Launches) {
        step.changing.iter().for_each(|&i| self.buffers[i].clone_from(&self.nothing));
    }

    fn run_bound(
        &mut self,
        step: &Launches,
        ports: &mut [Option<Data>],
        run: &mut Run<'_>,
        has_moved: bool,
    ) -> Result<(), RunError> {
        let is_recorded = matches!(run.issue, Issue::Recorded(_));
        let watcher = run.watcher.filter(|own| step.device.is_cpu() || !own.times_submits());
        match watcher {
            Some(_) => self.singly.prepare(step, run.sizes, || {
                (0..step.launches.len()).map(|launch| launch..launch + 1).collect()
            }),
            None => self.together.prepare(step, run.sizes, || step.submits()),
        }?;
        let mut faults = self.bind_inputs(step, ports);
        let may_defer = !has_moved
            && !faults.are_overdue()
            && run.watcher.is_none()
            && self.together.list.len() == 1
            && step.calls[0].kernel.guard.is_none();
        if !may_defer && matches!(run.issue, Issue::Deferred) {
            self.flush(step)?;
        }
        if faults.are_overdue() && !is_recorded {
            std::mem::take(&mut faults).check()?;
        }
        self.bind_outputs(step, run)?;
        let issued = match watcher {
            Some(watcher) => self.issue_singly(step, watcher, run),
            None => self.issue(step, run, may_defer),
        };
        let done = issued.as_ref().map_or_else(|(_, done)| *done, |()| Some(step.launches.len()));
        self.save(step, run, done)?;
        issued.map_err(|(error, _)| error)?;
        match self.flag.as_ref().filter(|_| !run.ignores_faults) {
            Some(flag) if step.device.is_cpu() => flag.read_anew()?,
            Some(flag) => faults.watch(flag),
            None => {}
        }
        for Export { binding, port, ty } in &step.exports {
            let mut data = self.data(step, *binding, ty.dtype, &run.sizes.shape(&ty.shape)?);
            data.faults.clone_from(&faults);
            ports[*port] = Some(Data::Device(data));
        }
        Ok(())
    }

    /// Binds what it reads, and gives the faults of that.
    fn bind_inputs(&mut self, step: &Launches, ports: &[Option<Data>]) -> Faults {
        let mut faults = Faults::default();
        for &position in &step.changing {
            if let Binding::Read(port) = step.bindings[position] {
                let data = port_at(ports, port).on_device().expect("it was transferred");
                faults.inherit(&data.faults);
                self.buffers[position].clone_from(&data.buffer);
            }
        }
        faults
    }

    fn bind_outputs(&mut self, step: &Launches, run: &mut Run<'_>) -> Result<(), RunError> {
        let (device, sizes) = (&step.device, run.sizes);
        for &position in &step.changing {
            self.buffers[position] = match &step.bindings[position] {
                Binding::Write { port, bytes } => {
                    run.buffer_for(*port, device, sizes.size(bytes)?)?
                }
                Binding::Saved(bytes) => run.journal().spares.take(device, sizes.size(bytes)?)?,
                Binding::Flag => {
                    let diagnosis = || run.diagnosis.clone().filter(|_| !device.is_cpu());
                    let flag =
                        self.flag.take().map_or_else(|| Flag::clear(device, diagnosis()), Ok);
                    self.flag.insert(flag?).buffer.clone()
                }
                _ => continue,
            };
        }
        Ok(())
    }

    fn issue(
        &mut self,
        step: &Launches,
        run: &mut Run<'_>,
        may_defer: bool,
    ) -> Result<(), Stopped> {
        self.together.list.iter_mut().try_for_each(|(range, sequence)| {
            ask_guard(step, range.start, &self.buffers, run.sizes)?;
            give_up_the_way_back(step, range, self.flag.as_deref(), run)?;
            let issued = match (&mut run.issue, run.watcher) {
                (Issue::Recorded(encoder), _) => sequence.record(&self.buffers, *encoder),
                (Issue::Deferred, _) if may_defer => sequence.enqueue(&self.buffers),
                (_, Some(watcher)) => run_timed(&mut **sequence, &self.buffers)
                    .map(|time| time.into_iter().for_each(|own| watcher.see_submit(own))),
                _ => sequence.run(&self.buffers),
            };
            issued.map_err(|error| stopped(step, range.start, error))
        })
    }

    fn issue_singly(
        &mut self,
        step: &Launches,
        watcher: &dyn Watcher,
        run: &mut Run<'_>,
    ) -> Result<(), Stopped> {
        let sizes = run.sizes;
        for (launch, (range, sequence)) in self.singly.list.iter_mut().enumerate() {
            ask_guard(step, launch, &self.buffers, sizes)?;
            give_up_the_way_back(step, range, self.flag.as_deref(), run)?;
            let time = match watcher.is_timed() {
                true => run_timed(&mut **sequence, &self.buffers),
                false => sequence.run(&self.buffers).map(|()| None),
            };
            let time = time.map_err(|error| stopped(step, launch, error))?;
            let buffers = Some((&step.launches[launch], &self.buffers[..]));
            let seen = Seen { time, call: &step.calls[launch], buffers, sizes };
            watcher.see(&seen).map_err(|error| (error, Some(launch + 1)))?;
        }
        Ok(())
    }

    /// Hands the journal what was saved in the first `done` launches.
    fn save(
        &self,
        step: &Launches,
        run: &mut Run<'_>,
        done: Option<usize>,
    ) -> Result<(), RunError> {
        for save in &step.saves {
            run.journal().has_gaps |= done.is_none();
            if Some(save.launch) < done {
                let shape = [run.sizes.size(&save.elements)?];
                let outputs = &step.launches[save.launch].outputs;
                let old = self.data(step, outputs[0], save.dtype, &shape);
                let positions = self.data(step, outputs[1], DType::I32, &shape);
                run.journal().entries.push(Entry { input: save.input, old, positions });
            }
        }
        Ok(())
    }

    fn data(&self, step: &Launches, binding: usize, dtype: DType, shape: &[usize]) -> DeviceData {
        DeviceData::new(step.device.clone(), self.buffers[binding].clone(), dtype, shape)
    }
}

/// Runs `sequence`, and gives its time if the device can tell.
fn run_timed(
    sequence: &mut dyn Sequence,
    buffers: &[Buffer],
) -> Result<Option<Timing>, DeviceError> {
    match sequence.time(buffers, 1) {
        Err(DeviceError::Unsupported(_)) => sequence.run(buffers).map(|()| None),
        time => time.map(Some),
    }
}

/// If `launches` are the first to renew state, stops the run for a bad index while it still can be.
fn give_up_the_way_back(
    step: &Launches,
    launches: &Range<usize>,
    flag: Option<&Flag>,
    run: &mut Run<'_>,
) -> Result<(), Stopped> {
    if step.renews_from.is_some_and(|first| launches.contains(&first)) {
        flag.map_or(Ok(()), Flag::read_anew).map_err(|error| (error, Some(launches.start)))?;
        run.journal().has_gaps = true;
    }
    Ok(())
}

/// Stops the run if `launch` has a guard that does not admit what is now in `buffers`.
fn ask_guard(
    step: &Launches,
    launch: usize,
    buffers: &[Buffer],
    sizes: &Sizes,
) -> Result<(), Stopped> {
    let call = &step.calls[launch];
    let Some(guard) = &call.kernel.guard else { return Ok(()) };
    let seen = Seen { time: None, call, buffers: Some((&step.launches[launch], buffers)), sizes };
    let admits = seen.operands().and_then(|[inputs, _]| guard(&inputs, sizes));
    admits.and_then(|is| is.then_some(()).ok_or(RunError::Declined)).map_err(|e| (e, Some(launch)))
}

/// What `error` means, which came from the sequence that starts at the launch `first`.
fn stopped(step: &Launches, first: usize, error: DeviceError) -> Stopped {
    let DeviceError::Launch { launch, message: cause } = error else { return (error.into(), None) };
    let launch = first + launch;
    let backing = step.calls[launch].kernel.signature.backing().clone().into();
    (RunError::Kernel { backing, launch, cause }, step.device.is_cpu().then_some(launch))
}
