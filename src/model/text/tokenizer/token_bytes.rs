//! The bytes of one token, which need not be whole characters. All decoding starts here.

use tokenizers::Decoder;

use super::Tokenizer;
use crate::model::Result;

/// How a vocabulary spells bytes, found by trying its decoder.
#[derive(Clone, Copy)]
pub(super) struct Spelling {
    /// Each letter stands for a byte, as `Ġ` does for a space.
    is_byte_level: bool,
    /// A token such as `<0x0A>` is that byte.
    has_byte_tokens: bool,
    /// Encoding puts a space before a text, so decoding takes one away.
    drops_first_space: bool,
}

impl Spelling {
    pub(super) fn of(inner: &tokenizers::Tokenizer) -> Self {
        let gives = |piece: &str, text| {
            let decoded = inner.get_decoder().map(|it| it.decode(vec![piece.into()]));
            matches!(decoded, Some(Ok(it)) if it == text)
        };
        Self {
            is_byte_level: gives("aĠb", "a b"),
            has_byte_tokens: gives("<0x41>", "A"),
            drops_first_space: gives("▁a", "a") || gives("Ġa", "a"),
        }
    }
}

impl Tokenizer {
    /// What `token` adds to the middle of a text, or its name if it is a special token. A token that
    /// only pads the vocabulary has no bytes.
    ///
    /// # Errors
    ///
    /// If the token is past the model's vocabulary, or the tokenizer's decoder fails.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>> {
        self.check(&[token])?;
        if let Some(name) = self.special_name(token) {
            return Ok(name.into());
        }
        let Some(piece) = self.inner.id_to_token(token) else {
            return Ok(Vec::new());
        };
        if self.spelling.is_byte_level {
            // An added token is ordinary text, unless it shares the id of a single byte.
            let is_text = self.added(token).is_some() && piece.chars().count() > 1;
            let bytes: Option<Vec<u8>> = piece.chars().map(byte_level_byte).collect();
            return Ok(bytes.filter(|_| !is_text).unwrap_or_else(|| piece.into()));
        }
        if let Some(byte) = byte_token(&piece).filter(|_| self.spelling.has_byte_tokens) {
            return Ok(vec![byte]);
        }
        // A decoder treats a text's first token differently, so another goes before this one.
        let text = match self.inner.get_decoder() {
            Some(decoder) => decoder.decode(vec!["a".into(), piece]),
            None => Ok(format!("a {piece}")),
        };
        let text = text.map_err(|cause| self.failed(cause))?;
        Ok(text.strip_prefix('a').unwrap_or(&text).into())
    }

    /// The spelling of `token`, if it is a special token. Decoded text leaves those out.
    pub fn special_name(&self, token: u32) -> Option<&str> {
        let added = self.added(token).filter(|it| it.special);
        added.map(|it| &*it.content)
    }

    /// The special token that is spelt `name`, if the model has one.
    pub(crate) fn special_token(&self, name: &str) -> Option<u32> {
        let token = *self.inner.get_added_vocabulary().get_vocab().get(name)?;
        (self.special_name(token).is_some() && self.check(&[token]).is_ok()).then_some(token)
    }

    pub(crate) fn drops_first_space(&self) -> bool {
        self.spelling.drops_first_space
    }

    fn added(&self, token: u32) -> Option<&tokenizers::AddedToken> {
        let added = self.inner.get_added_vocabulary();
        added.get_added_tokens_decoder().get(&token)
    }
}

/// Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
fn byte_level_byte(letter: char) -> Option<u8> {
    let mut unprintable = (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    (u8::try_from(letter).ok()).or_else(|| unprintable.nth(letter as usize - 0x100))
}

fn byte_token(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}
