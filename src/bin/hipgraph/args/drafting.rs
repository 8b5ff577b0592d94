//! The flags of speculative decoding, and which of them go together.

use clap::ValueEnum;
use clap::builder::NonEmptyStringValueParser;
use hipgraph::model::{Decoder, Speculation};

use super::{Bench, Command, count};

#[derive(clap::Args, Clone, Default)]
pub struct Drafting {
    /// Where to get drafts: guesses at the next tokens, which one step checks together [default: auto; in bench, off unless there is a --draft-model]
    #[arg(long, value_enum, value_name = "METHOD")]
    pub speculate: Option<Method>,
    /// A smaller model of the same vocabulary that makes the drafts, given as --model is; beside --shape, it may be a shape
    #[arg(long, value_name = "ID|PATH", value_parser = NonEmptyStringValueParser::new())]
    pub draft_model: Option<String>,
    /// How many drafts a step checks for a sequence, or with auto the most [default: 7 for ngram, 3 for the others]
    #[arg(long, value_name = "N", value_parser = count(1, Decoder::MAX_DRAFT_TOKENS))]
    pub draft_tokens: Option<usize>,
    /// `bench --accept`.
    #[arg(skip)]
    pub accept: Option<f32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Method {
    /// No drafts
    Off,
    /// Whichever of the others the model has, and as many drafts as pay
    Auto,
    /// Repeat what followed the same tokens earlier in the text
    Ngram,
    /// Run --draft-model
    Draft,
    /// Run the model's own head for multi-token prediction
    Mtp,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Auto => "auto",
            Self::Ngram => "ngram",
            Self::Draft => "draft",
            Self::Mtp => "mtp",
        }
    }
}

impl From<Method> for Speculation {
    fn from(method: Method) -> Self {
        match method {
            Method::Off => Self::Off,
            Method::Auto => Self::Auto,
            Method::Ngram => Self::Ngram,
            Method::Draft => Self::Draft,
            Method::Mtp => Self::Mtp,
        }
    }
}

impl Drafting {
    pub fn method(&self) -> Method {
        self.speculate.unwrap_or(Method::Auto)
    }

    /// What is wrong, if a flag has no use beside the others.
    fn conflict(&self) -> Option<String> {
        use Method::{Auto, Draft, Mtp, Ngram, Off};
        let name = self.method().name();
        Some(match (self.method(), &self.draft_model) {
            (Off | Ngram | Mtp, Some(_)) => format!(
                "--draft-model has no use with --speculate {name}; drop it, or give --speculate \
                 draft or auto"
            ),
            (Draft, None) => "--speculate draft needs a --draft-model".into(),
            (Off | Auto, _) if self.accept.is_some() => {
                "--accept needs --speculate ngram, draft or mtp".into()
            }
            (Off, _) if self.draft_tokens.is_some() => {
                "--draft-tokens has no use while --speculate is off; drop it, or give a method"
                    .into()
            }
            _ => return None,
        })
    }
}

impl Bench {
    /// With its own default, and `--accept`.
    pub fn drafting(&self) -> Drafting {
        let mut flags = self.drafting.clone();
        if flags.draft_model.is_none() {
            flags.speculate.get_or_insert(Method::Off);
        }
        flags.accept = self.accept;
        flags
    }
}

impl Command {
    /// A usage error that the grammar cannot see.
    pub fn conflict(&self) -> Option<String> {
        match self {
            Self::Generate(it) => it.drafting.conflict(),
            Self::Chat(it) => it.model.drafting.conflict(),
            Self::Serve(it) => it.model.drafting.conflict(),
            Self::Bench(it) => it.drafting().conflict(),
            Self::Doctor(_) | Self::Compile(_) => None,
        }
    }
}

/// The mean tokens that a round yields: one of its own, and up to all of its drafts.
pub(super) fn acceptance(text: &str) -> Result<f32, String> {
    let most = (Decoder::MAX_DRAFT_TOKENS + 1) as f32;
    let value = text.parse().ok().filter(|it| (1.0..=most).contains(it));
    value.ok_or_else(|| format!("give a number from 1 to {most}"))
}
