//! The few functions of NCCL that the engine calls, loaded at run time. RCCL has the same names and
//! numbers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use libloading::Library;

use super::Float;
use crate::{Backend, Error, Result};

/// Names the library's file, in place of the search. For a CPU device it is the only way, and the
/// library must work on host memory.
const LIBRARY_VARIABLE: &str = "HIPGRAPH_NCCL_LIBRARY";
/// Unless this is 1, RCCL 7.2 does not start on a gfx942 or gfx950 with older firmware.
const SCRATCH_VARIABLE: &str = "HSA_NO_SCRATCH_RECLAIM";
/// Before 2.22, each rank's id has a random part, and rank 0 drops every other's connection.
const OLDEST_VERSION: c_int = 22_200;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const SYSTEM_ERROR: Status = 2;
const REMOTE_ERROR: Status = 6;
const BYTES: c_int = 1;
const SUM: c_int = 0;

type Raw = *mut c_void;
type Status = c_int;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// An operation in place, on a buffer of `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Collective {
    pub kind: Kind,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    AllReduce(Float),
    AllGather,
    Broadcast,
}

#[derive(Clone, Copy)]
pub(super) struct Nccl {
    backend: Backend,
    name: &'static str,
    unique_id: unsafe extern "C" fn(&mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(&mut Raw, c_int, UniqueId, c_int) -> Status,
    /// From, to, count, type, operator, communicator, stream.
    all_reduce: unsafe extern "C" fn(Raw, Raw, usize, c_int, c_int, Raw, Raw) -> Status,
    /// From, to, the count of one rank, type, communicator, stream.
    all_gather: unsafe extern "C" fn(Raw, Raw, usize, c_int, Raw, Raw) -> Status,
    /// From, to, count, type, the sending rank, communicator, stream.
    broadcast: unsafe extern "C" fn(Raw, Raw, usize, c_int, c_int, Raw, Raw) -> Status,
    async_error: unsafe extern "C" fn(Raw, &mut Status) -> Status,
    abort: unsafe extern "C" fn(Raw) -> Status,
    destroy: unsafe extern "C" fn(Raw) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Raw) -> *const c_char,
}

/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    Ok(*unsafe { library.get::<F>(name) }.map_err(Error::other)?)
}

impl Nccl {
    pub fn load(backend: Backend) -> Result<Self> {
        let (name, file, cure) = match backend {
            Backend::Hip => ("RCCL", "librccl.so.1", "install ROCm's rccl package"),
            Backend::Cuda => (
                "NCCL",
                "libnccl.so.2",
                "install it, as from pip's nvidia-nccl-cu13",
            ),
            Backend::Cpu => (
                "RCCL or NCCL",
                "",
                "give each rank a GPU; `hipgraph doctor` lists them",
            ),
        };
        let named = std::env::var_os(LIBRARY_VARIABLE).filter(|file| !file.is_empty());
        // SAFETY: these libraries' initialisers have no preconditions.
        let search = || unsafe { backend.find_library(&[file], "ncclAllReduce") };
        let file = named.map(Into::into).or_else(search).ok_or_else(|| {
            backend.unavailable(format!("several ranks need {name}, which it lacks"), cure)
        })?;
        // SAFETY: whoever names a file vouches that it is such a library. Each type is the one in
        // nccl.h.
        unsafe {
            let library = Library::new(&file).map_err(|error| {
                let reason = std::error::Error::source(&error).unwrap_or(&error);
                let cure = format!("set {LIBRARY_VARIABLE} to the file of {name}, or unset it");
                backend.unavailable(format!("{} does not load ({reason})", file.display()), cure)
            })?;
            let library = &*Box::leak(Box::new(library));
            let name = if backend == Backend::Hip {
                name
            } else {
                "NCCL"
            };
            let get_version: unsafe extern "C" fn(&mut c_int) -> Status =
                function(library, "ncclGetVersion")?;
            let mut version = 0;
            get_version(&mut version);
            if version < OLDEST_VERSION {
                let cause = format!("ranks need {name} 2.22, and {} is older", file.display());
                let cure = "install ROCm 6.4 or later, or for NVIDIA a later NCCL";
                return Err(backend.unavailable(cause, cure));
            }
            Ok(Self {
                backend,
                name,
                unique_id: function(library, "ncclGetUniqueId")?,
                init_rank: function(library, "ncclCommInitRank")?,
                all_reduce: function(library, "ncclAllReduce")?,
                all_gather: function(library, "ncclAllGather")?,
                broadcast: function(library, "ncclBroadcast")?,
                async_error: function(library, "ncclCommGetAsyncError")?,
                abort: function(library, "ncclCommAbort")?,
                destroy: function(library, "ncclCommDestroy")?,
                error_string: function(library, "ncclGetErrorString")?,
                last_error: function(library, "ncclGetLastError")?,
            })
        }
    }

