//! The standard library's channel, as far as it is used, with a receiver that suspends.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
pub use std::sync::mpsc::{RecvError, RecvTimeoutError, SendError};
use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_core::Stream;

use super::task::{block_on, block_until};

/// The end that sends.
pub struct Sender<T>(UnboundedSender<T>);

/// The end that receives.
pub struct Receiver<T>(RefCell<UnboundedReceiver<T>>);

/// The two ends of a queue without a bound.
pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = unbounded();
    (Sender(sender), Receiver(receiver.into()))
}

impl<T> Sender<T> {
    /// Fails if the receiver is gone.
    pub fn send(&self, message: T) -> Result<(), SendError<T>> {
        self.0.unbounded_send(message).map_err(|error| SendError(error.into_inner()))
    }
}

impl<T> Receiver<T> {
    /// Waits for a message. Fails if the sender is gone.
    pub fn recv(&self) -> Result<T, RecvError> {
        block_on(self.next()).ok_or(RecvError)
    }

    /// The same, for no longer than `limit`.
    pub fn recv_timeout(&self, limit: Duration) -> Result<T, RecvTimeoutError> {
        let received = block_until(self.next(), Some(limit)).ok_or(RecvTimeoutError::Timeout)?;
        received.ok_or(RecvTimeoutError::Disconnected)
    }

    fn next(&self) -> impl Future<Output = Option<T>> {
        poll_fn(|context| Pin::new(&mut *self.0.borrow_mut()).poll_next(context))
    }
}
