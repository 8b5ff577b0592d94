//! `hipgraph chat`. One scheduler serves the whole conversation, so a turn reads only what is new.

use hipgraph::model::{
    self, ChatPrompt, Effort, Error, Finish, Message, Request, Scheduler, Tokenizer, Update,
};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::args::Chat;
use crate::console;
use crate::output::{Results, notice};
use crate::ranks::Ranks;
use crate::reply::Reply;
use crate::{Result, open};

const HELP: &str = "Ctrl-C stops a reply, /clear starts a new conversation, /help shows this, and \
                    /exit, /bye or Ctrl-D ends the chat.";

pub fn run(args: &Chat) -> Result {
    let device = open::device(&args.model.device)?;
    let checkpoint = open::checkpoint(&args.model.weights.model)?;
    let mut tokenizer = args.model.templating.tokenizer(&checkpoint)?;
    let mut conversation = Conversation {
        effort: args.model.templating.reasoning_effort,
        system: args.system.as_ref().map(Message::system),
        turns: Vec::new(),
    };
    // A model that cannot chat is refused before it loads.
    conversation.encode(&tokenizer, 0, "Hello")?;
    let mut request = Request::new([], args.max_tokens.unwrap_or(usize::MAX));
    checkpoint.apply_sampling(&mut request)?;
    args.sampling.apply(&mut request);

    let mut decoder =
        open::resident_decoder(&device, &Ranks::default(), &checkpoint, &args.model, 1)?;
    let context_tokens = decoder.context_tokens();
    tokenizer.limit_to_context(context_tokens);
    let mut scheduler = decoder.scheduler();
    let mut editor = DefaultEditor::new()?;
    notice!("{HELP}");
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(cause) => return Err(format!("cannot read standard input: {cause}").into()),
        };
        let question = line.trim_start_matches('\u{feff}').trim_end();
        editor.add_history_entry(question)?;
        match question.trim_start() {
            "" => {}
            "/clear" => conversation.turns.clear(),
            "/help" | "/?" => notice!("{HELP}"),
            "/exit" | "/bye" | "/quit" => return Ok(()),
            // Other lines that start with a slash are the model's, such as Qwen3's `/no_think`.
            _ => match conversation.prompt(&tokenizer, question, context_tokens) {
                Ok(prompt) => {
                    let reply = Reply::to_chat(&tokenizer, &prompt, Vec::new());
                    request.prompt = prompt.tokens;
                    let answer = console::stoppable(|| answer(&mut scheduler, reply, &request))?;
                    conversation.turns.push([Message::user(question), answer]);
                }
                Err(error) => notice!("error: {error}"),
            },
        }
    }
}

struct Conversation {
    effort: Option<Effort>,
    system: Option<Message>,
    /// Each question and its answer.
    turns: Vec<[Message; 2]>,
}

impl Conversation {
    fn encode<'a>(
        &self,
        tokenizer: &'a Tokenizer,
        first_turn: usize,
        question: &str,
    ) -> model::Result<ChatPrompt<'a>> {
        let earlier = (self.system.iter()).chain(self.turns[first_turn..].as_flattened());
        let messages = Vec::from_iter(earlier.cloned().chain([Message::user(question)]));
        let mut chat = model::Chat::new(messages);
        chat.effort = self.effort;
        tokenizer.prompt(&chat)
    }

    /// Forgets the oldest turns, if that is needed to leave a quarter of the context for the reply.
    fn prompt<'a>(
        &mut self,
        tokenizer: &'a Tokenizer,
        question: &str,
        context_tokens: usize,
    ) -> Result<ChatPrompt<'a>> {
        let alone = self
            .encode(tokenizer, self.turns.len(), question)?
            .tokens
            .len();
        if alone >= context_tokens {
            return Err(format!(
                "the message makes a prompt of {alone} tokens, and the context holds \
                 {context_tokens} with the reply; shorten it"
            )
            .into());
        }
        let mut forgotten = 0;
        let prompt = loop {
            match self.encode(tokenizer, forgotten, question) {
                prompt if forgotten == self.turns.len() => break prompt?,
                Ok(prompt) if prompt.tokens.len() <= context_tokens / 4 * 3 => break prompt,
                Ok(_) | Err(Error::PromptPastContext { .. }) => forgotten += 1,
                Err(error) => return Err(error.into()),
            }
        };
        if forgotten > 0 {
            notice!("The context is nearly full, so the conversation's start is forgotten.");
            self.turns.drain(..forgotten);
        }
        Ok(prompt)
    }
}

/// Prints the reply as it comes, until it ends or Ctrl-C is pressed, and returns it.
fn answer(
    scheduler: &mut Scheduler<'_>,
    mut reply: Reply<'_>,
    request: &Request,
) -> Result<Message> {
    let number = scheduler.submit(request.clone())?;
    let mut out = Results::new();
    let mut finish = None;
    while !scheduler.is_idle() && !console::interrupted() {
        for update in scheduler.step()? {
            match update {
                Update::Token(token) => {
                    let text = reply.push(&token)?.text;
                    write!(out, "{text}").and_then(|()| out.flush())?;
                    finish = token.finish;
                }
                Update::Failed { error, .. } => return Err(error.into()),
                _ => {}
            }
        }
    }
    scheduler.cancel(number);
    writeln!(out, "{}", reply.finish()?.text)?;
    match finish {
        Some(Finish::ContextFull) => notice!("The reply filled the context."),
        Some(Finish::MaxTokens) => {
            notice!("The reply was cut at --max-tokens {}.", request.max_tokens)
        }
        _ => {}
    }
    Ok(reply.into_message())
}
