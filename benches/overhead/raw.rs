//! The baseline: the same step on the same stream, with nothing between it and the driver.

use std::ptr::null_mut;

use hipgraph::{Buffer, Kernel, Result, Stream};

use crate::driver::{CAPTURE_THREAD_LOCAL, Driver, Handle};
use crate::library::check;
use crate::work::{THREADS, Work};

/// The most copied values that may be in flight.
pub const PINNED_SLOTS: u32 = 1024;

/// How the parameter gets to the device.
#[derive(Clone, Copy)]
pub enum Write {
    Kernel,
    Copy,
}

pub struct Raw {
    driver: Driver,
    stream: Handle,
    add: Handle,
    store: Handle,
    sums: *mut u32,
    value: *mut u32,
    pinned: *mut u32,
    /// What keeps the handles and addresses above valid.
    _owners: (Stream, [Kernel; 2], [Buffer<u32>; 2]),
}

pub struct Graph<'a> {
    raw: &'a Raw,
    graph: Handle,
    exec: Handle,
}

impl Raw {
    pub fn new(work: &Work) -> Result<Self> {
        let stream = &work.stream;
        let driver = Driver::load(stream.device().info())?;
        let (store, value) = (work.module.kernel("store")?, stream.zeros(1)?);
        let (mut pinned, bytes) = (null_mut(), PINNED_SLOTS as usize * size_of::<u32>());
        // SAFETY: the call writes one address.
        let status = unsafe { (driver.allocate_pinned)(&mut pinned, bytes, 0) };
        check("a pinned allocation", status)?;
        Ok(Self {
            driver,
            stream: stream.as_raw(),
            add: work.add.as_raw(),
            store: store.as_raw(),
            sums: stream.address(&work.sums)?,
            value: stream.address(&value)?,
            pinned,
            _owners: (
                stream.clone(),
                [work.add.clone(), store],
                [work.sums.clone(), value],
            ),
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check("a wait", unsafe { (self.driver.synchronize)(self.stream) })
    }

    /// Captures, instantiates and uploads a step.
    pub fn capture(&self, launches: u32) -> Result<Graph<'_>> {
        let (driver, stream) = (&self.driver, self.stream);
        // SAFETY: the stream is live, and only this thread uses it.
        let status = unsafe { (driver.begin_capture)(stream, CAPTURE_THREAD_LOCAL) };
        check("the start of a capture", status)?;
        let launched = (0..launches).try_for_each(|launch| {
            let args = [
                arg(&self.sums),
                arg(&self.value),
                arg(&launch),
                arg(&THREADS),
            ];
            // SAFETY: the types are the kernel's, and `sums` has `THREADS` elements.
            unsafe { self.launch(self.add, THREADS, args) }
        });
        let (mut graph, mut exec) = (null_mut(), null_mut());
        // SAFETY: the stream is capturing, and the call writes one handle.
        let status = unsafe { (driver.end_capture)(stream, &mut graph) };
        launched.and(check("the end of a capture", status))?;
        // SAFETY: the graph is live, and the call writes one handle.
        let status = unsafe { (driver.instantiate)(&mut exec, graph, 0) };
        check("instantiation", status)?;
        // SAFETY: both handles are live.
        check("an upload", unsafe { (driver.upload)(exec, stream) })?;
        let raw = self;
        Ok(Graph { raw, graph, exec })
    }

    /// # Safety
    /// `args` point to values that the kernel may be run with.
    unsafe fn launch<const N: usize>(
        &self,
        kernel: Handle,
        threads: u32,
        mut args: [Handle; N],
    ) -> Result<()> {
        let (launch, stream, args) = (self.driver.launch, self.stream, args.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments, which the driver only reads.
        let status = unsafe { launch(kernel, 1, 1, 1, threads, 1, 1, 0, stream, args, null_mut()) };
        check("a launch", status)
    }

    /// # Safety
    /// No copy of a value that shares this one's slot is in flight.
    unsafe fn copy(&self, value: u32) -> Result<()> {
        let slot = self.pinned.wrapping_add((value % PINNED_SLOTS) as usize);
        // SAFETY: the slot is inside the allocation, and the caller vouches that it is idle.
        unsafe { slot.write(value) };
        let bytes = size_of::<u32>();
        // SAFETY: both sides hold one value, and outlive the stream's work.
        let status = unsafe { (self.driver.copy_to_device)(self.value, slot, bytes, self.stream) };
        check("a copy", status)
    }
}

impl Graph<'_> {
    /// Writes the parameter and launches the graph.
    ///
    /// # Safety
    /// The values in flight span less than [`PINNED_SLOTS`].
    pub unsafe fn replay(&self, write: Write, value: u32) -> Result<()> {
        let raw = self.raw;
        match write {
            // SAFETY: the types are the kernel's, and it writes one element.
            Write::Kernel => unsafe { raw.launch(raw.store, 1, [arg(&raw.value), arg(&value)]) },
            // SAFETY: the caller vouches that no value in flight has this slot.
            Write::Copy => unsafe { raw.copy(value) },
        }?;
        // SAFETY: the exec is live, and `raw` keeps all that it uses.
        let status = unsafe { (raw.driver.launch_graph)(self.exec, raw.stream) };
        check("a graph launch", status)
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        let _ = self.raw.synchronize();
        // SAFETY: this is the exec's one owner, and its launches have ended.
        unsafe { (self.raw.driver.destroy_exec)(self.exec) };
        // SAFETY: this is the graph's one owner.
        unsafe { (self.raw.driver.destroy_graph)(self.graph) };
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: only graphs copy from it, and each waited for the stream when it was dropped.
        unsafe { (self.driver.free_pinned)(self.pinned) };
    }
}

fn arg<T>(value: &T) -> Handle {
    std::ptr::from_ref(value).cast_mut().cast()
}
