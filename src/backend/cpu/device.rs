//! The [`Driver`] of a CPU device. It keeps HIP's rules, leaks included.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::call::Node;
use super::heap::{self, Heap};
use super::worker::{self, Job, Worker};
use super::{Faults, refuse};
use crate::Result;
use crate::backend::{
    self, Backend, DeviceInfo, Driver, EventUse, Function, Limits, Raw, RawLaunch, Rules, Space,
    status,
};

/// What a patch takes on HIP beyond its arguments.
const PATCH_OVERHEAD_BYTES: usize = 256;
const SHARED_BYTES: u32 = 64 << 10;

#[derive(Clone)]
struct Event {
    timed: bool,
    position: Option<(Arc<Worker>, u64)>,
    time: Option<Arc<OnceLock<Instant>>>,
}

struct Exec {
    source: Raw,
    nodes: Arc<Vec<Node>>,
    in_flight: Arc<()>,
    patch_bytes: usize,
}

pub(crate) struct Cpu {
    info: DeviceInfo,
    pub(super) faults: Arc<Faults>,
    gate: RwLock<()>,
    pub(super) heap: Mutex<Heap>,
    events: Table<Event>,
    graphs: Table<Arc<Vec<Node>>>,
    execs: Table<Exec>,
}

type Table<T> = Mutex<HashMap<Raw, T>>;

impl Cpu {
    pub fn new() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            info: DeviceInfo {
                backend: Backend::Cpu,
                ordinal: 0,
                name: format!("CPU ({threads} threads)"),
                arch: "cpu".into(),
                wave_size: 1,
                multiprocessors: threads as u32,
                max_shared_bytes: SHARED_BYTES,
                overlaps_launches: false,
            },
            faults: Arc::new(Faults::new(heap::installed_bytes())),
            gate: RwLock::default(),
            heap: Mutex::default(),
            events: Table::default(),
            graphs: Table::default(),
            execs: Table::default(),
        }
    }

    fn new_handle() -> Raw {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Raw(NEXT.fetch_add(1, SeqCst))
    }

    fn insert<T>(&self, table: &Table<T>, object: T) -> Raw {
        let handle = Self::new_handle();
        table.lock().insert(handle, object);
        self.faults.live.fetch_add(1, SeqCst);
        handle
    }

    fn remove<T>(&self, call: &'static str, table: &Table<T>, handle: Raw) -> Result<T> {
        let object = table.lock().remove(&handle);
        let object = object.ok_or_else(|| refuse(call, status::INVALID_HANDLE))?;
        self.faults.live.fetch_sub(1, SeqCst);
        Ok(object)
    }

    fn with<T, R>(
        call: &'static str,
        table: &Table<T>,
        handle: Raw,
        body: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let mut table = table.lock();
        let object = table.get_mut(&handle);
        body(object.ok_or_else(|| refuse(call, status::INVALID_HANDLE))?)
    }

    fn stream(&self, call: &'static str, stream: Raw) -> Result<Arc<Worker>> {
        self.faults.admit(call)?;
        worker::find(call, stream)
    }

    fn event(&self, call: &'static str, event: Raw) -> Result<Event> {
        Self::with(call, &self.events, event, |event| Ok(event.clone()))
    }

    /// HIP refuses to allocate, free or wait on a thread that is capturing, and spoils the capture.
    fn outside_capture(&self, call: &'static str) -> Result<()> {
        if worker::invalidate_captures(&self.faults, Some(std::thread::current().id())) {
            return Err(refuse(call, status::CAPTURE_UNSUPPORTED));
        }
        Ok(())
    }

    pub(super) fn poisoned(&self) -> bool {
        self.faults.poison.load(SeqCst)
    }

    pub(super) fn free_bytes(&self, heap: &Heap) -> usize {
        let limit = self.faults.memory_limit.load(SeqCst);
        limit.saturating_sub(heap.used_bytes)
    }
}

