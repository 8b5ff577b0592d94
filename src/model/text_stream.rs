//! Decodes tokens as they arrive, in pieces that join to the text of them all.
//!
//! A token may end inside a character, and its text may depend on the token before it. The
//! `tokenizers` crate's stream deals with both. This module adds what that lacks: runs of byte
//! tokens, the text that is left at the end, and a start after a prompt.

use std::mem;

use super::error::Result;
use super::tokenizer::Tokenizer;

/// Turns tokens into text one at a time, never splitting a character.
///
/// For a stream from [`Tokenizer::stream`], the pieces from [`push`](Self::push) and
/// [`finish`](Self::finish) join to what [`Tokenizer::decode`] gives for the same tokens.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// SentencePiece decodes a run of byte tokens as one, and a single bad byte spoils it all. So
    /// a run waits here until it ends.
    byte_run: Vec<u32>,
    /// The state of `step_decode_stream`: the latest tokens, the text of those that have been
    /// given out, and how many those are.
    window: Vec<u32>,
    given_text: String,
    given_tokens: usize,
}

impl Tokenizer {
    /// Starts decoding a sequence token by token.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            byte_run: Vec::new(),
            window: Vec::new(),
            given_text: String::new(),
            given_tokens: 0,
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
        if !prompt.iter().any(|&it| self.visible_piece(it).is_some()) {
            return Ok(stream);
        }
        // One token of whole characters stands for the prompt, so that no byte of the prompt can
        // merge with one that follows. If the prompt has none, any other does as well.
        let vocabulary = 0..self.vocab_size() as u32;
        for token in prompt.iter().rev().copied().chain(vocabulary) {
            if self.visible_piece(token).is_some_and(|it| !is_byte(&it))
                && !self.decode(&[token])?.contains(char::REPLACEMENT_CHARACTER)
            {
                stream.push(token)?;
                break;
            }
        }
        Ok(stream)
    }
}

impl TextStream<'_> {
    /// Adds a token and returns the text that it completes, which may be empty.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokenizer.check(&[token])?;
        let Some(piece) = self.tokenizer.visible_piece(token) else {
            return Ok(String::new());
        };
        self.byte_run.push(token);
        if is_byte(&piece) {
            return Ok(String::new());
        }
        // `DecodeStream` wraps this function, but takes one token a step and hides its window.
        let text = tokenizers::step_decode_stream(
            self.tokenizer.inner(),
            mem::take(&mut self.byte_run),
            true,
            &mut self.window,
            &mut self.given_text,
            &mut self.given_tokens,
        );
        text.map(Option::unwrap_or_default)
            .map_err(|cause| self.tokenizer.failed(cause))
    }

    /// Ends the sequence and returns the text that was held back.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn finish(self) -> Result<String> {
        let text = self
            .tokenizer
            .decode(&[self.window, self.byte_run].concat())?;
        Ok(text.get(self.given_text.len()..).unwrap_or_default().into())
    }
}

/// Whether a piece is SentencePiece's spelling of one byte.
fn is_byte(piece: &str) -> bool {
    piece.len() == "<0x00>".len() && piece.starts_with("<0x")
}
