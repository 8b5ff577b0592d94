//! cuBLAS under a framework's capture. It packs sizes, addresses and padding into structs of its own.

use std::ffi::c_int;
use std::ptr::null_mut;

use bytemuck::bytes_of;
use cudarc::cublas::sys as blas;

use crate::common::*;

pub const CASES: &[Case] = cases![Nvidia: cublas_products_and_attention_equal_eager_to_the_bit];

const SOURCE: &str = r#"
#define EACH(i, len) for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < len; \
                          i += gridDim.x * (size_t)blockDim.x)

extern "C" __global__ void noise(float* to, size_t len, size_t seed) {
    EACH(i, len) to[i] = (float)((i + seed) * 2654435761u % 2003) / 2003 - 0.5f;
}

extern "C" __global__ void softmax(float* scores, size_t rows, size_t len) {
    EACH(row, rows) {
        float sum = 0, *it = scores + row * len;
        for (size_t i = 0; i < len; i++) sum += it[i] = expf(it[i]);
        for (size_t i = 0; i < len; i++) it[i] /= sum;
    }
}

// Any changed or misplaced bit changes the sum, whatever the order of the threads.
extern "C" __global__ void digest(const unsigned* from, size_t len, unsigned long long* sum) {
    unsigned long long mine = 0;
    EACH(i, len) mine += from[i] * (2 * i + 1);
    atomicAdd(sum, mine);
}"#;

/// The largest input, in floats.
const INPUT: usize = 1 << 22;
const HEADS: usize = 4;
const HEAD: usize = 64;

#[derive(Clone, Copy, Debug)]
enum Shape {
    /// `m` by `k`, times `k` by `n`.
    Product([usize; 3]),
    /// Queries and keys.
    Attention([usize; 2]),
}

/// Their largest temporaries go from 1 KiB to 1 GiB.
fn shapes() -> Vec<Shape> {
    // A small integer is the upper half of some address in each range that an allocator uses.
    let inner_sizes = (1..=128).map(|k| Shape::Product([256, 256, k]));
    let sizes = (8..=28).map(|log| Shape::Product([1 << (log / 2), 1 << (log - log / 2), 16]));
    let decoding = (1..=48).map(|step| Shape::Attention([1, 61 * step]));
    let prompts = (1..=16).map(|step| Shape::Attention([257 * step; 2]));
    Vec::from_iter(inner_sizes.chain(sizes).chain(decoding).chain(prompts))
}

struct Model {
    it: Framework,
    module: Module,
    handle: blas::cublasHandle_t,
    input: Tensor,
    digest: Tensor,
}

impl Model {
    fn new(ops: &Ops, style: Style) -> Outcome<Self> {
        let (it, module) = (Framework::new(ops, style)?, ops.device().compile(SOURCE)?);
        let mut handle = null_mut();
        // SAFETY: the call writes one handle, and the stream outlives it.
        let mut create = || unsafe {
            blas::cublasCreate_v2(&mut handle).result()?;
            blas::cublasSetStream_v2(handle, ops.as_raw().cast()).result()
        };
        // An eager step makes the device current.
        let engine = Engine::<u32>::with_options(ops, &EngineOptions::default())?;
        engine.step(0, || create().map_err(Error::other))?;
        Ok(Self {
            input: it.empty(3 * INPUT)?,
            digest: it.empty(2)?,
            it,
            module,
            handle,
        })
    }

    /// Each kernel takes an address and two more words.
    fn launch(&self, name: &str, words: [usize; 3]) -> Result<()> {
        let (kernel, args) = (self.module.kernel(name)?, words.each_ref().map(bytes_of));
        // SAFETY: the callers pass tensors of the sizes that they give.
        unsafe {
            (self.it.library).launch_blocks(self.it.ops.as_raw(), &kernel, 1024, &args, false)
        }
    }

