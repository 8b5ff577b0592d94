//! A launch as a CPU kernel sees it.

use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Addresses, Globals};
use crate::backend::{self, Dim3, Dims, Function, RawLaunch};

/// The Rust function that stands for a kernel.
pub(crate) type Twin = Arc<dyn Fn(&Call) + Send + Sync>;

/// One launch of a CPU kernel. The kernel is called once and does the work of the whole grid.
///
/// The accessors panic if an argument is missing or has another size. A kernel that panics loses
/// the device, as a fault on a GPU does.
#[derive(Clone, Debug)]
pub struct Call {
    dims: Dims,
    /// Large enough that a parameter write needs no heap.
    bytes: SmallVec<[u8; 288]>,
    ends: SmallVec<[usize; 16]>,
    globals: Option<Addresses>,
}

impl Call {
    /// The number of blocks.
    pub fn grid(&self) -> Dim3 {
        self.dims.grid
    }

    /// The number of threads in a block.
    pub fn block(&self) -> Dim3 {
        self.dims.block
    }

    /// The argument at `index`, passed by value.
    pub fn value<T: Pod>(&self, index: usize) -> T {
        let count = self.ends.len();
        assert!(index < count, "argument {index} of {count} was asked for");
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let bytes = &self.bytes[start..self.ends[index]];
        assert_eq!(bytes.len(), size_of::<T>(), "the size of argument {index}");
        bytemuck::pod_read_unaligned(bytes)
    }

    /// The address of the buffer or device parameter at `index`. It is null for `None`.
    pub fn pointer<T>(&self, index: usize) -> *mut T {
        self.value::<usize>(index) as *mut T
    }

    /// The first `len` elements of the buffer or device parameter at `index`.
    ///
    /// # Safety
    /// It holds that many elements of `T`, and nothing writes them while the slice lives.
    pub unsafe fn slice<T: Pod>(&self, index: usize, len: usize) -> &[T] {
        // SAFETY: the caller vouches for length and aliasing, and the launch pins the memory.
        unsafe { std::slice::from_raw_parts(self.pointer(index), len) }
    }

    /// The first `len` elements of the buffer at `index`, for writing.
    ///
    /// # Safety
    /// It holds that many elements of `T`, and nothing else reaches them while the slice lives.
    #[expect(
        clippy::mut_from_ref,
        reason = "the memory is the buffer's, not this value's"
    )]
    pub unsafe fn slice_mut<T: Pod>(&self, index: usize, len: usize) -> &mut [T] {
        // SAFETY: the caller vouches for length and aliasing, and the launch pins the memory.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(index), len) }
    }

    /// The address of a variable from [`Program::cpu_global`](crate::Program::cpu_global).
    ///
    /// # Panics
    /// If the kernel's program has none of that name.
    pub fn global<T>(&self, name: &str) -> *mut T {
        let found = self.globals.as_ref().and_then(|all| all.get(name));
        let range = found.unwrap_or_else(|| panic!("the program has no `cpu_global` `{name}`"));
        range.start as *mut T
    }
}

impl Globals {
    /// Makes the calls of `twin` see these variables.
    pub fn show_to(&self, twin: Twin) -> Twin {
        if self.addresses.is_empty() {
            return twin;
        }
        let addresses = self.addresses.clone();
        Arc::new(move |call| {
            twin(&Call {
                globals: Some(addresses.clone()),
                ..call.clone()
            });
        })
    }
}

/// A kernel with its own copy of its arguments.
#[derive(Clone)]
pub(super) struct Node {
    twin: Twin,
    call: Call,
}

impl Node {
    pub fn new(launch: &RawLaunch<'_>) -> Self {
        let Function::Cpu(twin) = launch.function else {
            unreachable!("launch checks keep a kernel on its own device")
        };
        let mut node = Self::host(twin.clone());
        node.call.dims = launch.dims;
        for arg in launch.args {
            node.call.bytes.extend_from_slice(arg);
            node.call.ends.push(node.call.bytes.len());
        }
        node
    }

    /// A node with no arguments.
    pub fn host(twin: Twin) -> Self {
        let dims = Dims {
            grid: 1.into(),
            block: 1.into(),
            shared_bytes: 0,
        };
        let (bytes, ends, globals) = Default::default();
        let call = Call {
            dims,
            bytes,
            ends,
            globals,
        };
        Self { twin, call }
    }

    /// A node that [`enqueue`](super::enqueue) made, as the engine reads it.
    pub fn read(&self) -> backend::Node {
        backend::Node::Launch {
            name: "cpu::enqueue".into(),
            function: Function::Cpu(self.twin.clone()),
            dims: self.call.dims,
            args: Vec::new(),
        }
    }

    pub fn run(&self) {
        (self.twin)(&self.call);
    }
}
