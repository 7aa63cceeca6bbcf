//! The parts of libfabric's headers that the engine uses, under their own names.
//!
//! libfabric only ever appends to its structs. So each that it allocates is declared as far as we look, and
//! the two that we allocate and that have grown end in zeros for later fields.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// Declares constants, and lists them for the test against the header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(pub(super) const $name: $type = $value;)+

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),+];
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_MORE: u64 = 1 << 18;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_HMEM: u64 = 1 << 47;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_CONTEXT: u64 = 1 << 59;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_HMEM: c_int = 1 << 10;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_SAFE: c_int = 1;
    FI_AV_TABLE: c_int = 2;
    FI_CQ_FORMAT_CONTEXT: c_int = 1;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_BUS_PCI: c_int = 1;
    FI_HMEM_SYSTEM: c_int = 0;
    FI_HMEM_CUDA: c_int = 1;
    FI_HMEM_ROCR: c_int = 2;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_EAVAIL: c_int = 259;
}

/// From libfabric 1.20, as is `fi_mr_dmabuf`.
pub(super) const FI_MR_DMABUF: u64 = 1 << 40;

/// Declares structs, and lists their fields for the test against the header. The name of a field that only
/// fills a place begins with `_`.
macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(#[repr(C)] pub(crate) struct $name { $(pub(super) $field: $type),+ })+

        /// Each struct, field, offset and name of the field's type.
        #[cfg(test)]
        pub(super) fn fields() -> Vec<(&'static str, &'static str, usize, &'static str)> {
            use std::{any::type_name, mem::offset_of};
            vec![$($((stringify!($name), stringify!($field), offset_of!($name, $field), type_name::<$type>())),+),+]
        }
    };
}

structs! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, _addresses: [usize; 6],
        tx_attr: *mut fi_tx_attr, _rx_attr: usize, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut fid_nic,
    }
    fi_tx_attr { _caps_and_mode: [u64; 2], op_flags: u64, _order_and_inject: [u64; 3], size: usize }
    fi_ep_attr { r#type: c_int, _protocol: [u32; 2], max_msg_size: usize }
    fi_domain_attr { _domain: usize, name: *mut c_char, threading: c_int, _progress: [c_int; 4], mr_mode: c_int, mr_key_size: usize }
    fi_fabric_attr { _fabric: usize, name: *mut c_char, prov_name: *mut c_char }
    fid_nic { _fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr, link_attr: *mut fi_link_attr }
    fi_device_attr { name: *mut c_char }
    fi_bus_attr { bus_type: c_int, attr: fi_pci_attr }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    fi_link_attr { _address_and_mtu: [usize; 2], speed: usize }

    fid { _class_and_context: [usize; 2], ops: *const fi_ops }
    fi_ops {
        _size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
    }
    fid_fabric { _fid: fid, ops: *const fi_ops_fabric }
    fi_ops_fabric {
        _size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, *mut c_void) -> c_int,
        _others: [usize; 3],
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }
    fid_domain { _fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    fi_ops_domain {
        _size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, *mut c_void) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, *mut c_void) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void) -> c_int,
    }

    fi_ops_mr {
        _others: [usize; 3],
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    fi_mr_attr {
        mr_iov: *const c_void, iov_count: usize, access: u64, _offset: u64, requested_key: u64,
        _context_and_auth_key: [usize; 3], iface: c_int, device: u64, _later: [u64; 16],
    }
    fid_mr { _fid: fid, mem_desc: *mut c_void, key: u64 }

    fi_av_attr { r#type: c_int, _rx_ctx_bits: c_int, count: usize, _rest: [usize; 4] }
    fid_av { _fid: fid, ops: *const fi_ops_av }
    fi_ops_av {
        _size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, *mut c_void) -> c_int,
    }

    fi_cq_attr { size: usize, _flags: u64, format: c_int, wait_obj: c_int, _rest: [usize; 2] }
    fid_cq { _fid: fid, ops: *const fi_ops_cq }
    fi_ops_cq {
        _size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut c_void, usize) -> isize,
        _readfrom: usize,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    fi_cq_err_entry { _operation: [u64; 7], err: c_int, prov_errno: c_int, _later: [u64; 16] }

    fid_ep { _fid: fid, _ops: usize, cm: *const fi_ops_cm, _msg: usize, rma: *const fi_ops_rma }
    fi_ops_cm {
        _others: [usize; 2],
        getname: unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int,
    }
    fi_ops_rma {
        _reads: [usize; 3],
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        _writes: [usize; 2],
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
    fi_msg_rma {
        msg_iov: *const libc::iovec, desc: *mut *mut c_void, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: *mut c_void, data: u64,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64 }
}

#[repr(C)]
pub(super) struct fi_mr_dmabuf {
    pub(super) fd: c_int,
    pub(super) offset: u64,
    pub(super) len: usize,
    /// The address that the dma-buf's first byte has.
    pub(super) base_addr: u64,
}

/// A provider may use this for as long as its request runs.
pub(super) type fi_context2 = [usize; 8];

crate::library::functions! {
    FabricLibrary
    required {
        pub fn fi_version() -> u32;
        pub fn fi_strerror(c_int) -> *const c_char;
        pub fn fi_getinfo(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
        pub fn fi_dupinfo(*const fi_info) -> *mut fi_info;
        pub fn fi_freeinfo(*mut fi_info);
        pub fn fi_fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
    }
    optional {}
}
