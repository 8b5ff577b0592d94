//! A matrix product as a foreign call: hipBLAS on AMD, cuBLAS on NVIDIA, and a loop on the CPU.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::slice;
use std::sync::{Arc, Mutex, mpsc};

use hipgraph::{Backend, Buffer, Error, Foreign, ForeignCall, Result, Stream, cpu};

use crate::library::{Library, check};

/// What cuBLAS asks for on its largest cards, and rocBLAS's default.
const WORKSPACE_BYTES: usize = 32 << 20;
const ATOMICS_NOT_ALLOWED: c_int = 0;

type Raw = *mut c_void;
/// Handle; two transpositions; m, n and k; alpha; A and B with their strides; beta; C with its own.
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    Raw, c_int, c_int, c_int, c_int, c_int, *const f32, Raw, c_int, Raw, c_int, *const f32, Raw, c_int,
) -> c_int;

pub fn name(backend: Backend) -> &'static str {
    match backend {
        Backend::Hip => "hipBLAS",
        Backend::Cuda => "cuBLAS",
        _ => "a loop in place of BLAS",
    }
}

/// `y[rows][outputs]` is `x[rows][inputs]` times the transpose of `weights[outputs][inputs]`.
#[derive(Clone, Copy, Hash)]
pub struct Shape {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
}

pub struct Blas {
    /// `None` on the CPU.
    handle: Option<Arc<Mutex<Handle>>>,
    /// Left to itself, the library would allocate a workspace that no graph pins.
    workspace: Buffer<u8>,
}

impl Blas {
    pub fn new(stream: &Stream) -> Result<Self> {
        let backend = stream.device().info().backend;
        if backend == Backend::Cpu {
            return Ok(Self {
                handle: None,
                workspace: stream.zeros(1)?,
            });
        }
        // A handle belongs to the current device, and in a foreign call that is the stream's.
        let (sender, receiver) = mpsc::channel();
        let create = Foreign::new("create a BLAS handle", move |_| {
            let handle = Arc::new(Mutex::new(Handle::new(backend)?));
            sender.send(handle).map_err(Error::other)
        });
        // SAFETY: it queues nothing, and outside a step it runs once.
        unsafe { stream.foreign(create, &[]) }?;
        Ok(Self {
            handle: Some(receiver.try_recv().map_err(Error::other)?),
            workspace: stream.zeros(WORKSPACE_BYTES)?.labelled("BLAS workspace"),
        })
    }

    /// Queues the product that [`Shape`] describes. The three buffers must lie apart.
    pub fn linear(
        &self,
        stream: &Stream,
        shape: Shape,
        [weights, x, y]: [&Buffer<f32>; 3],
    ) -> Result<()> {
        let weights = weights.view(..shape.outputs * shape.inputs)?;
        let x = x.view(..shape.rows * shape.inputs)?;
        let y = y.view(..shape.rows * shape.outputs)?;
        // The closure shares the handle, so that outlives every graph which holds its kernels.
        let handle = self.handle.clone();
        let queue = move |call: &ForeignCall| match &handle {
            Some(handle) => handle.lock().expect("no call panics").queue(call, shape),
            None => queue_on_cpu(call, shape),
        };
        // The library loads kernels at its first product of each shape, which a capture forbids.
        // The product itself can be the warm-up, since it overwrites only its own output.
        let call = Foreign::new("sgemm", queue.clone());
        let call = call.warm_up(queue).key(shape);
        // SAFETY: the product goes on the stream that it is handed. It stays inside these views and
        // the workspace, and depends on nothing else.
        unsafe { stream.foreign(call, &[&weights, &x, &y, &self.workspace]) }
    }
}

struct Handle {
    raw: Raw,
    /// The library's numbers for "as it is" and "transposed".
    operations: [c_int; 2],
    set_stream: unsafe extern "C" fn(Raw, Raw) -> c_int,
    set_workspace: unsafe extern "C" fn(Raw, Raw, usize) -> c_int,
    sgemm: Sgemm,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
}

// SAFETY: both libraries let any thread use a handle, one thread at a time.
unsafe impl Send for Handle {}

