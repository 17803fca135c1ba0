//! Pinned plans: a program's choices, written down so that another process makes the same ones.

mod format;

use std::sync::Arc;

pub use format::PinnedPlans;
use format::{PinnedAdoption, PinnedDevice};
pub(crate) use format::{PinnedKernel, PinnedPlan, PinnedRegion};
use pleach_graph::{DeviceKind, Sizes};

use crate::plan::{Plan, Request};
use crate::select::{Choice, Residence};
use crate::site::Optimized;
use crate::table::{Entry, Table};
use crate::{Device, Dispatcher, Error, Placement};

pub(crate) fn misfit(why: impl Into<String>) -> Error {
    Error::PinnedPlans(why.into())
}

impl PinnedPlans {
    /// The choices of `plans`, which were all made for `optimized`.
    pub(crate) fn of(optimized: &Optimized, plans: &[Arc<Plan>]) -> Self {
        let mut devices: Vec<_> =
            plans.iter().flat_map(|plan| &plan.devices).map(PinnedDevice::of).collect();
        devices.sort_by_key(|device| device.position);
        devices.dedup();
        let adopted = optimized.adopted().map(PinnedAdoption::of).collect();
        Self::new(devices, adopted, plans.iter().map(|plan| PinnedPlan::of(plan)).collect())
    }

    /// `table` with only the kernels that were on offer when the plans were made.
    pub(crate) fn offered_in(&self, table: &Table) -> Result<Table, Error> {
        let mut offered = Table::new(table.generation, Default::default());
        for adoption in &self.contents().adopted {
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

    /// The devices that the plans were made for, as `dispatcher` has them.
    pub(crate) fn devices_in(
        &self,
        dispatcher: &Dispatcher,
        placement: Placement,
    ) -> Result<Vec<Device>, Error> {
        let pinned = &self.contents().devices;
        let cpu = dispatcher.device(DeviceKind::Cpu)?;
        let needs_gpu = pinned.iter().any(|device| device.position != cpu.position());
        let placement =
            if placement == Placement::Auto && !needs_gpu { Placement::Cpu } else { placement };
        let usable = dispatcher.usable_devices(placement)?;
        let found = pinned.iter().map(|wanted| {
            let device = usable.iter().find(|device| PinnedDevice::of(device) == *wanted);
            device.cloned().ok_or_else(|| {
                let own: Vec<_> =
                    usable.iter().map(|own| PinnedDevice::of(own).to_string()).collect();
                misfit(format!("they are for {wanted}, but the program has {}", own.join(" and ")))
            })
        });
        found.collect()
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
    fn of(plan: &Plan) -> Self {
        let Request { sizes, residence } = &plan.request;
        Self {
            sizes: sizes.iter().map(|(name, size)| (name.to_string(), size)).collect(),
            inputs_on_gpus: residence.on_gpus.to_vec(),
            inputs_stay: residence.inputs_stay,
            outputs_stay: residence.outputs_stay,
            devices: plan.devices.iter().map(Device::position).collect(),
            regions: plan.choices.iter().map(|choice| PinnedRegion::of(choice, sizes)).collect(),
        }
    }

    pub(crate) fn residence(&self) -> Residence {
        let Self { inputs_stay, outputs_stay, .. } = *self;
        Residence { on_gpus: self.inputs_on_gpus[..].into(), inputs_stay, outputs_stay }
    }
}

impl PinnedRegion {
    fn of(choice: &Choice, sizes: &Sizes) -> Self {
        let kernels = choice.decision().picks().iter().map(|pick| {
            let mut tuned_at =
                pick.record.as_ref().map(|record| record.sizes.clone()).unwrap_or_default();
            tuned_at.retain(|name, size| sizes.get(name) != Some(*size));
            PinnedKernel {
                ops: pick.structure.fingerprint().summary.clone(),
                key: pick.structure.exact_key(sizes),
                adopted: pick.entry().map(|entry| entry.kernel.name().into()),
                schedule: pick.schedule().name.clone(),
                tuned_at,
            }
        });
        let device = choice.decision().device.position();
        Self { device, arm: choice.arm(), kernels: kernels.collect() }
    }
}
