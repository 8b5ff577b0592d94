//! Turns the tokens of one choice into its events.
//!
//! Stop strings are looked for in the answer's text alone, and not in reasoning or calls.

use std::mem;

use hipgraph::model::{Finish, Part, ReplyParser, Result, TextStream, Token, Tokenizer};

use super::event::{Ending, Event, Usage};
use super::logprobs::{self, Logprob};
use super::task::{Form, Work};
use super::worker::Scores;
use crate::reply::Stops;

pub struct Sequence {
    tokenizer: &'static Tokenizer,
    /// `None` once it has been finished, or if no reply is wanted.
    reader: Option<Reader>,
    stops: Stops<'static>,
    /// If they are wanted: those that have not been given out. They wait while text is held back,
    /// since they would show the start of a stop string.
    logprobs: Option<Vec<Logprob>>,
    /// The prompt's text and tokens, until they have been echoed.
    echo: Option<(String, Vec<u32>)>,
    has_begun: bool,
    section: Section,
    /// The calls that have not been withdrawn.
    calls: usize,
    /// Tokens that brought no part. They count as the next part's.
    silent_tokens: usize,
}

/// What the last part belonged to.
#[derive(Clone, Copy, PartialEq)]
enum Section {
    Reasoning,
    Text,
    Call,
}

