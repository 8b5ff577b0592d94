//! A model on a device: its weights, its KV cache, and the graphs of its steps.
//!
//! A [`Scheduler`] asks the `batcher` what each step reads, which takes KV cache from `pages`.
//! Neither of those knows a device. The `runner` picks a `plan` for the batch, and replays the graph
//! that `forward` recorded for it. In a model that is split over GPUs, each of the `ranks` has a
//! runner for its `share`, and only the first has a scheduler.

mod batcher;
mod blas;
mod forward;
mod generation;
mod load;
mod matrices;
mod options;
mod pages;
mod plan;
mod ranks;
mod request;
mod runner;
mod scheduler;
mod share;
mod source;
mod state;
mod weights;
mod workspace;

use std::borrow::Cow;
use std::fmt;

use self::batcher::Batch;
pub use self::batcher::Usage;
pub use self::generation::Generation;
use self::load::Loader;
use self::matrices::Matrices;
pub use self::options::DecoderOptions;
use self::options::Limits;
use self::plan::{DECODE_LADDER, Planner};
use self::ranks::{Leader, Order};
pub use self::request::{Finish, Request, Token};
use self::runner::{Reads, Runner};
pub use self::scheduler::{Scheduler, Update};
pub use self::source::{Quantization, Source};
#[cfg(doc)]
use super::Error;
use super::kernels::{Catalog, PAGE_TOKENS, Sizes, Spec, Target};
use super::{Config, Progress, Result};
use crate::{Compiler, Device, Program, Stats};

/// How a [`Decoder`] launches its steps. Both ways give the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Captures each bucket once, and replays it.
    #[default]
    Graph,
    /// Launches every kernel by itself.
    Eager,
}

/// Generates tokens from a Llama-family model.
///
/// ```
/// use hipgraph::Device;
/// use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Request};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/llama")?;
/// let tokenizer = checkpoint.tokenizer()?;
/// let options = DecoderOptions::default();
/// let mut decoder = Decoder::new(&Device::best()?, &checkpoint, &options, |_| ())?;
///
/// let request = Request::new(tokenizer.encode("Once upon")?, 8);
/// let mut text = tokenizer.stream();
/// for token in decoder.generate([request])? {
///     print!("{}", text.push(token?.id)?);
/// }
/// println!("{}", text.finish()?);
/// # Ok::<(), hipgraph::model::Error>(())
/// ```
pub struct Decoder {
    config: Config,
    sizes: Sizes,
    /// Of the matrices that a step reads in full.
    weight_bytes: usize,
    options: DecoderOptions,
    limits: Limits,
    /// Only on rank 0 of a split model. It goes first, while the runner can still end its steps.
    leader: Option<Leader>,
    runner: Runner,
    blas_fault: Option<String>,
}

impl Decoder {
    /// The most sequences that decode together.
    pub const MAX_BATCH: usize = DECODE_LADDER[DECODE_LADDER.len() - 1];

