//! Runs that wait to share a submit.
//!
//! A GPU idles for some 25 microseconds between two submits. So in a burst of runs the first is
//! submitted at once, and later ones gather until there are as many as the device has been given.
//! Everything else that goes to the queue submits the backlog first, which keeps the order.
//!
//! A GPU that has nothing to do would also idle while a long run is recorded. It gets a short submit to
//! start on, and then longer and longer ones.

use std::sync::atomic::Ordering;
use std::time::Duration;

use pleach_kernel::DeviceError;
use pleach_platform::Instant;

use super::Gpu;
use crate::device::drivers::Handle;

/// More would save little, and could trip a desktop's watchdog.
const MAX_RUNS: usize = 16;

/// Runs that come further apart than this are no burst.
const BURST_GAP: Duration = Duration::from_micros(500);

/// The dispatches in the first submit to an idle device.
const HEAD_START: usize = 16;

/// One dispatch, with all that it needs.
pub(crate) struct Command {
    pub pipeline: Handle<wgpu::ComputePipeline>,
    pub bind_group: Handle<wgpu::BindGroup>,
    pub grid: [u32; 3],
}

#[derive(Default)]
pub(crate) struct Backlog {
    commands: Vec<Command>,
    runs: usize,
    /// The runs of this burst that have been submitted.
    submitted: usize,
    latest: Option<Instant>,
    /// Whether the caller of one of its runs has been told that all is well.
    is_promised: bool,
    /// Whether the application can submit too, and so expects each run to be on the queue at once.
    is_queue_shared: bool,
}

impl Command {
    pub fn encode(&self, pass: &mut wgpu::ComputePass<'_>) {
        tracing::trace!("dispatch");
        let [x, y, z] = self.grid;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &*self.bind_group, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}

impl Gpu {
    /// Takes the `commands` of a run. Unless the device `has_accepted` the same before, they are
    /// submitted alone, so that an error is this caller's and costs no other run.
    pub fn issue(
        &self,
        commands: &mut Vec<Command>,
        has_accepted: bool,
    ) -> Result<(), DeviceError> {
        self.keep_pace()?;
        let (backlog, now) = (&mut *self.backlog.lock(), Instant::now());
        if backlog.latest.replace(now).is_none_or(|latest| now - latest > BURST_GAP) {
            backlog.submitted = 0;
        }
        if !has_accepted || backlog.commands.len() + commands.len() > self.submit_batch {
            self.submit_backlog(backlog)?;
        }
        backlog.commands.append(commands);
        backlog.runs += 1;
        let can_wait = has_accepted
            && !backlog.is_queue_shared
            && backlog.runs < backlog.submitted.min(MAX_RUNS)
            && 2 * backlog.commands.len() <= self.submit_batch;
        backlog.is_promised |= can_wait;
        if can_wait { Ok(()) } else { self.submit_backlog(backlog) }
    }

    /// Submits the backlog, and calls `next` before another run can be issued.
    pub fn after_backlog<T>(&self, next: impl FnOnce() -> T) -> Result<T, DeviceError> {
        let backlog = &mut *self.backlog.lock();
        self.submit_backlog(backlog)?;
        backlog.submitted = 0;
        Ok(next())
    }

    /// Submits every run at once from now on.
    pub fn share_queue(&self) {
        let backlog = &mut *self.backlog.lock();
        backlog.is_queue_shared = true;
        // A failure loses the device, so the next call reports it.
        let _ = self.submit_backlog(backlog);
    }

    fn submit_backlog(&self, backlog: &mut Backlog) -> Result<(), DeviceError> {
        let is_idle = self.is_drained.load(Ordering::Relaxed);
        let submitted =
            batches(&backlog.commands, self.submit_batch, is_idle).try_for_each(|batch| {
                let submit = self.submit_pass(&Default::default(), |pass| {
                    batch.iter().for_each(|command| command.encode(pass));
                });
                submit.map(drop)
            });
        backlog.commands.clear();
        backlog.submitted += std::mem::take(&mut backlog.runs);
        if std::mem::take(&mut backlog.is_promised) {
            return submitted.map_err(|error| self.lose(format!("earlier runs failed: {error}")));
        }
        submitted
    }
}

/// `commands` in submits of at `most` so many. No short one is left for the end of a head start.
fn batches<T>(mut commands: &[T], most: usize, is_idle: bool) -> impl Iterator<Item = &[T]> {
    let mut wanted = if is_idle { HEAD_START } else { most };
    std::iter::from_fn(move || {
        let count = if commands.len() / 2 < wanted { commands.len() } else { wanted };
        wanted = wanted.saturating_mul(2);
        commands.split_off(..count.min(most)).filter(|batch| !batch.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::batches;

    #[test]
    fn only_an_idle_device_gets_a_head_start() {
        let lengths = |count, most, is_idle| {
            Vec::from_iter(batches(&vec![(); count], most, is_idle).map(<[()]>::len))
        };
        assert_eq!(lengths(140, 256, false), [140]);
        assert_eq!(lengths(140, 256, true), [16, 32, 92]);
        assert_eq!(lengths(31, 256, true), [31]);
        assert_eq!(lengths(140, 50, true), [16, 32, 50, 42]);
        assert_eq!(lengths(7, 3, true), [3, 3, 1]);
        assert_eq!(lengths(600, 256, false), [256, 256, 88]);
        assert_eq!(lengths(0, 256, true), [0; 0]);
    }
}
