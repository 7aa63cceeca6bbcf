//! Regenerates `src/transport/verbs/ffi/sys.rs` from the system's `infiniband/verbs.h`:
//!
//! ```sh
//! cargo run --manifest-path verbs-abi/Cargo.toml
//! ```

#[cfg(test)]
mod tests;

const OUTPUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../src/transport/verbs/ffi/sys.rs");

const PREFACE: &str = "\
//! Declarations of rdma-core's `infiniband/verbs.h` (OpenIB.org BSD licence). Do not edit:
//! `cargo run --manifest-path verbs-abi/Cargo.toml` writes this file.
#![allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]

// Their sizes differ between architectures.
use libc::{pthread_cond_t, pthread_mutex_t};";

const FUNCTIONS: &str = "\
    ibv_(get|free)_device_list|ibv_(open|close|query)_device|ibv_query_(port|gid)|\
    _ibv_query_gid_table|ibv_(get|ack)_async_event|ibv_(alloc|dealloc)_pd|ibv_(reg|dereg)_mr|\
    ibv_reg_mr_iova2|ibv_reg_dmabuf_mr|ibv_(create|destroy)_(comp_channel|cq|qp)|ibv_get_cq_event|\
    ibv_ack_cq_events|ibv_modify_qp|ibv_wc_status_str|ibv_is_fork_initialized|ibv_fork_init";

const TYPES: &str =
    "ibv_(port_attr|access_flags|qp_attr_mask|send_flags|gid_type)|ib_uverbs_query_port_flags";

/// Only ever behind a pointer that we do not follow.
const OPAQUE: &str = "ibv_(srq|wq|ah|mw|mw_bind|qp_ex)";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>")
        .raw_line(PREFACE)
        .disable_header_comment()
        .rust_edition(bindgen::RustEdition::Edition2024)
        .rust_target(bindgen::RustTarget::stable(85, 0).map_err(|error| error.to_string())?)
        .dynamic_library_name("Functions")
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .allowlist_var("IBV_LINK_LAYER_.*")
        .opaque_type(OPAQUE)
        .blocklist_type("pthread_.*|__pthread.*|__atomic.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .layout_tests(false)
        .generate_comments(false)
        .wrap_unsafe_ops(true)
        .formatter(bindgen::Formatter::Prettyplease)
        .use_core()
        .generate()?;
    Ok(bindings.write_to_file(OUTPUT)?)
}
