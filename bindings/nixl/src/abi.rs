//! The functions that `plugin/plugin.cc` calls. Each catches panics, and logs the cause of an error, since
//! NIXL passes on only a code.
//!
//! The caller passes valid pointers, as the references here require. NIXL uses a request from one thread at
//! a time.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use towline::{Error, ErrorKind, Result};
use towline_bindings::{Place, logging};

use crate::agent::Agent;
use crate::memories::{Block, Range};
use crate::request::Request;
use crate::status::{IN_PROGRESS, SUCCESS, Status, UNKNOWN, status_of};

/// Bytes that last for the call.
#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes(*const u8, usize);

impl Bytes {
    fn of(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr(), bytes.len())
    }

    fn get(&self) -> &[u8] {
        // SAFETY: it is made of a live C++ string, whose pointer is never null.
        unsafe { std::slice::from_raw_parts(self.0, self.1) }
    }
}

/// An agent, and `FORKS` when it was made. A forked child has neither its threads nor usable locks.
struct Owned(Agent, u32);

/// It differs between a process and its children. Asking for the process id cost a system call in every call.
static FORKS: AtomicU32 = AtomicU32::new(0);

fn forks_so_far() -> u32 {
    static COUNTING: Once = Once::new();
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    COUNTING.call_once(|| {
        // SAFETY: the handler only changes an atomic, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(count)) };
    });
    FORKS.load(Ordering::Relaxed)
}

type Out<'a, T> = &'a mut MaybeUninit<T>;
type AddNotification = extern "C" fn(*mut c_void, Bytes, Bytes);

/// It must match `Functions` in `plugin/plugin.cc`.
#[repr(C)]
struct Functions(
    unsafe extern "C" fn(*const c_char) -> Status,
    extern "C" fn(Bytes, bool) -> Option<Box<Owned>>,
    extern "C" fn(Box<Owned>),
    extern "C" fn(&Owned) -> Bytes,
    extern "C" fn(&Owned, Bytes, Bytes) -> Status,
    extern "C" fn(&Owned, Bytes) -> Status,
    unsafe extern "C" fn(&Owned, &Range, bool, Out<usize>) -> Status,
    extern "C" fn(&Owned, usize) -> Status,
    extern "C" fn(&Owned, usize, &mut [u8; 64]) -> Status,
    extern "C" fn(&Owned, &Range, Bytes, Out<usize>) -> Status,
    extern "C" fn(&Owned, usize) -> Status,
    unsafe extern "C" fn(
        &Owned,
        Bytes,
        bool,
        *const Block,
        *const Block,
        usize,
        Out<Box<Request>>,
    ) -> Status,
    extern "C" fn(&Owned, &mut Request, Option<&Bytes>) -> Status,
    extern "C" fn(&Owned, &mut Request) -> Status,
    unsafe extern "C" fn(&Owned, *mut Request) -> Status,
    extern "C" fn(&Owned, Bytes, Bytes) -> Status,
    extern "C" fn(&Owned, *mut c_void, AddNotification) -> Status,
);

#[unsafe(export_name = "towline_nixl_functions")]
static FUNCTIONS: Functions = Functions(
    check_version,
    create,
    destroy,
    describe_agent,
    load_agent,
    disconnect,
    register_memory,
    deregister_memory,
    describe_memory,
    load_memory,
    unload_memory,
    prepare,
    post,
    check,
    release,
    notify,
    take_notifications,
);

fn guard(doing: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    let logged = || {
        body().unwrap_or_else(|error| {
            tracing::error!("cannot {doing}: {error}");
            status_of(&error)
        })
    };
    catch_unwind(AssertUnwindSafe(logged)).unwrap_or(UNKNOWN)
}

impl Owned {
    fn is_inherited(&self) -> bool {
        self.1 != FORKS.load(Ordering::Relaxed)
    }

    fn status(&self, doing: &str, body: impl FnOnce(&Agent) -> Result<Status>) -> Status {
        let forked =
            || Error::new(ErrorKind::Closed, "the agent was made before this process was forked");
        guard(doing, || if self.is_inherited() { Err(forked()) } else { body(&self.0) })
    }

    fn call<T>(&self, doing: &str, body: impl FnOnce(&Agent) -> Result<T>) -> Status {
        self.status(doing, |agent| body(agent).map(|_| SUCCESS))
    }

    /// For the calls that NIXL's destructors make. A forked child has nothing to undo.
    fn undo(&self, doing: &str, body: impl FnOnce(&Agent) -> Result<()>) -> Status {
        if self.is_inherited() { SUCCESS } else { self.call(doing, body) }
    }
}

