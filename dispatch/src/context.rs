//! What one program's plans share, and what the making of one of them works with.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use pleach_fusion::Fusion;
use pleach_fusion::flow::{Region, Signature, Signatures, Wiring, adopted_in, kernel_count};
use pleach_graph::{Dag, GraphError, Sizes};
use pleach_kernel::{Compiled, DeviceError, Kernel, Schedule};
use pleach_plan::{Device, Launchable, Weights, check_indexable, contain};
use pleach_platform::Mutex;
use rustc_hash::FxHashMap;

use crate::TuningRecord;
use crate::{Dispatcher, Implementation, Interrupt, PlanningError, Rewrite, Settings, Table};

/// A signature, by its address, and a device, by its position.
pub type Identity = (usize, usize);

/// What tells `signature` on `device` from every other, while it lives.
pub fn identity(signature: &Arc<Signature>, device: &Device) -> Identity {
    (Arc::as_ptr(signature).addr(), device.position())
}

/// A value for a name at a signature and a device, for as long as the signature lives. The weak
/// reference keeps its address from being reused.
pub(crate) struct SideTable<T>(Mutex<FxHashMap<(Identity, String), Tenant<T>>>);

type Tenant<T> = (Weak<Signature>, T);

impl<T: Clone> SideTable<T> {
    pub(crate) fn get(&self, signature: &Arc<Signature>, device: &Device, name: &str) -> Option<T> {
        self.0.lock().get(&(identity(signature, device), name.into())).map(|(_, own)| own.clone())
    }

    pub(crate) fn set(&self, signature: &Arc<Signature>, device: &Device, name: &str, value: T) {
        let key = (identity(signature, device), name.into());
        self.0.lock().insert(key, (Arc::downgrade(signature), value));
    }

    fn forget_unused(&self) {
        self.0.lock().retain(|_, (signature, _)| signature.strong_count() > 0);
    }
}

/// What one program's plans share.
pub struct Compiler {
    /// Its engine's.
    pub dispatcher: Arc<Dispatcher>,
    /// The program's.
    pub settings: Settings,
    /// The bytes that a plan should work in, if it can by computing values again.
    pub max_memory: Option<u64>,
    pub(crate) weights: Weights,
    /// What is known of users' code, by key. It is never taken on trust from disk.
    pub(crate) records: SideTable<Arc<TuningRecord>>,
    /// By key: the schedule that a plan last took, and its own sizes where that is offered.
    pub(crate) taken: SideTable<(String, Sizes)>,
    /// By schedule. Plans keep their kernels alive, so those of losers are freed.
    kernels: SideTable<Weak<dyn Compiled>>,
    signatures: Arc<Signatures>,
}

impl Compiler {
    /// One that has compiled nothing.
    pub fn new(dispatcher: &Arc<Dispatcher>, settings: Settings) -> Self {
        let (records, kernels) = (SideTable(Mutex::default()), SideTable(Mutex::default()));
        let (dispatcher, (weights, signatures)) = (Arc::clone(dispatcher), Default::default());
        Self {
            dispatcher,
            settings,
            max_memory: None,
            weights,
            records,
            taken: SideTable(Mutex::default()),
            kernels,
            signatures,
        }
    }

    /// `source`, rewritten with the kernels in `table`.
    pub fn rewrite(&self, source: &Dag, table: &Table) -> Result<Rewrite, GraphError> {
        self.records.forget_unused();
        self.taken.forget_unused();
        self.kernels.forget_unused();
        Rewrite::new(source, self.settings.fusion, table, &self.signatures)
    }

    /// The kernel of the schedule called `name`, if some plan has it.
    pub fn alive(
        &self,
        signature: &Arc<Signature>,
        device: &Device,
        name: &str,
    ) -> Option<Arc<dyn Compiled>> {
        self.kernels.get(signature, device, name)?.upgrade()
    }
}

type Kept = (Arc<Signature>, Arc<dyn Compiled>);

/// The making of one plan.
pub struct Context<'a> {
    pub(crate) compiler: &'a Compiler,
    pub(crate) rewrite: &'a Rewrite,
    pub(crate) sizes: &'a Sizes,
    pub(crate) interrupt: Interrupt<'a>,
    /// Whether kernels that have guards are left out.
    pub avoids_guards: bool,
    /// Whether what the plan writes in place is saved first.
    pub keeps_journal: bool,
    /// What was compiled, so that nothing is compiled twice on the way to the plan.
    compiled: Mutex<Vec<Kept>>,
}

impl<'a> Context<'a> {
    /// The making of a plan for `sizes`, if kernels can index every value at them.
    pub fn new(
        compiler: &'a Compiler,
        rewrite: &'a Rewrite,
        sizes: &'a Sizes,
        interrupt: Interrupt<'a>,
    ) -> Result<Self, PlanningError> {
        let mut types = rewrite.regions.iter().flat_map(|own| own.signature.operand_types());
        types.try_for_each(|ty| check_indexable(ty, sizes))?;
        Ok(Self {
            compiler,
            rewrite,
            sizes,
            interrupt,
            avoids_guards: false,
            keeps_journal: true,
            compiled: Mutex::default(),
        })
    }

