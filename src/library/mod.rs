//! Shared libraries that are loaded at run time, so that one binary starts with or without them.
#![allow(unsafe_code)]

#[cfg(test)]
pub(crate) mod headers;

use std::ffi::{c_int, c_void};

/// How many libraries the process has ever loaded.
pub(crate) fn loads_so_far() -> u64 {
    unsafe extern "C" fn first(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a valid `info`, and `count` is the variable below.
        unsafe { *count.cast::<u64>() = (*info).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback writes only `count`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// Declares a struct of a C library's functions, and its `load`. An optional function may be missing.
macro_rules! functions {
    (
        $table:ident
        required { $(pub fn $name:ident $parameters:tt $(-> $result:ty)?;)* }
        optional { $($(#[$doc:meta])* pub fn $newer:ident $its_parameters:tt $(-> $its_result:ty)?;)* }
    ) => {
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn $parameters $(-> $result)?,)*
            $($(#[$doc])* pub(crate) $newer: Option<unsafe extern "C" fn $its_parameters $(-> $its_result)?>,)*
        }

        impl $table {
            /// Each function's name, and the name of its type.
            #[cfg(test)]
            #[allow(dead_code)]
            pub(crate) fn signatures() -> Vec<(&'static str, &'static str)> {
                use std::any::type_name;
                vec![
                    $((stringify!($name), type_name::<fn $parameters $(-> $result)?>()),)*
                    $((stringify!($newer), type_name::<fn $its_parameters $(-> $its_result)?>()),)*
                ]
            }

            /// `flags` are further ones for `dlopen`. The library is never unloaded, so that its functions
            /// stay valid.
            ///
            /// # Safety
            ///
            /// The library must be safe to load, and its functions must have the declared types.
            pub(crate) unsafe fn load(path: &std::path::Path, flags: std::ffi::c_int) -> Result<Self, String> {
                let flags = flags | libc::RTLD_NOW | libc::RTLD_NODELETE;
                // SAFETY: the caller's promise is the same.
                unsafe {
                    let library = libloading::os::unix::Library::open(Some(path), flags).map_err(|error| error.to_string())?;
                    let missing = |name| format!("{} is too old: it has no {name}", path.display());
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(|_| missing(stringify!($name)))?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|found| *found),)*
                    })
                }
            }
        }
    };
}

pub(crate) use functions;
