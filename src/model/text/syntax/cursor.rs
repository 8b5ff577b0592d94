//! A place in a reply that is still being written.
//!
//! The readers of replies are `async` functions, so that each is written as if the whole reply were
//! there. One that needs a symbol which has not come yet is suspended, and the next token resumes
//! it. So nothing is read twice, and where the tokens end cannot change the result.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::task::Poll;

use serde::de::IgnoredAny;

use super::layout::Layout;
use super::part::Part;
use crate::model::text::tool::is_tool_name;

/// The unit in which a reply is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Symbol {
    Letter(char),
    /// A special token that is a marker.
    Marker(&'static str),
}

impl Symbol {
    fn spell(self, text: &mut String) {
        match self {
            Self::Letter(letter) => text.push(letter),
            Self::Marker(marker) => *text += marker,
        }
    }
}

/// A method that gives `None` has met something unexpected, or the end of the reply.
pub(crate) struct Cursor {
    pub(super) layout: Arc<Layout>,
    /// The reply ends when the sender is dropped.
    input: Receiver<Symbol>,
    output: Sender<Part>,
    /// Whether what is not settled may yet come out as text.
    is_holding_back: Arc<AtomicBool>,
    /// What has arrived and is not settled. It comes back as text if a call turns out broken.
    symbols: VecDeque<Symbol>,
    /// How many of those have been read.
    read: usize,
    /// The arguments so far, while a call is announced and not settled.
    arguments: Option<String>,
}

impl Cursor {
    pub(crate) fn new(
        layout: Arc<Layout>,
        input: Receiver<Symbol>,
        output: Sender<Part>,
        is_holding_back: Arc<AtomicBool>,
    ) -> Self {
        Self {
            layout,
            input,
            output,
            is_holding_back,
            symbols: VecDeque::new(),
            read: 0,
            arguments: None,
        }
    }

    /// The symbol after `skipped` more.
    async fn ahead(&mut self, skipped: usize) -> Option<Symbol> {
        poll_fn(move |_| {
            while self.symbols.len() <= self.read + skipped {
                match self.input.try_recv() {
                    Ok(symbol) => self.symbols.push_back(symbol),
                    Err(TryRecvError::Disconnected) => return Poll::Ready(None),
                    Err(TryRecvError::Empty) => {
                        let is_holding = !self.symbols.is_empty() && self.arguments.is_none();
                        self.is_holding_back.store(is_holding, Ordering::Relaxed);
                        return Poll::Pending;
                    }
                }
            }
            Poll::Ready(Some(self.symbols[self.read + skipped]))
        })
        .await
    }

    pub(super) async fn is_at_end(&mut self) -> bool {
        self.ahead(0).await.is_none()
    }

    /// The next symbol if it is a letter, without reading it.
    pub(super) async fn peek(&mut self) -> Option<char> {
        match self.ahead(0).await? {
            Symbol::Letter(letter) => Some(letter),
            Symbol::Marker(_) => None,
        }
    }

    /// Reads the next symbol if it is a letter that `is_wanted`.
    pub(super) async fn letter(&mut self, is_wanted: impl Fn(char) -> bool) -> Option<char> {
        let letter = self.peek().await.filter(|it| is_wanted(*it))?;
        self.read += 1;
        Some(letter)
    }

    /// Reads the next symbol, as text.
    pub(super) async fn any(&mut self) -> Option<String> {
        let mut text = String::new();
        self.ahead(0).await?.spell(&mut text);
        self.read += 1;
        Some(text)
    }

    /// Reads letters for as long as each `is_wanted`.
    pub(super) async fn letters(&mut self, is_wanted: fn(char) -> bool) -> String {
        let mut text = String::new();
        while let Some(letter) = self.letter(is_wanted).await {
            text.push(letter);
        }
        text
    }

    pub(super) async fn space(&mut self) -> String {
        self.letters(char::is_whitespace).await
    }

    /// Reads what may be a tool's name.
    pub(super) async fn name(&mut self) -> String {
        self.letters(|it| it.is_ascii_alphanumeric() || "_-.".contains(it))
            .await
    }

