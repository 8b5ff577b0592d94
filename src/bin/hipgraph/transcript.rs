//! Prints what `generate` makes, in the order of the prompts: the first that is unfinished streams,
//! and the others wait their turn. A JSON line is printed once its answer and those before it end.

use hipgraph::Backend;
use hipgraph::model::{ChatPrompt, Finish, Generation, Request, Token, Tokenizer};
use serde_json::json;

use crate::Result;
use crate::args::Generate;
use crate::output::Results;
use crate::reply::{Piece, Reply};

#[derive(Default)]
struct Answer<'a> {
    /// Each with the text that it completes.
    tokens: Vec<(Token, String)>,
    /// From its first token on, if there is a tokenizer.
    reply: Option<Box<Reply<'a>>>,
    /// Why it has ended, as `--json` says it.
    finish: Option<&'static str>,
}

pub struct Transcript<'a> {
    args: &'a Generate,
    requests: &'a [Request],
    /// Of each request, unless the prompts are raw.
    chats: &'a [ChatPrompt<'a>],
    tokenizer: Option<&'a Tokenizer>,
    backend: Backend,
    answers: Vec<Answer<'a>>,
    /// Why each printed answer ended.
    finishes: Vec<&'static str>,
    /// The first answer that is not wholly printed.
    current: usize,
    /// How many of its tokens are.
    printed_tokens: usize,
    out: Results,
}

impl<'a> Transcript<'a> {
    pub fn new(
        args: &'a Generate,
        requests: &'a [Request],
        chats: &'a [ChatPrompt<'a>],
        tokenizer: Option<&'a Tokenizer>,
        backend: Backend,
    ) -> Self {
        Self {
            args,
            requests,
            chats,
            tokenizer,
            backend,
            answers: requests.iter().map(|_| Answer::default()).collect(),
            finishes: Vec::new(),
            current: 0,
            printed_tokens: 0,
            out: Results::new(),
        }
    }

    /// Cancels the token's request if it completes a stop string.
    pub fn push(&mut self, token: Token, generation: &mut Generation<'_>) -> Result {
        let Piece { text, cut } = self.decode(token)?;
        let answer = &mut self.answers[token.request];
        answer.tokens.push((token, text));
        answer.finish = match token.finish {
            _ if cut.is_some() => {
                generation.cancel(token.request);
                Some("stop")
            }
            Some(Finish::EndToken) => Some("end_token"),
            Some(Finish::ContextFull) => Some("context_full"),
            Some(_) => Some("max_tokens"),
            None => None,
        };
        while let Some(answer) = self.answers.get(self.current) {
            match self.args.json {
                true if answer.finish.is_some() => self.print_object(generation)?,
                false if self.printed_tokens < answer.tokens.len() => self.print_token()?,
                _ => break,
            }
        }
        Ok(self.out.flush()?)
    }

    /// After an interruption, ends the open line, or prints the JSON objects that are left.
    pub fn finish(&mut self, generation: &Generation<'_>) -> Result {
        while self.args.json && self.current < self.answers.len() {
            self.print_object(generation)?;
        }
        if self.printed_tokens > 0 && !self.args.logprobs {
            let reply = self.answers[self.current].reply.as_mut();
            let held = reply.map(|it| it.finish()).transpose()?;
            writeln!(self.out, "{}", held.unwrap_or_default().text)?;
        }
        Ok(())
    }

    fn decode(&mut self, token: Token) -> Result<Piece> {
        let Some(tokenizer) = self.tokenizer else {
            return Ok(Piece::default());
        };
        let reply = match &mut self.answers[token.request].reply {
            Some(reply) => reply,
            none => {
                let stops = self.args.stop.clone();
                let reply = match self.chats.get(token.request) {
                    None => Reply::plain(tokenizer, &self.requests[token.request].prompt, stops)?,
                    // Each line shows its own token's text.
                    Some(_) if self.args.logprobs && !self.args.json => {
                        Reply::plain(tokenizer, &[], stops)?
                    }
                    Some(chat) => Reply::to_chat(tokenizer, chat, stops),
                };
                none.insert(Box::new(reply))
            }
        };
        Ok(reply.push(&token)?)
    }

    /// How many answers have ended for this reason, as `--json` says it.
    pub fn count(&self, finish: &str) -> usize {
        self.finishes.iter().filter(|it| **it == finish).count()
    }

    /// Moves on to the next answer, and returns this one.
    fn take_answer(&mut self) -> Answer<'a> {
        let answer = std::mem::take(&mut self.answers[self.current]);
        self.finishes.extend(answer.finish);
        (self.current, self.printed_tokens) = (self.current + 1, 0);
        answer
    }

    fn print_token(&mut self) -> Result {
        if self.printed_tokens == 0 && self.current > 0 {
            writeln!(self.out)?;
        }
        let answer = &self.answers[self.current];
        let (token, text) = &answer.tokens[self.printed_tokens];
        self.printed_tokens += 1;
        let is_last = answer.finish.is_some() && self.printed_tokens == answer.tokens.len();
        match (self.tokenizer, is_last) {
            _ if self.args.logprobs => {
                writeln!(self.out, "{}\t{:.4}\t{text:?}", token.id, token.logprob)
            }
            (Some(_), false) => write!(self.out, "{text}"),
            (Some(_), true) => writeln!(self.out, "{text}"),
            (None, false) => write!(self.out, "{},", token.id),
            (None, true) => writeln!(self.out, "{}", token.id),
        }?;
        if is_last {
            self.take_answer();
        }
        Ok(())
    }

    fn print_object(&mut self, generation: &Generation<'_>) -> Result {
        let (request, answer) = (&self.requests[self.current], self.take_answer());
        let (tokens, mut text): (Vec<Token>, String) = answer.tokens.into_iter().unzip();
        if let (None, Some(mut reply)) = (answer.finish, answer.reply) {
            text += &reply.finish()?.text;
        }
        let counters = generation.stats()?.counters;
        let mut object = json!({
            "prompt_tokens": request.prompt,
            "tokens": Vec::from_iter(tokens.iter().map(|token| token.id)),
            "text": text,
            "finish": answer.finish.unwrap_or("interrupted"),
            "backend": self.backend.to_string(),
            "captures": counters.captures,
            "replays": counters.replays,
            "drafted": tokens.last().map_or(0, |token| token.drafted),
            "accepted": tokens.last().map_or(0, |token| token.accepted),
        });
        if self.args.logprobs {
            object["logprobs"] = tokens.iter().map(|token| token.logprob).collect();
        }
        Ok(writeln!(self.out, "{object}")?)
    }
}
