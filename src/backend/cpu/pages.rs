//! The pages of a CPU device. Each is a shared mapping, which Linux can show at several addresses.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use super::{Cpu, heap, refuse};
use crate::Result;
use crate::backend::{Behind, PAGE_BYTES, Pages, Raw, status};

/// Reservations start this far into their mapping, so that nothing comes to rely on the alignment
/// that only some systems give.
const SKEW: usize = 64 << 10;
const NO_MEMORY: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn checked(call: &'static str, address: *mut c_void) -> Result<usize> {
    match address {
        libc::MAP_FAILED => Err(refuse(call, status::OUT_OF_MEMORY)),
        _ => Ok(address as usize),
    }
}

impl Cpu {
    fn new_mapping(
        &self,
        call: &'static str,
        bytes: usize,
        access: c_int,
        flags: c_int,
    ) -> Result<usize> {
        self.faults.admit(call)?;
        // SAFETY: the system chooses unused addresses.
        let address = checked(call, unsafe {
            libc::mmap(null_mut(), bytes, access, flags, -1, 0)
        })?;
        self.faults.live.fetch_add(1, SeqCst);
        Ok(address)
    }

    /// `address` is from [`new_mapping`](Self::new_mapping), and its one owner is giving it up.
    fn end_mapping(&self, call: &'static str, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: these addresses are ours, and the device reaches no memory through them.
        unsafe { libc::munmap(address as *mut c_void, bytes) };
        self.faults.live.fetch_sub(1, SeqCst);
        self.faults.admit(call)
    }
}

/// This back end has no memory nodes, so every page is of [`PAGE_BYTES`].
impl Pages for Cpu {
    fn reserve_addresses(&self, bytes: usize) -> Result<usize> {
        let call = "reserve_addresses";
        Ok(self.new_mapping(call, SKEW + bytes, libc::PROT_NONE, NO_MEMORY)? + SKEW)
    }

    fn free_addresses(&self, address: usize, bytes: usize) -> Result<()> {
        self.end_mapping("free_addresses", address - SKEW, SKEW + bytes)
    }

    fn create(&self, _: Behind, bytes: usize) -> Result<Raw> {
        let call = "page_create";
        let mut heap = self.heap.lock();
        if bytes > self.free_bytes(&heap) {
            return Err(refuse(call, status::OUT_OF_MEMORY));
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let page = self.new_mapping(call, bytes, access, libc::MAP_SHARED | libc::MAP_ANONYMOUS)?;
        heap.used_bytes += bytes;
        if self.poisoned() {
            // SAFETY: this is the mapping just made.
            unsafe { heap::poison(page, bytes) };
        }
        Ok(Raw(page))
    }

    fn release(&self, _: Behind, page: Raw) -> Result<()> {
        self.heap.lock().used_bytes -= PAGE_BYTES;
        self.end_mapping("page_release", page.0, PAGE_BYTES)
    }

    fn map(&self, _: Behind, address: usize, bytes: usize, page: Raw) -> Result<()> {
        let call = "page_map";
        self.faults.admit(call)?;
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: with an old size of zero the page also stays where it is. The new addresses are
        // reserved, and have nothing behind them.
        checked(call, unsafe {
            libc::mremap(page.0 as _, 0, bytes, flags, address)
        })
        .map(drop)
    }

    unsafe fn unmap(&self, _: Behind, address: usize, bytes: usize) -> Result<()> {
        let call = "page_unmap";
        let flags = NO_MEMORY | libc::MAP_FIXED;
        // SAFETY: the caller vouches that the mapping is unused. Its addresses stay reserved.
        checked(call, unsafe {
            libc::mmap(address as _, bytes, libc::PROT_NONE, flags, -1, 0)
        })?;
        self.faults.admit(call)
    }
}
