//! Builds a C file of the tests as a shared library, and reads and sets its `spy_` variables.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};

/// `source` is in this folder. The result has a folder to itself.
pub fn built(source: &str, define: &str, name: &str) -> PathBuf {
    let source = Path::new(file!()).with_file_name(source);
    let source = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .map(|root| root.join(&source))
        .find(|path| path.exists())
        .unwrap();
    let mut hasher = DefaultHasher::new();
    (std::fs::read(&source).unwrap(), define).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:x}", hasher.finish()));
    let file = folder.join(name);
    if !file.exists() {
        std::fs::create_dir_all(&folder).unwrap();
        let own = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
        let flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-D", define, "-ldl", "-o"];
        assert!(Command::new("cc").arg(source).args(flags).arg(&own).status().unwrap().success());
        own.persist(&file).unwrap();
    }
    file
}

/// The folder to put in `LD_LIBRARY_PATH`. It has both names, so that a real driver is never found.
pub fn simulated_cuda(define: &str) -> PathBuf {
    let file = built("simulated_cuda.c", define, "libcuda.so.1");
    let _ = std::os::unix::fs::symlink(&file, file.with_file_name("libcuda.so"));
    file.parent().unwrap().into()
}

pub struct Library(pub libloading::Library);

impl Library {
    pub fn load(file: impl AsRef<Path>) -> Self {
        // SAFETY: none of them has initialisers.
        Self(unsafe { libloading::Library::new(file.as_ref()) }.unwrap())
    }

    fn variable(&self, name: &str) -> &AtomicI64 {
        // SAFETY: every `spy_` variable is an atomic long, and lives as long as the library.
        unsafe { &**self.0.get::<*const AtomicI64>(format!("spy_{name}").as_bytes()).unwrap() }
    }

    pub fn get(&self, name: &str) -> u64 {
        self.variable(name).load(Ordering::SeqCst) as u64
    }

    /// Gives what it was.
    pub fn set(&self, name: &str, value: u64) -> u64 {
        self.variable(name).swap(value as i64, Ordering::SeqCst) as u64
    }
}
