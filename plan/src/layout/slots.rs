//! Slots: buffers that values take turns in.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use pleach_graph::Dim;

use crate::Device;
use crate::plan::Slot;

/// A value takes a free slot of up to this many times its size. A far larger one is better kept
/// for a value that needs it.
const MAX_WASTE: usize = 4;

/// Below this size, all slots are alike.
const SMALL_BYTES: usize = 4 << 10;

/// On a GPU, a slot of up to this size rests until so many more have been released. Launches that
/// shared it could not be joined into one.
const RESTING_BYTES: usize = 128 << 10;
const RESTING_SLOTS: usize = 16;

/// Device, bytes, when it was released, and slot. The last released is likeliest to be cached.
type Free = (usize, usize, Reverse<usize>, usize);

#[derive(Default)]
pub(super) struct Slots {
    /// Each with its bytes at the plan's sizes.
    all: Vec<(Slot, usize)>,
    free: BTreeSet<Free>,
    resting: VecDeque<Free>,
    releases: usize,
}

impl Slots {
    /// The free slot that fits best, or else one that can grow to fit, or else a new one.
    /// `needed` is what `bytes` comes to at the plan's sizes.
    pub(super) fn take(&mut self, device: &Device, bytes: Dim, needed: usize) -> usize {
        let at = |bytes| (device.position(), bytes, Reverse(usize::MAX), 0);
        let roomy = self
            .free
            .range(at(needed)..at(needed.max(SMALL_BYTES).saturating_mul(MAX_WASTE)))
            .next();
        let slot = match roomy
            .or(self.free.range(at(needed / MAX_WASTE)..at(needed)).next_back())
            .copied()
        {
            Some(free) => {
                self.free.remove(&free);
                free.3
            }
            None => {
                self.all.push((Slot { device: device.clone(), tenants: Vec::new() }, 0));
                self.all.len() - 1
            }
        };
        let (Slot { tenants, .. }, size) = &mut self.all[slot];
        *size = needed.max(*size);
        if !tenants.contains(&bytes) {
            tenants.push(bytes);
        }
        slot
    }

    pub(super) fn release(&mut self, slot: usize) {
        let (Slot { device, .. }, bytes) = &self.all[slot];
        self.releases += 1;
        let free = (device.position(), *bytes, Reverse(self.releases), slot);
        if device.is_cpu() || *bytes > RESTING_BYTES {
            self.free.insert(free);
            return;
        }
        self.resting.push_back(free);
        self.free.extend(self.resting.drain(..self.resting.len().saturating_sub(RESTING_SLOTS)));
    }

    pub(super) fn finish(self) -> Vec<Slot> {
        self.all.into_iter().map(|(slot, _)| slot).collect()
    }
}
