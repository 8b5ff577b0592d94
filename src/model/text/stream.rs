//! Turns the bytes of tokens into text, as they arrive or all at once.

use std::{fmt, mem};

use super::tokenizer::Tokenizer;
use crate::model::error::Result;

/// Turns tokens into text one at a time. Each character comes with the token that completes it.
///
/// For a stream from [`Tokenizer::stream`], the pieces from [`push`](Self::push) and
/// [`finish`](Self::finish) join to what [`Tokenizer::decode`] gives for the same tokens.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// Holds the bytes of an unfinished character.
    utf8: encoding_rs::Decoder,
    /// Whether the next byte is the text's first, and is left out if it is a space.
    drops_space: bool,
}

impl Tokenizer {
    /// The text of `tokens`, without special tokens. Bytes that form no character become U+FFFD.
    ///
    /// # Errors
    ///
    /// If a token is past the model's vocabulary, or the tokenizer's decoder fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let mut stream = self.stream();
        let text: Result<String> = tokens.iter().map(|&token| stream.push(token)).collect();
        Ok(text? + &stream.finish()?)
    }

    /// Starts decoding a sequence token by token.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            utf8: encoding_rs::UTF_8.new_decoder_without_bom_handling(),
            drops_space: self.drops_first_space(),
        }
    }

    /// Starts decoding the tokens that continue a raw `prompt`, so that the two read as one text.
    ///
    /// A SentencePiece vocabulary drops the space before the first word of a text. Here that
    /// space is kept. The prompt's own text is not given out.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn stream_after(&self, prompt: &[u32]) -> Result<TextStream<'_>> {
        self.check(prompt)?;
        let mut stream = self.stream();
        stream.drops_space &= prompt.iter().all(|&it| self.special_name(it).is_some());
        Ok(stream)
    }
}

impl TextStream<'_> {
    /// For tokens that continue a text.
    pub(super) fn keep_first_space(&mut self) {
        self.drops_space = false;
    }

    /// Adds a token and returns the text that it completes, which may be empty.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn push(&mut self, token: u32) -> Result<String> {
        let bytes = self.tokenizer.token_bytes(token)?;
        if bytes.is_empty() || self.tokenizer.special_name(token).is_some() {
            return Ok(String::new());
        }
        let is_dropped = mem::take(&mut self.drops_space) && bytes[0] == b' ';
        Ok(self.text_of(&bytes[usize::from(is_dropped)..], false))
    }

    /// Ends the sequence. Returns U+FFFD if it ends inside a character, and otherwise nothing.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn finish(mut self) -> Result<String> {
        Ok(self.text_of(&[], true))
    }

    fn text_of(&mut self, bytes: &[u8], is_last: bool) -> String {
        let room = self.utf8.max_utf8_buffer_length(bytes.len());
        let mut text = String::with_capacity(room.expect("a token is far smaller than memory"));
        // With that much room, it takes every byte.
        let _ = self.utf8.decode_to_string(bytes, &mut text, is_last);
        text
    }
}

impl fmt::Debug for TextStream<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TextStream").finish_non_exhaustive()
    }
}