    /// Puts a model on `device`, calling `progress` as its weights arrive and its kernels compile.
    /// Nothing is compiled later.
    ///
    /// # Errors
    /// [`Error::TooLarge`] if the weights and the KV cache do not fit, [`Error::InvalidSetting`]
    /// for an impossible option, and the engine's.
    pub fn new<'a>(
        device: &Device,
        source: impl Into<Source<'a>>,
        options: &DecoderOptions,
        progress: impl Fn(Progress),
    ) -> Result<Self> {
        let source = source.into();
        let loader = Loader {
            device,
            source,
            matrices: &Matrices::of_rank(source, 0, 1)?,
            options,
            progress: &|now| {
                progress(now);
                Ok(())
            },
        };
        loader.load(free_bytes(device)?)
    }

    /// Every program that a decoder of `source` can need on the architecture of `compiler`.
    /// Compiling them fills the kernel cache, and needs no GPU.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] for impossible sizes.
    pub fn programs<'a>(
        source: impl Into<Source<'a>>,
        compiler: &Compiler,
    ) -> Result<Vec<Program>> {
        Self::split_programs(source, compiler, 1)
    }

    /// As [`programs`](Self::programs), for a model that is split over `ranks`, which all need the
    /// same.
    ///
    /// # Errors
    /// Also [`Error::CannotSplit`].
    pub fn split_programs<'a>(
        source: impl Into<Source<'a>>,
        compiler: &Compiler,
        ranks: usize,
    ) -> Result<Vec<Program>> {
        let source = source.into();
        let (config, matrices) = (source.config(), &Matrices::of_rank(source, 0, ranks)?);
        let mut catalog = Catalog::new(matrices.sizes);
        let planner = Planner {
            config,
            matrices,
            target: Target::new(compiler.arch(), compiler.wave_size(), 1),
            limits: Limits::widest(config),
            catalog: &mut catalog,
        };
        planner.plan(1);
        if matches!(source, Source::Random(_)) {
            catalog.plan(Spec::Randomise, [1; 3]);
        }
        Ok(catalog.programs())
    }

    /// Captures now the graph of every step that this decoder can take, so that no request waits for
    /// a capture. It stops at [`DecoderOptions::max_graphs`], so raise that for a large batch.
    ///
    /// # Errors
    /// The engine's.
    pub fn capture_all(&mut self, progress: impl Fn(Progress)) -> Result<()> {
        let mut buckets = self.runner.buckets();
        buckets.truncate(self.options.max_graphs);
        for (index, &bucket) in buckets.iter().enumerate() {
            self.with_ranks(Some(Order::Capture(index)), |runner| runner.prepare(bucket))?;
            progress(Progress {
                done_graphs: index + 1,
                total_graphs: buckets.len(),
                ..Progress::of_bytes(0, 0)
            });
        }
        // A large KV cache may still be filling with zeros.
        self.with_ranks(None, |runner| runner.engine.stream().synchronize())
    }

    /// The most tokens in a prompt and its output together: [`DecoderOptions::max_context_tokens`],
    /// cut to what the model allows and the KV cache holds. A prompt must be shorter.
    pub fn context_tokens(&self) -> usize {
        self.limits.context
    }

    /// The tokens that the KV cache has room for, over all sequences.
    pub fn kv_cache_tokens(&self) -> usize {
        self.limits.pages * PAGE_TOKENS
    }

    /// The size of the KV cache, or in a split model that of one rank's. On the CPU, only the part
    /// that has been used takes memory.
    pub fn kv_cache_bytes(&self) -> usize {
        self.kv_cache_tokens() * Self::cache_bytes(&self.config, self.sizes)
    }

    /// Starts serving requests that come and go. It begins with an empty KV cache, so keep one
    /// scheduler for as long as prefixes should be reused. Dropping it abandons its requests.
    pub fn scheduler(&mut self) -> Scheduler<'_> {
        Scheduler::new(self)
    }

    /// Starts generating for every request. Up to `max_batch` decode together, and the rest join as
    /// those finish. The work is done as the iterator is read; dropping it abandons what is left.
    ///
    /// # Errors
    /// [`Error::EmptyPrompt`], [`Error::ContextTooLong`], [`Error::TokenPastVocabulary`] or
    /// [`Error::InvalidSetting`], for the first request that is at fault. Nothing has run by then.
    pub fn generate(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Generation<'_>> {
        let mut scheduler = self.scheduler();
        for request in requests {
            scheduler.submit(request)?;
        }
        Ok(Generation::new(scheduler))
    }

    /// `cuBLAS` or `rocBLAS`, if the largest products go there and not to the decoder's own kernel.
    pub fn blas(&self) -> Option<&str> {
        self.runner.blas.as_ref().map(blas::Blas::name)
    }

    /// Why an installed BLAS is not used, if it failed to start or to match the decoder's own kernel.
    pub fn blas_fault(&self) -> Option<&str> {
        self.blas_fault.as_deref()
    }

    /// Chooses how later steps are launched.
    pub fn set_mode(&mut self, mode: Mode) {
        self.runner.mode = mode;
    }

    /// The captures and replays so far.
    ///
    /// # Errors
    /// As for [`Engine::stats`](crate::Engine::stats).
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = self.runner.engine.stats()?;
        stats.counters = self.runner.counters()?;
        Ok(stats)
    }

    /// The bytes of weights and KV cache that a step must read, when its sequences have
    /// `context_tokens` tokens between them. In a split model, these are one rank's.
    pub fn step_bytes(&self, context_tokens: usize) -> usize {
        let cache = Self::cache_bytes(&self.config, self.sizes).saturating_mul(context_tokens);
        self.weight_bytes.saturating_add(cache)
    }

    fn run(&mut self, batch: &Batch) -> Result<Reads> {
        let is_eager = self.runner.mode == Mode::Eager;
        let order = Order::Step {
            is_eager,
            batch: Cow::Borrowed(batch),
        };
        self.with_ranks(Some(order), |runner| runner.run(batch))
    }

    /// Does `work`. In a split model, it first sends `order`, and does not wait for a lost rank.
    fn with_ranks<T>(
        &mut self,
        order: Option<Order<'_>>,
        work: impl FnOnce(&mut Runner) -> crate::Result<T>,
    ) -> Result<T> {
        Ok(match &self.leader {
            Some(leader) => leader.run(order, || work(&mut self.runner)),
            None => work(&mut self.runner),
        }?)
    }

    fn check_ranks(&self) -> Result<()> {
        Ok(self.leader.as_ref().map_or(Ok(()), Leader::check)?)
    }

    /// What one token takes in the caches of all layers.
    fn cache_bytes(config: &Config, sizes: Sizes) -> usize {
        config.layers * sizes.cached_per_token() * size_of::<u16>()
    }
}

/// With what the pool would give back.
fn free_bytes(device: &Device) -> crate::Result<usize> {
    device
        .memory()
        .map(|memory| memory.free_bytes + memory.idle_bytes)
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("config", &self.config)
            .field("mode", &self.runner.mode)
            .finish_non_exhaustive()
    }
}
