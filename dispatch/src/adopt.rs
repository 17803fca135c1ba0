//! Adoption: how a user's kernel gets into the binding table, and out again.
//!
//! A [`Recipe`] is tried against its own pattern before it goes in. It is checked again in each
//! region, against the graph's own nodes, before it first runs there.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use pleach_fusion::Pattern;
use pleach_graph::{DeviceKind, Gate, KernelId};
use pleach_kernel::DeviceError;
use pleach_plan::{Launchable, Weights};
use pleach_platform::OnceLock;

use crate::check::{AdoptedCheck, Auditor, InputMaker, Refused};
use crate::{
    AdoptError, Dispatcher, Entry, Interrupt, KernelFault, PlanningError, Recipe, UserKernel,
};

/// At how many sizes a kernel is tried on the values that break kernels.
const STRESSED_SIZES: usize = 3;

/// How often a refused kernel is tried again with four times the tolerance, to say what would admit it.
const WIDENINGS: i32 = 6;

/// A kernel in an engine's binding table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdoptedKernel {
    /// What its adoption gave.
    pub id: KernelId,
    /// Its name.
    pub name: String,
    /// Where it runs. A rewrite runs wherever its gate allows, and was first checked here.
    pub device: DeviceKind,
    /// What it computes.
    pub pattern: Pattern,
    /// Its gate, with the conditions that its pattern and options imply.
    pub gate: Gate,
    /// Whether it wins wherever it is right.
    pub pinned: bool,
    /// Why it no longer runs, if it failed after it was adopted.
    pub quarantine: Option<String>,
}

impl Dispatcher {
    /// Checks `recipe` and puts it in the table, in the place of `replaced`.
    pub fn adopt(
        self: &Arc<Self>,
        recipe: Recipe,
        replaced: Option<KernelId>,
    ) -> Result<KernelId, AdoptError> {
        let (id, name) =
            (KernelId(self.next_kernel_id.fetch_add(1, Relaxed)), recipe.name.to_string());
        let kernel =
            UserKernel::new(id, recipe).map_err(|fault| AdoptError { kernel: name, fault })?;
        self.try_out(&kernel)?;
        let pinned = kernel.recipe.pinned.into();
        let entry = Arc::new(Entry { id, kernel, pinned, quarantine: OnceLock::new() });
        self.edit_table(|table| {
            table.entries.retain(|&other, _| Some(other) != replaced);
            table.entries.insert(id, Arc::clone(&entry));
        });
        Ok(id)
    }

    /// Takes the `chosen` kernels out of the table. Gives whether there were any.
    pub fn revoke(&self, chosen: impl Fn(KernelId) -> bool) -> bool {
        let mut found = self.table.load().entries.keys().any(|&id| chosen(id));
        if found {
            self.edit_table(|table| {
                let before = table.entries.len();
                table.entries.retain(|&id, _| !chosen(id));
                found = table.entries.len() < before;
            });
        }
        found
    }

    /// Sets whether a kernel is pinned. Gives whether it is in the table.
    pub fn pin(&self, id: KernelId, pinned: bool) -> bool {
        let Some(entry) = self.table.load().entries.get(&id).cloned() else { return false };
        if entry.pinned.swap(pinned, SeqCst) != pinned {
            self.edit_table(|_| {});
        }
        true
    }

    /// The kernels in the table, oldest first.
    pub fn kernels(&self) -> Vec<AdoptedKernel> {
        let describe = |entry: &Arc<Entry>| AdoptedKernel {
            id: entry.id,
            name: entry.kernel.name().into(),
            device: entry.kernel.home(),
            pattern: entry.kernel.recipe.pattern.clone(),
            gate: entry.kernel.gate.clone(),
            pinned: entry.is_pinned(),
            quarantine: entry.quarantine.get().cloned(),
        };
        self.table.load().entries.values().map(describe).collect()
    }

    /// Checks every variant of `kernel` against its own pattern.
    fn try_out(self: &Arc<Self>, kernel: &UserKernel) -> Result<(), AdoptError> {
        let refuse = |name: &str, fault| AdoptError { kernel: name.into(), fault };
        let no_device =
            |error: PlanningError| refuse(kernel.name(), KernelFault::NoDevice(error.to_string()));
        let device = self.devices.first_of(kernel.home()).map_err(no_device)?;
        if !device.is_cpu() {
            DeviceError::unless_caller_can_wait().map_err(|error| no_device(error.into()))?;
        }
        let signature = kernel.own_signature();
        let sizes = kernel.sizes_for_adoption(&signature);
        if sizes.is_empty() {
            let problem = format!("no sizes were found for its pattern at which {}", kernel.gate);
            return Err(refuse(kernel.name(), KernelFault::Declaration(problem)));
        }
        let compile = |name: String| match kernel.build(self, &device, &signature, &name, &sizes[0])
        {
            Ok(compiled) => Ok(Launchable {
                signature: Arc::clone(&signature),
                device: device.clone(),
                name,
                compiled: Some(compiled),
                wiring: kernel.wiring(&signature),
                copy: None,
                guard: None,
                expected_ns: 0.0,
            }),
            Err(DeviceError::Compile(cause)) => Err(refuse(&name, KernelFault::Compile(cause))),
            Err(other) => Err(refuse(&name, KernelFault::Compile(other.to_string()))),
        };
        let variants: Vec<_> = kernel.variants().map(compile).collect::<Result<_, _>>()?;
        let known = vec![None; signature.constant().len()];
        let (adopted, threads, interrupt) = (Some(kernel), self.threads, Interrupt::NEVER);
        let maker =
            InputMaker { signature: &signature, known: &known, adopted, threads, interrupt };
        let (auditor, weights) =
            (&Auditor::new(self, &signature, &device, &sizes[0]), &Weights::default());
        let check = |tolerance| {
            AdoptedCheck { kernel, tolerance, auditor, maker, weights }.run(
                &variants,
                &sizes,
                STRESSED_SIZES,
            )
        };
        check(kernel.recipe.tolerance).map_err(|refused| match refused {
            Refused::Variant(variant, KernelFault::Trial { inputs, mut problem }) => {
                let mut wider =
                    (1..=WIDENINGS).map(|times| kernel.recipe.tolerance * 4_f64.powi(times));
                if let Some(tolerance) = wider.find(|&tolerance| check(tolerance).is_ok()) {
                    problem += &format!("; a tolerance of {tolerance} would admit it");
                }
                refuse(&variants[variant].name, KernelFault::Trial { inputs, problem })
            }
            Refused::Variant(variant, fault) => refuse(&variants[variant].name, fault),
            Refused::ForNow(error) => {
                refuse(kernel.name(), KernelFault::Compile(error.to_string()))
            }
        })
    }
}
