//! Pinned plans: a program's choices, written down so that another process makes the same ones.

mod format;
mod replay;

use std::sync::Arc;

use indexmap::IndexMap;
use pleach_fusion::flow::Region;
use pleach_graph::{DeviceKind, GraphError, Sizes};
use pleach_plan::Device;

use self::format::{PinnedAdoption, PinnedDevice, PinnedKernel, PinnedRegion, VERSION};
pub use self::format::{PinnedFile, PinnedPlan};
use crate::{
    Choice, Choices, Compiler, Entry, Placement, PlanningError, Residence, Rewrite, Table,
};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

fn misfit(why: impl Into<String>) -> PlanningError {
    PlanningError::PinnedPlans(why.into())
}

/// A plan that is to be pinned.
#[allow(missing_docs)]
pub struct Pinning<'a> {
    /// The block of the program that it is for.
    pub block: usize,
    pub rewrite: &'a Rewrite,
    pub sizes: &'a Sizes,
    pub residence: &'a Residence,
    pub choices: &'a Choices,
}

impl PinnedFile {
    /// That of `plans`.
    pub fn of(plans: &[Pinning<'_>]) -> Result<Self, GraphError> {
        let devices = plans.iter().flat_map(|plan| &plan.choices.devices);
        let mut devices: Vec<_> = devices.map(PinnedDevice::of).collect();
        devices.sort_by_key(|device| device.position);
        devices.dedup();
        let adopted = plans.iter().flat_map(|plan| plan.rewrite.adopted());
        let adopted: IndexMap<_, _> = adopted.map(|entry| (entry.id, entry)).collect();
        let adopted = adopted.into_values().map(PinnedAdoption::of).collect();
        let plans = plans.iter().map(PinnedPlan::of);
        let plans = plans.collect::<Result<_, _>>()?;
        Ok(Self { pleach_plans: VERSION, release: Some(RELEASE.into()), devices, adopted, plans })
    }

    /// `table` with only the kernels that were on offer when the plans were made.
    pub fn offered_in(&self, table: &Table) -> Result<Table, PlanningError> {
        let mut offered = Table::new(table.generation, Default::default());
        for adoption in &self.adopted {
            let mut entries = table.entries.values();
            let entry = entries.find(|entry| {
                PinnedAdoption::of(entry) == *adoption && !offered.entries.contains_key(&entry.id)
            });
            let entry = entry.ok_or_else(|| {
                misfit(format!("the kernel {:?} is not adopted as it was then", adoption.name))
            })?;
            offered.entries.insert(entry.id, Arc::clone(entry));
        }
        Ok(offered)
    }

    /// The devices that the plans were made for, as `compiler` has them. Another release cannot give
    /// the same bits anyway, so for its plans any device on the same graphics API will do.
    pub fn devices_in(&self, compiler: &Compiler) -> Result<Vec<Device>, PlanningError> {
        let cpu = compiler.dispatcher.devices.first_of(DeviceKind::Cpu)?;
        let needs_gpu = self.devices.iter().any(|device| device.position != cpu.position());
        let usable = compiler.dispatcher.devices.usable(match compiler.settings.placement {
            Placement::Auto if !needs_gpu => Placement::Cpu,
            placement => placement,
        })?;
        let is_foreign = self.is_of_another_release(&usable);
        let found = self.devices.iter().map(|wanted| {
            let fits = |own: PinnedDevice| {
                own == *wanted
                    || is_foreign
                        && (own.position, &own.backend) == (wanted.position, &wanted.backend)
            };
            usable.iter().find(|device| fits(PinnedDevice::of(device))).cloned().ok_or_else(|| {
                let own: Vec<_> =
                    usable.iter().map(|own| PinnedDevice::of(own).to_string()).collect();
                misfit(format!("they are for {wanted}, but the program has {}", own.join(" and ")))
            })
        });
        let found = found.collect::<Result<_, _>>()?;
        if is_foreign {
            tracing::warn!(
                "the pinned plans are another release's: their choices are kept where they still \
                 exist, but the last bits of results may differ"
            );
        }
        Ok(found)
    }

    /// Whether another release wrote them, or other generators than those of `devices`.
    fn is_of_another_release(&self, devices: &[Device]) -> bool {
        let has_changed = |then: &PinnedDevice| {
            let mut same = devices.iter().filter(|now| now.position() == then.position);
            same.any(|now| now.info().revision != then.revision)
        };
        self.release.as_deref() != Some(RELEASE) || self.devices.iter().any(has_changed)
    }
}

impl PinnedDevice {
    fn of(device: &Device) -> Self {
        let info = device.info();
        Self {
            position: device.position(),
            backend: info.backend.clone(),
            name: info.name.clone(),
            driver: info.driver.clone(),
            configuration: info.configuration.clone(),
            revision: info.revision,
        }
    }
}

impl PinnedAdoption {
    fn of(entry: &Entry) -> Self {
        let revision = entry.kernel.revision().map(|revision| format!("{revision:x}"));
        Self { name: entry.kernel.name().into(), revision }
    }
}

impl PinnedPlan {
    fn of(
        &Pinning { block, rewrite, sizes, residence, choices }: &Pinning<'_>,
    ) -> Result<Self, GraphError> {
        let regions = rewrite.regions.iter().zip(&choices.regions);
        let regions = regions.map(|(region, own)| PinnedRegion::of(rewrite, region, own, sizes));
        Ok(Self {
            block,
            sizes: sizes.iter().map(|(name, size)| (name.to_string(), size)).collect(),
            inputs_on_gpus: residence.on_gpus.to_vec(),
            inputs_stay: residence.inputs_stay,
            outputs_stay: residence.outputs_stay,
            devices: choices.devices.iter().map(Device::position).collect(),
            regions: regions.collect::<Result<_, _>>()?,
        })
    }

    /// The sizes that it is for, if they are of `dimensions`, which are sorted.
    pub fn sizes(&self, dimensions: &[Arc<str>]) -> Result<Sizes, PlanningError> {
        let sizes = &self.sizes;
        let has_names = sizes.keys().map(String::as_str).eq(dimensions.iter().map(AsRef::as_ref));
        if !has_names || sizes.values().any(|&size| size < 0) {
            return Err(misfit(format!(
                "one is for {sizes:?}, but the dimensions are {dimensions:?}"
            )));
        }
        Ok(sizes.iter().map(|(name, &size)| (name.as_str(), size)).collect())
    }

    /// Where the inputs and outputs of its runs are.
    pub fn residence(&self) -> Residence {
        let Self { inputs_stay, outputs_stay, .. } = *self;
        Residence { on_gpus: self.inputs_on_gpus[..].into(), inputs_stay, outputs_stay }
    }
}

impl PinnedRegion {
    fn of(
        rewrite: &Rewrite,
        region: &Region,
        choice: &Choice,
        sizes: &Sizes,
    ) -> Result<Self, GraphError> {
        let calls = region.calls(choice.arm)?.nodes.iter().map(|call| &call.work);
        let kernels = calls.zip(&choice.kernels).map(|(signature, kernel)| {
            let elsewhere =
                kernel.offered_at.iter().filter(|&(n, size)| sizes.get(n) != Some(size));
            PinnedKernel {
                ops: signature.summary().into(),
                key: signature.exact_key(sizes),
                adopted: rewrite.entry(signature.backing()).map(|own| own.kernel.name().into()),
                schedule: kernel.schedule.name.clone(),
                tuned_at: elsewhere.map(|(name, size)| (name.to_string(), size)).collect(),
            }
        });
        Ok(Self { device: choice.device.position(), arm: choice.arm, kernels: kernels.collect() })
    }
}
