//! Numbers a proxy's sockets in the order in which this process dials them.
//!
//! Scenarios name lanes by that order. The kernel now and then accepts loopback connections in another, when
//! the dialling thread moves to a different processor between two of them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, RwLock};

static WATCHED: RwLock<Vec<Arc<DialOrder>>> = RwLock::new(Vec::new());

pub struct DialOrder {
    port: u16,
    next_number: Box<dyn Fn() -> usize + Send + Sync>,
    /// By the dialler's port.
    numbers: Mutex<HashMap<u16, usize>>,
}

impl DialOrder {
    pub fn watch(port: u16, next_number: impl Fn() -> usize + Send + Sync + 'static) -> Arc<Self> {
        let order =
            Arc::new(Self { port, next_number: Box::new(next_number), numbers: Mutex::default() });
        WATCHED.write().unwrap().push(Arc::clone(&order));
        order
    }

    /// A socket from another process gets its number only now.
    pub fn number_of(&self, from: SocketAddr) -> usize {
        self.numbers.lock().unwrap().remove(&from.port()).unwrap_or_else(&self.next_number)
    }
}

/// Stands in for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: i32, address: *const libc::sockaddr, len: u32) -> i32 {
    // SAFETY: the caller gives an address of its family's size.
    let port = unsafe {
        let is_ipv4 = i32::from((*address).sa_family) == libc::AF_INET;
        is_ipv4.then(|| u16::from_be(address.cast::<libc::sockaddr_in>().read_unaligned().sin_port))
    };
    let order = WATCHED.read().unwrap().iter().rfind(|order| Some(order.port) == port).cloned();
    // The lock keeps the proxy from asking before the number is there.
    let numbers = order.as_ref().map(|order| order.numbers.lock().unwrap());
    // SAFETY: these are the caller's own arguments.
    let result = unsafe { libc::syscall(libc::SYS_connect, fd, address, len) } as i32;
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    if let (Some(order), Some(mut numbers)) = (&order, numbers) {
        // SAFETY: the caller keeps it open.
        let own = rustix::net::getsockname(unsafe { BorrowedFd::borrow_raw(fd) }).unwrap();
        numbers.insert(SocketAddr::try_from(own).unwrap().port(), (order.next_number)());
    }
    // SAFETY: it points to this thread's own, which unlocking may have changed.
    unsafe { *libc::__errno_location() = errno };
    result
}
