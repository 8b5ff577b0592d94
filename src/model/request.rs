//! What is asked of a decoder, and what it answers.

mod settings;

use std::collections::HashSet;
use std::fmt::Display;

pub use self::settings::Setting;
use crate::model::kernels::top_logprobs::MOST_LISTED;
use crate::model::kernels::{Choice, Sequence, draw};
use crate::model::text::grammar::Grammar;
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
    /// Is added to the logits of these tokens, before the penalties: from -100 to 100, or minus
    /// infinity for a token that must never come. A token that is listed twice gets the sum.
    pub logit_bias: Vec<(u32, f32)>,
    /// Allows only the tokens that keep the answer within this grammar, from
    /// [`Tokenizer::grammar`](crate::model::Tokenizer::grammar). An end token then always stops the
    /// sequence, and it keeps no drafts.
    pub grammar: Option<Grammar>,
    /// Makes a [`Scheduler`](crate::model::Scheduler) give an [`Update::PromptLogprob`] for each of the
    /// prompt's tokens after the first. The prompt is then read whole, whatever the KV cache holds.
    pub prompt_logprobs: bool,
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
    /// The natural logarithm of its probability, before biases, masks, penalties, temperature and filters.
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
        /// Why: [`Error::NotFinite`], or [`Error::InvalidConstraint`] if its grammar cannot go on.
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
    /// What [`Request::prompt_logprobs`] asks for. These come in order, before the first token.
    #[non_exhaustive]
    PromptLogprob {
        /// Its number.
        request: usize,
        /// That of the prompt's next token.
        logprob: f32,
        /// The [`Request::top_logprobs`] likeliest tokens of that position.
        likeliest: Vec<(u32, f32)>,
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

pub(crate) fn check_biases(biases: &[(u32, f32)], vocab_size: usize) -> Result<()> {
    let require = |holds, value: &dyn Display, expected: &dyn Display| {
        require(holds, ORIGIN, "logit_bias", value, expected)
    };
    let length = format_args!("{} biases long", biases.len());
    require(
        biases.len() <= vocab_size,
        &length,
        &"no longer than the vocabulary",
    )?;
    let mut banned = HashSet::new();
    for &(token, bias) in biases {
        let expected = format_args!("for tokens below {vocab_size}");
        require(
            (token as usize) < vocab_size,
            &format_args!("for token {token}"),
            &expected,
        )?;
        if bias == f32::NEG_INFINITY {
            banned.insert(token);
        } else {
            require(bias.abs() <= 100.0, &bias, &"a number from -100 to 100")?;
        }
    }
    require(
        banned.len() < vocab_size,
        &"a ban on every token",
        &"open to some token",
    )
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
            logit_bias: Vec::new(),
            grammar: None,
            prompt_logprobs: false,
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
        if let Some(size) = self.grammar.as_ref().map(Grammar::vocab_size) {
            let value = format_args!("for {size} tokens");
            require(
                size == vocab_size,
                ORIGIN,
                "grammar",
                value,
                "from this model's tokenizer",
            )?;
        }
        check_biases(&self.logit_bias, vocab_size)?;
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
            min_p_key: draw::min_p_key(self.min_p),
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            top_logprobs: self.top_logprobs as u32,
            is_biased: (!self.logit_bias.is_empty()).into(),
            is_masked: self.grammar.is_some().into(),
        }
    }

    /// What the device would have chosen from `logits` under `mask`, given its `unmasked` choice. All of
    /// the prompt past `prompt_tokens` was chosen before.
    pub(crate) fn choose(
        &self,
        prompt_tokens: usize,
        logits: &[f32],
        mask: &[u32],
        unmasked: Choice,
    ) -> Choice {
        // The best of all tokens is also the best of any that it is among. A cutoff depends on those.
        if !self.has_cutoff() && draw::allows(mask, unmasked.token) {
            return unmasked;
        }
        let (prompt, chosen) = self.prompt.split_at(prompt_tokens);
        let scoring = draw::Scoring {
            sequence: &self.sequence(),
            biases: Some(&draw::biases(logits.len(), &self.logit_bias)),
            counts: Some(&draw::counts(logits.len(), prompt, chosen)),
            drafts: &[],
            mask: Some(mask),
        };
        let token = scoring.choose(logits, self.prompt.len() as u32 - 1, self.has_cutoff());
        let logprob = unmasked.logprob - logits[unmasked.token as usize] + logits[token as usize];
        Choice { token, logprob }
    }
}
