//! Makes a [`Chat`] of a request's messages and tools.

use hipgraph::model::{Chat, Message, Tool, ToolCall, ToolChoice};
use serde_json::Value;

use super::body::{self, Body, Content, Function, Part};
use crate::serve::failure::Failure;
use crate::serve::fields::{effort, unsupported_type, with_paths};
use crate::serve::other_fields::{Harmless, IN_MESSAGE, IN_TOOL};

/// Takes the conversation out of `body`. Also gives the text of a last message that is continued.
pub fn take(body: &mut Body) -> Result<(Chat, Option<String>), Failure> {
    let given = (body.messages.take().filter(|it| !it.is_empty()))
        .ok_or_else(|| Failure::invalid("messages", "a list of at least one message"))?;
    let continued = continued_text(body, &given)?;
    let mut chat = Chat::new(each("messages", given, message)?);
    chat.continues_last = continued.is_some();
    chat.tools = each("tools", body.tools.take().unwrap_or_default(), tool)?;
    chat.tool_choice = tool_choice(body.tool_choice.as_ref())?;
    chat.parallel_tool_calls = body.parallel_tool_calls != Some(false);
    chat.variables = body.chat_template_kwargs.take().unwrap_or_default();
    if body.add_generation_prompt == Some(false) && !chat.continues_last {
        (chat.variables).insert("add_generation_prompt".into(), false.into());
    }
    if let Some(name) = body.reasoning_effort.as_ref().filter(|it| !it.is_empty()) {
        chat.effort = Some(effort("reasoning_effort", name)?);
    }
    Ok((chat, continued))
}

/// Reads each item of the list `field`. `read` gets what comes before the name of an item's field
/// in an error, such as `messages[0].`.
fn each<T, U>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    read: impl Fn(T, &str) -> Result<U, Failure>,
) -> Result<Vec<U>, Failure> {
    with_paths(field, items)
        .map(|(path, item)| read(item, &path))
        .collect()
}

/// The reply goes on with a last assistant message, as in llama.cpp, unless a field says otherwise.
fn continued_text(body: &Body, messages: &[body::Message]) -> Result<Option<String>, Failure> {
    let (last, earlier) = messages.split_last().expect("there is a message");
    let is_assistants = last.role.as_deref() == Some("assistant");
    let opens_turn = body.add_generation_prompt == Some(true);
    match body.continue_final_message.or(last.prefix) {
        Some(true) if opens_turn => {
            let expected = "false to continue the last message";
            Err(Failure::invalid("add_generation_prompt", expected))
        }
        Some(true) if !is_assistants => {
            let expected = "false unless the last message is the assistant's";
            Err(Failure::invalid("continue_final_message", expected))
        }
        Some(true) | None if is_assistants && !opens_turn => {
            text(last, &format!("messages[{}].", earlier.len())).map(Some)
        }
        _ => Ok(None),
    }
}

fn message(given: body::Message, path: &str) -> Result<Message, Failure> {
    let field = |key: &str| format!("{path}{key}");
    let role = match given.role.as_deref() {
        Some(role @ ("system" | "developer" | "user" | "assistant" | "tool")) => role,
        Some("function") => {
            return Err(Failure::unsupported(&field("role"), "a `function` message"));
        }
        _ => {
            let roles = "system, developer, user, assistant or tool";
            return Err(Failure::invalid(&field("role"), roles));
        }
    };
    IN_MESSAGE.check(path, &given.others)?;
    let text = text(&given, path)?;
    let calls = each(
        &field("tool_calls"),
        given.tool_calls.unwrap_or_default(),
        call,
    )?;
    let mut thoughts = [given.reasoning_content, given.reasoning]
        .into_iter()
        .flatten();
    let reasoning = thoughts.find(|it| !it.is_empty());
    if role != "assistant" && (reasoning.is_some() || !calls.is_empty()) {
        let expected = "assistant, in a message with tool calls or reasoning";
        return Err(Failure::invalid(&field("role"), expected));
    }
    let message = match (role, reasoning) {
        ("assistant", Some(it)) => Message::assistant(text)
            .with_calls(calls)
            .with_reasoning(it),
        ("assistant", None) => Message::assistant(text).with_calls(calls),
        ("user", _) => Message::user(text),
        // Its `name` is the tool's, which the call has too.
        ("tool", _) => {
            let id = given.tool_call_id;
            let id = id.ok_or_else(|| Failure::invalid(&field("tool_call_id"), "a string"))?;
            return Ok(Message::tool(id, text));
        }
        _ => Message::system(text),
    };
    Ok(match given.name.filter(|name| !name.is_empty()) {
        Some(name) => message.named(name),
        None => message,
    })
}

