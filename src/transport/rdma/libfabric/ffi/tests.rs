//! Our declarations and handles, against the real libfabric.

use super::sys::{CONSTANTS, FabricLibrary, fi_context2, fields};
use super::{FabricDomain, FabricEndpoint, FabricInfo, FabricQuery, RmaRequest};
use crate::id::EngineId;
use crate::library::headers::HeaderCheck;
use crate::memory::{Allocator, Memory};
use crate::transport::rdma::keys::Span;
use crate::transport::rdma::registration::{RegionPart, Registrar};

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

#[test]
#[ignore = "needs libfabric: scripts/test-declarations"]
fn a_tcp_endpoint_closes_while_the_answer_to_a_read_has_arrived_in_part() {
    // No socket holds this much, so the answer stops when the target is no longer polled.
    const LEN: usize = 64 << 20;
    let library = FabricLibrary::open("libfabric.so.1".as_ref()).unwrap();
    let mut found = FabricInfo::list(&library, FabricQuery::Any).unwrap();
    found.retain(|info| info.provider() == "tcp;ofi_rxm" && info.device_name() == "lo");
    assert!(!found.is_empty());
    // There is one for IPv4, and one for IPv6 if the host has that.
    for info in found {
        let domain = FabricDomain::open(info).unwrap();
        let allocator = Allocator::new(EngineId(0));
        let [source, sink] = [(); 2].map(|()| Memory::allocate(&allocator, LEN as u64).unwrap());
        source.copy_in(0, &[1]).unwrap();
        let [theirs, ours] = [&source, &sink].map(|memory| {
            let part = RegionPart { memory, start: memory.base(), len: LEN, dma_buf: None };
            domain.pin(&part).unwrap()
        });
        let [mut initiator, mut target] =
            [(); 2].map(|()| FabricEndpoint::open(&domain, 1).unwrap());
        initiator.set_peer(&target.address().unwrap()).unwrap();
        let start = if domain.info.is_by_offset() { 0 } else { source.base().addr() as u64 };
        let read = RmaRequest {
            writes: false,
            local: Span { address: sink.base().expose_provenance() as u64, key: ours.local_key },
            remote: Span { address: start, key: theirs.remote_key },
            len: LEN as u64,
            slot: 0,
        };
        let (mut is_posted, mut first_byte) = (false, [0]);
        while first_byte == [0] {
            // SAFETY: the peer is set, it is posted once, and the endpoint closes before the memory goes.
            is_posted = is_posted || unsafe { initiator.post(&read, false) }.unwrap();
            target.completions(&mut [0]).unwrap();
            assert!(initiator.completions(&mut [0]).unwrap().is_empty());
            sink.copy_out(0, &mut first_byte).unwrap();
        }
        assert!(initiator.close());
        assert!(target.close());
    }
}
