//! Takes a reply apart into reasoning, text and calls, as its tokens arrive.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Waker};

use super::stream::TextStream;
use super::syntax::{self, Cursor, Format, Layout, Part, Symbol};
use crate::model::error::Result;

/// Turns one reply's tokens into [`Part`]s. It comes from
/// [`ChatPrompt::parser`](crate::model::ChatPrompt::parser).
///
/// The parts do not depend on where the tokens end. Of the reply's text they leave out only the
/// markers, the white space around those, and other special tokens.
pub struct ReplyParser<'a> {
    stream: TextStream<'a>,
    layout: Arc<Layout>,
    symbols: Sender<Symbol>,
    reader: Reader,
}

/// [`syntax::read`], suspended until more of the reply comes.
struct Reader {
    reading: Pin<Box<dyn Future<Output = ()> + Send>>,
    parts: Receiver<Part>,
    is_holding_back: Arc<AtomicBool>,
}

impl<'a> ReplyParser<'a> {
    pub(super) fn new(
        stream: TextStream<'a>,
        layout: Arc<Layout>,
        format: Option<&'static Format>,
    ) -> Self {
        let (symbols, input) = mpsc::channel();
        let (output, parts) = mpsc::channel();
        let is_holding_back = Arc::new(AtomicBool::new(false));
        let cursor = Cursor::new(layout.clone(), input, output, is_holding_back.clone());
        let reading = Box::pin(syntax::read(cursor, format));
        let reader = Reader {
            reading,
            parts,
            is_holding_back,
        };
        Self {
            stream,
            layout,
            symbols,
            reader,
        }
    }

    /// Adds a token, other than the end token, and returns the parts that it settles.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`](crate::model::Tokenizer::decode).
    pub fn push(&mut self, token: u32) -> Result<Vec<Part>> {
        let text = self.stream.push(token)?;
        let marker = (self.layout.special_markers.iter()).find(|(it, _)| *it == token);
        let marker = marker.map(|(_, it)| Symbol::Marker(it));
        send(
            &self.symbols,
            text.chars().map(Symbol::Letter).chain(marker),
        );
        Ok(self.reader.resume())
    }

    /// Whether it has taken text that may yet come out as [`Part::Text`].
    pub fn is_holding_back(&self) -> bool {
        self.reader.is_holding_back.load(Ordering::Relaxed)
    }

    /// Ends the reply, and returns what was held back.
    ///
    /// # Errors
    ///
    /// Those of [`Tokenizer::decode`](crate::model::Tokenizer::decode).
    pub fn finish(mut self) -> Result<Vec<Part>> {
        send(
            &self.symbols,
            self.stream.finish()?.chars().map(Symbol::Letter),
        );
        drop(self.symbols);
        Ok(self.reader.resume())
    }
}

fn send(sender: &Sender<Symbol>, symbols: impl Iterator<Item = Symbol>) {
    for symbol in symbols {
        sender
            .send(symbol)
            .expect("the reader goes on until the sender is dropped");
    }
}

impl Reader {
    fn resume(&mut self) -> Vec<Part> {
        _ = (self.reading.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
        let mut parts = Vec::new();
        self.parts.try_iter().for_each(|it| it.add_to(&mut parts));
        parts
    }
}

impl fmt::Debug for ReplyParser<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyParser").finish_non_exhaustive()
    }
}