impl Driver for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn rules(&self) -> Rules {
        Rules {
            patches_leak: true,
            failed_capture_sticks: true,
            ..Rules::default()
        }
    }

    fn capture_gate(&self) -> Option<&RwLock<()>> {
        Some(&self.gate)
    }

    fn faults(&self) -> Option<&Faults> {
        Some(&self.faults)
    }

    fn check_alive(&self) -> Result<()> {
        self.faults.alive()
    }

    fn with_current(&self, body: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.faults.alive()?;
        body()
    }

    fn memory(&self) -> Result<(usize, usize)> {
        self.faults.admit("memory")?;
        let total = self.faults.memory_limit.load(SeqCst);
        Ok((self.free_bytes(&self.heap.lock()), total))
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<usize> {
        self.outside_capture("allocate")?;
        self.allocate_beside_capture(space, bytes)
    }

    fn allocate_beside_capture(&self, space: Space, bytes: usize) -> Result<usize> {
        self.faults.admit("allocate")?;
        let mut heap = self.heap.lock();
        let fits = space == Space::Pinned || bytes <= self.free_bytes(&heap);
        let address = fits.then(|| heap.allocate(space, bytes, self.poisoned()));
        let address = address.flatten();
        let address = address.ok_or_else(|| refuse("allocate", status::OUT_OF_MEMORY))?;
        self.faults.live.fetch_add(1, SeqCst);
        Ok(address)
    }

    fn came_zeroed(&self, address: usize) -> bool {
        self.heap.lock().came_zeroed(address)
    }

    /// The only memory that a framework can get from this back end is the pool's.
    fn identify(&self, _address: usize) -> Result<Option<u64>> {
        Ok(None)
    }

    fn device_address(&self, address: usize) -> Result<Option<usize>> {
        Ok(Some(address))
    }

    fn host_address(&self, _address: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    unsafe fn free(&self, space: Space, address: usize) -> Result<()> {
        self.outside_capture("free")?;
        // SAFETY: the caller vouches that the allocation is unused.
        let freed = unsafe { self.heap.lock().free(space, address, self.poisoned()) };
        freed.ok_or_else(|| refuse("free", status::INVALID_VALUE))?;
        self.faults.live.fetch_sub(1, SeqCst);
        self.faults.admit("free")
    }

    unsafe fn went_idle(&self, address: usize, bytes: usize) {
        if self.poisoned() {
            // SAFETY: the caller vouches that the allocation is unused.
            unsafe { heap::poison(address, bytes) };
        }
    }

    fn stream_create(&self) -> Result<Raw> {
        self.faults.admit("stream_create")?;
        let handle = Self::new_handle();
        worker::create(handle, self.faults.clone())?;
        self.faults.live.fetch_add(1, SeqCst);
        Ok(handle)
    }

    fn stream_destroy(&self, stream: Raw) -> Result<()> {
        worker::destroy(stream);
        self.faults.live.fetch_sub(1, SeqCst);
        self.faults.admit("stream_destroy")
    }

    fn stream_synchronize(&self, stream: Raw) -> Result<()> {
        let call = "stream_synchronize";
        let worker = self.stream(call, stream)?;
        self.outside_capture(call)?;
        worker.wait_for(worker.submit(call, None)?);
        self.faults.alive()
    }

    fn stream_wait_event(&self, stream: Raw, event: Raw) -> Result<()> {
        let call = "stream_wait_event";
        let worker = self.stream(call, stream)?;
        let position = self.event(call, event)?.position;
        let job = position.map(|(other, count)| Job::Wait(other, count));
        worker.submit(call, job).map(drop)
    }

    fn event_create(&self, purpose: EventUse) -> Result<Raw> {
        self.faults.admit("event_create")?;
        let event = Event {
            timed: purpose == EventUse::Time,
            position: None,
            time: None,
        };
        Ok(self.insert(&self.events, event))
    }

    fn event_destroy(&self, event: Raw) -> Result<()> {
        self.remove("event_destroy", &self.events, event)?;
        self.faults.admit("event_destroy")
    }

    fn event_record(&self, event: Raw, stream: Raw) -> Result<()> {
        let call = "event_record";
        let worker = self.stream(call, stream)?;
        Self::with(call, &self.events, event, |event| {
            event.time = event.timed.then(Arc::default);
            let count = worker.submit(call, event.time.clone().map(Job::Stamp))?;
            event.position = Some((worker, count));
            Ok(())
        })
    }

    fn event_query(&self, event: Raw) -> Result<bool> {
        let call = "event_query";
        self.faults.admit(call)?;
        let done = match self.event(call, event)?.position {
            Some((worker, count)) => worker.has_completed(call, count)?,
            None => true,
        };
        self.faults.alive().map(|()| done)
    }

    fn event_synchronize(&self, event: Raw) -> Result<()> {
        let call = "event_synchronize";
        self.faults.admit(call)?;
        self.outside_capture(call)?;
        if let Some((worker, count)) = self.event(call, event)?.position {
            worker.has_completed(call, count)?;
            worker.wait_for(count);
        }
        self.faults.alive()
    }

    fn event_elapsed(&self, start: Raw, end: Raw) -> Result<Duration> {
        let call = "event_elapsed";
        self.faults.admit(call)?;
        let time = |event| {
            let time = self.event(call, event)?.time;
            let time = time.and_then(|time| time.get().copied());
            time.ok_or_else(|| refuse(call, status::NOT_READY))
        };
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }

    unsafe fn module_load(&self, _code: &[u8]) -> Result<Raw> {
        Err(refuse("module_load", status::INVALID_VALUE))
    }

    fn module_unload(&self, _module: Raw) -> Result<()> {
        Err(refuse("module_unload", status::INVALID_HANDLE))
    }

    fn module_function(&self, _module: Raw, _name: &CStr) -> Result<Raw> {
        Err(refuse("module_function", status::INVALID_HANDLE))
    }

    fn module_global(&self, _module: Raw, _name: &CStr) -> Result<(usize, usize)> {
        Err(refuse("module_global", status::INVALID_HANDLE))
    }

    fn function_limits(&self, _function: &Function) -> Result<Limits> {
        Ok(Limits {
            max_threads: 1024,
            max_dynamic_shared_bytes: SHARED_BYTES,
            argument_bytes: None,
        })
    }

    unsafe fn launch(&self, stream: Raw, launch: &RawLaunch<'_>) -> Result<()> {
        self.stream("launch", stream)?.launch(Node::new(launch))
    }

    unsafe fn copy(&self, stream: Raw, to: usize, from: usize, bytes: usize) -> Result<()> {
        let job = Job::Copy { to, from, bytes };
        self.stream("copy", stream)?.submit("copy", Some(job))?;
        Ok(())
    }

    fn capture_begin(&self, stream: Raw) -> Result<()> {
        self.stream("capture_begin", stream)?.begin_capture()
    }

    fn capture_last_node(&self, stream: Raw) -> Result<Raw> {
        let call = "capture_last_node";
        let count = self.stream(call, stream)?.captured_nodes();
        let last = count.and_then(|count| count.checked_sub(1)).map(Raw);
        last.ok_or_else(|| refuse(call, status::CAPTURE_INVALIDATED))
    }

    fn capture_end(&self, stream: Raw) -> Result<Raw> {
        let nodes = worker::find("capture_end", stream)?.end_capture()?;
        self.faults.admit("capture_end")?;
        Ok(self.insert(&self.graphs, Arc::new(nodes)))
    }

    fn graph_read(&self, graph: Raw, markers: &HashSet<Raw>) -> Result<Vec<backend::Node>> {
        self.faults.admit("graph_read")?;
        let read = |(index, node): (usize, &Node)| match markers.contains(&Raw(index)) {
            true => backend::Node::Marker,
            false => node.read(),
        };
        Self::with("graph_read", &self.graphs, graph, |nodes| {
            Ok(nodes.iter().enumerate().map(read).collect())
        })
    }

    fn graph_destroy(&self, graph: Raw) -> Result<()> {
        self.remove("graph_destroy", &self.graphs, graph)?;
        self.faults.admit("graph_destroy")
    }

    fn graph_instantiate(&self, graph: Raw, _nodes: usize, _stream: Raw) -> Result<Raw> {
        let call = "graph_instantiate";
        self.faults.admit(call)?;
        let exec = Exec {
            source: graph,
            nodes: Self::with(call, &self.graphs, graph, |nodes| Ok(nodes.clone()))?,
            in_flight: Arc::default(),
            patch_bytes: 0,
        };
        Ok(self.insert(&self.execs, exec))
    }

    fn exec_destroy(&self, exec: Raw) -> Result<()> {
        let exec = self.remove("exec_destroy", &self.execs, exec)?;
        self.heap.lock().used_bytes -= exec.patch_bytes;
        if Arc::strong_count(&exec.in_flight) > 1 {
            let cause = || "an exec was destroyed while it ran".to_owned();
            self.faults.lost.get_or_init(cause);
        }
        self.faults.admit("exec_destroy")
    }

    unsafe fn exec_launch(&self, exec: Raw, stream: Raw) -> Result<()> {
        let call = "exec_launch";
        let worker = self.stream(call, stream)?;
        let job = Self::with(call, &self.execs, exec, |exec| {
            Ok(Job::Graph(exec.nodes.clone(), exec.in_flight.clone()))
        })?;
        worker.submit(call, Some(job)).map(drop)
    }

    fn exec_patch(&self, exec: Raw, node: Raw, launch: &RawLaunch<'_>) -> Result<()> {
        let call = "exec_patch";
        self.faults.admit(call)?;
        Self::with(call, &self.execs, exec, |exec| {
            Self::with(call, &self.graphs, exec.source, |_| Ok(()))?;
            let arguments = launch.args.iter().map(|arg| arg.len());
            let bytes = PATCH_OVERHEAD_BYTES + arguments.sum::<usize>();
            let mut heap = self.heap.lock();
            // At full memory HIP can report success and keep the old arguments.
            if bytes <= self.free_bytes(&heap) {
                heap.used_bytes += bytes;
                exec.patch_bytes += bytes;
                Arc::make_mut(&mut exec.nodes)[node.0] = Node::new(launch);
            }
            Ok(())
        })
    }
}