    /// How many symbols `text` takes, if it is next. A marker that is a special token is only that.
    async fn length_of(&mut self, text: &'static str) -> Option<usize> {
        if self.layout.token_of(text).is_some() {
            return (self.ahead(0).await? == Symbol::Marker(text)).then_some(1);
        }
        for (skipped, letter) in text.chars().enumerate() {
            if self.ahead(skipped).await? != Symbol::Letter(letter) {
                return None;
            }
        }
        Some(text.chars().count())
    }

    /// Whether one of `texts` is next.
    pub(super) async fn sees(&mut self, texts: &[&'static str]) -> bool {
        for text in texts {
            if self.length_of(text).await.is_some() {
                return true;
            }
        }
        false
    }

    /// Reads `text` if it is next.
    pub(super) async fn eat(&mut self, text: &'static str) -> bool {
        let length = self.length_of(text).await;
        self.read += length.unwrap_or(0);
        length.is_some()
    }

    /// Reads one of `texts` if it is next.
    pub(super) async fn eat_any(&mut self, texts: &[&'static str]) -> bool {
        for text in texts {
            if self.eat(text).await {
                return true;
            }
        }
        false
    }

    /// Reads any white space, and then `text`.
    pub(super) async fn expect(&mut self, text: &'static str) -> Option<()> {
        self.space().await;
        self.eat(text).await.then_some(())
    }

    /// As [`expect`](Self::expect), but the reply may end in place of `text`.
    pub(super) async fn expect_or_end(&mut self, text: &'static str) -> Option<()> {
        (self.expect(text).await.is_some() || self.is_at_end().await).then_some(())
    }

    /// Is done with all that has been read.
    pub(super) fn settle(&mut self) {
        self.symbols.drain(..self.read);
        self.read = 0;
    }

    /// Goes back to the first symbol that is not settled.
    pub(super) fn rewind(&mut self) {
        self.read = 0;
    }

    /// Gives out all that has been read as a part of this `kind`.
    pub(super) fn give(&mut self, kind: fn(String) -> Part) {
        let mut text = String::new();
        (self.symbols.range(..self.read)).for_each(|it| it.spell(&mut text));
        if !text.is_empty() {
            self.send(kind(text));
        }
        self.settle();
    }

    /// Gives out the reply up to one of `stops`, and reads that. The stop and the white space before
    /// it are left unsettled.
    pub(super) async fn give_until(
        &mut self,
        kind: fn(String) -> Part,
        stops: &[&'static str],
    ) -> Option<()> {
        loop {
            if !stops.is_empty() {
                self.space().await;
            }
            if self.eat_any(stops).await {
                return Some(());
            }
            let next = self.any().await;
            self.give(kind);
            next?;
        }
    }

    /// Starts a call.
    pub(super) fn announce(&mut self, name: &str) -> Option<()> {
        is_tool_name(name).then(|| {
            self.arguments = Some(String::new());
            self.send(Part::Call { name: name.into() });
        })
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.arguments.is_some()
    }

    /// Gives out more of the call's arguments.
    pub(super) fn add_json(&mut self, json: &str) {
        if let Some(arguments) = self.arguments.as_mut().filter(|_| !json.is_empty()) {
            *arguments += json;
            self.send(Part::Arguments(json.into()));
        }
    }

    /// Settles the call, if its arguments are a JSON object and its `closer` follows.
    pub(super) async fn end_call(&mut self, closer: Option<&'static str>) -> Option<()> {
        let arguments = self.arguments.as_ref().filter(|it| it.starts_with('{'))?;
        serde_json::from_str::<IgnoredAny>(arguments).ok()?;
        if let Some(closer) = closer {
            self.expect_or_end(closer).await?;
        }
        self.arguments = None;
        self.settle();
        Some(())
    }

    /// Gives back all that has been read of a call that is broken.
    pub(super) fn withdraw(&mut self) {
        match self.arguments.take() {
            Some(_) => self.give(Part::Malformed),
            None => self.give(Part::Text),
        }
    }

    fn send(&self, part: Part) {
        // The parser holds the receiver for as long as it runs the reader.
        _ = self.output.send(part);
    }
}
