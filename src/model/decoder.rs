//! A model on a device: its weights, its KV cache, and the graphs of its steps.

mod generation;
mod plan;
mod request;
mod source;
mod step;
mod weights;
mod workspace;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

pub use self::generation::Generation;
use self::plan::{BATCH_LADDER, Kind, MAX_ROWS, StepKey, StepPlan};
pub use self::request::{Finish, Request, Token};
pub use self::source::Source;
use self::step::{Step, StepBuffers};
use self::weights::Weights;
use self::workspace::Workspace;
use super::kernels::{Kernels, RowRequest, Sizes, Spec, Target};
use super::{Config, Error, Progress, Result};
use crate::{Bucket, Compiler, Device, Engine, EngineOptions, Ladder, Ladders, Program, Stats};

/// Contexts up to this length share a graph.
const SHORTEST_CONTEXT: u32 = 256;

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

/// Settings for [`Decoder::new`]. Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecoderOptions {
    /// How many sequences decode together: 1, the default, to [`Decoder::MAX_BATCH`].
    pub max_batch: usize,
    /// The room in the KV cache for each sequence's prompt and output. It is cut to what the model
    /// allows. The default is 2,048.
    pub max_context_tokens: usize,
    /// How many graphs to keep. The default is 64.
    pub max_graphs: usize,
}

impl Default for DecoderOptions {
    fn default() -> Self {
        Self {
            max_batch: 1,
            max_context_tokens: 2048,
            max_graphs: 64,
        }
    }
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
    engine: Engine<StepKey>,
    config: Config,
    sizes: Sizes,
    target: Target,
    ladders: Ladders,
    mode: Mode,
    kernels: Kernels,
    weights: Weights,
    state: StepBuffers,
    /// By the number of rows.
    workspaces: HashMap<u32, Workspace>,
    steps: HashMap<StepKey, Step>,
    /// What the device's row requests hold, so that they are written only when they change.
    requested: Vec<RowRequest>,
}

impl Decoder {
    /// The most sequences that decode together.
    pub const MAX_BATCH: usize = MAX_ROWS;

    /// Puts a model on `device`, calling `progress` as its weights arrive.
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
        let (config, sizes) = (source.config(), source.sizes()?);
        let counts = |key, value: usize, most: usize| {
            let expected = format_args!("a number from 1 to {most}");
            request::require(
                (1..=most).contains(&value),
                "the `DecoderOptions`",
                key,
                value,
                expected,
            )
        };
        counts("max_batch", options.max_batch, Self::MAX_BATCH)?;
        counts("max_context_tokens", options.max_context_tokens, usize::MAX)?;
        counts("max_graphs", options.max_graphs, usize::MAX)?;
        let capacity = options.max_context_tokens.min(config.context_limit().1);

        let weight_bytes = Weights::bytes(config, sizes);
        let cache_bytes =
            Self::cache_bytes(config, sizes).saturating_mul(options.max_batch * capacity);
        let memory = device.memory()?;
        let free_bytes = memory.free_bytes + memory.idle_bytes;
        if weight_bytes.saturating_add(cache_bytes) > free_bytes {
            let device = device.info().name.clone();
            return Err(Error::TooLarge {
                weight_bytes,
                cache_bytes,
                free_bytes,
                device,
            });
        }

        let engine_options = EngineOptions {
            max_entries: options.max_graphs,
            ..EngineOptions::default()
        };
        let engine = Engine::with_options(&device.stream()?, &engine_options)?;
        let mut kernels = Kernels::new(device, sizes);
        Ok(Self {
            weights: Weights::load(engine.stream(), source, sizes, &mut kernels, &progress)?,
            state: StepBuffers::new(&engine, config, sizes, options.max_batch, capacity)?,
            engine,
            config: config.clone(),
            sizes,
            target: Target::new(&device.info().arch, device.info().wave_size),
            ladders: Ladders {
                batch: Ladder::list(BATCH_LADDER),
                context: Ladder::powers_of_two(SHORTEST_CONTEXT, capacity as u32),
            },
            mode: Mode::default(),
            kernels,
            workspaces: HashMap::new(),
            steps: HashMap::new(),
            requested: Vec::new(),
        })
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
        let source = source.into();
        let (config, sizes) = (source.config(), source.sizes()?);
        let target = Target::new(compiler.arch(), compiler.wave_size());
        let ladders = Ladders {
            batch: Ladder::list(BATCH_LADDER),
            context: Ladder::powers_of_two(1, config.context_limit().1 as u32),
        };
        let plans = ladders
            .buckets()
            .map(|bucket| StepPlan::new(config, sizes, target, bucket));
        let filler = matches!(source, Source::Random(_)).then_some(Spec::Randomise);
        let mut specs = Vec::new();
        for spec in plans.flat_map(|plan| plan.specs()).chain(filler) {
            if !specs.contains(&spec) {
                specs.push(spec);
            }
        }
        Ok(specs.into_iter().map(|spec| spec.program(sizes)).collect())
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
        let requests: Vec<Request> = requests.into_iter().collect();
        for request in &requests {
            request.validate(&self.config, self.state.capacity as usize)?;
        }
        Ok(Generation::new(self, requests))
    }

    /// Chooses how later steps are launched.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// The captures and replays so far.
    ///
    /// # Errors
    /// As for [`Engine::stats`].
    pub fn stats(&self) -> Result<Stats> {
        Ok(self.engine.stats()?)
    }

    /// The bytes of weights and KV cache that a step must read, when its sequences have
    /// `context_tokens` tokens between them.
    pub fn step_bytes(&self, context_tokens: usize) -> usize {
        let cache = Self::cache_bytes(&self.config, self.sizes).saturating_mul(context_tokens);
        Weights::step_bytes(&self.config, self.sizes).saturating_add(cache)
    }

    /// What one token takes in the caches of all layers.
    fn cache_bytes(config: &Config, sizes: Sizes) -> usize {
        config.layers * sizes.cached_per_token() * size_of::<u16>()
    }

    /// Queues one step over `rows`, whose longest context is `context` tokens.
    fn step(&mut self, kind: Kind, rows: &[RowRequest], context: u32) -> Result<()> {
        let batch = rows.len() as u32;
        let bucket = self.ladders.round_up(Bucket { batch, context })?;
        if self.requested != rows {
            self.state.requests.set(rows)?;
            self.requested = rows.to_vec();
        }
        let (key, stream) = (StepKey { kind, bucket }, self.engine.stream());
        let step = match self.steps.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let plan = StepPlan::new(&self.config, self.sizes, self.target, bucket);
                let workspace = match self.workspaces.entry(bucket.batch) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => place.insert(Workspace::new(stream, &plan)?),
                };
                place.insert(Step::new(
                    stream,
                    &mut self.kernels,
                    plan,
                    kind,
                    workspace.clone(),
                )?)
            }
        };
        let launch = || step.launch(stream, &self.weights, &self.state);
        Ok(match self.mode {
            Mode::Eager => launch(),
            Mode::Graph => match self.engine.replay(key) {
                Err(crate::Error::NotCaptured) => {
                    self.engine.capture(key, launch)?;
                    self.engine.replay(key)
                }
                outcome => outcome,
            },
        }?)
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder")
            .field("config", &self.config)
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
