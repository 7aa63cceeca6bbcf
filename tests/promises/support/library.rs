//! Builds the tests' C files, and reads and sets the `spy_` variables of those that are libraries.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};

/// `source` is in this folder. The result has a folder to itself.
fn compiled(source: &str, flags: &[&str], name: &str) -> PathBuf {
    let source =
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises/support")).join(source);
    let mut hasher = DefaultHasher::new();
    (std::fs::read(&source).unwrap(), flags).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:x}", hasher.finish()));
    let file = folder.join(name);
    if !file.exists() {
        std::fs::create_dir_all(&folder).unwrap();
        let own = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
        assert!(
            Command::new("cc")
                .arg(source)
                .args(flags)
                .arg("-o")
                .arg(&own)
                .status()
                .unwrap()
                .success()
        );
        own.persist(&file).unwrap();
    }
    file
}

pub fn built(source: &str, define: &str, name: &str) -> PathBuf {
    compiled(source, &["-shared", "-fPIC", "-Wl,-Bsymbolic", "-D", define, "-ldl"], name)
}

pub fn program(source: &str, flags: &[&str]) -> PathBuf {
    compiled(source, flags, "program")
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
