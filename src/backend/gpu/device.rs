//! The [`Driver`] of one GPU.
//!
//! Each call runs with this device current and puts the thread's own choice back. Output values of
//! a failed call are never read, because HIP writes junk to them.

use std::collections::HashSet;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::RwLock;
use smallvec::SmallVec;

use super::api::{self, Api, Failure, Status, Vendor, call};
use super::graph_reader::{self, Reader};
use super::rocr_pages::RocrPages;
use super::{Card, Runtime, UNLOADING};
use crate::backend::{
    Backend, DeviceInfo, Driver, EventUse, Function, Limits, Node, Raw, RawLaunch, Rules, Space,
    status,
};
use crate::{Error, Result};

/// On HIP 7.0 to 7.2.0 an event poll can invalidate another thread's capture, and before 7.14
/// nodes built on two threads at once can share an id and be dropped.
pub(super) static HIP_GATE: RwLock<()> = RwLock::new(());

/// Before HIP 7.12, instantiation recurses once for each node. Larger graphs get their own stack.
const SHALLOW_GRAPH_NODES: usize = 256;
const STACK_BYTES_PER_NODE: usize = 4096;

/// Has its own copies of the function tables, so that a call follows no pointer to reach them.
pub(super) struct Gpu<V> {
    api: Api,
    vendor: V,
    context: usize,
    info: DeviceInfo,
    lost: OnceLock<String>,
    reader: Arc<dyn Reader>,
    pub version: c_int,
    pub rocr: OnceLock<RocrPages>,
}

/// Makes the thread's previous context current again, also when a foreign call panics.
struct Restore<'a, V: Vendor>(&'a V, usize);

impl<V: Vendor> Drop for Restore<'_, V> {
    fn drop(&mut self) {
        // If that context has gone, staying on ours is all that can be done.
        let _ = self.0.set_current(self.1);
    }
}

impl<V: Vendor> Gpu<V> {
    pub fn open(runtime: &Runtime, vendor: &V, ordinal: usize) -> Result<Self> {
        let (backend, api) = (runtime.backend, &runtime.api);
        let info = Card::describe(backend, api, vendor, ordinal)?.info;
        let context = vendor.context(ordinal as c_int);
        Ok(Self {
            api: api.clone(),
            vendor: vendor.clone(),
            context: context.map_err(|failure| driver_error(vendor, failure))?,
            info,
            lost: OnceLock::new(),
            reader: runtime.reader.clone(),
            version: runtime.version,
            rocr: OnceLock::new(),
        })
    }

    #[inline]
    pub fn enter<T>(&self, body: impl FnOnce(&Api) -> Status<T>) -> Result<T> {
        let is_ours = |current| current == Some(self.context);
        if self.lost.get().is_some() || !self.vendor.current().is_ok_and(is_ours) {
            return self.switch_for(body);
        }
        body(&self.api).map_err(|failure| self.error(failure))
    }

    #[cold]
    #[inline(never)]
    fn switch_for<T>(&self, body: impl FnOnce(&Api) -> Status<T>) -> Result<T> {
        self.check_alive()?;
        let vendor = &self.vendor;
        let outcome = vendor.current().and_then(|before| {
            vendor.set_current(self.context)?;
            let _restore = before.map(|context| Restore(vendor, context));
            body(&self.api)
        });
        outcome.map_err(|failure| self.error(failure))
    }

    /// As `enter`, for a call with one output.
    pub fn fetch<T: Default>(&self, body: impl FnOnce(&Api, &mut T) -> Status) -> Result<T> {
        let mut output = T::default();
        self.enter(|api| body(api, &mut output))?;
        Ok(output)
    }

    /// Lets `body` allocate on a thread that may have a capture open, and leaves that intact.
    pub fn beside_capture<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = api::CAPTURE_RELAXED;
        // SAFETY: the call reads and writes one integer.
        let mut swap_modes =
            || self.enter(|api| unsafe { call!(api.swap_capture_mode, &mut mode) });
        swap_modes()?;
        let outcome = body();
        swap_modes().and(outcome)
    }

    #[cold]
    fn error(&self, failure: Failure) -> Error {
        if !status::is_fatal(failure.status) {
            return driver_error(&self.vendor, failure);
        }
        let Failure { call, status } = failure;
        let message = self.vendor.explain(status);
        let cause = format!("{call} reported {message} (status {status})");
        let cause = self.lost.get_or_init(|| cause).clone();
        Error::DeviceLost { cause }
    }

    /// `None` if the driver knows no allocation at `address`.
    fn pointer_attribute(&self, attribute: c_int, address: usize) -> Result<Option<u64>> {
        let mut value = 0;
        let outcome = self.enter(|api| {
            // SAFETY: the call accepts any address, and writes at most 64 bits.
            unsafe { call!(api.pointer_attribute, &mut value, attribute, address) }
        });
        match outcome {
            Err(Error::Driver { .. }) => Ok(None),
            outcome => outcome.map(|()| Some(value)),
        }
    }

    fn instantiate_here(&self, graph: Raw) -> Result<Raw> {
        // SAFETY: the graph is live, and the call writes one handle.
        self.fetch(|api, exec| unsafe { call!(api.instantiate, exec, graph, 0) })
    }
}

