//! gpt-oss's Harmony, in which a reply is several messages. The header of each says what it is.
//!
//! ```text
//! <|channel|>analysis<|message|>The user asks about Oslo.<|end|><|start|>assistant
//! <|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
//! <|channel|>final<|message|>It rains.<|return|>
//! ```

use super::Format;
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json;
use crate::model::text::syntax::lark::{ANY, Lark, Unfit, literal};
use crate::model::text::syntax::layout::Start;
use crate::model::text::syntax::part::Part;

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
/// The last two are usually end tokens, which the parser is not given.
const ENDS: [&str; 3] = [END, "<|call|>", "<|return|>"];

pub(super) const FORMAT: Format = Format {
    signature: "to=functions.probe",
    openers: &[CHANNEL],
    closer: None,
    others: &[],
    may_be_bare: false,
    has_parallel_calls: false,
    read: |cursor| Box::pin(read(cursor)),
    grammar: call_rule,
    write: None,
};

/// What a prompt ends with to go on with the answer, after a message or at the start of a reply.
pub(crate) const NEXT_MESSAGE: &str = "<|start|>assistant";
pub(crate) const FINAL: &str = "<|channel|>final<|message|>";

enum Header {
    Reasoning,
    /// Words to the user before a call.
    Preamble,
    Answer,
    /// With its recipient.
    Call(String),
}

/// Reads a whole reply.
pub(in crate::model::text::syntax) async fn read(cursor: &mut Cursor) -> Option<()> {
    let mut header = match cursor.layout.start {
        Start::Turn => self::header(cursor).await,
        Start::Reasoning | Start::MoreReasoning => Some(Header::Reasoning),
        Start::Answer => Some(Header::Answer),
    };
    loop {
        match header {
            Some(Header::Reasoning) => cursor.give_until(Part::Reasoning, &ENDS).await?,
            Some(Header::Answer) if cursor.layout.has_output => {
                cursor.give_until(Part::Text, &[]).await?
            }
            Some(Header::Answer | Header::Preamble) => cursor.give_until(Part::Text, &ENDS).await?,
            Some(Header::Call(recipient)) if call(cursor, &recipient).await.is_some() => {}
            Some(Header::Call(_)) | None => {
                while cursor.is_in_call()
                    && !cursor.sees(&ENDS).await
                    && cursor.any().await.is_some()
                {}
                cursor.withdraw();
                cursor.give_until(Part::Text, &ENDS).await?;
            }
        }
        cursor.settle();
        header = self::header(cursor).await;
    }
}

/// Reads a header, and settles it unless it is a call's.
async fn header(cursor: &mut Cursor) -> Option<Header> {
    let mut has_marker = cursor.eat(START).await;
    if has_marker && cursor.eat("assistant").await {
        cursor.settle();
    }
    let mut channel = String::new();
    let mut recipient = None;
    loop {
        cursor.space().await;
        if cursor.eat(MESSAGE).await {
            break;
        } else if cursor.eat(CHANNEL).await {
            has_marker = true;
            channel = cursor.name().await;
        } else if cursor.eat("to=").await {
            recipient = Some(cursor.name().await);
        } else if has_marker && cursor.is_at_end().await && recipient.is_none() {
            // The reply was cut off between two messages.
            cursor.settle();
            return None;
        } else if !has_marker || !cursor.eat_any(&[CONSTRAIN, "json", "code"]).await {
            return None;
        }
    }
    if let Some(recipient) = recipient {
        return Some(Header::Call(recipient));
    }
    cursor.settle();
    Some(match &*channel {
        "analysis" => Header::Reasoning,
        "final" => Header::Answer,
        _ => Header::Preamble,
    })
}

async fn call(cursor: &mut Cursor, recipient: &str) -> Option<()> {
    let name = recipient.strip_prefix("functions.");
    cursor.announce(name.filter(|_| !cursor.layout.tools.is_empty())?)?;
    json::stream(cursor).await?;
    cursor.space().await;
    (cursor.sees(&ENDS).await || cursor.is_at_end().await).then_some(())?;
    cursor.end_call(None).await?;
    cursor.eat_any(&ENDS).await;
    Some(())
}

/// A call, after its `<|channel|>`.
fn call_rule(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let [constrain, message] = [CONSTRAIN, MESSAGE].map(|it| lark.marker(it));
    let between = lark.rule(&format!(r#"(" " {constrain}? "json")? {message}"#));
    lark.any_call(|lark, callee| {
        let head = literal(&format!("commentary to=functions.{}", callee.name));
        Ok(format!("{head} {between} {}", lark.json(callee.schema())?))
    })
}

/// The grammar of a whole reply, which ends with `call` or with `answer`.
pub(in crate::model::text::syntax) fn grammar(
    lark: &mut Lark<'_>,
    call: Option<&str>,
    answer: Option<&str>,
) -> String {
    let [start, channel, constrain, message] =
        [START, CHANNEL, CONSTRAIN, MESSAGE].map(|it| lark.marker(it));
    let body = format!(r#"{} {start} "assistant""#, lark.through(ANY, END));
    let mut endings = Vec::from_iter(call.map(|call| format!("{channel} {call}")));
    if let Some(answer) = answer {
        if lark.layout.start == Start::Answer {
            return answer.into();
        }
        endings.push(format!(
            r#"{channel} "final" (" " {constrain} "json")? {message} {answer}"#
        ));
    }
    if let Some(call) = call.filter(|_| answer == Some(ANY)) {
        endings.push(format!(
            r#"{channel} "commentary" {message} {body} {channel} {call}"#
        ));
    }
    let reasoning = match lark.layout.start {
        Start::Reasoning | Start::MoreReasoning => body,
        _ => format!(r#"({channel} "analysis" {message} {body})?"#),
    };
    format!("{reasoning} ({})", endings.join(" | "))
}
