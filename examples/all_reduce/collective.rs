//! An all-reduce as a foreign call: RCCL on AMD, NCCL on NVIDIA, and a sum on the host for the CPU.
//! RCCL has NCCL's names and numbers.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::slice;
use std::sync::{Arc, Barrier, Mutex};

use hipgraph::{Backend, Buffer, Foreign, ForeignCall, Result, Stream, cpu};

use crate::library::{Library, check};

const NCCL_UINT32: c_int = 3;
const NCCL_SUM: c_int = 0;

type Raw = *mut c_void;
type InitAll = unsafe extern "C" fn(*mut Raw, c_int, *const c_int) -> c_int;
type AllReduce = unsafe extern "C" fn(Raw, Raw, usize, c_int, c_int, Raw, Raw) -> c_int;
type Destroy = unsafe extern "C" fn(Raw) -> c_int;

/// One rank's end of a group.
#[derive(Clone)]
pub enum Communicator {
    Gpu(Arc<Mutex<Nccl>>),
    Cpu(Arc<HostSum>),
}

impl Communicator {
    /// A communicator for each of the first `ranks` devices.
    pub fn group(backend: Backend, ranks: usize) -> Result<Vec<Self>> {
        let library = match backend {
            Backend::Hip => Library::open(&["librccl.so.1"])?,
            Backend::Cuda => Library::open(&["libnccl.so.2"])?,
            _ => return Ok(vec![Self::Cpu(Arc::new(HostSum::new(ranks))); ranks]),
        };
        // SAFETY: each type is the one in nccl.h.
        let (init_all, all_reduce, destroy) = unsafe {
            (
                library.function::<InitAll>("ncclCommInitAll")?,
                library.function("ncclAllReduce")?,
                library.function("ncclCommDestroy")?,
            )
        };
        let mut handles = vec![null_mut(); ranks];
        // SAFETY: the call writes `ranks` handles. With no list, it takes the first devices.
        let status = unsafe { init_all(handles.as_mut_ptr(), ranks as c_int, null()) };
        check("ncclCommInitAll", status)?;
        let wrap = |raw| {
            Self::Gpu(Arc::new(Mutex::new(Nccl {
                raw,
                all_reduce,
                destroy,
            })))
        };
        Ok(handles.into_iter().map(wrap).collect())
    }

    /// Queues the sum of every rank's `share` into `sums`.
    pub fn all_reduce(
        &self,
        stream: &Stream,
        share: &Buffer<u32>,
        sums: &Buffer<u32>,
    ) -> Result<()> {
        let len = share.len();
        let sums = sums.view(..len)?;
        // The closure shares the communicator, so that outlives every graph which uses it.
        let communicator = self.clone();
        let call = Foreign::new("all_reduce", move |call| match &communicator {
            Self::Gpu(nccl) => nccl.lock().expect("no call panics").queue(call, len),
            Self::Cpu(group) => group.clone().queue(call, len),
        });
        // SAFETY: the collective goes on the stream that it is handed, and touches `len` elements of
        // each buffer and the communicator's own memory.
        unsafe { stream.foreign(call.key(len), &[share, &sums]) }
    }
}

pub struct Nccl {
    raw: Raw,
    all_reduce: AllReduce,
    destroy: Destroy,
}

// SAFETY: any thread may use a communicator, one thread at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    fn queue(&mut self, call: &ForeignCall, len: usize) -> Result<()> {
        let (share, sums, stream) = (call.addresses()[0], call.addresses()[1], call.stream());
        // SAFETY: the communicator and the stream are live, and both buffers hold `len` elements.
        let status =
            unsafe { (self.all_reduce)(share, sums, len, NCCL_UINT32, NCCL_SUM, self.raw, stream) };
        check("ncclAllReduce", status)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the engine drops a foreign call only once its graphs and its work have ended.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// Like the real thing, it holds each rank's stream until all have arrived.
pub struct HostSum {
    barrier: Barrier,
    sums: Mutex<Vec<u32>>,
}

impl HostSum {
    fn new(ranks: usize) -> Self {
        Self {
            barrier: Barrier::new(ranks),
            sums: Mutex::default(),
        }
    }

    fn queue(self: Arc<Self>, call: &ForeignCall, len: usize) -> Result<()> {
        let [share, sums] = [0, 1].map(|index| call.addresses()[index] as usize);
        cpu::enqueue(call.stream(), move || {
            // SAFETY: the declared buffer holds `len` elements, and its stream is running only this.
            self.add(unsafe { slice::from_raw_parts(share as *const u32, len) });
            self.barrier.wait();
            // SAFETY: as above, and the slice of `share` is gone.
            let sums = unsafe { slice::from_raw_parts_mut(sums as *mut u32, len) };
            sums.copy_from_slice(&self.sums.lock().expect("no rank panics"));
            if self.barrier.wait().is_leader() {
                self.sums.lock().expect("no rank panics").clear();
            }
            self.barrier.wait();
        })
    }

    fn add(&self, share: &[u32]) {
        let mut sums = self.sums.lock().expect("no rank panics");
        sums.resize(share.len(), 0);
        for (sum, element) in sums.iter_mut().zip(share) {
            *sum = sum.wrapping_add(*element);
        }
    }
}
