//! Constrained output: a JSON schema, regex or grammar, compiled for one tokenizer.
//!
//! Every [`Constraint`] is checked and translated to Lark, which llguidance compiles. A [`Matcher`]
//! then follows one reply, and says which tokens may come next. What cannot be enforced is refused.

mod gbnf;
mod lark;
mod matcher;
mod refusal;
mod schema;
#[cfg(test)]
mod tests;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fmt, thread};

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::Value;

pub(crate) use self::matcher::Matcher;
use self::refusal::{invalid, refused};
use super::tokenizer::Tokenizer;
use crate::model::error::Result;

/// llguidance recurses once for each rule, group and property, which `lark` and `schema` count.
/// Only the part of the stack that is used takes memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// What the whole text of a reply must match. [`Tokenizer::grammar`] compiles it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// A JSON schema. `{"type": "object"}` allows any JSON object.
    JsonSchema(Value),
    /// A regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// A grammar in llguidance's dialect of Lark, which starts at the rule `start`.
    Lark(String),
    /// A grammar in llama.cpp's GBNF, which starts at the rule `root`.
    Gbnf(String),
}

impl Constraint {
    /// Lines of Lark that define the rule `name` as this constraint, for use in a larger grammar.
    /// The names of its own rules stay inside it.
    pub(crate) fn as_lark_rule(&self, name: &str) -> Result<String> {
        let nested = |lark: &str| format!("%lark {{\n{lark}\n}}");
        let body = match self {
            Self::JsonSchema(schema) => {
                schema::prepare(schema)?;
                format!("%json {schema}")
            }
            Self::Regex(regex) => lark::regex(regex)?,
            // The names of tokens are looked up when the larger grammar is compiled.
            Self::Lark(text) => lark::prepare(text, |_| Some(0)).map(|_| nested(text))?,
            Self::Gbnf(text) => nested(&gbnf::to_lark(text)?),
        };
        Ok(format!("{name}: {body}\n"))
    }

    /// The grammar that llguidance is given.
    fn prepare(&self, tokenizer: &Tokenizer) -> Result<TopLevelGrammar> {
        let token_id = |name: &str| tokenizer.token_in_grammar(name);
        let lark = match self {
            Self::JsonSchema(schema) => {
                return schema::prepare(schema).map(TopLevelGrammar::from_json_schema);
            }
            Self::Regex(regex) => format!("start: {}", lark::regex(regex)?),
            Self::Lark(text) => lark::prepare(text, token_id)?,
            Self::Gbnf(text) => lark::prepare(&gbnf::to_lark(text)?, token_id)?,
        };
        Ok(TopLevelGrammar::from_lark(lark))
    }
}

/// A compiled [`Constraint`], for any number of requests to the model whose tokenizer made it.
/// Cloning is cheap.
#[derive(Clone)]
pub struct Grammar {
    at_start: Arc<Matcher>,
}

impl Grammar {
    pub(crate) fn vocab_size(&self) -> usize {
        self.at_start.vocab_size()
    }

    /// A matcher for one reply. It shares no lock with any other.
    pub(crate) fn start(&self) -> Matcher {
        self.at_start.fork()
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

impl Tokenizer {
    /// Compiles `constraint` for a reply whose text comes from [`decode`](Self::decode) or
    /// [`stream`](Self::stream). The first call also indexes the vocabulary.
    ///
    /// # Errors
    ///
    /// [`InvalidConstraint`](crate::model::Error::InvalidConstraint) if it is malformed, is past a limit, allows no text, or has a
    /// keyword that cannot be enforced.
    pub fn grammar(&self, constraint: &Constraint) -> Result<Grammar> {
        self.grammar_after(constraint, &[])
    }

    /// As [`grammar`](Self::grammar), for a reply that continues a raw `prompt`, and whose text
    /// comes from [`stream_after`](Self::stream_after).
    ///
    /// # Errors
    ///
    /// As for that function.
    pub fn grammar_after(&self, constraint: &Constraint, prompt: &[u32]) -> Result<Grammar> {
        let is_first_text = prompt.iter().all(|&it| self.special_name(it).is_some());
        let drops_space = self.drops_first_space() && is_first_text;
        on_compiler_stack(|| {
            let grammar = constraint.prepare(self)?;
            let trie = self.trie()?;
            let parser = trie.factory.create_parser(grammar).map_err(refused)?;
            let mut matcher = Matcher::new(parser, trie, drops_space)?;
            // A grammar that cannot even start is refused here, and not in the middle of a batch.
            matcher.mask()?;
            Ok(Grammar {
                at_start: matcher.into(),
            })
        })
    }
}

/// Refuses a schema that [`Tokenizer::grammar`] would refuse, whatever the vocabulary.
pub(crate) fn check_schema(schema: &Value) -> Result<()> {
    on_compiler_stack(|| {
        let grammar = TopLevelGrammar::from_json_schema(schema::prepare(schema)?);
        let compile = || GrammarInit::Serialized(grammar).to_internal(None, Default::default());
        let compiled = catch_unwind(AssertUnwindSafe(compile));
        compiled.map(drop).map_err(refused)
    })
}

fn on_compiler_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let thread = (builder.spawn_scoped(scope, work))
            .map_err(|cause| invalid(format!("no thread could start to compile it: {cause}")))?;
        (thread.join()).unwrap_or_else(|it| panic::resume_unwind(it))
    })
}
