//! Adoption: how a user's kernel gets into the binding table, and out again.
//!
//! A [`Recipe`] is tried against its own pattern before it goes in. The tuner then has it
//! [checked](check) again at each site, against the graph's own nodes, before it first runs there.

mod check;
mod recipe;
mod sizes;
mod values;

use std::fmt::Display;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use pleach_fusion::Pattern;
use pleach_graph::{DeviceKind, Dim, Gate, Graph, KernelId, Op, Origin};
use pleach_kernel::DeviceError;

use self::check::Bench;
pub(crate) use self::recipe::UserKernel;
pub use self::recipe::{Build, Recipe};
pub(crate) use self::values::Values;
use crate::Dispatcher;
use crate::table::Entry;

/// A kernel was not adopted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("the kernel {kernel:?} is refused: {fault}")]
#[non_exhaustive]
pub struct AdoptError {
    /// Its name, with the setting of its tunable constants if the fault is in one of those.
    pub kernel: String,
    /// Why.
    pub fault: KernelFault,
}

/// What is wrong with a kernel.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum KernelFault {
    /// Its pattern, gate and options do not fit together.
    #[error("{0}")]
    Declaration(String),
    /// The engine has no device that it could run on.
    #[error("{0}")]
    NoDevice(String),
    /// Its code is invalid, or the device cannot run it.
    #[error("it does not compile: {0}")]
    Compile(String),
    /// It was wrong, or failed, on made-up inputs.
    #[error("on {inputs}: {problem}")]
    #[non_exhaustive]
    Trial {
        /// Their dtypes and shapes.
        inputs: String,
        /// The element and the values expected and got, or the failure.
        problem: String,
    },
    /// At most sizes, no trial could tell right from wrong.
    #[error(
        "it cannot be checked: on made-up inputs its pattern is mostly NaN, undefined or too \
         ill-conditioned; declare the domains of its inputs, or lower its tolerance"
    )]
    Inconclusive,
}

/// A kernel in an engine's binding table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdoptedKernel {
    /// What its adoption gave.
    pub id: KernelId,
    /// Its name.
    pub name: String,
    /// Where it runs.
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
        &self,
        recipe: Recipe,
        replaced: Option<KernelId>,
    ) -> Result<KernelId, AdoptError> {
        let (id, name) =
            (KernelId(self.counters.adopted.fetch_add(1, Relaxed)), recipe.name.to_string());
        let kernel =
            UserKernel::new(id, recipe).map_err(|fault| AdoptError { kernel: name, fault })?;
        self.try_out(&kernel)?;
        let pinned = kernel.recipe.pinned.into();
        let entry = Arc::new(Entry { id, kernel, pinned, quarantine: OnceLock::new() });
        self.edit_table(|table| {
            table.entries.retain(|&other, _| Some(other) != replaced);
            table.entries.insert(id, Arc::clone(&entry));
        });
        if replaced.is_some() {
            self.replace_void_plans();
        }
        Ok(id)
    }

    /// Takes the `chosen` kernels out of the table and out of every plan. Gives whether there were any.
    pub fn revoke(&self, chosen: impl Fn(KernelId) -> bool) -> bool {
        let mut found = self.table.load().entries.keys().any(|&id| chosen(id));
        if found {
            self.edit_table(|table| {
                let before = table.entries.len();
                table.entries.retain(|&id, _| !chosen(id));
                found = table.entries.len() < before;
            });
        }
        self.replace_void_plans();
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
            device: entry.kernel.recipe.device,
            pattern: entry.kernel.recipe.pattern.clone(),
            gate: entry.kernel.gate.clone(),
            pinned: entry.is_pinned(),
            quarantine: entry.quarantine.get().cloned(),
        };
        self.table.load().entries.values().map(describe).collect()
    }

    /// The pattern of a kernel as a graph with no named dimensions, in which its gate holds.
    pub fn example_for(
        &self,
        id: KernelId,
        given: &[(String, usize)],
    ) -> Result<Graph, KernelFault> {
        let fault = |problem: &dyn Display| KernelFault::Declaration(problem.to_string());
        let entry = self.table.load().entries.get(&id).cloned();
        let kernel = &entry.as_ref().ok_or_else(|| fault(&"it is not adopted"))?.kernel;
        let site = kernel.own_site();
        let sizes = kernel.typical_sizes(&site, given).map_err(|problem| fault(&problem))?;
        let sized = site.body.substitute(&|name| sizes.get(name).map(Dim::from));
        let sized = sized.map_err(|error| fault(&error))?;
        let mut values = match site.constant.contains(&true) {
            true => kernel.make_up(&site, &vec![None; site.constant.len()], &sizes, Values::Signed),
            false => Ok(Vec::new()),
        }
        .map_err(|error| fault(&error))?
        .into_iter()
        .zip(&site.constant);
        let graph = sized.rebuild(|new, id, args| {
            let value = matches!(sized[id].op, Op::Input { .. }).then(|| values.next()).flatten();
            match value {
                Some((tensor, true)) => new.push(Op::Constant(tensor), &[], Origin::Unknown),
                _ => new.push_like(&sized[id], args),
            }
        });
        graph.map(Graph::from).map_err(|error| fault(&error))
    }

    /// Checks every variant of `kernel` against its own pattern.
    fn try_out(&self, kernel: &UserKernel) -> Result<(), AdoptError> {
        let refuse = |name: &str, fault| AdoptError { kernel: name.into(), fault };
        let device = (self.device(kernel.recipe.device))
            .map_err(|error| refuse(kernel.name(), KernelFault::NoDevice(error.to_string())))?;
        let site = kernel.own_site();
        let sizes = kernel.sizes_for_adoption(&site);
        if sizes.is_empty() {
            let problem = format!("no sizes were found for its pattern at which {}", kernel.gate);
            return Err(refuse(kernel.name(), KernelFault::Declaration(problem)));
        }
        let names = kernel.variants();
        let compile = |name: &String| {
            kernel.compile(&device, &site, name).map_err(|error| match error {
                DeviceError::Compile(cause) => refuse(name, KernelFault::Compile(cause)),
                other => refuse(name, KernelFault::Compile(other.to_string())),
            })
        };
        let variants: Vec<_> = names.iter().map(compile).collect::<Result<_, _>>()?;
        let constants = vec![None; site.constant.len()];
        let bench = Bench { kernel, device: &device, site: &site, constants: &constants };
        bench.check(&variants, &sizes).map_err(|(variant, fault)| refuse(&names[variant], fault))
    }
}