impl Handle {
    fn new(backend: Backend) -> Result<Self> {
        let on_amd = backend == Backend::Hip;
        let pick = |amd, nvidia| if on_amd { amd } else { nvidia };
        let library = Library::open(&[
            pick("libhipblas.so.3", "libcublas.so.13"),
            pick("libhipblas.so.2", "libcublas.so.12"),
        ])?;
        type Create = unsafe extern "C" fn(*mut Raw) -> c_int;
        type SetMode = unsafe extern "C" fn(Raw, c_int) -> c_int;
        // SAFETY: each type is the one in both vendors' headers. On AMD a hipBLAS handle is a
        // rocBLAS handle, and before ROCm 7 only rocBLAS has a call to set the workspace.
        let (create, set_atomics, set_stream, set_workspace, sgemm, destroy) = unsafe {
            (
                library.function::<Create>(pick("hipblasCreate", "cublasCreate_v2"))?,
                library
                    .function::<SetMode>(pick("hipblasSetAtomicsMode", "cublasSetAtomicsMode"))?,
                library.function(pick("hipblasSetStream", "cublasSetStream_v2"))?,
                library.function(pick("rocblas_set_workspace", "cublasSetWorkspace_v2"))?,
                library.function(pick("hipblasSgemm", "cublasSgemm_v2"))?,
                library.function(pick("hipblasDestroy", "cublasDestroy_v2"))?,
            )
        };
        let mut raw = null_mut();
        // SAFETY: the call writes one handle.
        check("creating a BLAS handle", unsafe { create(&mut raw) })?;
        let handle = Self {
            raw,
            operations: if on_amd { [111, 112] } else { [0, 1] },
            set_stream,
            set_workspace,
            sgemm,
            destroy,
        };
        // SAFETY: the handle is live. Atomic sums would change bits from one run to the next.
        let status = unsafe { set_atomics(raw, ATOMICS_NOT_ALLOWED) };
        check("turning atomics off", status).map(|()| handle)
    }

    fn queue(&mut self, call: &ForeignCall, shape: Shape) -> Result<()> {
        let &[weights, x, y, workspace] = call.addresses() else {
            unreachable!("`linear` declares four buffers")
        };
        // SAFETY: the handle and the stream are live.
        let status = unsafe { (self.set_stream)(self.raw, call.stream()) };
        check("setting the BLAS stream", status)?;
        // SAFETY: the workspace is this long. It is set second, as a new stream resets it in cuBLAS.
        let status = unsafe { (self.set_workspace)(self.raw, workspace, WORKSPACE_BYTES) };
        check("setting the BLAS workspace", status)?;

        // BLAS reads by columns, so it sees each of these matrices transposed.
        let [m, n, k] = [shape.outputs, shape.rows, shape.inputs].map(|size| size as c_int);
        let ([plain, flip], sgemm) = (self.operations, self.sgemm);
        // SAFETY: `linear` took views of m by k, n by k and n by m elements.
        let status = unsafe {
            sgemm(
                self.raw, flip, plain, m, n, k, &1.0, weights, k, x, k, &0.0, y, m,
            )
        };
        check("sgemm", status)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the engine drops a foreign call only once its graphs and its work have ended.
        unsafe { (self.destroy)(self.raw) };
    }
}

fn queue_on_cpu(call: &ForeignCall, shape: Shape) -> Result<()> {
    let [weights, x, y] = [0, 1, 2].map(|index| call.addresses()[index] as usize);
    cpu::enqueue(call.stream(), move || {
        // SAFETY: `linear` declared views of these lengths, which lie apart. They stay pinned, and
        // the stream runs one thing at a time.
        let (weights, x, y) = unsafe {
            (
                slice::from_raw_parts(weights as *const f32, shape.outputs * shape.inputs),
                slice::from_raw_parts(x as *const f32, shape.rows * shape.inputs),
                slice::from_raw_parts_mut(y as *mut f32, shape.rows * shape.outputs),
            )
        };
        for (x, y) in x.chunks(shape.inputs).zip(y.chunks_mut(shape.outputs)) {
            for (weights, y) in weights.chunks(shape.inputs).zip(y) {
                *y = weights.iter().zip(x).map(|(weight, x)| weight * x).sum();
            }
        }
    })
}
