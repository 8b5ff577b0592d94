//! Decodes tokens as they arrive, in pieces that join to the text of them all.
//!
//! A token may end inside a character, and its text may depend on the token before it. So text is
//! held back until no later token can change it, and decoded behind the piece given out last.

use super::error::Result;
use super::tokenizer::Tokenizer;

/// Turns tokens into text one at a time, never splitting a character.
///
/// The pieces from [`push`](Self::push) and [`finish`](Self::finish) join to what
/// [`Tokenizer::decode`] gives for the same tokens.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, then those held back.
    window: Vec<u32>,
    given_tokens: usize,
    /// The length of the last piece's tokens when decoded alone.
    given_bytes: usize,
}

impl Tokenizer {
    /// Starts decoding a sequence token by token.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            window: Vec::new(),
            given_tokens: 0,
            given_bytes: 0,
        }
    }
}

impl TextStream<'_> {
    /// Adds a token and returns the text that it completes, which may be empty.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn push(&mut self, token: u32) -> Result<String> {
        let Some(piece) = self.tokenizer.visible_piece(token)? else {
            return Ok(String::new());
        };
        self.window.push(token);
        // SentencePiece decodes a run of byte tokens as one, and a single bad byte spoils it all.
        if piece.len() == "<0x00>".len() && piece.starts_with("<0x") {
            return Ok(String::new());
        }
        let text = self.held_text()?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.given_tokens);
        self.given_tokens = self.window.len();
        self.given_bytes = self.tokenizer.decode(&self.window)?.len();
        Ok(text)
    }

    /// Ends the sequence and returns the text that was held back.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`].
    pub fn finish(self) -> Result<String> {
        self.held_text()
    }

    fn held_text(&self) -> Result<String> {
        let text = self.tokenizer.decode(&self.window)?;
        Ok(text.get(self.given_bytes..).unwrap_or_default().into())
    }
}
