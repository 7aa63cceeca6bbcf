//! Sets the shared library's name and linker flags.

fn main() {
    // The library's threads may outlive a `dlclose`, so `nodelete` keeps it from being unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libflagcx.so,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
