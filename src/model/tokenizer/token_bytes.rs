//! The bytes of one token, which need not be whole characters.

use tokenizers::Decoder;

use super::Tokenizer;
use crate::model::Result;

impl Tokenizer {
    /// What `token` adds to the middle of a text, or its name if it is a special token. A token that
    /// only pads the vocabulary has no bytes.
    ///
    /// # Errors
    ///
    /// If the token is past the model's vocabulary.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>> {
        self.check(&[token])?;
        let piece = self.inner.id_to_token(token).unwrap_or_default();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let bytes = if added.contains_key(&token) {
            None
        } else if self.is_byte_level() {
            piece.chars().map(byte_level_byte).collect()
        } else {
            Some(sentencepiece_bytes(&piece))
        };
        Ok(bytes.unwrap_or_else(|| piece.into()))
    }

    fn is_byte_level(&self) -> bool {
        let decoder = self.inner.get_decoder();
        decoder.is_some_and(|it| it.decode(vec!["aĠb".into()]).is_ok_and(|it| it == "a b"))
    }
}

/// Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
fn byte_level_byte(letter: char) -> Option<u8> {
    let mut unprintable = (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    (u8::try_from(letter).ok()).or_else(|| unprintable.nth(letter as usize - 0x100))
}

/// SentencePiece spells a space as `▁`, and a lone byte as `<0x0A>`.
fn sentencepiece_bytes(piece: &str) -> Vec<u8> {
    let digits = (piece.strip_prefix("<0x")).and_then(|it| it.strip_suffix('>'));
    let byte = digits.and_then(|it| u8::from_str_radix(it, 16).ok());
    byte.map_or_else(|| piece.replace('▁', " ").into(), |byte| vec![byte])
}
