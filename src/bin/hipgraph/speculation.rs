//! Turns the flags of speculative decoding into a decoder's options and its draft model.

use hipgraph::model::{Config, Decoder, DecoderOptions, Error, Source};

use crate::Result;
use crate::args::{Drafting, Method, Quantize};
use crate::open::{self, Model};
use crate::output::notice;

impl Drafting {
    /// What is left of the flags on this many ranks. Reports any that are dropped.
    pub fn on_ranks(&self, ranks: usize) -> Self {
        if ranks == 1 {
            return self.clone();
        }
        let is_asked = self.speculate.is_some_and(|it| it != Method::Off)
            || self.draft_model.is_some()
            || self.draft_tokens.is_some();
        if is_asked {
            notice!("Speculation is off, since --tensor-parallel {ranks} splits the model.");
        }
        Self {
            speculate: Some(Method::Off),
            ..Self::default()
        }
    }

    /// A decoder shortens its rounds near the end of its context. This much more context keeps them
    /// whole up to a request's last token.
    pub fn slack_tokens(&self) -> usize {
        match self.method() {
            Method::Off => 0,
            _ => 3 * (Decoder::MAX_DRAFT_TOKENS + 1),
        }
    }

    /// Gives `work` all the weights to load, and `options` with these flags in them.
    pub fn with_source<T>(
        &self,
        target: Source<'_>,
        quantize: Option<Quantize>,
        mut options: DecoderOptions,
        work: impl FnOnce(Source<'_>, &DecoderOptions) -> Result<T>,
    ) -> Result<T> {
        options.speculate = self.method().into();
        (options.draft_tokens, options.synthetic_acceptance) = (self.draft_tokens, self.accept);
        let allows_shape = matches!(target, Source::Random(_));
        let target = open::quantized(&target, quantize);
        // The work begins with the same checks, so they are repeated only to tell which flag failed.
        let work = |source: Source<'_>| {
            work(source, &options).map_err(|error| match source.check_speculation(&options) {
                Err(refusal) => self.blame(refusal).into(),
                Ok(()) => error,
            })
        };
        let Some(name) = &self.draft_model else {
            return work(target);
        };
        let model = match allows_shape && Config::SHAPES.contains(&&**name) {
            true => Model::Shape(Config::shape(name)?),
            false => open::checkpoint(name)
                .map(|it| Model::Checkpoint(it.into()))
                .map_err(|error| format!("--draft-model {name}: {error}"))?,
        };
        let stored = model.source();
        let draft = open::quantized(&stored, quantize);
        let draft = match draft.check_split(1) {
            Err(Error::AlreadyQuantized) => stored,
            Err(error) => return Err(format!("--draft-model {name}: {error}").into()),
            Ok(()) => draft,
        };
        work(Source::WithDraft(&target, &draft))
    }

    /// The library's refusal, with the flag in place of its option.
    fn blame(&self, error: Error) -> String {
        match (&error, &self.draft_model) {
            (Error::UnfitDraft { .. }, Some(name)) => format!("--draft-model {name}: {error}"),
            (Error::InvalidSetting { key, expected, .. }, _) if key == "speculate" => {
                format!(
                    "--speculate {} cannot work; give {expected}",
                    self.method().name()
                )
            }
            (
                Error::InvalidSetting {
                    key,
                    value,
                    expected,
                    ..
                },
                _,
            ) if key == "synthetic_acceptance" => {
                format!("--accept is {value}; raise --draft-tokens, or give {expected}")
            }
            _ => error.to_string(),
        }
    }
}
