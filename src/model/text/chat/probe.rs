//! Finds out what a template can carry, and in which form, by rendering small conversations.
//!
//! Templates do not declare that, and most pass over what they do not know in silence.

use std::sync::OnceLock;

use serde_json::json;

use super::ChatTemplate;
use super::conversation::{CallForm, Conversation, ReasoningForm};
use super::message::{Message, ToolCall};
use crate::model::text::syntax::{Format, PROBE_NAME, format_of};
use crate::model::text::tool::Tool;

/// Texts that no template has of its own.
const WORDS: [&str; 4] = ["wordq0", "wordq1", "wordq2", "wordq3"];
/// An id that Mistral's templates take, and one that they refuse.
const SHORT_ID: &str = "abcdefgh1";
const LONG_ID: &str = "call_abcdefgh1";

/// Each is found when a chat first needs it.
#[derive(Default)]
pub(super) struct Probes {
    tools: OnceLock<ToolSupport>,
    reasoning: OnceLock<Option<ReasoningForm>>,
    late_system: OnceLock<bool>,
}

/// What a template does with tools, calls and results.
pub(crate) struct ToolSupport {
    pub(crate) format: Option<&'static Format>,
    /// What it makes of a conversation with all three.
    pub(crate) sample: String,
    pub(super) shows_tools: bool,
    /// It is `None` unless both calls and results reach the prompt.
    pub(super) call_form: Option<CallForm>,
    pub(super) takes_any_id: bool,
    /// Whether one message may have several calls.
    pub(super) takes_parallel_calls: bool,
    pub(super) takes_user_after_result: bool,
    /// Whether it writes the system message only if the last message is the user's.
    pub(super) drops_system_after_result: bool,
    /// Whether a message with calls may have both text and reasoning.
    pub(super) takes_text_and_reasoning: bool,
}

fn call(id: &str, word: &str) -> ToolCall {
    ToolCall {
        id: id.into(),
        name: PROBE_NAME.into(),
        arguments: json!({"key": word}).to_string(),
    }
}

fn calling(calls: &[ToolCall]) -> Message {
    Message::assistant("").with_calls(calls.into())
}

fn result(id: &str) -> Message {
    Message::tool(id, WORDS[1]).named(PROBE_NAME)
}

/// A question and then `rest`, with one tool.
fn with_tool(call_form: CallForm, rest: &[Message]) -> Conversation {
    let mut tool = Tool::new(PROBE_NAME);
    tool.description = Some(WORDS[3].into());
    let key = json!({"type": "string", "description": "A key."});
    tool.parameters =
        Some(json!({"type": "object", "properties": {"key": key}, "required": ["key"]}));
    let mut conversation = Conversation::of(&[&[Message::user("a")], rest].concat(), &[tool]);
    conversation.call_form = call_form;
    conversation
}

impl ChatTemplate {
    /// The prompt, if it has all of `words`.
    fn shows(&self, conversation: &Conversation, words: &[&str]) -> Option<String> {
        let prompt = self.render(conversation).ok();
        prompt.filter(|prompt| words.iter().all(|it| prompt.contains(it)))
    }

    pub(crate) fn tool_support(&self) -> &ToolSupport {
        self.probes.tools.get_or_init(|| self.probe_tools())
    }

    fn probe_tools(&self) -> ToolSupport {
        let [argument, answer, other, description] = WORDS;
        let exchange = [calling(&[call(SHORT_ID, argument)]), result(SHORT_ID)];
        let written = |form| {
            Some((
                form,
                self.shows(&with_tool(form, &exchange), &[argument, answer])?,
            ))
        };
        let with_tools = self.shows(&with_tool(CallForm::Object, &[]), &[description]);
        let explained = with_tools
            .as_ref()
            .and_then(|it| format_of(it, self.reasoning));

        // A template that expects a string prints a dictionary as Python does.
        let (call_form, sample) = written(CallForm::Object)
            .filter(|(_, prompt)| !prompt.contains(&format!("{{'key': '{argument}'}}")))
            .or_else(|| written(CallForm::String))
            .or_else(|| written(CallForm::Content(explained?)))
            .unzip();
        let form = call_form.unwrap_or_default();
        let takes = |messages: &[Message], word| {
            let mut conversation = with_tool(form, messages);
            conversation.reasoning_form = self.reasoning_form(form);
            self.shows(&conversation, &[word]).is_some()
        };
        let two_calls = calling(&[call(SHORT_ID, argument), call("abcdefgh2", other)]);
        let wordy = Message::assistant("b")
            .with_reasoning("c")
            .with_calls(vec![call(SHORT_ID, argument)]);
        let shows_system = |messages: &[Message]| {
            let mut conversation = with_tool(form, messages);
            conversation.messages.insert(0, Message::system(other));
            self.shows(&conversation, &[other]).is_some()
        };
        ToolSupport {
            drops_system_after_result: shows_system(&[]) && !shows_system(&exchange),
            format: sample.as_ref().and_then(|it| format_of(it, self.reasoning)),
            shows_tools: with_tools.is_some(),
            sample: sample.unwrap_or_default(),
            call_form,
            takes_any_id: takes(
                &[calling(&[call(LONG_ID, argument)]), result(LONG_ID)],
                answer,
            ),
            takes_parallel_calls: takes(&[two_calls, result(SHORT_ID), result("abcdefgh2")], other),
            takes_user_after_result: takes(
                &[&exchange[..], &[Message::user(other)]].concat(),
                other,
            ),
            takes_text_and_reasoning: takes(&[wordy, result(SHORT_ID)], answer),
        }
    }

    /// Most templates show only the reasoning since the last question, and some only before a call.
    fn reasoning_form(&self, call_form: CallForm) -> Option<ReasoningForm> {
        *self.probes.reasoning.get_or_init(|| {
            let thought = WORDS[2];
            let before_call = calling(&[call(SHORT_ID, WORDS[0])]).with_reasoning(thought);
            let before_text = Message::assistant("b").with_reasoning(thought);
            let conversations = [
                with_tool(call_form, &[before_call, result(SHORT_ID)]),
                Conversation::of(&[Message::user("a"), before_text, Message::user("c")], &[]),
            ];
            let keys = ["reasoning_content", "thinking", "reasoning"].map(ReasoningForm::Key);
            keys.into_iter().chain([ReasoningForm::Block]).find(|form| {
                conversations.iter().cloned().any(|mut conversation| {
                    conversation.reasoning_form = Some(*form);
                    // A template that expects a string prints a list of blocks whole.
                    let is_whole = |it: &str| {
                        ["'thinking': '", "\"thinking\": \""]
                            .iter()
                            .any(|key| it.contains(key))
                    };
                    self.shows(&conversation, &[thought])
                        .is_some_and(|it| !is_whole(&it))
                })
            })
        })
    }

    /// How it takes the reasoning of earlier replies, if it ever shows that.
    pub(super) fn takes_reasoning(&self) -> Option<ReasoningForm> {
        self.reasoning_form(self.tool_support().call_form.unwrap_or_default())
    }

    /// Whether it writes system messages other than the first.
    pub(super) fn takes_late_system(&self) -> bool {
        *self.probes.late_system.get_or_init(|| {
            let [first, second, late, _] = WORDS.map(Message::system);
            let messages = [
                first,
                second,
                Message::user("a"),
                Message::assistant("b"),
                late,
                Message::user("c"),
            ];
            self.shows(&Conversation::of(&messages, &[]), &WORDS[..3])
                .is_some()
        })
    }
}
