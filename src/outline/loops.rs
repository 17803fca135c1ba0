//! Loops.
//!
//! A GPU is not waited for after each trip of a while loop. Several are taken on trust, and one look
//! at their count then tells how many were due. If not all were, the loop goes back to the values
//! before them, and takes just those.

use pleach_plan::{Control, Data, Device};

use super::{Halt, Walk};
use crate::{Cancellation, Error};

/// The least that a launch adds to a trip on a GPU, in nanoseconds.
const LEAST_TRIP_NS: f64 = 10e3;

/// The block that is all of `body`, and the steps after it, if those only move values.
fn only_block(body: &[Control]) -> Option<(usize, &[Control])> {
    let [Control::Run(block), rest @ ..] = body else { return None };
    let only_moves = |step: &Control| match step {
        Control::Pass { sizes, .. } => sizes.is_empty(),
        other => matches!(other, Control::Release(_)),
    };
    rest.iter().all(only_moves).then_some((*block, rest))
}

impl Walk<'_, '_> {
    pub(super) fn in_loop(
        &mut self,
        run: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        self.depth += 1;
        run(self)?;
        self.depth -= 1;
        if self.depth == 0 {
            self.spares.keep_at_most(0);
        }
        Ok(())
    }

    pub(super) fn repeat(&mut self, body: &[Control], mut count: usize) -> Result<(), Halt> {
        while count > 0 {
            count -= self.take_trips(body, count, None)?;
        }
        Ok(())
    }

    /// Takes at least one trip and at most `most`, and gives how many.
    fn take_trips(
        &mut self,
        body: &[Control],
        most: usize,
        going: Option<usize>,
    ) -> Result<usize, Halt> {
        match only_block(body) {
            Some((block, between)) => self.run_block(block, most, between, going),
            None => {
                self.course.cancellation.map_or(Ok(()), Cancellation::check)?;
                self.follow(body).map(|()| 1)
            }
        }
    }

    pub(super) fn repeat_while(
        &mut self,
        body: &[Control],
        going: usize,
        count: usize,
    ) -> Result<(), Halt> {
        if self.holds(going)?
            && let Some(waits) = self.trips_per_wait(body)?
            && self.repeat_on_trust(body, count, waits)?
        {
            return Ok(());
        }
        while self.holds(going)? {
            let on_cpu = match only_block(body) {
                Some((block, _)) => self.bucket(block)?.plan().devices().all(Device::is_cpu),
                None => false,
            };
            self.take_trips(body, if on_cpu { usize::MAX } else { 1 }, Some(going))?;
        }
        Ok(())
    }

    /// How many trips of `body` take as long as a wait for their GPU, if they can be taken on trust.
    fn trips_per_wait(&mut self, body: &[Control]) -> Result<Option<f64>, Halt> {
        let Some((block, _)) = only_block(body) else { return Ok(None) };
        let bucket = self.bucket(block)?;
        let plan = bucket.plan();
        let gpu = plan.devices().find(|own| !own.is_cpu());
        let gpu = gpu.filter(|_| plan.host_calls() == 0 && !plan.has_guards());
        Ok(gpu.map(|gpu| gpu.rates().round_trip_ns / plan.expected_ns().max(LEAST_TRIP_NS)))
    }

    /// Gives whether the loop has ended. It has not if a trip that may not be due has a bad index.
    fn repeat_on_trust(
        &mut self,
        body: &[Control],
        count: usize,
        waits: f64,
    ) -> Result<bool, Halt> {
        let (mut done, mut before) = (0_usize, Vec::new());
        loop {
            // About half of the last batch is lost, and half taken twice, so this costs the least.
            let batch = ((done.max(16) as f64 * waits).sqrt() as usize).max(2);
            before.extend(Control::carried(body).map(|own| (own, self.registers[own].clone())));
            let due = match self.repeat(body, batch) {
                Ok(()) => {
                    let counted = Data::unchecked(self.value(count)).to_host()?;
                    Some(counted.as_slice::<i32>()?[0].wrapping_sub(done as i32) as usize)
                }
                Err(Halt::Failed(Error::IndexOutOfRange { .. })) => None,
                Err(other) => return Err(other),
            };
            if due == Some(batch) {
                before.drain(..).flat_map(|(_, old)| old).for_each(|old| self.spares.retire(old));
                done += batch;
                continue;
            }
            before.into_iter().for_each(|(register, value)| self.store(register, value));
            return due.map_or(Ok(false), |due| self.repeat(body, due).map(|()| true));
        }
    }
}
