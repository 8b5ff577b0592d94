//! The driver calls that a framework makes on a GPU. Each is queued on a raw stream.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use hipgraph::{Backend, Kernel, Result};

use super::{Handle, Library, checked};

impl Library {
    /// `hipMallocAsync`.
    pub fn allocate(&self, stream: Handle, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the tests pass live streams, and the call writes one address.
        unsafe {
            call!(self, hipMallocAsync | cuMemAllocAsync(
                &raw mut address => *mut usize, bytes => usize, stream => Handle
            ))
        }?;
        Ok(address)
    }

    /// `hipFreeAsync`.
    ///
    /// # Safety
    /// Nothing that is queued later uses the allocation.
    pub unsafe fn free(&self, stream: Handle, address: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self, hipFreeAsync | cuMemFreeAsync(address => usize, stream => Handle)) }
    }

    /// `hipMalloc`.
    pub fn allocate_now(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        unsafe {
            call!(self, hipMalloc | cuMemAlloc_v2(&raw mut address => *mut usize, bytes => usize))
        }?;
        Ok(address)
    }

    /// `hipFree`.
    ///
    /// # Safety
    /// Nothing uses the allocation or will.
    pub unsafe fn free_now(&self, address: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self, hipFree | cuMemFree_v2(address => usize)) }
    }

    /// Copies between any two kinds of memory.
    ///
    /// # Safety
    /// Both sides hold `bytes` for as long as the copy can run.
    pub unsafe fn copy(&self, stream: Handle, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both sides. 4 is `hipMemcpyDefault`.
        unsafe {
            match self.device.info().backend {
                Backend::Hip => call!(self, hipMemcpyAsync | none(
                    to => usize, from => usize, bytes => usize, 4 => c_int, stream => Handle
                )),
                _ => call!(self, none | cuMemcpyAsync(
                    to => usize, from => usize, bytes => usize, stream => Handle
                )),
            }
        }
    }

    /// Sets `len` words to `value`.
    ///
    /// # Safety
    /// They are there for as long as the memset can run.
    pub unsafe fn set_words(
        &self,
        stream: Handle,
        to: usize,
        value: u32,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe {
            call!(self, hipMemsetD32Async | cuMemsetD32Async(
                to => usize, value => c_uint, len => usize, stream => Handle
            ))
        }
    }

    /// Sets the first `bytes` of each of `rows` rows to `value`.
    ///
    /// # Safety
    /// They are there for as long as the memset can run.
    pub unsafe fn set_rows(
        &self,
        stream: Handle,
        (to, pitch): (usize, usize),
        value: u8,
        (bytes, rows): (usize, usize),
    ) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe {
            call!(self, hipMemset2DAsync | cuMemsetD2D8Async(
                to => usize, pitch => usize, value.into() => c_uint,
                bytes => usize, rows => usize, stream => Handle
            ))
        }
    }

    /// `hipMemset3DAsync`, on whole rows of `bytes`.
    ///
    /// # Safety
    /// They are there for as long as the memset can run.
    pub unsafe fn set_slices(
        &self,
        stream: Handle,
        to: usize,
        value: u8,
        [bytes, rows, slices]: [usize; 3],
    ) -> Result<()> {
        /// C passes a `hipPitchedPtr` or a `hipExtent` as it does this.
        #[repr(C)]
        struct Words<const N: usize>([usize; N]);
        // SAFETY: the caller vouches for the range.
        unsafe {
            call!(self, hipMemset3DAsync | none(
                Words([to, bytes, bytes, rows]) => Words<4>, value.into() => c_int,
                Words([bytes, rows, slices]) => Words<3>, stream => Handle
            ))
        }
    }

    /// Launches one block of 64 threads. `args` go one by one, or `packed` into one buffer.
    ///
    /// # Safety
    /// They are the kernel's, need no padding between them, and stay valid while it can run.
    pub unsafe fn launch(
        &self,
        stream: Handle,
        kernel: &Kernel,
        args: &[&[u8]],
        packed: bool,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_blocks(stream, kernel, 1, args, packed) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_blocks(
        &self,
        stream: Handle,
        kernel: &Kernel,
        blocks: c_uint,
        args: &[&[u8]],
        packed: bool,
    ) -> Result<()> {
        let pointers = Vec::from_iter(args.iter().map(|arg| arg.as_ptr() as usize));
        let buffer = args.concat();
        let (size, is_hip) = (buffer.len(), self.device.info().backend == Backend::Hip);
        let end = if is_hip { 3 } else { 0 };
        let list = [
            1,
            buffer.as_ptr() as usize,
            2,
            &raw const size as usize,
            end,
        ];
        let (separate, extra) = match packed {
            true => (std::ptr::null(), list.as_ptr()),
            false => (pointers.as_ptr(), std::ptr::null()),
        };
        // SAFETY: the caller vouches for the arguments, which outlive the call.
        unsafe {
            call!(self, hipModuleLaunchKernel | cuLaunchKernel(
                kernel.as_raw() => Handle,
                blocks => c_uint, 1 => c_uint, 1 => c_uint,
                64 => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint, stream => Handle,
                separate => *const usize, extra => *const usize
            ))
        }
    }

    /// Makes later work on `stream` wait for what `other` holds now. The event is leaked, since a
    /// capture may still name it.
    pub fn order_after(&self, stream: Handle, other: Handle) -> Result<()> {
        let mut event: Handle = null_mut();
        // SAFETY: the tests pass live streams, and the first call writes one handle.
        unsafe {
            call!(self, hipEventCreateWithFlags | cuEventCreate(
                &raw mut event => *mut Handle, 2 => c_uint
            ))?;
            call!(self, hipEventRecord | cuEventRecord(event => Handle, other => Handle))?;
            call!(self, hipStreamWaitEvent | cuStreamWaitEvent(
                stream => Handle, event => Handle, 0 => c_uint
            ))
        }
    }

    /// `hipStreamSynchronize`.
    pub fn wait(&self, stream: Handle) -> Result<()> {
        // SAFETY: the tests pass live streams.
        unsafe { call!(self, hipStreamSynchronize | cuStreamSynchronize(stream => Handle)) }
    }

    /// Queues a host function that does nothing.
    pub fn call_back(&self, stream: Handle) -> Result<()> {
        extern "C" fn nothing(_: *mut c_void) {}
        // SAFETY: the tests pass live streams.
        unsafe {
            call!(self, hipLaunchHostFunc | cuLaunchHostFunc(
                stream => Handle, nothing => extern "C" fn(*mut c_void), null_mut() => Handle
            ))
        }
    }
}
