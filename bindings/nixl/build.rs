//! Builds the plugin's C++ half as a library of its own, which the wheel picks up.

use std::env::var;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=plugin");
    let compiler = cc::Build::new().cpp(true).std("c++17").debug(false).try_get_compiler()?;
    let status = (compiler.to_command())
        .args(["-shared", "-fvisibility=hidden", "plugin/plugin.cc", "-ldl", "-o"])
        .arg(format!("{}/libplugin_TOWLINE.so", var("OUT_DIR")?))
        .arg(format!("-DTOWLINE_VERSION=\"{}\"", var("CARGO_PKG_VERSION")?))
        .status()?;
    status.success().then_some(()).ok_or("the NIXL plugin needs a C++17 compiler".into())
}
