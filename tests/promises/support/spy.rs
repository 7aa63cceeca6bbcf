//! Engines whose libibverbs is `spy.c`.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::ops::Deref;
use std::path::PathBuf;

use towline::{Config, Engine};

use super::library::{self, Library};
use super::{Pair, Path};

pub fn lacks_spy(_: Path) -> Option<String> {
    let header = "/usr/include/infiniband/verbs.h";
    (!std::fs::exists(header).unwrap()).then(|| format!("needs {header}"))
}

pub struct Spy {
    file: PathBuf,
    library: Library,
    path: Path,
}

impl Deref for Spy {
    type Target = Library;

    fn deref(&self) -> &Library {
        &self.library
    }
}

impl Spy {
    pub fn new(path: Path) -> Self {
        Self::built_with(path, "NEW")
    }

    pub fn built_with(path: Path, name: &str) -> Self {
        let file = library::built("spy.c", name, "spy.so");
        Self { library: Library::load(&file), file, path }
    }

    pub fn config(&self) -> Config {
        let mut config = self.path.config();
        config.rdma_library = self.file.clone();
        config
    }

    pub fn engine(&self, change: impl FnOnce(&mut Config)) -> Engine {
        let mut config = self.config();
        change(&mut config);
        Engine::new(config).unwrap()
    }

    /// The spy sees only the initiator.
    pub async fn pair(&self, len: u64, change: impl FnOnce(&mut Config)) -> Pair {
        Pair::new(self.engine(change), self.path.engine(), len, false).await
    }

    pub fn break_busy_pairs(&self) -> u64 {
        // SAFETY: this is its signature.
        unsafe { self.library.0.get::<extern "C" fn() -> u64>(b"spy_break_busy_pairs").unwrap()() }
    }

    pub fn move_sysfs(&self, device: &str, folder: &std::path::Path) {
        let [device, folder] =
            [device, folder.to_str().unwrap()].map(|text| CString::new(text).unwrap());
        // SAFETY: this is its signature, and it copies the strings.
        unsafe {
            let call = self
                .library
                .0
                .get::<extern "C" fn(*const c_char, *const c_char)>(b"spy_move_sysfs");
            call.unwrap()(device.as_ptr(), folder.as_ptr());
        }
    }
}
