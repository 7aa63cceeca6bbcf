//! A lock that one task holds all the time, except while it sleeps.
//!
//! Waking a thread takes longer than a short transfer does. With this lock a caller's thread can do a
//! sleeping task's work in its place, on the task's own state. A caller never waits for the lock. The
//! task waits without blocking its thread.
//!
//! | State | Who has the value | Next |
//! |---|---|---|
//! | `Owned` | the task, or nobody if the task has ended | `Free`, when the task goes to sleep |
//! | `Free` | the lock | `Borrowed` by a caller, or `Owned` when the task wakes |
//! | `Borrowed` | a caller | `Free` when it is done, or `Wanted` if the task wakes first |
//! | `Wanted` | a caller | `Returned` when it is done, which wakes the task |
//! | `Returned` | the lock | `Owned`. No caller gets in, so callers cannot starve the task. |
//!
//! A caller that leaves work for the task must end the task's sleep by other means.

use std::future::poll_fn;
use std::mem::{replace, take};
use std::ops::{Deref, DerefMut};
use std::task::{Context, Poll, Waker};

use super::shim::Mutex;

pub(crate) struct TaskLock<T>(Mutex<Holder<T>>);

enum Holder<T> {
    Owned,
    Free(T),
    Borrowed,
    Wanted(Waker),
    Returned(T),
}

impl<T: Default> TaskLock<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Holder::Owned))
    }

    /// Lets callers borrow `value` until `sleep` ends. If this future is dropped, so is the value, and
    /// the task must not use the lock again.
    pub(crate) async fn while_unlocked<F: Future>(&self, value: &mut T, sleep: F) -> F::Output {
        *self.0.lock() = Holder::Free(take(value));
        let abandoned = Abandon(self);
        let output = sleep.await;
        *value = poll_fn(|cx| self.poll_lock(cx)).await;
        std::mem::forget(abandoned);
        output
    }

    fn poll_lock(&self, cx: &mut Context<'_>) -> Poll<T> {
        let mut holder = self.0.lock();
        if let Holder::Free(value) | Holder::Returned(value) = replace(&mut *holder, Holder::Owned)
        {
            return Poll::Ready(value);
        }
        *holder = Holder::Wanted(cx.waker().clone());
        Poll::Pending
    }

    /// Gives `None` unless the task is asleep and no other caller has the value.
    pub(crate) fn try_lock(&self) -> Option<TaskLockGuard<'_, T>> {
        let mut holder = self.0.lock();
        let Holder::Free(value) = &mut *holder else { return None };
        let value = take(value);
        *holder = Holder::Borrowed;
        Some(TaskLockGuard { lock: self, value })
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(*self.0.lock(), Holder::Borrowed)
    }
}

struct Abandon<'a, T>(&'a TaskLock<T>);

impl<T> Drop for Abandon<'_, T> {
    fn drop(&mut self) {
        let _dropped_after_the_mutex = replace(&mut *self.0.0.lock(), Holder::Owned);
    }
}

pub(crate) struct TaskLockGuard<'a, T: Default> {
    lock: &'a TaskLock<T>,
    value: T,
}

impl<T: Default> Deref for TaskLockGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Default> DerefMut for TaskLockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Default> Drop for TaskLockGuard<'_, T> {
    fn drop(&mut self) {
        let mut holder = self.lock.0.lock();
        match replace(&mut *holder, Holder::Owned) {
            Holder::Borrowed => *holder = Holder::Free(take(&mut self.value)),
            Holder::Wanted(task) => {
                *holder = Holder::Returned(take(&mut self.value));
                drop(holder);
                task.wake();
            }
            // The task has ended, so the value goes with this guard.
            _ => {}
        }
    }
}
