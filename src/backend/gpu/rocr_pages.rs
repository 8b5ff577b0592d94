//! Maps pages behind the addresses that HIP reserves for a captured `hipMallocAsync`.
//!
//! `hipMemMap` accepts those addresses, but `hipMemUnmap` then finds the node's record in place of
//! the mapping's, and fails. So this asks ROCr, the runtime under HIP, as HIP's own nodes do.

use std::ffi::c_int;
use std::path::Path;
use std::sync::Once;

use super::api::{Failure, call};
use super::library::{Loaded, function_table};
use crate::backend::{Raw, status};
use crate::{Backend, Error, Result};

pub(super) const ROCR: &str = "libhsa-runtime64.so.1";

const STATUS_OUT_OF_RESOURCES: c_int = 0x1008;
const POOL_INFO_GLOBAL_FLAGS: c_int = 1;
const POOL_COARSE_GRAINED: u32 = 4;
const MEMORY_PINNED: c_int = 1;
const READ_AND_WRITE: c_int = 3;

/// The start of `hsa_amd_pointer_info_t`. ROCr fills as much of it as `size` says.
#[derive(Default)]
#[repr(C)]
pub(crate) struct PointerInfo {
    size: u32,
    unused: [usize; 4],
    agent: Raw,
}

/// `hsa_amd_memory_access_desc_t`.
#[repr(C)]
pub(crate) struct Access {
    permissions: c_int,
    agent: Raw,
}

type PoolVisitor = unsafe extern "C" fn(Raw, *mut Vec<Raw>) -> c_int;

function_table! {
    Calls {
        start: [hsa_init] () -> c_int;
        pointer_info: [hsa_amd_pointer_info] (usize, *mut PointerInfo, usize, usize, usize) -> c_int;
        each_pool: [hsa_amd_agent_iterate_memory_pools] (Raw, PoolVisitor, *mut Vec<Raw>) -> c_int;
        pool_info: [hsa_amd_memory_pool_get_info] (Raw, c_int, *mut u32) -> c_int;
        create: [hsa_amd_vmem_handle_create] (Raw, usize, c_int, u64, *mut Raw) -> c_int;
        release: [hsa_amd_vmem_handle_release] (Raw) -> c_int;
        map: [hsa_amd_vmem_map] (usize, usize, usize, Raw, u64) -> c_int;
        set_access: [hsa_amd_vmem_set_access] (usize, usize, *const Access, usize) -> c_int;
        unmap: [hsa_amd_vmem_unmap] (usize, usize) -> c_int;
    }
}

pub(super) struct RocrPages {
    calls: Calls,
    /// ROCr's handles for the GPU, and for its ordinary memory.
    agent: Raw,
    pool: Raw,
}

unsafe extern "C" fn collect_pool(pool: Raw, pools: *mut Vec<Raw>) -> c_int {
    // SAFETY: ROCr passes back the pointer that `of_the_device_at` gave it.
    unsafe { (*pools).push(pool) };
    0
}

fn explain(Failure { call, status }: Failure) -> Error {
    let (status, message) = match status {
        STATUS_OUT_OF_RESOURCES => (status::OUT_OF_MEMORY, "out of memory"),
        _ => (status, "ROCr refused"),
    };
    Error::Driver {
        call,
        status,
        message: message.into(),
    }
}

fn load() -> Result<Calls, String> {
    let library = Loaded::open(Path::new(ROCR))?;
    Calls::load(&|name| library.address(name), 0).map_err(|problem| problem.cause)
}

/// Counts as one more user of ROCr for good, so that HIP does not shut it down when the process exits.
pub(super) fn keep_running() {
    static ONCE: Once = Once::new();
    // SAFETY: the call takes nothing, and only counts once ROCr has started.
    ONCE.call_once(|| _ = load().map(|calls| unsafe { (calls.start.function)() }));
}

impl RocrPages {
    /// For the GPU that owns the allocation at `address`.
    pub fn of_the_device_at(address: usize) -> Result<Self> {
        let unusable = |cause: &str| Backend::Hip.unavailable(cause, super::hip::INSTALL);
        let calls = load().map_err(|cause| unusable(&cause))?;

        let mut info = PointerInfo {
            size: size_of::<PointerInfo>() as u32,
            ..PointerInfo::default()
        };
        // SAFETY: the call accepts any address, and writes at most `size` bytes.
        unsafe { call!(calls.pointer_info, address, &mut info, 0, 0, 0) }.map_err(explain)?;
        let mut pools = Vec::new();
        // SAFETY: the call checks the agent, and the visitor gets the pointer only during it.
        unsafe { call!(calls.each_pool, info.agent, collect_pool, &mut pools) }.map_err(explain)?;
        let is_ordinary = |pool: &Raw| {
            let mut flags = 0;
            // SAFETY: the pool is live, and this attribute has 32 bits.
            let asked =
                unsafe { call!(calls.pool_info, *pool, POOL_INFO_GLOBAL_FLAGS, &mut flags) };
            asked.is_ok() && flags & POOL_COARSE_GRAINED != 0
        };
        let pool = pools.into_iter().find(is_ordinary);
        Ok(Self {
            pool: pool.ok_or_else(|| unusable("ROCr lists no memory pool for the device"))?,
            agent: info.agent,
            calls,
        })
    }

    pub fn create(&self, bytes: usize) -> Result<Raw> {
        let mut page = Raw::default();
        // SAFETY: the pool is live, and the call writes one handle.
        unsafe {
            call!(
                self.calls.create,
                self.pool,
                bytes,
                MEMORY_PINNED,
                0,
                &mut page
            )
        }
        .map_err(explain)?;
        Ok(page)
    }

    pub fn release(&self, page: Raw) -> Result<()> {
        // SAFETY: the page is live, and its one owner is giving it up.
        unsafe { call!(self.calls.release, page) }.map_err(explain)
    }

    /// Maps the first `bytes` of the page.
    pub fn map(&self, address: usize, bytes: usize, page: Raw) -> Result<()> {
        let access = Access {
            permissions: READ_AND_WRITE,
            agent: self.agent,
        };
        let calls = &self.calls;
        // SAFETY: the page is live, and ROCr refuses a range that is not reserved or not empty.
        unsafe { call!(calls.map, address, bytes, 0, page, 0) }.map_err(explain)?;
        // SAFETY: this is the mapping just made, which nothing uses yet.
        unsafe {
            call!(calls.set_access, address, bytes, &access, 1)
                .inspect_err(|_| _ = call!(calls.unmap, address, bytes))
        }
        .map_err(explain)
    }

    /// # Safety
    /// Nothing uses the mapping or will.
    pub unsafe fn unmap(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self.calls.unmap, address, bytes) }.map_err(explain)
    }
}
