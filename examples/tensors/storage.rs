//! The library's allocator, which is the engine's pool. This is all that a framework has to change.

use std::ffi::c_void;

use hipgraph::{Buffer, Result, Stream};

/// Floats on the device, held by their raw address.
pub struct Storage {
    stream: Stream,
    address: usize,
    len: usize,
}

impl Storage {
    /// Its contents are undefined until something writes them.
    pub fn new(stream: &Stream, len: usize) -> Result<Self> {
        Ok(Self {
            stream: stream.clone(),
            address: stream.allocate(len * size_of::<f32>())? as usize,
            len,
        })
    }

    pub fn pointer(&self) -> *mut f32 {
        self.address as *mut f32
    }

    pub fn clear(&self) -> Result<()> {
        self.stream.fill(&self.buffer()?, 0.0)
    }

    pub fn write(&self, values: &[f32]) -> Result<()> {
        self.stream.write(&self.buffer()?, values)
    }

    pub fn read(&self) -> Result<Vec<f32>> {
        self.stream.read(&self.buffer()?)?.wait()
    }

    fn buffer(&self) -> Result<Buffer<f32>> {
        // SAFETY: the buffer serves one transfer, on the stream that later frees the memory.
        unsafe { (self.stream.device()).borrow_buffer(self.pointer(), self.len, ()) }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // A `Drop` cannot report an error. Inside a step, the engine does.
        // SAFETY: this stream allocated the address and has all the work on it. This is its owner.
        let _ = unsafe { self.stream.free(self.address as *mut c_void) };
    }
}
