//! Our declarations, against libfabric's own headers.

use super::sys::{CONSTANTS, FabricLibrary, fi_context2, fields};
use crate::library::headers::HeaderCheck;

#[test]
#[ignore = "needs libfabric's headers: scripts/test-declarations"]
fn declarations_agree_with_the_header() {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"];
    let mut check =
        HeaderCheck::new(&headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat());
    CONSTANTS.iter().for_each(|&(name, value)| check.equal(name, value));
    check.equal("sizeof(fi_context2)", size_of::<fi_context2>());
    for (name, signature) in FabricLibrary::signatures() {
        check.function(&format!("&{name}"), signature);
    }
    for (name, field, offset, kind) in fields().into_iter().filter(|it| !it.1.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        check.equal(&format!("offsetof(struct {name}, {field})"), offset);
        if kind.contains("fn(") {
            check.function(&format!("decltype({name}::{field})()"), kind);
        }
    }
    check.equal("sizeof(fi_av_attr)", size_of::<super::sys::fi_av_attr>());
    check.equal("sizeof(fi_cq_attr)", size_of::<super::sys::fi_cq_attr>());
    check.compile();
}