    pub(crate) fn dispatcher(&self) -> &'a Arc<Dispatcher> {
        &self.compiler.dispatcher
    }

    pub(crate) fn settings(&self) -> &'a Settings {
        &self.compiler.settings
    }

    /// How many threads it may keep busy.
    pub(crate) fn threads(&self) -> usize {
        if self.interrupt.is_in_background() { 1 } else { self.dispatcher().threads }
    }

    /// The arms that may run: the generated ones by how few kernels they have, and then the rest.
    pub(crate) fn arms_in_order(&self, region: &Region) -> Vec<usize> {
        let arms = region.arms();
        let count = if self.settings().fusion == Fusion::Off { 1 } else { arms.len() };
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by_cached_key(|&arm| {
            (adopted_in(&arms[arm]).next().is_some(), kernel_count(&arms[arm]))
        });
        order
    }

    /// What computes `signature` on `device` by `schedule`, compiled.
    pub(crate) fn launchable(
        &self,
        signature: &Arc<Signature>,
        device: &Device,
        schedule: &Schedule,
    ) -> Result<Launchable, DeviceError> {
        let name = &*schedule.name;
        let (name, compiled, wiring) = match self.rewrite.implementation(signature) {
            Implementation::Idle | Implementation::Host => (name.into(), None, Wiring::default()),
            Implementation::Generated => {
                let generated = signature.generated()?;
                let build = || device.runtime().compile(&generated.kernel, schedule);
                let compiled = self.compile(signature, device, name, build)?;
                (name.into(), Some(compiled), generated.wiring.clone())
            }
            Implementation::Adopted(entry) => {
                let (dispatcher, sizes) = (&self.compiler.dispatcher, self.sizes);
                let build = || entry.kernel.build(dispatcher, device, signature, name, sizes);
                // A replacement's schedules suit one size bucket.
                let bucket = entry.kernel.replacement.as_ref().map(|_| signature.exact_key(sizes));
                let compiled =
                    self.compile(signature, device, bucket.as_deref().unwrap_or(name), build)?;
                (entry.kernel.name().into(), Some(compiled), entry.kernel.wiring(signature))
            }
        };
        let copied = wiring.starts_as.and(signature.output_types().next());
        let copy = copied.map(|ty| {
            let copy = self.compiler.signatures.copy(ty);
            let copy = copy.map_err(|error| DeviceError::Compile(error.to_string()))?;
            self.untuned(&copy, device)
        });
        let (copy, expected_ns) = (copy.transpose()?, device.floor_ns(signature.work(self.sizes)));
        let (signature, device) = (Arc::clone(signature), device.clone());
        Ok(Launchable { signature, device, name, compiled, wiring, copy, guard: None, expected_ns })
    }

    /// What computes `signature` on `device` by the cost model's schedule, with no adopted kernel.
    pub(crate) fn untuned(
        &self,
        signature: &Arc<Signature>,
        device: &Device,
    ) -> Result<Arc<Launchable>, DeviceError> {
        let schedule = match self.rewrite.implementation(signature) {
            Implementation::Generated => device
                .runtime()
                .schedules(&signature.generated()?.kernel, self.sizes)?
                .swap_remove(0),
            _ => Schedule::named("reference"),
        };
        self.launchable(signature, device, &schedule).map(Arc::new)
    }

    /// The journal's `kernel` for `writer`, by the cost model's schedule.
    pub(crate) fn compile_journal(
        &self,
        Launchable { signature, device, .. }: &Launchable,
        kernel: &Kernel,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let schedule = device.runtime().schedules(kernel, self.sizes)?.swap_remove(0);
        let name = format!("journal/{}", schedule.name);
        self.compile(signature, device, &name, || device.runtime().compile(kernel, &schedule))
    }

    /// The kernel called `name`, which `build` makes unless it is alive.
    fn compile(
        &self,
        signature: &Arc<Signature>,
        device: &Device,
        name: &str,
        build: impl FnOnce() -> Result<Arc<dyn Compiled>, DeviceError>,
    ) -> Result<Arc<dyn Compiled>, DeviceError> {
        let compiled =
            self.compiler.alive(signature, device, name).map(Ok).unwrap_or_else(|| {
                self.dispatcher().counters.compiled.fetch_add(1, Relaxed);
                contain(build).map_err(DeviceError::Compile)?
            })?;
        self.compiler.kernels.set(signature, device, name, Arc::downgrade(&compiled));
        self.compiled.lock().push((Arc::clone(signature), Arc::clone(&compiled)));
        Ok(compiled)
    }
}
