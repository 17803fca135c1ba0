//! Steps as futures. The session is lent to one of the engine's threads meanwhile.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_channel::oneshot;
use pleach_graph::Tensor;
use pleach_platform::{Signal, can_wait, lock};

use super::{Session, Value};
use crate::input::Given;
use crate::{Cancellation, Error, Input, Outputs};

type Outcome<T> = std::thread::Result<Result<T, Error>>;

/// The outcome of a session's [submitted](Session::submit) steps, as a future for any executor.
///
/// They go on whether or not this is polled. Dropping it waits for a step that has begun, and
/// withdraws the rest. A page cannot wait, so there the session comes back with its next steps.
#[derive(Debug)]
#[must_use = "dropping it withdraws the steps"]
pub struct PendingSteps<'s, T> {
    home: &'s mut Session,
    withdrawal: Cancellation,
    outcome: Result<oneshot::Receiver<Outcome<T>>, Error>,
}

/// Where a session is left for whoever takes it first: the job, or its owner.
#[derive(Default)]
pub(super) struct Loan {
    /// Empty while a job has the session, and once the owner has it again.
    session: Mutex<Option<Session>>,
    returned: Signal,
}

impl Session {
    /// Like [`run`](Self::run), on another thread. It returns at once, even if the step must be
    /// compiled first.
    pub fn submit<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Input<'a>>)>,
    ) -> PendingSteps<'_, Outputs<Tensor>> {
        let owned = |(name, input): (_, _)| {
            let data = Into::<Input>::into(input).into_data()?;
            Ok((String::from(AsRef::<str>::as_ref(&name)), Input(Given::Shared(data))))
        };
        let inputs = inputs.into_iter().map(owned).collect::<Result<Vec<_>, Error>>();
        self.lend(|session, _| session.run(inputs?))
    }

    /// Like [`step`](Self::step), on another thread. It is ready when the steps are done, on a GPU too.
    pub fn submit_steps(&mut self, count: usize) -> PendingSteps<'_, ()> {
        self.lend(move |session, withdrawal| session.step_until(count, withdrawal))
    }

    /// If this stands in for a session that is lent, becomes that one once its job has ended.
    pub(super) fn take_back(&mut self) -> Result<(), Error> {
        while let Some(Loan { session, returned }) = self.loan.as_deref() {
            let back = returned.wait_while(session, None, |own| own.is_none() && can_wait()).take();
            *self = back.ok_or(Error::SessionAway)?;
        }
        Ok(())
    }

    fn lend<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self, &Cancellation) -> Result<T, Error> + Send + 'static,
    ) -> PendingSteps<'_, T> {
        let (program, request) = (self.program.clone(), self.request.clone());
        let withdrawal =
            program.cancellation.as_ref().map_or_else(Cancellation::new, Cancellation::child);
        let (loan, stop, (sender, receiver)) =
            (Arc::<Loan>::default(), withdrawal.clone(), oneshot::channel());
        let stand_in = Self {
            start: self.start.clone(),
            steps: self.steps,
            loan: Some(Arc::clone(&loan)),
            ..Self::new(&program, Value::Lost)
        };
        *lock(&loan.session) = Some(std::mem::replace(self, stand_in));
        let queued = program.push(request.as_ref(), move || {
            let Some(mut session) = lock(&loan.session).take() else { return };
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut session, &stop)));
            *lock(&loan.session) = Some(session);
            loan.returned.notify_all();
            _ = sender.send(outcome);
        });
        PendingSteps { home: self, withdrawal, outcome: queued.map(|()| receiver) }
    }
}

impl<T> Future for PendingSteps<'_, T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let receiver = self.outcome.as_mut().map_err(|error| error.clone())?;
        Pin::new(receiver).poll(context).map(|received| match received {
            Ok(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            Err(oneshot::Canceled) => Err(Error::Cancelled),
        })
    }
}

impl<T> Drop for PendingSteps<'_, T> {
    fn drop(&mut self) {
        self.withdrawal.cancel();
        _ = self.home.take_back();
    }
}
