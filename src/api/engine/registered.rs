//! `Registered`, the safe way to register a buffer: the engine takes it, and gives it back after a fence.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::Engine;
use crate::api::region::Region;
use crate::error::{Error, Result};

/// A buffer that the engine holds, as a [`Region`]. It comes from [`Engine::register`].
///
/// If it is not [taken back](Self::into_inner), the buffer is dropped when the last region, grant, batch and
/// transfer that use it are gone.
pub struct Registered<B> {
    region: Region,
    buffer: Arc<HeldBuffer<B>>,
}

/// Why a buffer could not be registered.
#[non_exhaustive]
pub struct RegisterError<B> {
    /// The cause.
    pub error: Error,
    /// The buffer, unchanged.
    pub buffer: B,
}

/// A leaked box. Moving a `Box` would claim that nothing else points into it.
struct HeldBuffer<B>(Mutex<Option<NonNull<B>>>);

// SAFETY: it owns the `B`, and only moves it out or drops it.
unsafe impl<B: Send> Send for HeldBuffer<B> {}
// SAFETY: as above, and under its lock.
unsafe impl<B: Send> Sync for HeldBuffer<B> {}

impl<B> HeldBuffer<B> {
    /// # Safety
    ///
    /// The engine must never touch the buffer's bytes again.
    unsafe fn take(&self) -> Option<B> {
        // SAFETY: the pointer is from a box, is taken only once, and nothing borrows from it any more.
        self.0.lock().take().map(|buffer| *unsafe { Box::from_raw(buffer.as_ptr()) })
    }
}

impl<B> Drop for HeldBuffer<B> {
    fn drop(&mut self) {
        // SAFETY: the engine keeps a reference to this for as long as it may touch the bytes.
        drop(unsafe { self.take() });
    }
}

impl Engine {
    /// Registers a `Vec<u8>`, a `BytesMut`, a `memmap2::MmapMut` or any other buffer, without copying it.
    ///
    /// ```
    /// # use towline::{Access, Config, Engine};
    /// # futures::executor::block_on(async {
    /// # let engine = Engine::new(Config::default())?;
    /// let cache = engine.register(vec![0; 4096])?;
    /// let grant = cache.grant(.., Access::Write)?;
    /// // Peers write under the grant.
    /// let bytes: Vec<u8> = cache.into_inner().await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// Of a `Vec` it takes the length, and not the spare capacity. For RDMA it is pinned as in
    /// [`alloc`](Self::alloc).
    pub fn register<B: AsMut<[u8]> + Send + 'static>(
        &self,
        buffer: B,
    ) -> Result<Registered<B>, RegisterError<B>> {
        hold(buffer, |buffer, owner| {
            let bytes = buffer.as_mut();
            // SAFETY: the bytes are valid while the buffer is borrowed, and nothing else uses the buffer until
            // `take`. So this reference was the last.
            unsafe { self.lend_host(bytes.as_mut_ptr(), bytes.len(), owner) }
        })
    }

    /// Like [`register`](Self::register), for a buffer that the engine must never write, such as `Bytes`, an
    /// `Arc<[u8]>` or a `memmap2::Mmap`.
    pub fn register_read_only<B: AsRef<[u8]> + Send + 'static>(
        &self,
        buffer: B,
    ) -> Result<Registered<B>, RegisterError<B>> {
        hold(buffer, |buffer, owner| {
            let bytes = B::as_ref(buffer);
            // SAFETY: as in `register`, except that there may be other references, which only read too.
            unsafe { self.lend_host_read_only(bytes.as_ptr(), bytes.len(), owner) }
        })
    }
}

/// `lend` gets the buffer, and the owner to give to the engine.
fn hold<B>(
    buffer: B,
    lend: impl FnOnce(&mut B, Arc<HeldBuffer<B>>) -> Result<Region>,
) -> Result<Registered<B>, RegisterError<B>> {
    let mut place = NonNull::from(Box::leak(Box::new(buffer)));
    let buffer = Arc::new(HeldBuffer(Mutex::new(Some(place))));
    // SAFETY: `buffer` keeps the box, and nothing else refers to it.
    match lend(unsafe { place.as_mut() }, Arc::clone(&buffer)) {
        Ok(region) => Ok(Registered { region, buffer }),
        Err(error) => {
            // SAFETY: there is no region through which to touch the bytes.
            let buffer = unsafe { buffer.take() }.expect("it is held");
            Err(RegisterError { error, buffer })
        }
    }
}

impl<B> Registered<B> {
    /// [Deregisters](Region::deregister) the region, for all its clones, and gives the buffer back.
    ///
    /// Not cancel-safe: a dropped call drops the buffer. To keep it, await `deregister` first.
    pub async fn into_inner(self) -> Result<B> {
        self.region.deregister().await?;
        // SAFETY: the fence has ended.
        Ok(unsafe { self.buffer.take() }.expect("only this call takes it"))
    }
}

impl<B> Deref for Registered<B> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

impl<B> fmt::Debug for Registered<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region.fmt(f)
    }
}

impl<B> fmt::Debug for RegisterError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for RegisterError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for RegisterError<B> {}
