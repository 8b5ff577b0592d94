//! Physical pages, and mapping them behind addresses.
//!
//! | Behind | HIP | CUDA |
//! |---|---|---|
//! | reserved addresses | `hipMemMap` | `cuMemMap` |
//! | a memory node's | [ROCr](super::rocr_pages) | the driver's own pages, which it maps by itself |

use std::ffi::c_int;

use parking_lot::Mutex;

use super::api::{Vendor, call};
use super::device::Gpu;
use super::rocr_pages::{self, RocrPages};
use crate::Result;
use crate::backend::{Backend, Behind, Driver, PAGE_BYTES, Pages, Raw, Space};

/// The first HIP that is known to shut down soundly while a page is mapped. 6.4 crashes.
const EXITS_WITH_MAPPINGS: c_int = 70_200_000;
/// `hipMemAllocationTypePinned`.
const ALLOCATION_PINNED: c_int = 1;
/// `hipMemLocationTypeDevice`.
const LOCATION_DEVICE: c_int = 1;
/// `hipMemAccessFlagsProtReadWrite`.
const READ_AND_WRITE: c_int = 3;

/// `hipMemAllocationProp`, which CUDA lays out alike.
#[derive(Default)]
#[repr(C)]
pub(crate) struct PageProperties {
    kind: c_int,
    export_as: c_int,
    location: [c_int; 2],
    unused: [usize; 2],
}

/// `hipMemAccessDesc`, which CUDA lays out alike.
#[repr(C)]
pub(crate) struct PageAccess {
    location: [c_int; 2],
    flags: c_int,
}

/// HIP's unused reservations, each with its size. They are valid on all of its devices.
///
/// They are reused and never freed. A finished command refers to its addresses for a while, and HIP
/// can crash if they have been freed meanwhile.
static SPARE_ADDRESSES: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

impl<V: Vendor> Gpu<V> {
    fn is_hip(&self) -> bool {
        self.info().backend == Backend::Hip
    }

    fn location(&self) -> [c_int; 2] {
        [LOCATION_DEVICE, self.info().ordinal as c_int]
    }

    fn rocr(&self) -> Result<&RocrPages> {
        if let Some(found) = self.rocr.get() {
            return Ok(found);
        }
        // ROCr numbers devices in its own way, but can say which of them owns an allocation.
        let probe = self.allocate(Space::Device, 1)?;
        let found = RocrPages::of_the_device_at(probe);
        // SAFETY: nothing has used it.
        unsafe { self.free(Space::Device, probe) }?;
        found.map(|found| self.rocr.get_or_init(|| found))
    }
}

impl<V: Vendor> Pages for Gpu<V> {
    fn reserve_addresses(&self, bytes: usize) -> Result<usize> {
        if self.is_hip()
            && let Some((address, _)) =
                (SPARE_ADDRESSES.lock().extract_if(.., |it| it.1 == bytes)).next()
        {
            return Ok(address);
        }
        self.beside_capture(|| {
            // SAFETY: the call writes one address.
            self.fetch(|api, at| unsafe { call!(api.address_reserve, at, bytes, PAGE_BYTES, 0, 0) })
        })
    }

    fn free_addresses(&self, address: usize, bytes: usize) -> Result<()> {
        if self.is_hip() {
            SPARE_ADDRESSES.lock().push((address, bytes));
            return Ok(());
        }
        // SAFETY: the reservation's one owner is giving it up.
        self.beside_capture(|| self.enter(|api| unsafe { call!(api.address_free, address, bytes) }))
    }

    fn create(&self, behind: Behind, bytes: usize) -> Result<Raw> {
        if self.is_hip() && self.version < EXITS_WITH_MAPPINGS {
            rocr_pages::keep_running();
        }
        let properties = PageProperties {
            kind: ALLOCATION_PINNED,
            location: self.location(),
            ..PageProperties::default()
        };
        match behind {
            Behind::Reserved => self.beside_capture(|| {
                // SAFETY: `properties` has the layout that the call reads, and it writes one handle.
                self.fetch(|api, page| unsafe {
                    call!(api.page_create, page, bytes, &properties, 0)
                })
            }),
            Behind::MemoryNode if self.rules().launches_memory_nodes => Ok(Raw::default()),
            Behind::MemoryNode => self.rocr()?.create(bytes),
        }
    }

    fn release(&self, behind: Behind, page: Raw) -> Result<()> {
        match behind {
            // SAFETY: the page is live, and its one owner is giving it up.
            Behind::Reserved => self.enter(|api| unsafe { call!(api.page_release, page) }),
            Behind::MemoryNode if self.rules().launches_memory_nodes => {
                let ordinal = self.info().ordinal as c_int;
                // SAFETY: it frees only pages that no queued graph uses, and a launch maps its own.
                self.enter(|api| unsafe { call!(api.trim_graph_memory, ordinal) })
            }
            Behind::MemoryNode => self.rocr()?.release(page),
        }
    }

    fn map(&self, behind: Behind, address: usize, bytes: usize, page: Raw) -> Result<()> {
        if behind == Behind::MemoryNode {
            return self.rocr()?.map(address, bytes, page);
        }
        let access = PageAccess {
            location: self.location(),
            flags: READ_AND_WRITE,
        };
        self.beside_capture(|| {
            // SAFETY: the page is live, the driver checks the range, and nothing uses it yet.
            self.enter(|api| unsafe {
                call!(api.page_map, address, bytes, 0, page, 0)?;
                call!(api.page_access, address, bytes, &access, 1)
                    .inspect_err(|_| _ = call!(api.page_unmap, address, bytes))
            })
        })
    }

    unsafe fn unmap(&self, behind: Behind, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches that this mapping is unused.
        unsafe {
            match behind {
                Behind::Reserved => self.enter(|api| call!(api.page_unmap, address, bytes)),
                Behind::MemoryNode => self.rocr()?.unmap(address, bytes),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use cubecl_hip_sys as amd;
    use cudarc::driver::sys as nvidia;

    use super::*;

    #[test]
    fn pages_are_described_as_in_both_vendors_headers() {
        same_layout!(PageProperties, amd::hipMemAllocationProp: kind = type_, location = location);
        same_layout!(PageProperties, nvidia::CUmemAllocationProp: kind = type_, location = location);
        same_layout!(PageAccess, amd::hipMemAccessDesc: location = location, flags = flags);
        same_layout!(PageAccess, nvidia::CUmemAccessDesc: location = location, flags = flags);
        let ours = [ALLOCATION_PINNED, LOCATION_DEVICE, READ_AND_WRITE].map(|it| it as u32);
        let amds = [
            amd::hipMemAllocationType_hipMemAllocationTypePinned,
            amd::hipMemLocationType_hipMemLocationTypeDevice,
            amd::hipMemAccessFlags_hipMemAccessFlagsProtReadWrite,
        ];
        let nvidias = [
            nvidia::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32,
            nvidia::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32,
            nvidia::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32,
        ];
        assert_eq!((ours, ours), (amds, nvidias));
    }
}
