//! Prints what `generate` makes, in the order of the prompts: the first that is unfinished streams,
//! and the others wait their turn.

use std::io::{Stdout, Write};

use hipgraph::Backend;
use hipgraph::model::{Finish, Request, TextStream, Token, Tokenizer};
use serde_json::json;

use crate::Result;
use crate::args::Generate;

pub struct Transcript<'a> {
    args: &'a Generate,
    requests: &'a [Request],
    tokenizer: Option<&'a Tokenizer>,
    answers: Vec<Vec<Token>>,
    /// The answer that is being printed, and how many of its tokens have been.
    current: (usize, usize),
    text: Option<TextStream<'a>>,
    out: Stdout,
}

impl<'a> Transcript<'a> {
    pub fn new(
        args: &'a Generate,
        requests: &'a [Request],
        tokenizer: Option<&'a Tokenizer>,
    ) -> Self {
        Self {
            args,
            requests,
            tokenizer,
            answers: vec![Vec::new(); requests.len()],
            current: (0, 0),
            text: None,
            out: std::io::stdout(),
        }
    }

    pub fn push(&mut self, token: Token) -> Result {
        self.answers[token.request].push(token);
        if self.args.json {
            return Ok(());
        }
        while let Some(&token) =
            (self.answers.get(self.current.0)).and_then(|it| it.get(self.current.1))
        {
            self.print(token)?;
        }
        Ok(self.out.flush()?)
    }

    fn print(&mut self, token: Token) -> Result {
        if self.current.1 == 0 {
            self.text = self.tokenizer.map(Tokenizer::stream);
            if self.current.0 > 0 {
                writeln!(self.out)?;
            }
        }
        let mut piece = self
            .text
            .as_mut()
            .map(|text| text.push(token.id))
            .transpose()?;
        self.current.1 += 1;
        if token.finish.is_some() {
            let rest = self.text.take().map(TextStream::finish).transpose()?;
            piece = piece.zip(rest).map(|(piece, rest)| piece + &rest);
            self.current = (self.current.0 + 1, 0);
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

    /// Ends a line that an interruption left open, or prints the JSON objects.
    pub fn finish(mut self, backend: Backend, counters: &hipgraph::Counters) -> Result {
        if !self.args.json {
            if self.current.1 > 0 && !self.args.logprobs {
                writeln!(self.out)?;
            }
            return Ok(());
        }
        for (request, answer) in self.requests.iter().zip(&self.answers) {
            let ids: Vec<u32> = answer.iter().map(|token| token.id).collect();
            let text = self
                .tokenizer
                .map(|tokenizer| tokenizer.decode(&ids))
                .transpose()?;
            let finish = match answer.last().and_then(|token| token.finish) {
                Some(Finish::EndToken) => "end_token",
                Some(Finish::ContextFull) => "context_full",
                Some(_) => "max_tokens",
                None => "interrupted",
            };
            let mut object = json!({
                "prompt_tokens": request.prompt,
                "tokens": ids,
                "text": text.unwrap_or_default(),
                "finish": finish,
                "backend": backend.to_string(),
                "captures": counters.captures,
                "replays": counters.replays,
            });
            if self.args.logprobs {
                object["logprobs"] = answer.iter().map(|token| token.logprob).collect();
            }
            writeln!(self.out, "{object}")?;
        }
        Ok(())
    }
}
