fn main() {
    // Its threads may outlive a `dlclose`, so it is never unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libflagcx.so,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
