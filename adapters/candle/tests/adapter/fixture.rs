//! A small Llama with random weights on the GPU, and the tokens that it gives eagerly.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_transformers::models::llama::{Config, Llama3RopeConfig, Llama3RopeType};
use hipgraph::{Counters, EngineOptions, Ladder};
use hipgraph_candle::{Error, Graphs};

use crate::decoder::Decoder;
use crate::random;

pub const PROMPT: [u32; 5] = [3, 141, 59, 265, 358];
/// Enough to go through all four buckets.
pub const STEPS: usize = 55;

pub fn buckets() -> Ladder {
    Ladder::steps(16, 64)
}

pub fn config() -> Config {
    Config {
        vocab_size: 512,
        hidden_size: 128,
        intermediate_size: 256,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        max_position_embeddings: 64,
        rope_scaling: Some(Llama3RopeConfig {
            factor: 8.0,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_max_position_embeddings: 32,
            rope_type: Llama3RopeType::Llama3,
        }),
        ..Config::config_7b_v2(false)
    }
}

pub struct Fixture {
    pub graphs: Graphs,
    pub decoder: Decoder,
    /// The prompt, the token after it, and `STEPS` more.
    pub expected: Vec<u32>,
    /// The tests take turns, since some measure the whole device's memory.
    _turn: MutexGuard<'static, ()>,
}

impl Fixture {
    pub fn new() -> Result<Self> {
        Self::with_options(&EngineOptions::default())
    }

    /// Leaves the decoder just after the prompt.
    pub fn with_options(options: &EngineOptions) -> Result<Self> {
        static GPU: Mutex<()> = Mutex::new(());
        let turn = GPU.lock().unwrap_or_else(PoisonError::into_inner);
        let graphs = Graphs::with_options(0, options)?;
        let weights = random::weights(&config(), DType::BF16, graphs.device())?;
        let mut decoder = Decoder::new(&weights, &config(), buckets())?;
        decoder.prefill(&PROMPT)?;
        for _ in 0..STEPS {
            decoder.decode(None)?;
        }
        let expected = decoder.tokens.clone();
        // A sequence that repeats one token would hide a frozen input.
        let distinct = HashSet::<&u32>::from_iter(&expected[PROMPT.len()..]);
        assert!(distinct.len() > 4, "{expected:?}");
        decoder.prefill(&PROMPT)?;
        Ok(Self {
            graphs,
            decoder,
            expected,
            _turn: turn,
        })
    }

    pub fn counters(&self) -> Result<Counters> {
        Ok(self.graphs.engine().stats()?.counters)
    }

    /// Takes more steps through the graphs, and checks their tokens.
    pub fn decode(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            self.decoder.decode(Some(&mut self.graphs))?;
        }
        let tokens = &self.decoder.tokens;
        assert_eq!(tokens[..], self.expected[..tokens.len()]);
        Ok(())
    }

    /// Decodes the whole sequence, with all but each bucket's warm-up as a graph.
    pub fn assert_usable(&mut self) -> Result<()> {
        let before = self.counters()?.replays;
        self.decoder.prefill(&PROMPT)?;
        self.decode(STEPS)?;
        let replays = (self.counters()?.replays - before) as usize;
        assert!(replays >= STEPS - buckets().rungs().count(), "{replays}");
        Ok(())
    }
}

/// [`Graphs::step`], for the steps of these tests.
pub fn step(
    graphs: &mut Graphs,
    bucket: u32,
    step: impl FnMut() -> candle_core::Result<Tensor>,
) -> Result<Tensor, Error> {
    // SAFETY: the tests' steps are made of candle's operations, each device has one thread, and a
    // test whose step keeps a tensor discards it.
    unsafe { graphs.step(bucket, step) }
}

/// [`Graphs::capture`], likewise.
pub fn capture(
    graphs: &mut Graphs,
    bucket: u32,
    step: impl FnMut() -> candle_core::Result<Tensor>,
) -> Result<(), Error> {
    // SAFETY: as in `step`.
    unsafe { graphs.capture(bucket, step) }
}

/// [`Graphs::check`], likewise.
pub fn check(
    graphs: &mut Graphs,
    bucket: u32,
    step: impl FnOnce() -> candle_core::Result<Tensor>,
) -> Result<(), Error> {
    // SAFETY: as in `step`.
    unsafe { graphs.check(bucket, step) }
}
