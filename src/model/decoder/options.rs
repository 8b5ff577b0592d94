//! A decoder's settings, and the limits that follow from them.

use std::fmt::Display;

use super::plan::PREFILL_LADDER;
use super::request::require;
use super::{Decoder, Request};
use crate::Backend;
use crate::model::kernels::PAGE_TOKENS;
use crate::model::{Config, Result};

const ORIGIN: &str = "the `DecoderOptions`";
/// A place in the KV cache is a `u32`.
const MOST_PAGES: usize = u32::MAX as usize / PAGE_TOKENS;
const MOST_STEP_TOKENS: usize = PREFILL_LADDER[PREFILL_LADDER.len() - 1];

/// Settings for [`Decoder::new`]. Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecoderOptions {
    /// How many sequences decode together: 1, the default, to [`Decoder::MAX_BATCH`].
    pub max_batch: usize,
    /// The most tokens in a sequence's prompt and output. It is cut to what the model allows and the
    /// KV cache holds. The default is 2,048.
    pub max_context_tokens: usize,
    /// The size of the KV cache, which all sequences share. The default, `None`, holds `max_batch`
    /// whole contexts. With less, requests take turns; more keeps more prefixes for reuse.
    pub kv_cache_bytes: Option<usize>,
    /// Cuts that default to a share of the memory that the weights leave free: above 0, and at
    /// most 1. The default, `None`, cuts nothing.
    pub max_kv_cache_share: Option<f64>,
    /// The most tokens in a step that reads prompts, up to 4,096. Fewer make prompts slower and hold
    /// up running requests less. It is cut if device memory is short, and raised to twice
    /// `max_batch`. The default, `None`, is 2,048 on a GPU and 128 on the CPU.
    pub max_step_tokens: Option<usize>,
    /// Whether large products may go to cuBLAS or rocBLAS, if that is installed. On by default.
    pub blas: bool,
    /// How many graphs to keep. The default is 64.
    pub max_graphs: usize,
}

impl Default for DecoderOptions {
    fn default() -> Self {
        Self {
            max_batch: 1,
            max_context_tokens: 2048,
            kv_cache_bytes: None,
            max_kv_cache_share: None,
            max_step_tokens: None,
            blas: true,
            max_graphs: 64,
        }
    }
}

/// What no step and no sequence of a decoder exceeds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub batch: usize,
    /// The pages hold one sequence of this length at least.
    pub context: usize,
    pub pages: usize,
    /// At least `batch`.
    pub step_tokens: usize,
}

impl Limits {
    /// `page_bytes` is the size of a page over all layers, and `room_bytes` what the weights leave.
    pub fn new(
        options: &DecoderOptions,
        config: &Config,
        page_bytes: usize,
        room_bytes: usize,
        backend: Backend,
    ) -> Result<Self> {
        let count = |key, value: usize, most: usize| {
            let expected = format_args!("a number from 1 to {most}");
            require((1..=most).contains(&value), ORIGIN, key, value, expected).map(|()| value)
        };
        let usual_step = if backend == Backend::Cpu { 128 } else { 2048 };
        let step_tokens = options.max_step_tokens.unwrap_or(usual_step);
        let step_tokens = count("max_step_tokens", step_tokens, MOST_STEP_TOKENS)?;
        let batch = count("max_batch", options.max_batch, Decoder::MAX_BATCH)?;
        let context = count("max_context_tokens", options.max_context_tokens, usize::MAX)?;
        count("max_graphs", options.max_graphs, usize::MAX)?;

        let context = context.min(config.context_limit().1);
        let mut pages = batch * context.div_ceil(PAGE_TOKENS);
        if let Some(share) = options.max_kv_cache_share {
            let (holds, expected) = (
                share > 0.0 && share <= 1.0,
                "a number above 0 and at most 1",
            );
            require(holds, ORIGIN, "max_kv_cache_share", share, expected)?;
            pages = ((room_bytes as f64 * share) as usize / page_bytes).clamp(1, pages);
        }
        if let Some(bytes) = options.kv_cache_bytes {
            pages = bytes / page_bytes;
            let expected = format_args!("at least {page_bytes}, which holds {PAGE_TOKENS} tokens");
            require(pages > 0, ORIGIN, "kv_cache_bytes", bytes, expected)?;
        }
        let pages = pages.min(MOST_PAGES);
        let context = context.min(pages * PAGE_TOKENS);
        Ok(Self {
            batch,
            context,
            pages,
            step_tokens: step_tokens.max(2 * batch).min(batch * context),
        })
    }

    /// Cuts the steps to the largest rung of at most `rows`, but not below what the batch needs.
    pub fn with_room_for(mut self, rows: usize) -> Self {
        let rung = PREFILL_LADDER.into_iter().rfind(|rung| *rung <= rows);
        let most = rung.unwrap_or(PREFILL_LADDER[0]).max(2 * self.batch);
        self.step_tokens = self.step_tokens.min(most);
        self
    }

    /// Those of every decoder of a model at once.
    pub fn widest(config: &Config) -> Self {
        Self {
            batch: Decoder::MAX_BATCH,
            context: config.context_limit().1,
            pages: MOST_PAGES,
            step_tokens: MOST_STEP_TOKENS,
        }
    }

    /// Refuses a prompt that leaves no room for a token, naming the option to raise.
    pub fn check_prompt(&self, request: &Request, options: &DecoderOptions) -> Result<()> {
        let tokens = request.prompt.len();
        let (key, value): (_, &dyn Display) =
            match (&options.kv_cache_bytes, &options.max_kv_cache_share) {
                (Some(bytes), _) if tokens < options.max_context_tokens => {
                    ("kv_cache_bytes", bytes)
                }
                (_, Some(share)) if tokens < options.max_context_tokens => {
                    ("max_kv_cache_share", share)
                }
                _ => ("max_context_tokens", &options.max_context_tokens),
            };
        let expected = format_args!(
            "enough for the prompt's {tokens} tokens and a reply, since the context holds {} in all",
            self.context
        );
        require(tokens < self.context, ORIGIN, key, value, expected)
    }
}
