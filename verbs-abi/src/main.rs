//! Regenerates `sys.rs` and `functions.rs` in `src/transport/rdma/verbs/ffi/` from the system's
//! `infiniband/verbs.h`:
//!
//! ```sh
//! cargo run --manifest-path verbs-abi/Cargo.toml
//! ```

#[cfg(test)]
mod tests;

use std::error::Error;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../src/transport/rdma/verbs/ffi");

const PREFACE: &str = "\
//! Declarations of rdma-core's `infiniband/verbs.h` (OpenIB.org BSD licence). Do not edit:
//! `cargo run --manifest-path verbs-abi/Cargo.toml` writes this file.
#![allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]";

const PTHREADS: &str = "
// Their sizes differ between architectures.
use libc::{pthread_cond_t, pthread_mutex_t};";

const REQUIRED: &str = "\
    ibv_(get|free)_device_list|ibv_(open|close|query)_device|ibv_query_(port|gid)|\
    ibv_(get|ack)_async_event|ibv_(alloc|dealloc)_pd|ibv_(reg|dereg)_mr|\
    ibv_(create|destroy)_(comp_channel|cq|qp)|ibv_get_cq_event|ibv_ack_cq_events|ibv_modify_qp|\
    ibv_wc_status_str";

/// Older versions of the library lack these.
const OPTIONAL: &str =
    "_ibv_query_gid_table|ibv_reg_mr_iova2|ibv_reg_dmabuf_mr|ibv_is_fork_initialized|ibv_fork_init";

const TYPES: &str = "\
    ibv_(device|device_attr|port_attr|gid_entry|async_event|qp_attr|qp_init_attr|fork_status|\
    access_flags|qp_attr_mask|send_flags|gid_type)|ib_uverbs_query_port_flags";

/// Only ever behind a pointer that we do not follow.
const OPAQUE: &str = "ibv_(srq|wq|ah|mw|mw_bind|qp_ex)";

/// Only the library makes these, and we never make the others apart from the struct that holds them.
const NO_DEFAULT: &str =
    "ibv_(device|context|pd|mr|cq|qp|comp_channel|mw_bind_info|recv_wr|.*__bindgen_ty_.*)";

fn builder() -> Result<bindgen::Builder, Box<dyn Error>> {
    Ok(bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/verbs.h>")
        .disable_header_comment()
        .rust_edition(bindgen::RustEdition::Edition2024)
        .rust_target(bindgen::RustTarget::stable(85, 0).map_err(|error| error.to_string())?)
        .generate_comments(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .use_core())
}

/// The inside of the `extern` block that declares these functions.
fn declarations(names: &str) -> Result<String, Box<dyn Error>> {
    let functions =
        builder()?.allowlist_function(names).with_codegen_config(bindgen::CodegenConfig::FUNCTIONS);
    let block = functions.merge_extern_blocks(true).generate()?.to_string();
    Ok(block.trim().trim_start_matches("unsafe extern \"C\" ").to_owned())
}

fn main() -> Result<(), Box<dyn Error>> {
    let types = builder()?
        .raw_line(PREFACE)
        .raw_line(PTHREADS)
        .allowlist_type(TYPES)
        .allowlist_var("IBV_LINK_LAYER_.*")
        .opaque_type(OPAQUE)
        .blocklist_type("pthread_.*|__pthread.*|__atomic.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .no_default(NO_DEFAULT)
        .derive_debug(false)
        .layout_tests(false)
        .wrap_unsafe_ops(true);
    types.generate()?.write_to_file(format!("{FOLDER}/sys.rs"))?;
    let (required, optional) = (declarations(REQUIRED)?, declarations(OPTIONAL)?);
    let table = format!(
        "crate::library::functions! {{\nVerbsLibrary\nrequired {required}\noptional {optional}\n}}"
    );
    Ok(std::fs::write(
        format!("{FOLDER}/functions.rs"),
        format!("{PREFACE}\n\nuse super::sys::*;\n\n{table}\n"),
    )?)
}
