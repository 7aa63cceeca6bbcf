//! Shared libraries that are loaded at run time, so that one binary starts with or without them.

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