fn text(message: &body::Message, path: &str) -> Result<String, Failure> {
    let field = || format!("{path}content");
    match &message.content {
        Some(Content::Text(text)) => Ok(text.clone()),
        Some(Content::Parts(parts)) => Ok(each(&field(), parts, part_text)?.join("\n")),
        None if message.role.as_deref() == Some("assistant") => Ok(String::new()),
        None => Err(Failure::invalid(
            &field(),
            "a string or a list of text parts",
        )),
    }
}

fn part_text(part: &Part, path: &str) -> Result<String, Failure> {
    let field = |key| format!("{path}{key}");
    match part.kind.as_deref() {
        Some("text") => IN_MESSAGE.check(path, &part.others)?,
        kind @ Some(_) => return Err(unsupported_type(path, "a content part", kind)),
        None => return Err(Failure::invalid(&field("type"), "\"text\"")),
    }
    (part.text.clone()).ok_or_else(|| Failure::invalid(&field("text"), "a string"))
}

/// The function of a tool or a call, and its name.
fn function(
    given: body::Tool,
    path: &str,
    harmless: &Harmless,
) -> Result<(Function, String), Failure> {
    let field = |key| format!("{path}{key}");
    if let Some(kind) = given.kind.filter(|it| it != "function") {
        return Err(unsupported_type(path, "a tool", Some(&kind)));
    }
    let mut function =
        (given.function).ok_or_else(|| Failure::invalid(&field("function"), "an object"))?;
    harmless.check(path, &given.others)?;
    harmless.check(&field("function."), &function.others)?;
    let name = function.name.take();
    let name = name.ok_or_else(|| Failure::invalid(&field("function.name"), "a string"))?;
    Ok((*function, name))
}

fn tool(given: body::Tool, path: &str) -> Result<Tool, Failure> {
    let (function, name) = function(given, path, &IN_TOOL)?;
    let mut tool = Tool::new(name);
    tool.description = function.description;
    tool.parameters = function.parameters;
    tool.strict = function.strict == Some(true);
    Ok(tool)
}

fn call(mut given: body::Tool, path: &str) -> Result<ToolCall, Failure> {
    let id = given.id.take().unwrap_or_default();
    let (function, name) = function(given, path, &IN_MESSAGE)?;
    let arguments = match function.arguments {
        Some(Value::String(json)) => json,
        Some(object @ Value::Object(_)) => object.to_string(),
        None => "{}".into(),
        Some(_) => {
            let field = format!("{path}function.arguments");
            return Err(Failure::invalid(&field, "a string of JSON"));
        }
    };
    Ok(ToolCall {
        id,
        name,
        arguments,
    })
}

pub fn tool_choice(given: Option<&Value>) -> Result<ToolChoice, Failure> {
    let Some(given) = given else {
        return Ok(ToolChoice::Auto);
    };
    match (given.as_str(), given["function"]["name"].as_str()) {
        (Some("auto" | ""), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) if given["type"] == "function" => Ok(ToolChoice::Named(name.into())),
        _ => Err(Failure::invalid(
            "tool_choice",
            r#"auto, none, required or {"type": "function", "function": {"name": ...}}"#,
        )),
    }
}
