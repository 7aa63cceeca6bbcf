//! Builds the tests' C files, and reads and sets the `spy_` variables of those that are libraries.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicI64, Ordering};

use towline::GpuVendor;

/// `source` is in this folder. The result has a folder to itself.
fn compiled(source: &str, flags: &[&str], name: &str) -> PathBuf {
    let source =
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises/support")).join(source);
    let mut hasher = DefaultHasher::new();
    (std::fs::read(&source).unwrap(), flags).hash(&mut hasher);
    for beside in std::fs::read_dir(source.parent().unwrap()).unwrap() {
        let header = Some(beside.unwrap().path()).filter(|it| it.extension() == Some("h".as_ref()));
        header.map(|header| std::fs::read(header).unwrap()).hash(&mut hasher);
    }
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
    compiled(source, &["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-D", define, "-ldl"], name)
}

pub fn program(source: &str, flags: &[&str]) -> PathBuf {
    compiled(source, flags, "program")
}

/// The folder to put in `LD_LIBRARY_PATH`.
pub fn simulated_gpu(vendor: GpuVendor, define: &str) -> PathBuf {
    let (source, name) = files_of(vendor);
    built(source, define, name).parent().unwrap().into()
}

fn files_of(vendor: GpuVendor) -> (&'static str, &'static str) {
    match vendor {
        GpuVendor::Cuda => ("simulated/cuda.c", "libcuda.so.1"),
        GpuVendor::Rocm => ("simulated/hip.c", "libamdhip64.so.7"),
        _ => ("simulated/ascend.c", "libascendcl.so"),
    }
}

/// The simulated driver of this process's path.
pub fn gpu_driver() -> Library {
    Library::load(files_of(super::path::CURRENT.get().unwrap().vendor).1)
}

/// What a libfabric path's engines load: a provider of our own, or a gate in front of the real library.
pub fn fabric(provider: &str) -> PathBuf {
    let source = if provider == "efa" { "simulated/efa.c" } else { "simulated/fabric_gate.c" };
    built(source, "NEW", "fabric.so")
}

pub struct Library(pub libloading::Library);

impl Library {
    pub fn load(file: impl AsRef<Path>) -> Self {
        // Its variables must outlast this handle.
        let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
        // SAFETY: all of them are safe to load.
        let library = unsafe { libloading::os::unix::Library::open(Some(file.as_ref()), flags) };
        Self(library.unwrap().into())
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