    /// For each of `batch`: `a`, or its transpose, times `b`, in column-major order.
    fn product(
        &self,
        [a, b]: [usize; 2],
        [m, n, k]: [usize; 3],
        batch: usize,
        turns: bool,
    ) -> Result<Tensor> {
        use blas::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        let to = self.it.empty(batch * m * n)?;
        let (turn, lead) = if turns {
            (CUBLAS_OP_T, k)
        } else {
            (CUBLAS_OP_N, m)
        };
        let [a_stride, b_stride, stride] = [m * k, k * n, m * n].map(|it| it as i64);
        let [m, n, k, lead, batch] = [m, n, k, lead, batch].map(|it| it as c_int);
        // SAFETY: the callers pass matrices of these sizes.
        let status = unsafe {
            blas::cublasSgemmStridedBatched(
                self.handle,
                turn,
                CUBLAS_OP_N,
                m,
                n,
                k,
                &0.5,
                a as _,
                lead,
                a_stride,
                b as _,
                k,
                b_stride,
                &0.0,
                to.address as _,
                m,
                stride,
                batch,
            )
        };
        status.result().map(|()| to).map_err(Error::other)
    }

    fn step(&self, shape: Shape) -> Result<()> {
        let [a, b, c] = [0, 1, 2].map(|part| self.input.address + 4 * INPUT * part);
        let result = match shape {
            Shape::Product([m, n, k]) => {
                let copy = self.it.empty(m * k)?;
                // SAFETY: both have that many floats.
                unsafe {
                    (self.it.library).copy(self.it.ops.as_raw(), copy.address, a, 4 * m * k)
                }?;
                self.product([copy.address, b], [m, n, k], 1, false)?
            }
            Shape::Attention([queries, keys]) => {
                let scores = self.product([a, b], [keys, queries, HEAD], HEADS, true)?;
                self.launch("softmax", [scores.address, HEADS * queries, keys])?;
                self.product([c, scores.address], [HEAD, queries, keys], HEADS, false)?
            }
        };
        self.launch("digest", [result.address, result.len, self.digest.address])
    }

    /// The digest of what `queue` queues, on inputs that follow from `seed`.
    fn digest_of(&self, seed: usize, queue: impl FnOnce() -> Result<()>) -> Result<Vec<u32>> {
        self.launch("noise", [self.input.address, self.input.len, seed])?;
        self.it.ops.fill(&self.digest.buffer()?, 0)?;
        queue().and_then(|()| self.digest.get())
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        unsafe { blas::cublasDestroy_v2(self.handle) };
    }
}

fn cublas_products_and_attention_equal_eager_to_the_bit(device: &Device) -> Outcome {
    let shapes = shapes();
    for style in [Style::PoolAndRawLaunches, Style::Driver] {
        let ops = Ops::new(device)?;
        let model = Model::new(&ops, style)?;
        let mut options = EngineOptions::default();
        options.max_entries = shapes.len();
        let engine = Engine::<u32>::with_options(&ops, &options)?;
        // The rounds warm up, capture, check and replay, each after all the other buckets have run.
        for seed in 0..4 {
            for (bucket, &shape) in (0..).zip(&shapes) {
                let eager = model.digest_of(seed, || model.step(shape))?;
                let wrapped = || engine.step(bucket, || model.step(shape)).map(drop);
                assert_eq!(
                    model.digest_of(seed, wrapped)?,
                    eager,
                    "{style:?}, {shape:?}, {seed}"
                );
            }
        }
        let stats = engine.stats()?;
        println!("{style:?}, {} buckets: {stats:?}", shapes.len());
        let changes = engine.stats_by_bucket()?.into_iter();
        let changes =
            changes.filter_map(|(bucket, it)| Some((shapes[bucket as usize], it.last_change?)));
        assert_eq!(
            stats.counters.replays,
            3 * shapes.len() as u64,
            "{:?}",
            Vec::from_iter(changes)
        );
    }
    Ok(())
}
