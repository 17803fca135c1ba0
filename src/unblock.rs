//! Blocking calls as futures.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use futures_channel::oneshot;

/// Runs `work` where it may block, and gives its outcome as a future for any executor. That makes an
/// async form of every call: compiling, preparing, adopting, reading a [`DeviceTensor`](crate::DeviceTensor).
///
/// Natively the work has a thread of its own, or else the caller's if none can be started. In a browser
/// it runs on the page's thread, and Pleach hands that back whenever it waits or has worked for long.
/// It goes on whether or not the future is polled.
///
/// ```
/// use pleach::{DType, Engine, Graph, unblock};
///
/// # pollster::block_on(async {
/// let g = Graph::new();
/// g.output("y", g.input("x", DType::F32, [4]).exp());
/// let engine = Engine::builder().build_async().await?;
/// let program = unblock(move || engine.compile(&g)).await?;
/// # assert_eq!(program.inputs().len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// # }).unwrap();
/// ```
pub fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = T> + Send + 'static {
    let (sender, receiver) = oneshot::channel();
    let job = move || drop(sender.send(catch_unwind(AssertUnwindSafe(work))));
    // A thread that fails to start drops its closure, so the job is kept apart from that.
    let job = std::sync::Arc::new(pleach_platform::Mutex::new(Some(job)));
    let run = move || {
        let job = job.lock().take();
        job.into_iter().for_each(|job| job());
    };
    if pleach_platform::spawn("pleach-unblock", run.clone()).is_err() {
        run();
    }
    async {
        receiver.await.expect("the job always sends").unwrap_or_else(|panic| resume_unwind(panic))
    }
}
