//! A one-layer attention model with made-up weights, and its decode step.

use hipgraph::{Bucket, Buffer, Engine, Kernel, Launch, ParamArray, Result, Stream, Ticket};

use crate::blas::{Blas, Shape};
use crate::kernels;

pub const WIDTH: u32 = 64;
pub const VOCABULARY: u32 = 256;
pub const MAX_BATCH: u32 = 8;
pub const MAX_CONTEXT: u32 = 64;
pub const PAGE_TOKENS: u32 = 8;
pub const PAGES: u32 = 112;
/// The entries in one sequence's block table.
pub const TABLE_LEN: u32 = MAX_CONTEXT / PAGE_TOKENS;
/// A query, a key and a value for each token of the vocabulary.
pub const EMBEDDINGS_LEN: usize = (VOCABULARY * 3 * WIDTH) as usize;
/// A key and a value for each token of each page.
pub const CACHE_LEN: usize = (PAGES * PAGE_TOKENS * 2 * WIDTH) as usize;

/// What changes from step to step: a token, a position and a block table for each live row.
#[derive(Default)]
pub struct Inputs {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    pub tables: Vec<u32>,
}

pub struct Model {
    stream: Stream,
    append: Kernel,
    attend: Kernel,
    blas: Blas,
    embeddings: Buffer<f32>,
    head: Buffer<f32>,
    cache: Buffer<f32>,
    logits: Buffer<f32>,
    tokens: ParamArray<u32>,
    positions: ParamArray<u32>,
    tables: ParamArray<u32>,
}

impl Model {
    pub fn new(engine: &Engine) -> Result<Self> {
        let stream = engine.stream();
        let module = stream.device().compile(kernels::program())?;
        // A declared range is checked at every `set`, so a replay never indexes out of bounds.
        let indices = |len: u32, end: u32| engine.param_array(len as usize, 0)?.within(0..end);
        Ok(Self {
            stream: stream.clone(),
            append: module.kernel("append")?,
            attend: module.kernel("attend")?,
            blas: Blas::new(stream)?,
            embeddings: stream.buffer_from(&noise(1, EMBEDDINGS_LEN))?,
            head: stream.buffer_from(&noise(2, (VOCABULARY * WIDTH) as usize))?,
            cache: stream.zeros(CACHE_LEN)?.labelled("KV cache"),
            logits: stream.zeros((MAX_BATCH * VOCABULARY) as usize)?,
            tokens: indices(MAX_BATCH, VOCABULARY)?,
            positions: indices(MAX_BATCH, MAX_CONTEXT)?,
            tables: indices(MAX_BATCH * TABLE_LEN, PAGES)?,
        })
    }

    pub fn set_inputs(&self, inputs: &Inputs) -> Result<()> {
        self.tokens.set(&inputs.tokens)?;
        self.positions.set(&inputs.positions)?;
        self.tables.set(&inputs.tables)
    }

    /// Queues one token for each live row. The same code runs eagerly and is captured.
    pub fn step(&self, bucket: Bucket) -> Result<()> {
        assert!(bucket.batch <= MAX_BATCH && bucket.context <= MAX_CONTEXT);
        let (stream, live) = (&self.stream, self.tokens.live_count());
        let (tokens, positions, tables) = (&self.tokens, &self.positions, &self.tables);
        let (embeddings, cache) = (&self.embeddings, &self.cache);

        let rows = Launch::new(bucket.batch, WIDTH);
        // SAFETY: the types are the kernel's. The parameters have an entry for each row, and their
        // ranges keep every access inside `embeddings` and `cache`.
        unsafe {
            stream.launch(
                &self.append,
                rows.clone(),
                &[live, tokens, positions, tables, embeddings, cache],
            )
        }?;

        // It is dropped before the step ends, so in a graph it lives in the shared scratch arena.
        let hidden = stream.zeros::<f32>((bucket.batch * WIDTH) as usize)?;
        let context = bucket.context;
        // SAFETY: as above. Also, `hidden` has a row for each block, and the kernel keeps to the
        // `context` scores that its shared memory holds.
        unsafe {
            stream.launch(
                &self.attend,
                rows.shared_bytes(context * size_of::<f32>() as u32),
                &[
                    live, tokens, positions, tables, embeddings, cache, &hidden, &context,
                ],
            )
        }?;

        let shape = Shape {
            rows: bucket.batch as usize,
            inputs: WIDTH as usize,
            outputs: VOCABULARY as usize,
        };
        (self.blas).linear(stream, shape, [&self.head, &hidden, &self.logits])
    }

    pub fn read_logits(&self, rows: u32) -> Result<Ticket<f32>> {
        let live = self.logits.view(..(rows * VOCABULARY) as usize)?;
        self.stream.read(&live)
    }
}

/// Numbers between -1 and 1, the same on every run.
fn noise(mut state: u32, len: usize) -> Vec<f32> {
    let next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 23) as f32 - 1.0
    };
    std::iter::repeat_with(next).take(len).collect()
}