/// # Safety
///
/// `library` is a C string.
unsafe extern "C" fn check_version(library: *const c_char) -> Status {
    // SAFETY: the caller promises it.
    let library = OsStr::from_bytes(unsafe { CStr::from_ptr(library) }.to_bytes());
    guard("load the NIXL plugin", || {
        logging::start();
        crate::check_version(library.as_ref()).map(|()| SUCCESS)
    })
}

extern "C" fn create(name: Bytes, is_locked: bool) -> Option<Box<Owned>> {
    let mut created = None;
    guard("start the NIXL backend", || {
        created = Some(Box::new(Owned(Agent::new(name.get(), is_locked)?, forks_so_far())));
        Ok(SUCCESS)
    });
    created
}

extern "C" fn destroy(owned: Box<Owned>) {
    guard("stop the NIXL backend", || {
        if owned.is_inherited() {
            std::mem::forget(owned)
        } else {
            drop(owned)
        }
        Ok(SUCCESS)
    });
}

extern "C" fn describe_agent(owned: &Owned) -> Bytes {
    Bytes::of(owned.0.ticket.as_bytes())
}

extern "C" fn load_agent(owned: &Owned, name: Bytes, ticket: Bytes) -> Status {
    owned.call("add a remote agent", |agent| agent.add_peer(name.get(), ticket.get()))
}

extern "C" fn disconnect(owned: &Owned, name: Bytes) -> Status {
    owned.undo("remove a remote agent", |agent| agent.peers.remove(name.get()))
}

/// # Safety
///
/// NIXL's interface makes it its caller's duty to keep the memory until it is deregistered.
unsafe extern "C" fn register_memory(
    owned: &Owned,
    range: &Range,
    is_on_host: bool,
    id: Out<usize>,
) -> Status {
    let place = if is_on_host { Place::Host } else { Place::Anywhere };
    owned.call("register memory", |agent| {
        // SAFETY: the caller's promise is the same.
        Ok(id.write(unsafe { agent.memories.register(&agent.engine, *range, place) }?))
    })
}

extern "C" fn deregister_memory(owned: &Owned, id: usize) -> Status {
    owned.undo("deregister memory", |agent| agent.memories.deregister(id))
}

extern "C" fn describe_memory(owned: &Owned, id: usize, descriptor: &mut [u8; 64]) -> Status {
    owned.call("describe memory", |agent| {
        agent.memories.descriptor(id).map(|it| *descriptor = it.to_bytes())
    })
}

extern "C" fn load_memory(
    owned: &Owned,
    range: &Range,
    descriptor: Bytes,
    id: Out<usize>,
) -> Status {
    owned.call("load remote memory", |agent| {
        Ok(id.write(agent.memories.load(*range, descriptor.get())?))
    })
}

extern "C" fn unload_memory(owned: &Owned, id: usize) -> Status {
    owned.undo("unload remote memory", |agent| {
        agent.memories.unload(id);
        Ok(())
    })
}

/// # Safety
///
/// `local` and `remote` each point to `count` blocks, unless that is 0.
unsafe extern "C" fn prepare(
    owned: &Owned,
    name: Bytes,
    writes: bool,
    local: *const Block,
    remote: *const Block,
    count: usize,
    request: Out<Box<Request>>,
) -> Status {
    let blocks = |first| match count {
        0 => &[][..],
        // SAFETY: the caller promises it.
        _ => unsafe { std::slice::from_raw_parts(first, count) },
    };
    owned.call("prepare a transfer", |agent| {
        Ok(request.write(Box::new(agent.prepare(
            name.get(),
            writes,
            [local, remote].map(blocks),
        )?)))
    })
}

extern "C" fn post(owned: &Owned, request: &mut Request, notification: Option<&Bytes>) -> Status {
    owned.status("post a transfer", |agent| {
        agent.post(request, notification.map(Bytes::get)).map(|()| IN_PROGRESS)
    })
}

extern "C" fn check(owned: &Owned, request: &mut Request) -> Status {
    owned.status("finish a transfer", |agent| {
        Ok(if request.check(agent.is_locked)? { SUCCESS } else { IN_PROGRESS })
    })
}

/// # Safety
///
/// `request` is from `prepare`, and is not used again.
unsafe extern "C" fn release(owned: &Owned, request: *mut Request) -> Status {
    owned.undo("release a transfer", |_| {
        // After an error NIXL keeps the request, and releases it again later.
        // SAFETY: the caller promises it.
        unsafe { (*request).stop().map(|()| drop(Box::from_raw(request))) }
    })
}

extern "C" fn notify(owned: &Owned, name: Bytes, message: Bytes) -> Status {
    owned.call("send a notification", |agent| agent.notify(name.get(), message.get()))
}

extern "C" fn take_notifications(owned: &Owned, list: *mut c_void, add: AddNotification) -> Status {
    owned.call("take notifications", |agent| {
        agent.take_notifications(|name, message| add(list, Bytes::of(name), Bytes::of(message)));
        Ok(())
    })
}
