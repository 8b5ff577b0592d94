//! The vocabulary as a trie of bytes, which a grammar walks to find the tokens that it allows.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{
    ApproximateTokEnv, INVALID_TOKEN, SimpleVob, TokEnv, TokRxInfo, TokTrie,
};

use super::Tokenizer;
use crate::model::error::{Error, Result};

/// The trie cannot hold a longer token, so a grammar never allows one.
const MAX_TOKEN_BYTES: usize = 1024;

/// What all grammars of one tokenizer share.
pub(crate) struct TokenTrie {
    /// Holds the trie, and ready masks for large classes of tokens, such as all that fit in a
    /// JSON string.
    pub(crate) factory: ParserFactory,
    pub(crate) end_tokens: Vec<u32>,
    /// The tokens that start with a space.
    pub(crate) spaced: SimpleVob,
}

impl TokenTrie {
    pub(crate) fn tokens(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }
}

impl Tokenizer {
    /// The trie, which the first call builds.
    pub(crate) fn trie(&self) -> Result<Arc<TokenTrie>> {
        let built = self.trie.get_or_init(|| self.build_trie().map(Arc::new));
        built
            .clone()
            .map_err(|cause| Error::InvalidConstraint { cause })
    }

    fn build_trie(&self) -> Result<TokenTrie, String> {
        if self.end_tokens.is_empty() {
            return Err("the model has no end token, so it could not end its reply".into());
        }
        let words = (0..self.vocab_size as u32).map(|token| self.trie_bytes(token));
        let words: Vec<_> = words.collect::<Result<_>>().map_err(|it| it.to_string())?;
        let built = catch_unwind(AssertUnwindSafe(|| {
            // llguidance is told of no end token, since the matcher adds those to its masks.
            let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, INVALID_TOKEN), &words);
            let mut spaced = trie.alloc_token_set();
            for (token, word) in words.iter().enumerate() {
                spaced.set(token, word.starts_with(b" "));
            }
            // With this kind of environment, masks allow every spelling of a forced text.
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            let mut factory = ParserFactory::new_simple(&environment)?;
            factory.quiet();
            Ok(TokenTrie {
                factory,
                end_tokens: self.end_tokens.clone(),
                spaced,
            })
        }));
        built.map_err(|cause| format!("the vocabulary does not fit in a trie: {cause}"))
    }

    /// A special or end token has its name behind a byte that is never in UTF-8, so that it matches
    /// no text. A token without bytes is not in the trie.
    fn trie_bytes(&self, token: u32) -> Result<Vec<u8>> {
        const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let mut bytes = self.token_bytes(token)?;
        if bytes.is_empty() || bytes.len() >= MAX_TOKEN_BYTES || bytes.contains(&MARKER) {
            bytes.clear();
        } else if self.special_name(token).is_some() || self.end_tokens.contains(&token) {
            bytes.insert(0, MARKER);
        }
        Ok(bytes)
    }
}
