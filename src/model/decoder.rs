//! The decoder as its users see it.
//!
//! A [`Scheduler`] asks the batcher what each step reads, and has the executor run it. In a model that
//! is split over GPUs, each of the `ranks` has an executor, and only the first has a scheduler.

mod generation;
mod masks;
mod ranks;
mod scheduler;

use std::borrow::Cow;
use std::fmt;

pub use self::generation::Generation;
use self::ranks::{Leader, Order};
pub use self::scheduler::Scheduler;
#[cfg(doc)]
use super::Error;
use super::execute::{self, Begun, Executor, Loader, Mode, Model, Pending, Source};
use super::kernels::{MOST_DRAFTS, PAGE_TOKENS};
use super::schedule::{Batch, DecoderOptions, MOST_BATCH};
use super::{Config, Progress, Request, Result};
use crate::{Compiler, Device, Program, Stats};

/// Generates tokens from a model.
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
    options: DecoderOptions,
    /// Only on rank 0 of a split model. It goes first, while the executor can still end its steps.
    leader: Option<Leader>,
    executor: Executor,
}

impl Decoder {
    /// The most sequences that decode together.
    pub const MAX_BATCH: usize = MOST_BATCH;
    /// The most tokens that a round drafts for a sequence.
    pub const MAX_DRAFT_TOKENS: usize = MOST_DRAFTS;