enum Reader {
    Raw(TextStream<'static>),
    Chat(ReplyParser<'static>),
}

impl Reader {
    fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        match self {
            Self::Raw(stream) => Ok(vec![Part::Text(stream.push(token)?)]),
            Self::Chat(parser) => parser.push(token),
        }
    }

    fn finish(self) -> Result<Vec<Part>> {
        match self {
            Self::Raw(stream) => Ok(vec![Part::Text(stream.finish()?)]),
            Self::Chat(parser) => parser.finish(),
        }
    }
}

impl Sequence {
    pub fn new(
        work: &Work,
        prompt: &[u32],
        form: &Form,
        tokenizer: &'static Tokenizer,
    ) -> Result<Self> {
        let (reader, echo) = match form {
            Form::Chat(prompt) => (Reader::Chat(prompt.parser()), None),
            Form::Raw { echo } => (Reader::Raw(tokenizer.stream_after(prompt)?), echo.clone()),
        };
        let mut logprobs = work.logprobs.then(Vec::new);
        if let (Some(logprobs), Some(_)) = (&mut logprobs, &echo) {
            logprobs.push(Logprob::new(prompt[0], None, tokenizer)?);
        }
        Ok(Self {
            tokenizer,
            reader: work.wants_reply.then_some(reader),
            stops: Stops::new(work.stops.clone()),
            logprobs,
            echo: echo.map(|text| (text, prompt.into())),
            has_begun: false,
            section: Section::Text,
            calls: 0,
            silent_tokens: 0,
        })
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Takes the scores of the prompt's next token.
    pub fn push_prompt(&mut self, scores: Scores) -> Result<()> {
        if let (Some(logprobs), Some((_, prompt))) = (&mut self.logprobs, &self.echo) {
            let token = prompt[logprobs.len()];
            logprobs.push(Logprob::new(token, Some(scores), self.tokenizer)?);
        }
        Ok(())
    }

    /// Takes the reply's next token, and counts it in `usage`.
    pub fn push(&mut self, token: Token, scores: Scores, usage: &mut Usage) -> Result<Vec<Event>> {
        self.has_begun = true;
        let mut events = self.take_echo();
        let Some(reader) = &mut self.reader else {
            events.push(Event::End(Ending::Length));
            return Ok(events);
        };
        usage.completion_tokens += 1;
        // An end token adds no text, even if it is an ordinary word.
        let is_end_token = token.finish == Some(Finish::EndToken);
        let (mut parts, mut special) = (Vec::new(), None);
        if !is_end_token {
            parts = reader.push(token.id)?;
            special = self.tokenizer.special_name(token.id);
            self.silent_tokens += 1;
            if let Some(waiting) = &mut self.logprobs {
                waiting.push(Logprob::new(token.id, Some(scores), self.tokenizer)?);
            }
        }
        if token.finish.is_some() {
            parts.extend(self.finish_reader()?);
        }
        if !parts.is_empty() {
            let tokens = mem::take(&mut self.silent_tokens);
            if matches!(parts[0], Part::Reasoning(_)) {
                usage.reasoning_tokens += tokens;
            }
        }

        let first = events.len();
        let cut = self.translate(parts, special, token.finish.is_some(), &mut events)?;
        let ending = match &cut {
            None if !is_end_token => token.finish.map(|_| Ending::Length),
            _ if self.calls > 0 => Some(Ending::ToolCalls),
            Some(cut) => Some(Ending::Stop(self.stops.found_in(cut).into())),
            None => Some(Ending::EndToken),
        };
        let is_settled = ending.is_some() || (events.len() > first && !self.is_holding_back());
        if let Some(waiting) = self.logprobs.as_mut().filter(|_| is_settled) {
            logprobs::remove_from_end(waiting, cut.unwrap_or_default().as_bytes());
            events.insert(first, Event::Logprobs(mem::take(waiting)));
        }
        events.extend(ending.map(Event::End));
        Ok(events)
    }

    fn take_echo(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some((text, _)) = self.echo.take() {
            if let Some(logprobs) = &mut self.logprobs {
                logprobs::align_with(logprobs, &text);
                events.push(Event::Logprobs(mem::take(logprobs)));
            }
            events.extend((!text.is_empty()).then_some(Event::Text(text)));
        }
        events
    }

    /// Adds the events of one token's `parts`. If a stop string ends the reply, returns that and
    /// all the text after it.
    fn translate(
        &mut self,
        parts: Vec<Part>,
        special: Option<&'static str>,
        is_last: bool,
        events: &mut Vec<Event>,
    ) -> Result<Option<String>> {
        for part in parts {
            let (section, event) = match part {
                Part::Text(text) => {
                    self.section = Section::Text;
                    self.stops.push(&text);
                    continue;
                }
                Part::Reasoning(text) => (Section::Reasoning, Event::Reasoning(text)),
                Part::Call { name } => (
                    Section::Call,
                    Event::Call {
                        id: call_id(),
                        name,
                    },
                ),
                Part::Arguments(json) => (Section::Call, Event::Arguments(json)),
                Part::Malformed(text) => (Section::Text, Event::Malformed(text)),
            };
            // No stop string reaches across reasoning or a call.
            if let Some(cut) = self.release(true, events) {
                return Ok(Some(cut));
            }
            match event {
                Event::Call { .. } => self.calls += 1,
                Event::Malformed(_) => self.calls -= 1,
                _ => {}
            }
            self.section = section;
            events.push(event);
        }
        if let Some(name) = special.filter(|_| self.section == Section::Text) {
            self.stops.push_special(name);
        }
        let Some(cut) = self.release(is_last, events) else {
            return Ok(None);
        };
        let mut held = String::new();
        for part in self.finish_reader()? {
            if let Part::Text(text) = part {
                held += &text;
            }
        }
        if special != Some(&cut) {
            return Ok(Some(cut + &held));
        }
        // The stop string is this special token, so what the reader held back came before it.
        self.stops.push(&held);
        Ok(Some(self.release(true, events).unwrap_or_default() + &cut))
    }

    fn release(&mut self, is_last: bool, events: &mut Vec<Event>) -> Option<String> {
        let piece = self.stops.release(is_last);
        events.extend((!piece.text.is_empty()).then_some(Event::Text(piece.text)));
        piece.cut
    }

    fn finish_reader(&mut self) -> Result<Vec<Part>> {
        self.reader.take().map_or(Ok(Vec::new()), Reader::finish)
    }

    fn is_holding_back(&self) -> bool {
        self.stops.is_holding_back()
            || matches!(&self.reader, Some(Reader::Chat(parser)) if parser.is_holding_back())
    }
}

/// Nine letters and digits, since Mistral's templates take no other id back.
fn call_id() -> String {
    const SYMBOLS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let symbol = |_| char::from(SYMBOLS[crate::random() as usize % SYMBOLS.len()]);
    (0..9).map(symbol).collect()
}
