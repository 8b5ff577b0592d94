//! Follows one reply through a grammar, and makes the mask of the tokens that may come next.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::earley::{BiasComputer, Parser};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use super::refusal::{invalid, refused};
use crate::model::error::Result;
use crate::model::text::tokenizer::TokenTrie;

/// Where one reply stands in its grammar. It is of no more use after an error.
pub(crate) struct Matcher {
    parser: Box<Parser>,
    /// Walks the trie.
    walker: Arc<dyn BiasComputer>,
    trie: Arc<TokenTrie>,
    /// Whether no text has come yet, and decoding will drop a space at its start, as SentencePiece
    /// does. The grammar does not see that space either.
    drops_space: bool,
    has_ended: bool,
}

impl Matcher {
    pub(super) fn new(
        compiled: TokenParser,
        trie: Arc<TokenTrie>,
        drops_space: bool,
    ) -> Result<Self> {
        if compiled.parser.grammar().lexer_spec().has_stop {
            return Err(invalid(
                "`stop=` is not supported, since a reply cannot take text back; use `suffix=`",
            ));
        }
        Ok(Self {
            parser: compiled.parser.into(),
            walker: compiled.bias_computer,
            trie,
            drops_space,
            has_ended: false,
        })
    }

    /// A copy with a lexer of its own. A plain clone would share it behind a lock.
    pub(super) fn fork(&self) -> Self {
        Self {
            parser: self.parser.deep_clone().into(),
            walker: self.walker.clone(),
            trie: self.trie.clone(),
            ..*self
        }
    }

    pub(super) fn vocab_size(&self) -> usize {
        self.trie.tokens().vocab_size()
    }

    /// Moves past `token`, which the last mask allowed.
    pub(crate) fn push(&mut self, token: u32) -> Result<()> {
        self.guarded(|this| {
            let is_end = this.trie.end_tokens.contains(&token);
            if is_end && (this.has_ended || this.parser.is_accepting()) {
                this.has_ended = true;
                return Ok(());
            }
            if this.has_ended || token as usize >= this.vocab_size() {
                return Err(invalid(format!("it does not allow token {token} here")));
            }
            let tokens = this.trie.tokens();
            let bytes = tokens.decode_raw(&[token]);
            let kept = bytes.strip_prefix(b" ").filter(|_| this.drops_space);
            this.drops_space &= tokens.token(token).is_empty();
            let applied = this.parser.apply_token(kept.unwrap_or(&bytes), token);
            applied.map(drop).map_err(refused)
        })
    }

    /// The tokens that may come next: bit `t % 32` of word `t / 32` is set if token `t` may. It is
    /// never empty, and has all the end tokens if the reply may end.
    pub(crate) fn mask(&mut self) -> Result<Vec<u32>> {
        self.guarded(|this| {
            let may_end = this.has_ended || this.parser.is_accepting();
            let mut allowed = if this.has_ended || (may_end && !this.parser.can_advance()) {
                this.trie.tokens().alloc_token_set()
            } else {
                this.continuations()
            };
            if let Some(error) = this.parser.get_error() {
                return Err(refused(format!("it is too complex: {}", error.message())));
            }
            if may_end {
                (this.trie.end_tokens.iter()).for_each(|&token| allowed.allow_token(token));
            }
            if allowed.is_zero() {
                return Err(invalid("no token of the vocabulary can continue the reply"));
            }
            Ok(allowed.as_slice()[..this.vocab_size().div_ceil(32)].to_vec())
        })
    }

    fn continuations(&mut self) -> SimpleVob {
        let mut allowed = self.parser.compute_bias(&*self.walker, b"");
        if self.drops_space {
            allowed.sub(&self.trie.spaced);
            // This gives the tokens that start with a space, and fit without it.
            allowed.or(&self.parser.compute_bias(&*self.walker, b" "));
        }
        allowed
    }

    /// Turns a panic in llguidance into an error, so that it ends one request and not the batch.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| Ok(work(self)))).map_err(refused)?
    }
}
