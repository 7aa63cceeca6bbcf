//! Counts a thread's tasks that are ready to run, which tokio does not tell. A lane can then spin
//! without a turn of the runtime for each look.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};
use std::task::{Context, Wake, Waker};

/// Only a hint: it orders nothing, and is wrong for an instant during a wake.
#[derive(Clone, Default)]
pub(crate) struct Runnable(Arc<AtomicIsize>);

struct Counted {
    task: Waker,
    is_counted: AtomicBool,
    count: Arc<AtomicIsize>,
}

impl Wake for Counted {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_counted.swap(true, Ordering::Relaxed) {
            self.count.fetch_add(1, Ordering::Relaxed);
        }
        self.task.wake_by_ref();
    }
}

impl Counted {
    /// Takes it out of the count. If it `has_ended`, no later wake puts it back.
    fn leave(&self, has_ended: bool) {
        if self.is_counted.swap(has_ended, Ordering::Relaxed) {
            self.count.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Runnable {
    pub(crate) fn any(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }

    /// It must be the whole of a task, whose waker never changes.
    pub(crate) async fn count(self, task: impl Future<Output = ()>) {
        let own = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
        let counted = Arc::new(Counted { task: own, is_counted: false.into(), count: self.0 });
        let (waker, mut task) = (Waker::from(Arc::clone(&counted)), pin!(task));
        std::future::poll_fn(|_| {
            counted.leave(false);
            task.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await;
        counted.leave(true);
    }
}