    /// Puts a model on `device`, calling `progress` as its weights arrive and its kernels compile.
    /// Nothing is compiled later. The first time on a card, it also [checks](Self::kernel_fault) them.
    ///
    /// # Errors
    /// [`Error::TooLarge`] if the weights, KV cache and scratch do not fit, [`Error::InvalidSetting`]
    /// for an impossible option, [`Error::UnfitDraft`], and the engine's.
    pub fn new<'a>(
        device: &Device,
        source: impl Into<Source<'a>>,
        options: &DecoderOptions,
        progress: impl Fn(Progress),
    ) -> Result<Self> {
        let loader = Loader {
            device,
            source: source.into(),
            rank: 0,
            ranks: 1,
            options,
            progress: &|now| {
                progress(now);
                Ok(())
            },
        };
        Ok(Self::around(&loader, loader.load(free_bytes(device)?)?))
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
        execute::programs(source.into(), compiler, ranks)
    }

    /// Captures now the graph of every step that this decoder can take, so that no request waits for
    /// a capture. It stops at [`DecoderOptions::max_graphs`], so raise that for a large batch.
    ///
    /// # Errors
    /// The engine's.
    pub fn capture_all(&mut self, progress: impl Fn(Progress)) -> Result<()> {
        let mut graphs = self.executor.graphs();
        graphs.truncate(self.options.max_graphs);
        for (index, graph) in graphs.iter().enumerate() {
            self.with_ranks(Some(Order::Capture(index)), |executor| {
                executor.prepare(graph)
            })?;
            progress(Progress {
                done_graphs: index + 1,
                total_graphs: graphs.len(),
                ..Progress::of_bytes(0, 0)
            });
        }
        // A large KV cache may still be filling with zeros.
        self.with_ranks(None, |executor| executor.engine.stream().synchronize())
    }

    /// The most tokens in a prompt and its output together: [`DecoderOptions::max_context_tokens`],
    /// cut to what the model allows and the KV cache holds. A prompt must be shorter.
    pub fn context_tokens(&self) -> usize {
        self.executor.limits.context
    }

    /// How many sequences decode together: [`DecoderOptions::max_batch`], or fewer if their recurrent
    /// state would leave the KV cache too few pages.
    pub fn max_batch(&self) -> usize {
        self.executor.limits.batch
    }

    /// The size of one sequence's recurrent state, which is 0 in most models. In a split model, it is
    /// one rank's.
    pub fn recurrent_state_bytes(&self) -> usize {
        self.executor.limits.slot_bytes
    }

    /// The tokens that the KV cache has room for, over all sequences. Layers that have a window
    /// need room for fewer, and do not count unless all have one.
    pub fn kv_cache_tokens(&self) -> usize {
        let pools = self.executor.limits.pools.iter();
        pools.map(|it| it.pages).max().unwrap_or(0) * PAGE_TOKENS
    }

    /// The size of the KV cache with any recurrent state and its snapshots, or in a split model that
    /// of one rank's. On the CPU, only the part that has been used takes memory.
    pub fn kv_cache_bytes(&self) -> usize {
        self.executor.limits.cache_bytes()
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

    /// `cuBLAS` or `rocBLAS`, if any large products go there and not to the decoder's own kernel.
    pub fn blas(&self) -> Option<&str> {
        self.model().blas.as_ref().map(|it| it.name())
    }

    /// Why an installed BLAS is not used, if it failed to start or to match the decoder's own kernel.
    pub fn blas_fault(&self) -> Option<&str> {
        self.model().blas_fault.as_deref()
    }

    /// Which kernels on matrix units disagreed with their twins on this card, if any did. Plain
    /// kernels, which are slower, then take their place.
    pub fn kernel_fault(&self) -> Option<String> {
        self.executor.barred.fault()
    }

    /// Why [`Auto`](super::Speculation::Auto) does without the model's MTP head, or without any drafts.
    pub fn speculation_fault(&self) -> Option<&str> {
        self.executor.speculation_fault.as_deref()
    }

    /// Chooses how later steps are launched.
    pub fn set_mode(&mut self, mode: Mode) {
        self.executor.mode = mode;
    }

    /// The captures and replays so far.
    ///
    /// # Errors
    /// As for [`Engine::stats`](crate::Engine::stats).
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = self.executor.engine.stats()?;
        stats.counters = self.executor.counters()?;
        Ok(stats)
    }

    /// The bytes of weights and KV cache that a step must read, when its sequences have
    /// `context_tokens` tokens between them. In a split model, these are one rank's. Experts are
    /// left out, since which are read depends on the tokens: see [`expert_use`](Self::expert_use).
    /// So is each sequence's [recurrent state](Self::recurrent_state_bytes).
    pub fn step_bytes(&self, context_tokens: usize) -> usize {
        let (limits, weight_bytes) = (&self.executor.limits, self.model().weight_bytes);
        let caches = limits.pools.iter().map(|pool| {
            let tokens = context_tokens.min(pool.window.saturating_mul(limits.batch));
            tokens.saturating_mul(pool.page_bytes / PAGE_TOKENS)
        });
        caches.fold(weight_bytes, usize::saturating_add)
    }

    /// What the experts of a mixture have done so far. It waits for the device.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn expert_use(&self) -> Result<ExpertUse> {
        let reads = self.executor.expert_reads()?;
        Ok(ExpertUse {
            layers: reads.layers,
            experts: reads.experts,
            bytes_each: self.model().expert_bytes,
        })
    }

    fn begin(&mut self, batch: &Batch) -> Result<Begun> {
        let is_eager = self.executor.mode == Mode::Eager;
        let order = Order::Step {
            is_eager,
            batch: Cow::Borrowed(batch),
        };
        self.with_ranks(Some(order), |executor| executor.begin(batch))
    }

    fn finish(&mut self, batch: &Batch, masks: &[u32]) -> Result<Pending> {
        let order = Order::Masks(Cow::Borrowed(masks));
        self.with_ranks(Some(order), |executor| executor.finish(batch, masks))
    }

    /// Does `work`. In a split model, it first sends `order`, and does not wait for a lost rank.
    fn with_ranks<T>(
        &mut self,
        order: Option<Order<'_>>,
        work: impl FnOnce(&mut Executor) -> crate::Result<T>,
    ) -> Result<T> {
        Ok(match &self.leader {
            Some(leader) => leader.run(order, || work(&mut self.executor)),
            None => work(&mut self.executor),
        }?)
    }

    fn check_ranks(&self) -> Result<()> {
        Ok(self.leader.as_ref().map_or(Ok(()), Leader::check)?)
    }

    fn around(loader: &Loader, executor: Executor) -> Self {
        Self {
            config: loader.source.config().clone(),
            options: loader.options.clone(),
            leader: None,
            executor,
        }
    }

    fn model(&self) -> &Model {
        &self.executor.models[0]
    }
}

/// Counts of the experts that decode steps have read. In a dense model, all are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertUse {
    /// How many times a layer with experts has run.
    pub layers: u64,
    /// How many different experts each of those read, added up.
    pub experts: u64,
    /// The bytes of one expert of every layer. A step reads about `experts / layers` times as many.
    pub bytes_each: usize,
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
            .field("mode", &self.executor.mode)
            .finish_non_exhaustive()
    }
}