    /// Starts the library. With `NCCL_COMM_ID` set, every rank gets the same id.
    fn start(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the call writes one id.
        let status = unsafe { (self.unique_id)(&mut id) };
        let may_be_firmware = status == SYSTEM_ERROR
            && self.backend != Backend::Cuda
            && std::env::var_os(SCRATCH_VARIABLE).is_none_or(|value| value != "1");
        let cure = match may_be_firmware {
            true => format!(
                "start the program with {SCRATCH_VARIABLE}=1, which RCCL needs on an MI300 or \
                 MI350 with older firmware"
            ),
            false => "check NCCL_COMM_ID and NCCL_SOCKET_IFNAME, and set NCCL_DEBUG=WARN to see \
                      more"
                .into(),
        };
        self.succeeded(status).map(|()| id).map_err(|error| {
            (self.backend).unavailable(format!("{} did not start ({error})", self.name), cure)
        })
    }

    /// Makes this rank's communicator on the current device. Blocks until every rank has come, and
    /// looks for rank 0 until `timeout` at least.
    pub fn join(self, [rank, ranks]: [usize; 2], timeout: Duration) -> Result<Handle> {
        let (start, id, mut raw) = (Instant::now(), self.start()?, null_mut());
        loop {
            // SAFETY: the call writes one handle.
            let status = unsafe { (self.init_rank)(&mut raw, ranks as c_int, id, rank as c_int) };
            // The library has its own limit on refused connections, which before 2.24 is always 20 s.
            if status != REMOTE_ERROR || rank == 0 || start.elapsed() > timeout {
                break self.succeeded(status)?;
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Ok(Handle {
            nccl: self,
            raw: raw as usize,
            rank,
            ranks,
        })
    }

    fn succeeded(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both calls return static C strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let message = format!("{} reported: {kind}. {detail}", self.name);
        Err(Error::other(message.trim_end_matches([' ', '.', '\n'])))
    }
}

/// One rank's `ncclComm_t`. Its functions are `unsafe`, since it must not have ended, and only one
/// thread may use it at a time.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    nccl: Nccl,
    raw: usize,
    rank: usize,
    ranks: usize,
}

impl Handle {
    /// # Safety
    /// See the type. `buffer` has the collective's bytes, and `stream` is of this rank's device.
    pub unsafe fn queue(&self, collective: Collective, buffer: Raw, stream: Raw) -> Result<()> {
        let (nccl, raw, bytes) = (&self.nccl, self.raw as Raw, collective.bytes);
        // SAFETY: the caller vouches for the handles, and every count stays within `bytes`.
        nccl.succeeded(unsafe {
            match collective.kind {
                Kind::AllReduce(float) => {
                    let number = match float {
                        Float::F16 => 6,
                        Float::F32 => 7,
                        Float::Bf16 => 9,
                    };
                    let count = bytes / float.bytes();
                    (nccl.all_reduce)(buffer, buffer, count, number, SUM, raw, stream)
                }
                Kind::AllGather => {
                    let share = bytes / self.ranks;
                    let own = buffer.wrapping_byte_add(self.rank * share);
                    (nccl.all_gather)(own, buffer, share, BYTES, raw, stream)
                }
                Kind::Broadcast => (nccl.broadcast)(buffer, buffer, bytes, BYTES, 0, raw, stream),
            }
        })
    }

    /// Reports what the library's own threads have met, such as a closed connection.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn check(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the caller vouches for the handle, and the call writes one status.
        (self.nccl).succeeded(unsafe { (self.nccl.async_error)(self.raw as Raw, &mut status) })?;
        self.nccl.succeeded(status)
    }

    /// Makes its kernels give up. Returns once the graphs that hold any have been destroyed.
    ///
    /// # Safety
    /// See the type. This ends it.
    pub unsafe fn abort(self) {
        // SAFETY: the caller vouches for the handle.
        unsafe { (self.nccl.abort)(self.raw as Raw) };
    }

    /// Ends it once all that it has sent is on its way.
    ///
    /// # Safety
    /// See the type. No graph or queued work uses it.
    pub unsafe fn destroy(self) {
        // SAFETY: the caller vouches for the handle.
        unsafe { (self.nccl.destroy)(self.raw as Raw) };
    }
}
