//! FlagCX has one queue of notifications for the whole process. This builds it by draining each engine in
//! turn.

use rustix_futex_sync::Mutex;
use towline::{EngineId, Notification, Notifications};

use crate::handles::ENGINES;

/// `FlagcxP2pNotifyMsg`
pub(crate) type Message = [u8; 512];

/// The most that one call gives, so that it ends even while peers keep sending.
const AT_ONCE: usize = 1 << 20;

/// The unread notifications of engines that have been destroyed.
static LEFT_OVER: Mutex<Vec<Message>> = Mutex::new(Vec::new());

pub(crate) fn is_of_this_process(id: EngineId) -> bool {
    ENGINES.all().iter().any(|engine| engine.node.engine.id() == id)
}

/// Keeps an engine's unread notifications for the next `take_all`. The engine must be closed.
pub(crate) fn keep_left_overs(engine: &towline::Engine) {
    drain(&engine.notifications(), &mut LEFT_OVER.lock());
}

pub(crate) fn take_all() -> Vec<Message> {
    let mut left_over = LEFT_OVER.lock();
    let mut messages = std::mem::take(&mut *left_over);
    ENGINES
        .all()
        .iter()
        .for_each(|engine| drain(&engine.node.engine.notifications(), &mut messages));
    messages
}

fn drain(stream: &Notifications, messages: &mut Vec<Message>) {
    let arrived = std::iter::from_fn(|| stream.try_recv()).filter_map(|notification| {
        let Notification::Arrived { payload, peer, .. } = notification else { return None };
        let len = payload.len();
        let message = Message::try_from(payload);
        message
            .inspect_err(|_| tracing::warn!(%peer, "a notification of {len} bytes is not FlagCX's"))
            .ok()
    });
    messages.extend(arrived.take(AT_ONCE.saturating_sub(messages.len())));
}
