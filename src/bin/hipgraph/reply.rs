//! Turns a reply's tokens into text that ends before the first stop string.
//!
//! Text that may be the start of a stop string is held back until that is settled. A special token
//! is no part of the text, but a stop string that spells it whole sees it.

use hipgraph::model::{
    ChatPrompt, Finish, Message, ReplyParser, Result, TextStream, Token, Tokenizer,
};

use crate::reasoning::Showing;

pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    /// `None` once the reply has ended.
    decoding: Option<Decoding<'a>>,
    showing: Showing,
    stops: Stops<'a>,
}

enum Decoding<'a> {
    Plain(TextStream<'a>),
    Chat(ReplyParser<'a>),
}

/// What a token adds to a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Piece {
    pub text: String,
    /// If a stop string has ended the reply: that string, and the text that came after it.
    pub cut: Option<String>,
}

impl<'a> Reply<'a> {
    /// The text of the tokens as they are. It continues `raw_prompt`, which may be empty.
    pub fn plain(tokenizer: &'a Tokenizer, raw_prompt: &[u32], stops: Vec<String>) -> Result<Self> {
        Ok(Self {
            tokenizer,
            decoding: Some(Decoding::Plain(tokenizer.stream_after(raw_prompt)?)),
            showing: Showing::default(),
            stops: Stops::new(stops),
        })
    }

    /// A reply to a chat, with its reasoning set apart.
    pub fn to_chat(tokenizer: &'a Tokenizer, prompt: &ChatPrompt<'a>, stops: Vec<String>) -> Self {
        Self {
            tokenizer,
            decoding: Some(Decoding::Chat(prompt.parser())),
            // What is printed must fit the grammar's schema.
            showing: match prompt.grammar {
                Some(_) => Showing::only_the_answer(),
                None => Showing::default(),
            },
            stops: Stops::new(stops),
        }
    }

    /// An end token adds no text, even if it is an ordinary word.
    pub fn push(&mut self, token: &Token) -> Result<Piece> {
        if let Some(decoding) = &mut self.decoding
            && token.finish != Some(Finish::EndToken)
        {
            self.stops.push(&match decoding {
                Decoding::Plain(stream) => stream.push(token.id)?,
                Decoding::Chat(parser) => self.showing.text_of(parser.push(token.id)?),
            });
            if let Some(name) = self.tokenizer.special_name(token.id) {
                self.stops.push_special(name);
            }
        }
        match token.finish {
            Some(_) => self.finish(),
            None => Ok(self.stops.release(false)),
        }
    }

    /// Ends the reply, and gives what was held back.
    pub fn finish(&mut self) -> Result<Piece> {
        if let Some(decoding) = self.decoding.take() {
            self.stops.push(&match decoding {
                Decoding::Plain(stream) => stream.finish()?,
                Decoding::Chat(parser) => self.showing.text_of(parser.finish()?),
            });
        }
        Ok(self.stops.release(true))
    }

    /// A reply to a chat, for its history.
    pub fn into_message(self) -> Message {
        self.showing.into_message()
    }
}

/// Looks for stop strings in a text that comes in pieces.
pub struct Stops<'a> {
    /// None is empty.
    strings: Vec<String>,
    /// What has not been released.
    text: String,
    /// The special tokens that some stop string spells, each with its place in `text`.
    specials: Vec<(usize, &'a str)>,
}

impl<'a> Stops<'a> {
    pub fn new(strings: Vec<String>) -> Self {
        Self {
            strings,
            text: String::new(),
            specials: Vec::new(),
        }
    }

    pub fn push(&mut self, text: &str) {
        self.text += text;
    }

    pub fn push_special(&mut self, name: &'a str) {
        if self.strings.iter().any(|stop| stop.contains(name)) {
            self.specials.push((self.text.len(), name));
        }
    }

    pub fn is_holding_back(&self) -> bool {
        !self.text.is_empty()
    }

    /// The stop string that a [`Piece::cut`] starts with.
    pub fn found_in(&self, cut: &str) -> &str {
        let found = self.strings.iter().filter(|stop| cut.starts_with(*stop));
        found.min_by_key(|stop| stop.len()).map_or("", |stop| stop)
    }

    /// The text with the special tokens that `stop` spells, and the place in `self.text` of each of
    /// its bytes and of its end.
    fn seen_by(&self, stop: &str) -> (String, Vec<usize>) {
        let mut seen = self.text.clone();
        let mut places = Vec::from_iter(0..=seen.len());
        for &(at, name) in self.specials.iter().rev() {
            if stop.contains(name) {
                seen.insert_str(at, name);
                places.splice(at..at, std::iter::repeat_n(at, name.len()));
            }
        }
        (seen, places)
    }

    /// Takes out all that is known to be no part of a stop string.
    pub fn release(&mut self, is_last: bool) -> Piece {
        let mut matches = Vec::new();
        let mut settled = self.text.len();
        for stop in &self.strings {
            let (seen, places) = self.seen_by(stop);
            if let Some(at) = seen.find(stop) {
                matches.push((places[at + stop.len()], places[at], seen[at..].to_owned()));
            }
            let mut starts = seen.char_indices().map(|(at, _)| at);
            if !is_last && let Some(at) = starts.find(|at| stop.starts_with(&seen[*at..])) {
                settled = settled.min(places[at]);
            }
        }
        // The first to be complete counts, so the result does not depend on where tokens end.
        if let Some((_, start, cut)) = matches.into_iter().min() {
            self.specials.clear();
            let text = std::mem::take(&mut self.text)[..start].into();
            let cut = Some(cut);
            return Piece { text, cut };
        }
        self.specials.retain(|(at, _)| *at >= settled);
        self.specials.iter_mut().for_each(|(at, _)| *at -= settled);
        let text = self.text.drain(..settled).collect();
        Piece { text, cut: None }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SPECIAL: &str = "<a>";

    /// The text up to the first stop string, found by growing it a character at a time.
    fn expected(tokens: &[String], stops: &[String]) -> (String, bool) {
        let mut so_far = String::new();
        // `$` stands for the special token.
        for character in tokens.concat().replace(SPECIAL, "$").chars() {
            so_far.push(character);
            let before = |stop: &String| {
                let seen = match stop.contains(SPECIAL) {
                    true => so_far.clone(),
                    false => so_far.replace('$', ""),
                };
                Some(
                    seen.strip_suffix(&stop.replace(SPECIAL, "$"))?
                        .replace('$', ""),
                )
            };
            if let Some(before) = stops.iter().filter_map(before).min_by_key(String::len) {
                return (before, true);
            }
        }
        (so_far.replace('$', ""), false)
    }

    proptest! {
        #[test]
        fn a_stop_string_is_found_wherever_the_tokens_end(
            tokens in prop::collection::vec("[abé]{0,3}|<a>", 1..10),
            stops in prop::collection::vec("([abé]|<a>){1,4}", 0..3),
        ) {
            let (mut held, mut given, mut stopped) = (Stops::new(stops.clone()), String::new(), false);
            for (at, token) in tokens.iter().enumerate() {
                match &**token {
                    SPECIAL => held.push_special(SPECIAL),
                    text => held.push(text),
                }
                let piece = held.release(at + 1 == tokens.len());
                given += &piece.text;
                let is_open = |stop: &String| stop.replace(SPECIAL, "").starts_with(&held.text);
                prop_assert!(held.text.is_empty() || stops.iter().any(is_open));
                stopped = piece.cut.is_some();
                if stopped {
                    break;
                }
            }
            prop_assert_eq!((given, stopped), expected(&tokens, &stops));
        }
    }
}
