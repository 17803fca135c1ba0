//! Runs as futures.
//!
//! Runs that have a plan share the engine's threads for that. Those that must wait for one go in a
//! queue of the program's own, so that they hold up none of the others.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_channel::oneshot;
use pleach_kernel::DeviceError;

use super::Program;
use crate::interface::Inputs;
use crate::planner::Request;
use crate::{Error, Input, Outputs};

type Outcome = std::thread::Result<Result<Outputs, Error>>;

/// The outputs of a [submitted](Program::submit) run, as a future for any executor.
///
/// The run goes on whether or not this is polled. Dropping it withdraws a run that has not begun.
#[derive(Debug)]
#[must_use = "dropping it withdraws the run"]
pub struct PendingOutputs(Result<oneshot::Receiver<Outcome>, Error>);

impl Program {
    /// Like [`run`](Self::run), on another thread. It returns at once, even if the run must be
    /// compiled first. Borrowed inputs are copied.
    pub fn submit<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> PendingOutputs {
        let inputs = self.interface().arrange_owned(inputs);
        PendingOutputs(inputs.and_then(|inputs| self.enqueue(inputs)))
    }

    fn enqueue(&self, inputs: Inputs) -> Result<oneshot::Receiver<Outcome>, Error> {
        let (request, permit) = (self.request(&inputs, false)?, self.admit()?);
        let needs = request.clone();
        let (program, (sender, receiver)) = (self.clone(), oneshot::channel());
        let job = move || {
            if sender.is_canceled() {
                return;
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| program.run_to_host(request, &inputs)));
            // By the time the caller wakes, its place is free and the program's last clone is its own.
            drop((permit, inputs, program));
            _ = sender.send(outcome);
        };
        self.push(Some(&needs), job).map(|()| receiver)
    }

    /// Has `job`, which makes this `request` if that is known, run on another thread.
    pub(crate) fn push(
        &self,
        request: Option<&Request>,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        // What the blocks of an outline will ask for is not known yet.
        let is_ready = match request.filter(|_| self.owner.outline.is_none()) {
            Some(request) => self.planner().is_ready_for(request),
            None => self.planners().iter().any(|own| own.newest().is_some()),
        };
        let queue = if is_ready { &self.planner().shared.running } else { &self.owner.waiting };
        queue.push(job).map_err(|error| {
            DeviceError::Unsupported(format!("no thread could be started for the run: {error}"))
                .into()
        })
    }
}

impl Future for PendingOutputs {
    type Output = Result<Outputs, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let receiver = self.0.as_mut().map_err(|error| error.clone())?;
        Pin::new(receiver).poll(context).map(|received| match received {
            Ok(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            Err(oneshot::Canceled) => Err(Error::Cancelled),
        })
    }
}
