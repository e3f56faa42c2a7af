//! Runs tasks one at a time, in virtual time. Time moves only when every task waits.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use ring_core::ports::host::Instant;

/// Far more than any honest burst of work, so that a busy loop fails instead of hanging.
const MOST_POLLS_AT_ONE_INSTANT: u32 = 100_000;

/// The node whose crash ends a task. The network, the clients and the faults belong to none.
pub type Owner = Option<usize>;

type Queue = Arc<Mutex<VecDeque<u64>>>;

struct Task {
    owner: Owner,
    waker: Waker,
    /// Taken out while it is polled.
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

struct Enqueue(u64, Queue);

impl Wake for Enqueue {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push_back(self.0);
    }
}

#[derive(Default)]
pub struct Executor {
    now: Cell<Instant>,
    serial: Cell<u64>,
    tasks: RefCell<BTreeMap<u64, Task>>,
    ready: Queue,
    /// For each node that is frozen, its tasks that were woken meanwhile.
    frozen: RefCell<BTreeMap<usize, Vec<u64>>>,
    timers: RefCell<BTreeMap<(Instant, u64), Waker>>,
}

impl Executor {
    pub fn now(&self) -> Instant {
        self.now.get()
    }

    /// Higher with every call.
    pub fn serial(&self) -> u64 {
        self.serial.update(|serial| serial + 1);
        self.serial.get()
    }

    pub fn spawn<T: 'static>(
        &self,
        owner: Owner,
        future: impl Future<Output = T> + 'static,
    ) -> Handle<T> {
        let slot = Rc::new(Slot {
            value: Cell::new(None),
            ended: Cell::new(false),
            signal: Signal::default(),
        });
        let ending = Ending(slot.clone());
        let future = Box::pin(async move { ending.give(future.await) });
        let id = self.serial();
        let waker = Waker::from(Arc::new(Enqueue(id, self.ready.clone())));
        waker.wake_by_ref();
        self.tasks.borrow_mut().insert(id, Task { owner, waker, future: Some(future) });
        Handle(slot)
    }

    pub fn kill(&self, doomed: impl Fn(Owner) -> bool) {
        let killed: Vec<_> =
            self.tasks.borrow_mut().extract_if(.., |_, task| doomed(task.owner)).collect();
        drop(killed);
    }

    pub fn freeze(&self, node: usize) {
        self.frozen.borrow_mut().entry(node).or_default();
    }

    pub fn thaw(&self, node: usize) {
        self.ready
            .lock()
            .unwrap()
            .extend(self.frozen.borrow_mut().remove(&node).unwrap_or_default());
    }

    /// Runs until `main` ends, and then ends all other tasks.
    pub fn run(&self, main: impl Future<Output = ()> + 'static) {
        let main = self.spawn(None, main);
        let mut polls = 0;
        while !main.0.ended.get() {
            let next = self.ready.lock().unwrap().pop_front();
            if let Some(id) = next {
                polls += 1;
                assert!(polls < MOST_POLLS_AT_ONE_INSTANT, "a task spins at {:?}", self.now());
                self.poll(id);
            } else {
                let ((at, _), waker) = self.timers.borrow_mut().pop_first().expect("a deadlock");
                if self.now.replace(at) < at {
                    polls = 0;
                }
                waker.wake();
            }
        }
        self.kill(|_| true);
    }

    fn poll(&self, id: u64) {
        let take = |task: &mut Task| {
            let mut frozen = self.frozen.borrow_mut();
            match task.owner.and_then(|node| frozen.get_mut(&node)) {
                Some(woken) => {
                    woken.push(id);
                    None
                }
                None => Some((task.future.take()?, task.waker.clone())),
            }
        };
        let taken = self.tasks.borrow_mut().get_mut(&id).and_then(take);
        let Some((mut future, waker)) = taken else { return };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.tasks.borrow_mut().remove(&id);
        } else if let Some(task) = self.tasks.borrow_mut().get_mut(&id) {
            task.future = Some(future);
        }
    }

    /// The result of `future`, or none once it is `until`.
    pub async fn before<T>(&self, until: Instant, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        let timer = (until, self.serial());
        let result = poll_fn(|context| match future.as_mut().poll(context) {
            Poll::Ready(value) => Poll::Ready(Some(value)),
            Poll::Pending if self.now() >= until => Poll::Ready(None),
            Poll::Pending => {
                self.timers.borrow_mut().entry(timer).or_insert_with(|| context.waker().clone());
                Poll::Pending
            }
        })
        .await;
        self.timers.borrow_mut().remove(&timer);
        result
    }

    pub async fn sleep(&self, duration: Duration) {
        self.before(self.now() + duration, std::future::pending::<()>()).await;
    }
}

/// One of several futures that share a task. Polling only those that were woken saves most polls.
pub struct Subtask<F> {
    future: F,
    alarm: Arc<Alarm>,
}

struct Alarm {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}

impl<F: Future + Unpin> Subtask<F> {
    pub fn new(future: F, task: Waker) -> Self {
        Subtask { future, alarm: Arc::new(Alarm { has_rung: true.into(), task }) }
    }

    pub fn poll_if_woken(&mut self) -> Poll<F::Output> {
        if !self.alarm.has_rung.load(Relaxed) {
            return Poll::Pending;
        }
        self.alarm.has_rung.store(false, Relaxed);
        Pin::new(&mut self.future).poll(&mut Context::from_waker(&self.alarm.clone().into()))
    }
}

/// Tells waiting tasks to look again.
#[derive(Debug, Default)]
pub struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn notify(&self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }

    pub async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        poll_fn(|context| {
            let found = look();
            let mut waiting = self.0.borrow_mut();
            if found.is_none() && !waiting.iter().any(|waker| waker.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Wakes its one waiter once, however often it is set meanwhile.
#[derive(Default)]
pub struct Latch {
    is_set: Cell<bool>,
    waiter: OnceCell<Waker>,
}

impl Latch {
    pub fn set(&self) {
        if !self.is_set.replace(true) {
            self.waiter.get().into_iter().for_each(Waker::wake_by_ref);
        }
    }

    pub async fn wait(&self) {
        poll_fn(|context| {
            self.waiter.get_or_init(|| context.waker().clone());
            if self.is_set.take() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

struct Slot<T> {
    value: Cell<Option<T>>,
    ended: Cell<bool>,
    signal: Signal,
}

/// A task goes on when its handle is dropped.
pub struct Handle<T>(Rc<Slot<T>>);

impl<T> Handle<T> {
    /// The task's result, or none if it was killed.
    pub async fn join(self) -> Option<T> {
        self.0.signal.until(|| self.0.ended.get().then(|| self.0.value.take())).await
    }
}

struct Ending<T>(Rc<Slot<T>>);

impl<T> Ending<T> {
    fn give(self, value: T) {
        self.0.value.set(Some(value));
    }
}

impl<T> Drop for Ending<T> {
    fn drop(&mut self) {
        self.0.ended.set(true);
        self.0.signal.notify();
    }
}
