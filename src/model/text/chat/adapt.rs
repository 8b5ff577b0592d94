//! Rewrites a conversation into the form that its template takes, without losing any of it.

use std::collections::{HashMap, VecDeque};
use std::mem;

use twox_hash::XxHash3_64;

use super::ChatTemplate;
use super::conversation::{CallForm, Conversation, ReasoningForm};
use super::message::{Message, Role};
use super::probe::ToolSupport;
use crate::model::error::{Error, Result};

impl ChatTemplate {
    /// Refuses tools, calls and results that would not reach the model.
    pub(crate) fn adapt(&self, mut conversation: Conversation) -> Result<Conversation> {
        // A template that is simply broken fails every probe, and should say why.
        let lacks = |lack| {
            self.render(&Conversation::of(&[Message::user("a")], &[]))?;
            Err(Error::NoTools { lack })
        };
        if !conversation.tools.is_empty() && !self.tool_support().shows_tools {
            return lacks("has no place for tools");
        }
        let mut messages = mem::take(&mut conversation.messages);
        if messages.iter().skip(1).any(|it| it.role == Role::System) && !self.takes_late_system() {
            messages = fold_system(messages);
        }
        if messages.iter().any(|it| !it.reasoning.is_empty()) {
            conversation.reasoning_form = self.takes_reasoning();
        }
        conversation.messages = messages;
        if conversation.uses_tools() {
            let support = self.tool_support();
            let Some(call_form) = support.call_form else {
                return lacks("has no place for tool calls or their results");
            };
            if !conversation.tools.is_empty() && support.format.is_none() {
                return lacks("writes tool calls in a format that hipgraph cannot read");
            }
            if let (CallForm::Content(_), None) = (call_form, conversation.reasoning_form) {
                // Shown a call without its reasoning, SmolLM3 may make that call again and again.
                conversation.reasoning_form = self.reasoning.map(ReasoningForm::Content);
                keep_latest_reasoning(&mut conversation.messages);
            }
            conversation.call_form = call_form;
            conversation.messages = adapt_calls(conversation.messages, support);
        }
        Ok(conversation)
    }
}

fn join(first: &mut String, second: &str) {
    if !first.is_empty() && !second.is_empty() {
        *first += "\n\n";
    }
    *first += second;
}

/// Makes each system message after the first part of the message beside it. A turn of its own would
/// break the templates that want the user and the assistant to alternate.
fn fold_system(messages: Vec<Message>) -> Vec<Message> {
    let mut folded: Vec<Message> = Vec::new();
    // System text that came straight after a reply.
    let mut waiting = String::new();
    for mut message in messages {
        match (message.role, folded.last_mut()) {
            (Role::System, Some(last)) if last.role == Role::Assistant => {
                join(&mut waiting, &message.text)
            }
            (Role::System, Some(last)) => join(&mut last.text, &message.text),
            _ if waiting.is_empty() => folded.push(message),
            (Role::Assistant, _) => {
                folded.extend([Message::user(mem::take(&mut waiting)), message])
            }
            _ => {
                join(&mut waiting, &message.text);
                message.text = mem::take(&mut waiting);
                folded.push(message);
            }
        }
    }
    folded.extend((!waiting.is_empty()).then(|| Message::user(waiting)));
    folded
}

/// Leaves only the reasoning since the last question, as most templates do for themselves.
fn keep_latest_reasoning(messages: &mut [Message]) {
    let earlier = (messages.iter_mut().rev()).skip_while(|it| it.role != Role::User);
    earlier.for_each(|it| it.reasoning.clear());
}

fn adapt_calls(messages: Vec<Message>, support: &ToolSupport) -> Vec<Message> {
    let mut adapted: Vec<Message> = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        match adapted.last_mut() {
            Some(last)
                if last.role == Role::Tool
                    && matches!(message.role, Role::User | Role::System)
                    && !support.takes_user_after_result =>
            {
                join(&mut last.text, &message.text);
            }
            _ if message.calls.is_empty() => adapted.push(message),
            _ => {
                if !support.takes_text_and_reasoning && !message.reasoning.is_empty() {
                    join(&mut message.reasoning, &mem::take(&mut message.text));
                }
                let results = std::iter::from_fn(|| messages.next_if(|it| it.role == Role::Tool));
                add_exchange(&mut adapted, message, results, support);
            }
        }
    }
    if support.drops_system_after_result {
        move_system(&mut adapted);
    }
    if !support.takes_any_id {
        for message in &mut adapted {
            let ids = message.calls.iter_mut().map(|it| &mut it.id);
            ids.chain([&mut message.call_id]).for_each(shorten);
        }
    }
    adapted
}

/// After a result, puts the system message before the last question, where Mistral Nemo's template
/// wrote it until then.
fn move_system(messages: &mut Vec<Message>) {
    if let [system, between @ .., last] = &mut messages[..]
        && (system.role, last.role) == (Role::System, Role::Tool)
        && let Some(question) = between.iter_mut().rfind(|it| it.role == Role::User)
    {
        join(&mut system.text, &question.text);
        question.text = mem::take(&mut system.text);
        messages.remove(0);
    }
}

/// Adds a reply and its results. Those get their tools' names and the order of the calls, which is
/// all that pairs them in a template that writes no ids.
fn add_exchange(
    adapted: &mut Vec<Message>,
    mut reply: Message,
    results: impl Iterator<Item = Message>,
    support: &ToolSupport,
) {
    let mut places: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (place, call) in reply.calls.iter().enumerate() {
        places.entry(&call.id).or_default().push_back(place);
    }
    let mut answers = vec![None; reply.calls.len()];
    let mut strays = Vec::new();
    for result in results {
        match places
            .get_mut(&*result.call_id)
            .and_then(VecDeque::pop_front)
        {
            Some(place) => answers[place] = Some(result.named(&reply.calls[place].name)),
            None => strays.push(result),
        }
    }
    if support.takes_parallel_calls {
        adapted.push(reply);
        adapted.extend(answers.into_iter().flatten());
    } else {
        for (call, answer) in mem::take(&mut reply.calls).into_iter().zip(answers) {
            adapted.push(mem::replace(&mut reply, Message::assistant("")).with_calls(vec![call]));
            adapted.extend(answer);
        }
    }
    adapted.extend(strays);
}

/// Makes an id nine letters and digits, as Mistral's templates demand. The same id always gives the
/// same ones, so that a longer conversation finds its start in the prefix cache.
fn shorten(id: &mut String) {
    if id.len() != 9 || !id.bytes().all(|it| it.is_ascii_alphanumeric()) {
        *id = format!("{:09x}", XxHash3_64::oneshot(id.as_bytes()) >> 28);
    }
}
