//! A pick: the candidates for one structure on one device, and what is known of them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use pleach_graph::{Dim, Sizes, Type};
use pleach_kernel::{Compiled, DeviceError, Schedule, Timing, Work};

use crate::error::contain;
use crate::structure::{Structure, Wiring};
use crate::table::Entry;
use crate::{Device, Dispatcher, TuningRecord};

/// How far above its floor a kernel that was not measured is taken to be.
const UNMEASURED_FACTOR: f64 = 2.0;

/// What computes a piece.
#[derive(Clone)]
pub(crate) enum Means {
    /// Nothing: its outputs are empty.
    Idle,
    /// An opaque op's reference function.
    Host,
    Generated,
    Adopted(Arc<Entry>),
}

#[derive(Clone)]
pub(crate) struct Pick {
    pub(crate) structure: Arc<Structure>,
    pub(crate) device: Device,
    pub(crate) means: Means,
    pub(crate) wiring: Wiring,
    /// In the order of the cost model.
    pub(crate) schedules: Vec<Schedule>,
    /// What makes the copy that the output starts as.
    pub(crate) copy: Option<Arc<Pick>>,
    pub(crate) floor_ns: f64,
    /// Whether its weights will have left the processor's caches when it runs.
    pub(crate) cold: bool,
    pub(crate) record: Option<Arc<TuningRecord>>,
    pub(super) built: OnceLock<Result<Built, DeviceError>>,
}

/// The candidate that runs.
#[derive(Clone)]
pub(crate) struct Built {
    pub(crate) candidate: usize,
    pub(crate) compiled: Arc<dyn Compiled>,
}

impl Pick {
    pub(crate) fn time(&self) -> Option<Timing> {
        self.record.as_ref()?.winner()?.time
    }

    pub(crate) fn expected_ns(&self) -> f64 {
        self.time().map_or(self.floor_ns * UNMEASURED_FACTOR, |time| time.ns)
    }

    pub(crate) fn entry(&self) -> Option<&Arc<Entry>> {
        if let Means::Adopted(entry) = &self.means { Some(entry) } else { None }
    }

    /// The candidate that runs, or would.
    pub(crate) fn schedule(&self) -> &Schedule {
        let built = self.built.get().and_then(|built| built.as_ref().ok());
        &self.schedules
            [built.map(|built| built.candidate).or(self.preferences().next()).unwrap_or(0)]
    }

    /// The adopted kernel's name, or else `candidate`.
    pub(crate) fn source<'a>(&'a self, candidate: &'a str) -> &'a str {
        self.entry().map_or(candidate, |entry| entry.kernel.name())
    }

    /// The kernel that runs, if it was built.
    pub(crate) fn compiled(&self) -> Option<&Arc<dyn Compiled>> {
        Some(&self.built.get()?.as_ref().ok()?.compiled)
    }

    pub(crate) fn compile(
        &self,
        dispatcher: &Dispatcher,
        candidate: usize,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let (structure, schedule) = (&self.structure, &self.schedules[candidate]);
        structure.compiled(self.device.position(), &schedule.name, || {
            dispatcher.counters.compiled.fetch_add(1, Relaxed);
            let build = || match &self.means {
                Means::Adopted(entry) => {
                    entry.kernel.compile(&self.device, &structure.outline, &schedule.name)
                }
                _ => self.device.runtime().compile(&structure.generated()?.kernel, schedule),
            };
            contain(build).map_err(DeviceError::Compile)?
        })
    }

    /// Compiles the best candidate that compiles.
    pub(crate) fn build(&self, dispatcher: &Dispatcher) -> Result<&Built, DeviceError> {
        let built = match self.built.get() {
            Some(built) => built,
            None => {
                let built = self.build_anew(dispatcher);
                self.built.get_or_init(|| built)
            }
        };
        built.as_ref().map_err(DeviceError::clone)
    }

    fn build_anew(&self, dispatcher: &Dispatcher) -> Result<Built, DeviceError> {
        let mut failure = DeviceError::Compile("every candidate failed".into());
        for candidate in self.preferences() {
            failure = match self.compile(dispatcher, candidate) {
                Ok(compiled) => return Ok(Built { candidate, compiled }),
                Err(error @ DeviceError::Compile(_)) if dispatcher.settings.strict => {
                    return Err(error);
                }
                Err(error) => error,
            };
            tracing::warn!("{} is not used: {failure}", self.schedules[candidate].name);
        }
        Err(failure)
    }

    /// The winner, and then the generated candidates with nothing against them.
    fn preferences(&self) -> impl Iterator<Item = usize> {
        let records = self.record.as_ref().map_or(&[][..], |record| &record.candidates);
        let winner = self.record.as_ref().and_then(|record| record.winner());
        let winner = winner.and_then(|winner| self.position(&winner.name));
        let others = (0..self.schedules.len()).filter(move |&candidate| {
            let mut own =
                records.iter().filter(|record| record.name == self.schedules[candidate].name);
            self.entry().is_none()
                && Some(candidate) != winner
                && own.all(|record| record.outcome.problem().is_none())
        });
        winner.into_iter().chain(others)
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.schedules.iter().position(|schedule| schedule.name == name)
    }
}

pub(crate) fn bytes_of(ty: &Type, sizes: &Sizes) -> f64 {
    let number = |dim: &Dim| dim.evaluate(sizes).unwrap_or(0) as f64;
    ty.shape.iter().map(number).product::<f64>() * ty.dtype.size() as f64
}

impl Structure {
    /// What it takes at these sizes. Of a region that is not one kernel, only the bytes are known.
    pub(crate) fn work(&self, sizes: &Sizes) -> Work {
        match self.generated() {
            Ok(generated) => generated.kernel.work(sizes),
            Err(_) => {
                let types = self.input_types().chain(self.output_types());
                Work { bytes: types.map(|ty| bytes_of(ty, sizes)).sum(), ..Work::default() }
            }
        }
    }

    /// The bytes of its inputs that are constants.
    pub(crate) fn constant_bytes(&self, sizes: &Sizes) -> f64 {
        let inputs = self.input_types().zip(&self.outline.constant);
        inputs.filter(|(_, constant)| **constant).map(|(ty, _)| bytes_of(ty, sizes)).sum()
    }
}
