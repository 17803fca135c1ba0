//! Steps as futures. The session is lent to one of the engine's threads meanwhile.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_channel::oneshot;
use parking_lot::Mutex;
use pleach_graph::Tensor;

use super::{Session, Value};
use crate::input::Given;
use crate::{Cancellation, Error, Input, Outputs};

type Outcome<T> = std::thread::Result<Result<T, Error>>;

/// The outcome of a session's [submitted](Session::submit) steps, as a future for any executor.
///
/// They go on whether or not this is polled. Dropping it waits for a step that has begun, and
/// withdraws the rest.
#[derive(Debug)]
#[must_use = "dropping it withdraws the steps"]
pub struct PendingSteps<'s, T> {
    home: &'s mut Session,
    lent: Arc<Mutex<Option<Session>>>,
    withdrawal: Cancellation,
    outcome: Result<oneshot::Receiver<Outcome<T>>, Error>,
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

    fn lend<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self, &Cancellation) -> Result<T, Error> + Send + 'static,
    ) -> PendingSteps<'_, T> {
        let (program, request) = (self.program.clone(), self.request.clone());
        let withdrawal =
            program.cancellation.as_ref().map_or_else(Cancellation::new, Cancellation::child);
        let lent =
            Arc::new(Mutex::new(Some(std::mem::replace(self, Self::new(&program, Value::Lost)))));
        let (session, stop, (sender, receiver)) =
            (Arc::clone(&lent), withdrawal.clone(), oneshot::channel());
        let queued = program.push(request.as_ref(), move || {
            let run = |session: &mut Self| catch_unwind(AssertUnwindSafe(|| work(session, &stop)));
            let outcome = session.lock().as_mut().map(run);
            _ = outcome.map(|outcome| sender.send(outcome));
        });
        PendingSteps { home: self, lent, withdrawal, outcome: queued.map(|()| receiver) }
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
        if let Some(session) = self.lent.lock().take() {
            *self.home = session;
        }
    }
}
