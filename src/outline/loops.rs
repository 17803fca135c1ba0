//! Loops.
//!
//! A GPU is not waited for after each trip of a while loop. Several are taken on trust, and while
//! the next few run, a look at their count tells how many were due. If not all were, the loop goes back
//! to the values before them, and takes just those.

use pleach_kernel::Reading;
use pleach_plan::{Control, Data, Device, runs_per_wait, runs_to_trust};

use super::{Halt, Walk};
use crate::{Cancellation, Error};

/// Trips that may not all have been due.
struct Trusted {
    /// The carried registers, and what they held.
    before: Vec<(usize, Option<Data>)>,
    start: usize,
    trips: usize,
    /// How many have been due since the loop began, unless one met a bad index.
    counted: Option<Reading>,
}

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
        Ok(runs_per_wait(self.bucket(block)?.plan(), 0))
    }

    /// Gives whether the loop has ended. It has not if a trip that may not be due has a bad index.
    fn repeat_on_trust(
        &mut self,
        body: &[Control],
        count: usize,
        waits: f64,
    ) -> Result<bool, Halt> {
        let mut last = self.take_on_trust(body, count, 0, waits)?;
        loop {
            let Trusted { before, start, trips, counted } = last;
            let next =
                counted.is_some().then(|| self.take_on_trust(body, count, start + trips, waits));
            let counted = counted.map(|read| read()).transpose()?;
            let due = counted.map(|counted| counted.wrapping_sub(start as i32) as usize);
            match next.transpose()? {
                Some(next) if due == Some(trips) => {
                    before
                        .into_iter()
                        .flat_map(|(_, old)| old)
                        .for_each(|old| self.spares.retire(old));
                    last = next;
                }
                lost => {
                    before.into_iter().for_each(|(register, value)| self.store(register, value));
                    self.repeat(body, due.unwrap_or(0))?;
                    // Reading it gives its staging buffer back.
                    lost.and_then(|lost| lost.counted).map(|read| read()).transpose()?;
                    return Ok(due.is_some());
                }
            }
        }
    }

    fn take_on_trust(
        &mut self,
        body: &[Control],
        count: usize,
        start: usize,
        waits: f64,
    ) -> Result<Trusted, Halt> {
        let trips = runs_to_trust(start, waits);
        let before = Control::carried(body).map(|own| (own, self.registers[own].clone())).collect();
        let counted = match self.repeat(body, trips) {
            Ok(()) => Some(self.value(count).read_later()?),
            Err(Halt::Failed(Error::IndexOutOfRange { .. })) => None,
            Err(other) => return Err(other),
        };
        Ok(Trusted { before, start, trips, counted })
    }
}
