//! Starting, suspending and resuming tasks.

// wasm-bindgen marks its support for suspending as experimental by deprecating it.
#![expect(deprecated)]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use js_sys::futures::jspi_block_on_promise;
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;
use web_sys::{MessageChannel, MessagePort};

use crate::Instant;

/// For how long tasks keep the page waiting before they pause: half a frame.
const TURN: Duration = Duration::from_millis(8);

thread_local! {
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
    /// How many locks the code that is running holds.
    pub(super) static LOCKS_HELD: Cell<usize> = const { Cell::new(0) };
    /// For how long the code that is running has paused in all.
    static TIME_PAUSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static LAST_PAUSE: Cell<Instant> = Cell::new(Instant::now());
    /// What resumes each task that has paused.
    static PAUSED: RefCell<VecDeque<Function>> = RefCell::default();
    /// Each message resumes one of them. A timer would be slowed to 4 ms, or to a second in a hidden tab.
    static ECHO: MessagePort = {
        let channel = MessageChannel::new().expect("pages and workers have channels");
        let resume_one = Closure::<dyn Fn()>::new(|| {
            if let Some(resume) = PAUSED.with_borrow_mut(VecDeque::pop_front) {
                _ = resume.call0(&JsValue::NULL);
            }
        });
        channel.port1().set_onmessage(Some(resume_one.into_js_value().unchecked_ref()));
        channel.port2()
    };
}

/// Only JavaScript can make a stack that suspends, so a task goes there and back as an object.
#[wasm_bindgen(js_name = PleachTask, private)]
struct Task(Box<dyn FnOnce()>);

#[wasm_bindgen(js_class = PleachTask)]
impl Task {
    #[wasm_bindgen(jspi)]
    pub fn run(self) {
        IS_IN_TASK.set(true);
        self.0();
        IS_IN_TASK.set(false);
    }
}

#[wasm_bindgen]
extern "C" {
    type TaskObject;
    #[wasm_bindgen(method)]
    fn run(this: &TaskObject);

    #[wasm_bindgen(js_name = queueMicrotask)]
    fn queue_microtask(callback: &JsValue);
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &Function, milliseconds: f64) -> JsValue;
    #[wasm_bindgen(js_name = clearTimeout)]
    fn clear_timeout(timer: &JsValue);
}

/// The end of a task.
pub struct JoinHandle<T>(oneshot::Receiver<T>);

impl JoinHandle<()> {
    /// Waits for the task if the caller can. If not, the task ends in its own time.
    pub fn join(self) -> Result<(), oneshot::Canceled> {
        if can_wait() { block_on(self.0) } else { Ok(()) }
    }
}

/// Starts `work` as a task, once the caller has returned or waits.
pub fn spawn(_name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (ended, end) = oneshot::channel();
    let task = JsValue::from(Task(Box::new(move || {
        work();
        _ = ended.send(());
    })));
    queue_microtask(&Closure::once_into_js(move || task.unchecked_ref::<TaskObject>().run()));
    Ok(JoinHandle(end))
}

/// Whether the caller is in a task.
pub fn can_wait() -> bool {
    IS_IN_TASK.get()
}

/// Lets the page and other tasks have a turn, if they have waited long. The page could not wait for a
/// lock, so a task that holds one goes on.
pub fn pause() {
    if !can_wait() || LOCKS_HELD.get() > 0 || LAST_PAUSE.get().elapsed() < TURN {
        return;
    }
    let (start, (delivered, resume)) = (Instant::now(), promise());
    PAUSED.with_borrow_mut(|paused| paused.push_back(resume));
    ECHO.with(|echo| echo.post_message(&JsValue::NULL)).expect("null can be sent");
    suspend(&delivered);
    TIME_PAUSED.set(time_paused() + start.elapsed());
    LAST_PAUSE.set(Instant::now());
}

pub(crate) fn time_paused() -> Duration {
    TIME_PAUSED.get()
}

/// Suspends the task for at least `time`.
pub fn sleep(time: Duration) {
    block_until(std::future::pending::<()>(), Some(time));
}

/// Suspends the task until `future` is ready. Outside a task it must be ready at once.
pub fn block_on<F: Future>(future: F) -> F::Output {
    block_until(future, None).expect("only a limit ends the wait")
}

/// The same, for no longer than `limit`.
pub(super) fn block_until<F: Future>(future: F, limit: Option<Duration>) -> Option<F::Output> {
    struct Resume(Function);
    impl Wake for Resume {
        fn wake(self: Arc<Self>) {
            _ = self.0.call0(&JsValue::NULL);
        }
    }
    let (mut future, start) = (pin!(future), Instant::now());
    loop {
        let (woken, resume) = promise();
        let waker = Waker::from(Arc::new(Resume(resume.clone())));
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        let left = limit.map(|limit| limit.saturating_sub(start.elapsed()));
        if left.is_some_and(|left| left.is_zero()) {
            return None;
        }
        // A timer of more than 2^31 ms would go off at once.
        let milliseconds = left.map(|left| (left.as_secs_f64() * 1e3).ceil().min(1e9));
        let timer = milliseconds.map(|milliseconds| set_timeout(&resume, milliseconds));
        suspend(&woken);
        timer.iter().for_each(clear_timeout);
    }
}

/// A promise, and the function that fulfils it.
fn promise() -> (Promise, Function) {
    let mut fulfil = None;
    let promise = Promise::new(&mut |resolve, _| fulfil = Some(resolve));
    (promise, fulfil.expect("a promise calls its executor at once"))
}

fn suspend(until: &Promise) {
    assert!(can_wait(), "a page cannot wait: make this call inside `pleach::unblock`");
    let (locks, paused) = (LOCKS_HELD.replace(0), TIME_PAUSED.take());
    IS_IN_TASK.set(false);
    _ = jspi_block_on_promise(until);
    IS_IN_TASK.set(true);
    LOCKS_HELD.set(locks);
    TIME_PAUSED.set(paused);
}
