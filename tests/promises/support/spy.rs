//! Builds `spy.c`, and reads and sets its variables.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};

use libloading::Library;
use towline::{Config, Engine};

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

impl Spy {
    pub fn new(path: Path) -> Self {
        Self::built_with(path, "NEW")
    }

    pub fn built_with(path: Path, name: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        include_str!("spy.c").hash(&mut hasher);
        let file = PathBuf::from(format!(
            "{}/spy-{name}-{:x}.so",
            env!("CARGO_TARGET_TMPDIR"),
            hasher.finish()
        ));
        if !file.exists() {
            let (source, own) = (
                concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises/support/spy.c"),
                file.with_extension(std::process::id().to_string()),
            );
            let flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-D", name, source, "-ldl", "-o"];
            assert!(Command::new("cc").args(flags).arg(&own).status().unwrap().success());
            std::fs::rename(own, &file).unwrap();
        }
        // SAFETY: it has no initialisers.
        Self { library: unsafe { Library::new(&file) }.unwrap(), file, path }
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

    fn variable(&self, name: &str) -> &AtomicI64 {
        // SAFETY: every `spy_` variable is an atomic long, and lives as long as the library.
        unsafe {
            &**self.library.get::<*const AtomicI64>(format!("spy_{name}").as_bytes()).unwrap()
        }
    }

    pub fn get(&self, name: &str) -> u64 {
        self.variable(name).load(Ordering::SeqCst) as u64
    }

    /// Gives what it was.
    pub fn set(&self, name: &str, value: u64) -> u64 {
        self.variable(name).swap(value as i64, Ordering::SeqCst) as u64
    }

    pub fn break_busy_pairs(&self) -> u64 {
        // SAFETY: this is its signature.
        unsafe { self.library.get::<extern "C" fn() -> u64>(b"spy_break_busy_pairs").unwrap()() }
    }

    pub fn move_sysfs(&self, device: &str, folder: &std::path::Path) {
        let [device, folder] =
            [device, folder.to_str().unwrap()].map(|text| CString::new(text).unwrap());
        // SAFETY: this is its signature, and it copies the strings.
        unsafe {
            let call =
                self.library.get::<extern "C" fn(*const c_char, *const c_char)>(b"spy_move_sysfs");
            call.unwrap()(device.as_ptr(), folder.as_ptr());
        }
    }
}
