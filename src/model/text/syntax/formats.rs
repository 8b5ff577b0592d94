//! The ways in which models write calls, and how a template's is recognised.

mod gemma;
mod granite;
pub(crate) mod harmony;
mod hermes;
mod llama;
mod mistral;
mod xml;

use std::fmt;
use std::pin::Pin;

use serde_json::Value;

use super::cursor::Cursor;
use super::lark::{Lark, Unfit};
use super::reasoning::Reasoning;

/// The tool of the conversation that [`format_of`] is given. Signatures spell it.
pub(crate) const PROBE_NAME: &str = "probe";

/// A reader at work. It gives `None` if what it reads is broken or cut off.
type Reading<'a> = Pin<Box<dyn Future<Output = Option<()>> + Send + 'a>>;
/// A tool's name, and a call's arguments.
type Call<'a> = (&'a str, Value);

/// One way of writing calls.
pub(crate) struct Format {
    /// A template of this format writes this for a call, or to explain calls, apart from white space.
    signature: &'static str,
    /// What starts a call. The first is the usual one.
    pub(super) openers: &'static [&'static str],
    /// What ends a call, if anything does.
    pub(super) closer: Option<&'static str>,
    /// Its other markers, which a vocabulary may have as tokens.
    others: &'static [&'static str],
    /// Whether the opener may be left out. A call is then the whole answer.
    pub(super) may_be_bare: bool,
    /// Whether a reply can have more than one call.
    pub(crate) has_parallel_calls: bool,
    /// Reads what follows an opener.
    pub(super) read: fn(&mut Cursor) -> Reading<'_>,
    /// The grammar of all that follows the first opener.
    pub(super) grammar: fn(&mut Lark<'_>) -> Result<String, Unfit>,
    /// Writes a reply's calls, for a template that explains the format and does not write it.
    pub(crate) write: Option<fn(&[Call<'_>]) -> String>,
}

impl Format {
    pub(crate) fn markers(&self) -> impl Iterator<Item = &'static str> {
        let listed = self.openers.iter().chain(self.others);
        listed.copied().chain(self.closer)
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Format").field(&self.signature).finish()
    }
}

/// The format of a template that has made `prompt` of a conversation with a call to [`PROBE_NAME`].
pub(crate) fn format_of(prompt: &str, reasoning: Option<&Reasoning>) -> Option<&'static Format> {
    let formats: &[&Format] = match reasoning.is_some_and(Reasoning::is_harmony) {
        true => &[&harmony::FORMAT],
        false => &[
            &xml::FORMAT,
            &hermes::FORMAT,
            &llama::FORMAT,
            &mistral::LIST,
            &mistral::FORMAT,
            &gemma::FORMAT,
            &granite::FORMAT,
        ],
    };
    let prompt = String::from_iter(prompt.split_whitespace());
    formats
        .iter()
        .copied()
        .find(|it| prompt.contains(it.signature))
}
