//! What is asked of a decoder, and what it answers.

mod settings;

use std::fmt::Display;

pub use self::settings::Setting;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{Sequence, sample};
use crate::model::{Config, Error, Result};

/// Below this, dividing by a temperature could overflow, and sampling is greedy in all but name.
const LOWEST_TEMPERATURE: f32 = 1e-6;
const ORIGIN: &str = "the request";

/// One sequence to continue. Make it with [`Request::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The tokens so far. At least one.
    pub prompt: Vec<u32>,
    /// The most tokens to add. At least 1. A full context stops the sequence sooner.
    pub max_tokens: usize,
    /// What the logits are divided by. 0, the default, always takes the likeliest token.
    pub temperature: f32,
    /// Samples among this many of the likeliest tokens, and any that tie with the last of them.
    /// 0, the default, keeps all.
    pub top_k: usize,
    /// Then keeps the fewest tokens that make up this share of the probability: above 0, and at
    /// most 1, the default.
    pub top_p: f32,
    /// Then keeps the tokens that are at least this share as likely as the best: from 0, the
    /// default, to 1.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt
    /// or the answer: from 0.01 to 100. The default is 1. It comes first, before the next two.
    pub repetition_penalty: f32,
    /// Is taken from the logits of the tokens in the answer: from -2 to 2. The default is 0.
    pub presence_penalty: f32,
    /// The same, but once for each time that the answer has the token.
    pub frequency_penalty: f32,
    /// Makes a [`Scheduler`](crate::model::Scheduler) list this many of the likeliest tokens at each
    /// position, in an [`Update::TopLogprobs`]: from 0, the default, to 20.
    pub top_logprobs: usize,
    /// With the position and the token, it fixes the noise of sampling. The default is 0.
    pub seed: u64,
    /// Whether one of the model's end tokens stops the sequence. On by default.
    pub stop_at_end_token: bool,
    /// Only requests with the same salt share pages of the KV cache. Give each user their own, or
    /// one could confirm a guess at another's prompt by how much of it is reused. The default is zeros.
    pub cache_salt: [u8; 32],
}

/// A token that a decoder produced.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The number of its request: its position among those given or submitted, from 0.
    pub request: usize,
    /// Its id in the vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability, before penalties, temperature and filters.
    pub logprob: f32,
    /// Why it is its request's last, if it is.
    pub finish: Option<Finish>,
    /// How much of its request's prompt was found in the KV cache when the request started.
    pub reused_tokens: usize,
    /// How many drafts have been checked for its request, with all of this token's step.
    pub drafted: usize,
    /// How many of its request's tokens so far were drafts, this one included.
    pub accepted: usize,
}

/// What a step brought for one request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// Its next token. A step may bring several.
    Token(Token),
    /// It has ended, and the others go on.
    #[non_exhaustive]
    Failed {
        /// Its number.
        request: usize,
        /// Why: [`Error::NotFinite`].
        error: Error,
    },
    /// What [`Request::top_logprobs`] asks for. It comes just before the token of that position.
    #[non_exhaustive]
    TopLogprobs {
        /// Its number.
        request: usize,
        /// Each token's id and log-probability, the likeliest first.
        tokens: Vec<(u32, f32)>,
    },
}

/// Why a sequence stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave an end token.
    EndToken,
    /// It reached `max_tokens`.
    MaxTokens,
    /// Its context is full.
    ContextFull,
}

/// Refuses a setting unless it `holds`.
pub(crate) fn require(
    holds: bool,
    origin: &str,
    key: &str,
    value: impl Display,
    expected: impl Display,
) -> Result<()> {
    if holds {
        return Ok(());
    }
    Err(Error::InvalidSetting {
        origin: origin.into(),
        key: key.into(),
        value: value.to_string(),
        expected: expected.to_string(),
    })
}

impl Request {
    /// Asks for up to `max_tokens` greedy tokens after `prompt`.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Self {
        Self {
            prompt: prompt.into(),
            max_tokens,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            top_logprobs: 0,
            seed: 0,
            stop_at_end_token: true,
            cache_salt: [0; 32],
        }
    }

    /// Checks the request against a model, which is worth doing before the model is loaded.
    ///
    /// # Errors
    /// Those of [`Decoder::generate`](crate::model::Decoder::generate).
    pub fn check(&self, config: &Config) -> Result<()> {
        if self.prompt.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let vocab_size = config.vocab_size;
        if let Some(&token) = self
            .prompt
            .iter()
            .find(|token| **token as usize >= vocab_size)
        {
            return Err(Error::TokenPastVocabulary { token, vocab_size });
        }
        config.check_context(self.prompt.len())?;
        require(self.max_tokens > 0, ORIGIN, "max_tokens", 0, "at least 1")?;
        let (listed, most) = (self.top_logprobs, MOST_LISTED.min(vocab_size));
        let expected = format_args!("a number from 0 to {most}");
        require(listed <= most, ORIGIN, "top_logprobs", listed, expected)?;
        self.check_sampling()
    }

    pub(crate) fn check_sampling(&self) -> Result<()> {
        Setting::ALL.iter().try_for_each(|setting| {
            let value = (setting.get)(self);
            require(
                setting.allows(value),
                ORIGIN,
                setting.key,
                value as f32,
                setting.expected(),
            )
        })
    }

    /// Whether sampling needs the kernel for top-k, top-p and min-p.
    pub(crate) fn has_cutoff(&self) -> bool {
        let filters = self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0;
        self.temperature >= LOWEST_TEMPERATURE && filters
    }

    /// What the device should hold of it, until its first token is chosen.
    pub(crate) fn sequence(&self) -> Sequence {
        let samples = self.temperature >= LOWEST_TEMPERATURE;
        Sequence {
            token: 0,
            position: 0,
            start: 0,
            drafted: 0,
            seed: self.seed,
            temperature: if samples { self.temperature } else { 0.0 },
            top_p: self.top_p,
            top_k: u32::try_from(self.top_k).unwrap_or(0),
            min_p_key: sample::min_p_key(self.min_p),
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            top_logprobs: self.top_logprobs as u32,
        }
    }
}
