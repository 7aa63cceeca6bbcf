//! The two things that the interface takes from libstdc++: `operator new`, and the layout of
//! `std::vector`. Its ABI fixes both.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use towline::{Error, ErrorKind, Result};
use towline_bindings::invalid;

#[link(name = "libstdc++.so.6", kind = "dylib", modifiers = "+verbatim")]
unsafe extern "C" {
    /// `operator new(size_t, const std::nothrow_t &)`
    #[link_name = "_ZnwmRKSt9nothrow_t"]
    safe fn new_object(bytes: usize, nothrow: &u8) -> *mut c_void;
    /// `operator new[](size_t, const std::nothrow_t &)`
    #[link_name = "_ZnamRKSt9nothrow_t"]
    safe fn new_array(bytes: usize, nothrow: &u8) -> *mut c_void;
}

fn allocated<T>(memory: *mut c_void) -> Result<NonNull<T>> {
    NonNull::new(memory.cast()).ok_or_else(|| Error::new(ErrorKind::Io, "out of memory"))
}

/// A string for the caller to free with `delete[]`.
pub(super) fn new_string(text: &str) -> Result<*mut c_char> {
    let copy = allocated::<u8>(new_array(text.len() + 1, &0))?;
    // SAFETY: the new array has room for the text and its end.
    unsafe {
        copy.as_ptr().copy_from_nonoverlapping(text.as_ptr(), text.len());
        copy.add(text.len()).write(0);
    }
    Ok(copy.as_ptr().cast())
}

/// `std::vector<T>`. C++ returns one through a hidden pointer, and so does Rust for a struct of this
/// size.
#[repr(C)]
pub(super) struct Vector<T> {
    begin: *const T,
    end: *const T,
    end_of_storage: *const T,
}

impl<T: Copy> Vector<T> {
    pub(super) const EMPTY: Self =
        Self { begin: ptr::null(), end: ptr::null(), end_of_storage: ptr::null() };

    /// A vector for the caller to destroy.
    pub(super) fn new(items: &[T]) -> Result<Self> {
        const { assert!(align_of::<T>() <= 16) };
        if items.is_empty() {
            return Ok(Self::EMPTY);
        }
        let begin = allocated::<T>(new_object(size_of_val(items), &0))?.as_ptr();
        // SAFETY: the new storage is aligned, and has room for exactly these items.
        let end = unsafe {
            begin.copy_from_nonoverlapping(items.as_ptr(), items.len());
            begin.add(items.len())
        };
        Ok(Self { begin, end, end_of_storage: end })
    }

    pub(super) fn len(&self) -> usize {
        (self.end.addr() - self.begin.addr()) / size_of::<T>()
    }

    pub(super) fn first(&self, name: &str, count: usize) -> Result<&[T]> {
        match self.len() {
            len if len < count => Err(invalid(format!("{name} has {len} items, not {count}"))),
            0 => Ok(&[]),
            // SAFETY: a `Vector` is made here or by C++, and either way has this many items.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.begin, count) }),
        }
    }
}
