//! Finds what is on record about candidates, and adds to it.

use std::sync::Arc;

use pleach_fusion::flow::{Region, Signature};
use pleach_kernel::DeviceError;
use pleach_plan::Device;

use super::Selector;
use crate::context::identity;
use crate::record::within_buckets;
use crate::{Candidates, Implementation, TuningRecord};

impl Selector<'_> {
    pub(super) fn floor_ns(&mut self, signature: &Arc<Signature>, device: &Device) -> f64 {
        let floor = || device.floor_ns(signature.work(self.context.sizes));
        *self.floors.entry(identity(signature, device)).or_insert_with(floor)
    }

    /// The candidates for `signature` with what is on record, or why the device cannot run it.
    pub(super) fn recall(
        &mut self,
        signature: &Arc<Signature>,
        device: &Device,
    ) -> Result<Arc<Candidates>, DeviceError> {
        if let Some(known) = self.kernels.get(&identity(signature, device)) {
            return known.clone();
        }
        let kernel = Candidates::new(self.context, signature, device).map(|mut kernel| {
            let sizes = self.context.sizes;
            kernel.record = self.recorded(&kernel).filter(|record| {
                let then = within_buckets(&record.sizes, sizes);
                record.winner().is_none_or(|won| kernel.find_or_add(&won.name, &then).is_some())
            });
            let nearby =
                self.nearby.get(&identity(signature, device)).filter(|_| kernel.time().is_none());
            if let Some(position) = nearby.and_then(|winner| kernel.position(winner)) {
                kernel.schedules[..=position].rotate_right(1);
            }
            self.prefer_what_was_taken(&mut kernel);
            Arc::new(kernel)
        });
        self.kernels.insert(identity(signature, device), kernel.clone());
        kernel
    }

    /// Has an untimed kernel follow its own dimensions' buckets, so that nothing is compiled for a new
    /// combination of buckets that have each been met.
    fn prefer_what_was_taken(&self, kernel: &mut Candidates) {
        let (taken, sizes) = (&self.context.compiler.taken, self.context.sizes);
        if kernel.time().is_none()
            && kernel.is_generated()
            && let Some((name, own)) =
                taken.get(&kernel.signature, &kernel.device, &kernel.signature.exact_key(sizes))
        {
            let mut then = sizes.clone();
            own.iter().for_each(|(name, size)| then.set(name.clone(), size));
            if let Some(position) = kernel.find_or_add(&name, &then) {
                kernel.schedules[..=position].rotate_right(1);
                kernel.first_offered_at = Some(then);
            }
        }
    }

    fn recorded(&self, kernel: &Candidates) -> Option<Arc<TuningRecord>> {
        let (Candidates { signature, device, .. }, key) = (kernel, self.key(kernel));
        match kernel.implementation {
            Implementation::Idle => None,
            Implementation::Generated => self.context.dispatcher().cache.load(device.info(), &key),
            _ => self.context.compiler.records.get(signature, device, &key),
        }
    }

    /// The cache's record for a user's kernel.
    pub(super) fn stored(&self, kernel: &Candidates) -> Option<Arc<TuningRecord>> {
        kernel.entry()?.kernel.revision()?;
        self.context.dispatcher().cache.load(kernel.device.info(), &self.key(kernel))
    }

    /// `kernel` with `record` from now on in this plan. If it `lasts`, later plans find it too.
    pub(super) fn keep(
        &mut self,
        kernel: &Candidates,
        record: TuningRecord,
        lasts: bool,
    ) -> Arc<Candidates> {
        let (Candidates { signature, device, .. }, key) = (kernel, self.key(kernel));
        let has_revision = kernel.entry().is_some_and(|entry| entry.kernel.revision().is_some());
        let record = if lasts && record.is_telling() && (kernel.is_generated() || has_revision) {
            self.context.dispatcher().cache.store(device.info(), &key, record)
        } else {
            Arc::new(record)
        };
        if lasts && !kernel.is_generated() {
            self.context.compiler.records.set(signature, device, &key, Arc::clone(&record));
        }
        let kernel = Arc::new(kernel.with_record(record));
        self.kernels.insert(identity(signature, device), Ok(Arc::clone(&kernel)));
        kernel
    }

    pub(super) fn key(&self, kernel: &Candidates) -> String {
        let mut key = kernel.signature.exact_key(self.context.sizes);
        if let Some(adopted) = kernel.entry().map(|entry| &entry.kernel) {
            key += &format!("/{:?}@{:x}", adopted.name(), adopted.revision().unwrap_or(0));
        }
        key + if self.is_cold(kernel) { "/cold" } else { "" }
    }

    /// What runs of a whole plan have said of the arms of `region`. Its candidates are their numbers.
    pub(super) fn verdict(
        &mut self,
        region: &Region,
        device: &Device,
    ) -> Option<Arc<TuningRecord>> {
        let identity = identity(&region.signature, device);
        if !self.verdicts.contains_key(&identity) {
            let stored =
                self.context.dispatcher().cache.load(device.info(), &self.arms_key(region, device));
            self.verdicts.insert(identity, stored);
        }
        // Adopted kernels change the numbers.
        self.verdicts[&identity].clone().filter(|_| !region.offers_adopted())
    }

    pub(super) fn confirmed_arm(&mut self, region: &Region, device: &Device) -> Option<usize> {
        let arm = self.verdict(region, device)?.winner()?.name.parse().ok()?;
        region.has_arm(arm).then_some(arm)
    }

    pub(super) fn keep_verdict(&mut self, region: &Region, device: &Device, verdict: TuningRecord) {
        let cache = &self.context.dispatcher().cache;
        let stored = cache.store(device.info(), &self.arms_key(region, device), verdict);
        self.verdicts.insert(identity(&region.signature, device), Some(stored));
    }

    fn arms_key(&self, region: &Region, device: &Device) -> String {
        let key = region.signature.exact_key(self.context.sizes);
        let warmth = if self.are_weights_cold(device) { "/cold" } else { "" };
        format!("{key}/arms/fusion {:?}{warmth}", self.context.settings().fusion)
    }

    /// Whether it is bound by reading weights that will have left the caches when it runs.
    pub(super) fn is_cold(
        &self,
        Candidates { signature, device, floor_ns, .. }: &Candidates,
    ) -> bool {
        let streaming_ns = signature.weights_read(self.context.sizes) / device.rates().memory_gbps;
        self.are_weights_cold(device) && 2.0 * streaming_ns > *floor_ns
    }

    fn are_weights_cold(&self, device: &Device) -> bool {
        self.weight_bytes > device.info().cache_bytes as f64
            || self.context.settings().is_part_of_a_large_model
    }

    /// Whether tuning `kernel` would teach something.
    pub(super) fn is_open(&self, kernel: &Candidates) -> bool {
        !kernel.signature.is_idle()
            && kernel.record.as_ref().is_none_or(|record| record.is_open_to(self.allowed))
    }
}
