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
/// The most that one place in a reply may have. Each optional property of an object takes four.
const MAX_EARLEY_ITEMS: usize = 10_000;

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

/// The classes of tokens that have a ready mask: white space, and the contents of a JSON string. Those
/// come in several lengths, so that little of the trie is left to walk near a string's `maxLength`.
fn slices() -> Vec<String> {
    let lengths = ["{1,3}", "{1,5}", "{1,7}", "{1,10}", "{1,30}", "+"];
    let contents = lengths.map(|length| format!(r#"[^"\\\x00-\x1F\x7F]{length}"#));
    Vec::from_iter([r"[\x20\x0A\x0D\x09]+".into()].into_iter().chain(contents))
}

impl Tokenizer {
    /// The trie, which the first call builds.
    pub(crate) fn trie(&self) -> Result<Arc<TokenTrie>> {
        let built = self.trie.get_or_init(|| self.build_trie().map(Arc::new));
        built
            .clone()
            .map_err(|cause| Error::InvalidConstraint { cause })
    }

    /// The token that a grammar means by a name such as `<|im_start|>` or `<think>`.
    pub(crate) fn token_in_grammar(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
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
            let mut factory = ParserFactory::new(&environment, Default::default(), &slices())?;
            factory.quiet().limits_mut().max_items_in_row = MAX_EARLEY_ITEMS;
            Ok(TokenTrie {
                factory,
                end_tokens: self.end_tokens.clone(),
                spaced,
            })
        }));
        built.map_err(|cause| format!("the vocabulary does not fit in a trie: {cause}"))
    }

    /// A token without bytes is not in the trie, so it matches no text.
    fn trie_bytes(&self, token: u32) -> Result<Vec<u8>> {
        let bytes = self.token_bytes(token)?;
        // The marker is a byte that UTF-8 never has, with which llguidance spells a token's id.
        let is_text = self.special_name(token).is_none()
            && !self.end_tokens.contains(&token)
            && !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER)
            && bytes.len() < MAX_TOKEN_BYTES;
        Ok(if is_text { bytes } else { Vec::new() })
    }
}
