//! Prints what `generate` makes, in the order of the prompts: the first that is unfinished streams,
//! and the others wait their turn. A JSON line is printed once its answer and those before it end.

use std::io::{Stdout, Write};

use hipgraph::Backend;
use hipgraph::model::{Finish, Generation, Request, TextStream, Token, Tokenizer};
use serde_json::json;

use crate::Result;
use crate::args::Generate;

pub struct Transcript<'a> {
    args: &'a Generate,
    requests: &'a [Request],
    tokenizer: Option<&'a Tokenizer>,
    backend: Backend,
    answers: Vec<Vec<Token>>,
    /// The first answer that is not wholly printed.
    current: usize,
    /// How many of its tokens are.
    printed_tokens: usize,
    text: Option<TextStream<'a>>,
    out: Stdout,
}

impl<'a> Transcript<'a> {
    pub fn new(
        args: &'a Generate,
        requests: &'a [Request],
        tokenizer: Option<&'a Tokenizer>,
        backend: Backend,
    ) -> Self {
        Self {
            args,
            requests,
            tokenizer,
            backend,
            answers: vec![Vec::new(); requests.len()],
            current: 0,
            printed_tokens: 0,
            text: None,
            out: std::io::stdout(),
        }
    }

    pub fn push(&mut self, token: Token, generation: &Generation<'_>) -> Result {
        self.answers[token.request].push(token);
        while let Some(answer) = self.answers.get(self.current) {
            match (answer.last(), answer.get(self.printed_tokens)) {
                (Some(last), _) if self.args.json && last.finish.is_some() => {
                    self.print_object(generation)?;
                }
                (_, Some(&next)) if !self.args.json => self.print_token(next)?,
                _ => break,
            }
        }
        Ok(self.out.flush()?)
    }

    /// After an interruption, ends the open line, or prints the JSON objects that are left.
    pub fn finish(mut self, generation: &Generation<'_>) -> Result {
        while self.args.json && self.current < self.answers.len() {
            self.print_object(generation)?;
        }
        if self.printed_tokens > 0 && !self.args.logprobs {
            writeln!(self.out)?;
        }
        Ok(())
    }

    /// Starts the text of the current answer. With no chat template, it continues the prompt's.
    fn text_stream(&self) -> Result<Option<TextStream<'a>>> {
        let start =
            |tokenizer: &'a Tokenizer| match self.args.raw || self.args.prompt_tokens.is_some() {
                true => tokenizer.stream_after(&self.requests[self.current].prompt),
                false => Ok(tokenizer.stream()),
            };
        Ok(self.tokenizer.map(start).transpose()?)
    }

    /// Moves on to the next answer, and returns the tokens of this one.
    fn take_answer(&mut self) -> Vec<Token> {
        let answer = std::mem::take(&mut self.answers[self.current]);
        (self.current, self.printed_tokens) = (self.current + 1, 0);
        answer
    }

    fn print_token(&mut self, token: Token) -> Result {
        if self.printed_tokens == 0 {
            self.text = self.text_stream()?;
            if self.current > 0 {
                writeln!(self.out)?;
            }
        }
        let mut piece = self
            .text
            .as_mut()
            .map(|text| text.push(token.id))
            .transpose()?;
        self.printed_tokens += 1;
        if token.finish.is_some() {
            let rest = self.text.take().map(TextStream::finish).transpose()?;
            piece = piece.zip(rest).map(|(piece, rest)| piece + &rest);
            self.take_answer();
        }
        let end = if token.finish.is_some() { "\n" } else { "" };
        Ok(match piece {
            _ if self.args.logprobs => {
                let piece = piece.unwrap_or_default();
                writeln!(self.out, "{}\t{:.4}\t{piece:?}", token.id, token.logprob)
            }
            Some(piece) => write!(self.out, "{piece}{end}"),
            None if end.is_empty() => write!(self.out, "{},", token.id),
            None => writeln!(self.out, "{}", token.id),
        }?)
    }

    fn print_object(&mut self, generation: &Generation<'_>) -> Result {
        let (request, stream) = (&self.requests[self.current], self.text_stream()?);
        let answer = self.take_answer();
        let mut text = String::new();
        if let Some(mut stream) = stream {
            for token in &answer {
                text += &stream.push(token.id)?;
            }
            text += &stream.finish()?;
        }
        let finish = match answer.last().and_then(|token| token.finish) {
            Some(Finish::EndToken) => "end_token",
            Some(Finish::ContextFull) => "context_full",
            Some(_) => "max_tokens",
            None => "interrupted",
        };
        let counters = generation.stats()?.counters;
        let mut object = json!({
            "prompt_tokens": request.prompt,
            "tokens": Vec::from_iter(answer.iter().map(|token| token.id)),
            "text": text,
            "finish": finish,
            "backend": self.backend.to_string(),
            "captures": counters.captures,
            "replays": counters.replays,
        });
        if self.args.logprobs {
            object["logprobs"] = answer.iter().map(|token| token.logprob).collect();
        }
        // One write, so that a process which is killed leaves no half of a line.
        Ok(self.out.write_all(format!("{object}\n").as_bytes())?)
    }
}
