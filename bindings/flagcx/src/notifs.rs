//! The process's one queue of notifications, which is every engine's in turn.

use parking_lot::Mutex;
use towline::{EngineId, Notification, Notifications};

/// `FlagcxP2pNotifyMsg`
pub(crate) type Message = [u8; 512];

/// The most that one call gives, so that it ends even while peers keep sending.
const AT_ONCE: usize = 1 << 20;

static STREAMS: Mutex<Vec<(EngineId, Notifications)>> = Mutex::new(Vec::new());
/// What destroyed engines had received.
static LEFT_OVER: Mutex<Vec<Message>> = Mutex::new(Vec::new());

pub(crate) fn follow(engine: &towline::Engine) {
    STREAMS.lock().push((engine.id(), engine.notifications()));
}

pub(crate) fn is_followed(engine: EngineId) -> bool {
    STREAMS.lock().iter().any(|(id, _)| *id == engine)
}

/// The engine must be closed.
pub(crate) fn leave(engine: &towline::Engine) {
    for (_, stream) in STREAMS.lock().extract_if(.., |(id, _)| *id == engine.id()) {
        drain(&stream, &mut LEFT_OVER.lock());
    }
}

pub(crate) fn take_all() -> Vec<Message> {
    let streams = STREAMS.lock();
    let mut messages = std::mem::take(&mut *LEFT_OVER.lock());
    streams.iter().for_each(|(_, stream)| drain(stream, &mut messages));
    messages
}

fn drain(stream: &Notifications, messages: &mut Vec<Message>) {
    let arrived = std::iter::from_fn(|| stream.try_recv()).filter_map(|news| {
        let Notification::Arrived { payload, peer, .. } = news else { return None };
        let len = payload.len();
        let message = Message::try_from(payload);
        message
            .inspect_err(|_| tracing::warn!(%peer, "a notification of {len} bytes is not FlagCX's"))
            .ok()
    });
    messages.extend(arrived.take(AT_ONCE.saturating_sub(messages.len())));
}