pub(super) fn driver_error(vendor: &impl Vendor, Failure { call, status }: Failure) -> Error {
    Error::Driver {
        call,
        status,
        message: vendor.explain(status),
    }
}

fn handle(function: &Function) -> Raw {
    match function {
        Function::Gpu(raw) => *raw,
        Function::Found(found) => found.raw,
        Function::Cpu(_) => unreachable!("launch checks keep a kernel on its own device"),
    }
}

/// The driver only reads through these pointers.
fn pointers(launch: &RawLaunch<'_>) -> SmallVec<[*mut c_void; 32]> {
    let each = launch.args.iter();
    each.map(|arg| arg.as_ptr().cast_mut().cast()).collect()
}

impl<V: Vendor> Driver for Gpu<V> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn rules(&self) -> Rules {
        self.vendor.rules()
    }

    fn capture_gate(&self) -> Option<&RwLock<()>> {
        (self.info.backend == Backend::Hip).then_some(&HIP_GATE)
    }

    #[inline]
    fn check_alive(&self) -> Result<()> {
        match self.lost.get().cloned() {
            Some(cause) => Err(Error::DeviceLost { cause }),
            None => Ok(()),
        }
    }

    fn with_current(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.enter(|_| Ok(body()))?
    }

    fn memory(&self) -> Result<(usize, usize)> {
        // SAFETY: the call writes two sizes.
        self.fetch(|api, (free, total)| unsafe { call!(api.memory_info, free, total) })
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<usize> {
        let flags = self.vendor.host_flags();
        self.fetch(|api, address| match space {
            // SAFETY: the call writes one address.
            Space::Device => unsafe { call!(api.malloc, address, bytes) },
            // SAFETY: the call writes one address.
            Space::Pinned => unsafe { call!(api.host_malloc, address, bytes, flags) },
        })
    }

    fn allocate_beside_capture(&self, space: Space, bytes: usize) -> Result<usize> {
        self.beside_capture(|| self.allocate(space, bytes))
    }

    fn identify(&self, address: usize) -> Result<Option<u64>> {
        self.pointer_attribute(api::POINTER_BUFFER_ID, address)
    }

    fn device_address(&self, address: usize) -> Result<Option<usize>> {
        let found = self.pointer_attribute(api::POINTER_DEVICE_ADDRESS, address)?;
        Ok(found.map(|address| address as usize))
    }

    fn host_address(&self, address: usize) -> Result<Option<usize>> {
        if self.pointer_attribute(api::POINTER_MEMORY_TYPE, address)?
            != Some(api::MEMORY_HOST.into())
        {
            return Ok(None);
        }
        let found = self.pointer_attribute(api::POINTER_HOST_ADDRESS, address)?;
        Ok(found.map(|address| address as usize))
    }

    unsafe fn free(&self, space: Space, address: usize) -> Result<()> {
        self.enter(|api| {
            let free = match space {
                Space::Device => api.free,
                Space::Pinned => api.host_free,
            };
            // SAFETY: the caller vouches that this allocation is unused.
            unsafe { call!(free, address) }
        })
    }

    fn stream_create(&self) -> Result<Raw> {
        self.check_alive()?;
        if let Some(stream) = self.vendor.spare_stream(self.context) {
            return Ok(stream);
        }
        let flags = api::STREAM_NON_BLOCKING;
        // SAFETY: the call writes one handle.
        self.fetch(|api, stream| unsafe { call!(api.stream_create, stream, flags) })
    }

    fn stream_destroy(&self, stream: Raw) -> Result<()> {
        self.enter(
            |api| match self.vendor.keep_stream(api, self.context, stream) {
                true => Ok(()),
                // SAFETY: the stream is live, and its one owner is giving it up.
                false => unsafe { call!(api.stream_destroy, stream) },
            },
        )
    }

    fn stream_synchronize(&self, stream: Raw) -> Result<()> {
        // SAFETY: the stream is live.
        self.enter(|api| unsafe { call!(api.stream_synchronize, stream) })
    }

    fn stream_wait_event(&self, stream: Raw, event: Raw) -> Result<()> {
        // SAFETY: both handles are live.
        self.enter(|api| unsafe { call!(api.stream_wait_event, stream, event, 0) })
    }

    fn event_create(&self, purpose: EventUse) -> Result<Raw> {
        let flags = match purpose {
            EventUse::Poll => api::EVENT_NO_TIMING,
            EventUse::Block => api::EVENT_NO_TIMING | api::EVENT_BLOCKING,
            EventUse::Time => 0,
        };
        // SAFETY: the call writes one handle.
        self.fetch(|api, event| unsafe { call!(api.event_create, event, flags) })
    }

    fn event_destroy(&self, event: Raw) -> Result<()> {
        // SAFETY: the event is live, and its one owner is giving it up.
        self.enter(|api| unsafe { call!(api.event_destroy, event) })
    }

    fn event_record(&self, event: Raw, stream: Raw) -> Result<()> {
        // SAFETY: both handles are live.
        self.enter(|api| unsafe { call!(api.event_record, event, stream) })
    }

    fn event_query(&self, event: Raw) -> Result<bool> {
        // SAFETY: the event is live, and so is the stream it was recorded on, which HIP reads.
        self.enter(|api| match unsafe { call!(api.event_query, event) } {
            Err(failure) if failure.status == status::NOT_READY => Ok(false),
            outcome => outcome.map(|()| true),
        })
    }

    fn event_synchronize(&self, event: Raw) -> Result<()> {
        // SAFETY: the event is live, and so is the stream it was recorded on, which HIP reads.
        self.enter(|api| unsafe { call!(api.event_synchronize, event) })
    }

    fn event_elapsed(&self, start: Raw, end: Raw) -> Result<Duration> {
        // SAFETY: both events are live, and the call writes one float.
        let ms: f32 = self.fetch(|api, ms| unsafe { call!(api.event_elapsed, ms, start, end) })?;
        Ok(Duration::try_from_secs_f64(f64::from(ms) / 1e3).unwrap_or_default())
    }

    unsafe fn module_load(&self, code: &[u8]) -> Result<Raw> {
        // SAFETY: the caller vouches that the code object is whole.
        self.fetch(|api, module| unsafe { call!(api.module_load, module, code.as_ptr()) })
    }

    fn module_unload(&self, module: Raw) -> Result<()> {
        let _no_reading = UNLOADING.lock();
        // SAFETY: the module is live, and its one owner is giving it up.
        self.enter(|api| unsafe { call!(api.module_unload, module) })
    }

    fn module_function(&self, module: Raw, name: &CStr) -> Result<Raw> {
        // SAFETY: the module is live, the name is a C string, and the call writes one handle.
        self.fetch(|api, found| unsafe { call!(api.module_function, found, module, name.as_ptr()) })
    }

    fn module_global(&self, module: Raw, name: &CStr) -> Result<(usize, usize)> {
        // SAFETY: the module is live, the name is a C string, and the call writes an address and a
        // size.
        self.fetch(|api, (address, bytes): &mut (usize, usize)| unsafe {
            call!(api.module_global, address, bytes, module, name.as_ptr())
        })
    }

    fn function_limits(&self, function: &Function) -> Result<Limits> {
        let function = handle(function);
        let attribute = |number| {
            // SAFETY: the function is live, and the call writes one integer.
            self.fetch(|api, out| unsafe { call!(api.function_attribute, out, number, function) })
                .map(c_int::unsigned_abs)
        };
        let fixed = attribute(api::FUNCTION_STATIC_SHARED)?;
        let dynamic = self.info.max_shared_bytes.saturating_sub(fixed);
        Ok(Limits {
            max_threads: attribute(api::FUNCTION_MAX_THREADS)?,
            max_dynamic_shared_bytes: dynamic,
            argument_bytes: self.enter(|_| self.vendor.prepare(function, dynamic))?,
        })
    }

    unsafe fn launch(&self, stream: Raw, launch: &RawLaunch<'_>) -> Result<()> {
        let (function, mut pointers) = (handle(launch.function), pointers(launch));
        let (mut args, mut extra) = (pointers.as_mut_ptr(), null_mut());
        let (vendor, dims) = (&self.vendor, launch.dims);
        let (size, mut list);
        let is_found = matches!(launch.function, Function::Found(_));
        if let (Function::Found(found), [buffer]) = (launch.function, launch.args)
            && found.is_packed
        {
            size = buffer.len();
            let (buffer, size) = (buffer.as_ptr() as usize, &raw const size as usize);
            list = [
                api::EXTRA_BUFFER,
                buffer,
                api::EXTRA_SIZE,
                size,
                V::EXTRA_END,
            ];
            (args, extra) = (null_mut(), list.as_mut_ptr().cast());
        }
        self.enter(|api| {
            if (launch.overlap || is_found)
                // SAFETY: the caller vouches for the launch, and its arguments outlive the call.
                && let Some(status) = unsafe { vendor.launch_with_attributes(stream, function, launch, [args, extra]) }
            {
                return status;
            }
            // SAFETY: the caller vouches for the launch, and its arguments outlive the call.
            unsafe {
                call!(
                    api.launch,
                    function,
                    dims.grid.x,
                    dims.grid.y,
                    dims.grid.z,
                    dims.block.x,
                    dims.block.y,
                    dims.block.z,
                    dims.shared_bytes,
                    stream,
                    args,
                    extra
                )
            }
        })
    }

    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.enter(|_| unsafe { self.vendor.copy(stream, to, from, bytes) })
    }

    unsafe fn upload(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.enter(|_| unsafe { self.vendor.upload(stream, to, from, bytes) })
    }

    fn capture_begin(&self, stream: Raw) -> Result<()> {
        // SAFETY: the stream is live.
        self.enter(|api| unsafe { call!(api.capture_begin, stream, api::CAPTURE_THREAD_LOCAL) })
    }

    fn capture_last_node(&self, stream: Raw) -> Result<Raw> {
        self.enter(|_| {
            let info = self.vendor.capture_info(stream)?;
            if info.status != api::CAPTURE_ACTIVE || info.count != 1 {
                return Err(Failure {
                    call: "stream capture",
                    status: status::CAPTURE_INVALIDATED,
                });
            }
            // SAFETY: an active capture reports `count` nodes, valid until its next call.
            Ok(unsafe { *info.nodes })
        })
    }

    fn capture_end(&self, stream: Raw) -> Result<Raw> {
        // SAFETY: the stream is live, and the call writes one handle.
        self.fetch(|api, graph| unsafe { call!(api.capture_end, stream, graph) })
    }

    fn graph_read(&self, graph: Raw, markers: &HashSet<Raw>) -> Result<Vec<Node>> {
        self.enter(|api| graph_reader::read(api, &*self.reader, graph, markers))
    }

    fn graph_destroy(&self, graph: Raw) -> Result<()> {
        // SAFETY: the graph is live, and its one owner is giving it up.
        self.enter(|api| unsafe { call!(api.graph_destroy, graph) })
    }

    fn graph_instantiate(&self, graph: Raw, nodes: usize, stream: Raw) -> Result<Raw> {
        let exec = if self.info.backend == Backend::Hip && nodes > SHALLOW_GRAPH_NODES {
            std::thread::scope(|scope| {
                let roomy = std::thread::Builder::new()
                    .stack_size((8 << 20) + nodes * STACK_BYTES_PER_NODE)
                    .spawn_scoped(scope, || self.instantiate_here(graph));
                let joined = roomy.map_err(Error::other)?.join();
                joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        } else {
            self.instantiate_here(graph)
        }?;
        // SAFETY: both handles are live, and an upload runs no node.
        match self.enter(|api| unsafe { call!(api.exec_upload, exec, stream) }) {
            Ok(()) => Ok(exec),
            Err(error) => self.exec_destroy(exec).and(Err(error)),
        }
    }

    fn exec_destroy(&self, exec: Raw) -> Result<()> {
        // SAFETY: the exec is live, and its one owner is giving it up.
        self.enter(|api| unsafe { call!(api.exec_destroy, exec) })
    }

    unsafe fn exec_launch(&self, exec: Raw, stream: Raw) -> Result<()> {
        // SAFETY: both handles are live, and the caller vouches for every node.
        self.enter(|api| unsafe { call!(api.exec_launch, exec, stream) })
    }

    fn exec_patch(&self, exec: Raw, node: Raw, launch: &RawLaunch<'_>) -> Result<()> {
        let (function, mut pointers) = (handle(launch.function), pointers(launch));
        let (vendor, args) = (&self.vendor, pointers.as_mut_ptr());
        // SAFETY: a patch keeps the function and argument sizes of a launch that was captured.
        self.enter(|_| unsafe { vendor.patch(exec, node, function, launch, args) })
    }
}
