//! Mistral's calls: a list until Mistral Small 3.1, and since then a marker before each.
//!
//! ```text
//! [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
//! [TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
//! ```
//!
//! The id is optional, and is not kept: the caller makes its own.

use super::Format;
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json;
use crate::model::text::syntax::lark::{Lark, Unfit, literal};

const OPENER: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";

pub(super) const FORMAT: Format = Format {
    signature: "[TOOL_CALLS]probe",
    openers: &[OPENER],
    closer: None,
    others: &[ID, ARGUMENTS],
    may_be_bare: false,
    has_parallel_calls: true,
    read: |cursor| Box::pin(read(cursor)),
    grammar,
    write: None,
};

pub(super) const LIST: Format = Format {
    signature: "[TOOL_CALLS][{",
    others: &[],
    read: |cursor| Box::pin(json::list(cursor)),
    grammar: |lark| json::list_rule(lark, r#"/, "id": "[a-zA-Z0-9]{9}"/?"#),
    ..FORMAT
};

async fn read(cursor: &mut Cursor) -> Option<()> {
    cursor.space().await;
    let name = cursor.name().await;
    if cursor.eat(ID).await {
        cursor.name().await;
    }
    cursor.eat(ARGUMENTS).await;
    cursor.space().await;
    cursor.sees(&["{"]).await.then_some(())?;
    cursor.announce(&name)?;
    json::stream(cursor).await?;
    cursor.end_call(None).await
}

fn grammar(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let [opener, id, arguments] = [OPENER, ID, ARGUMENTS].map(|it| lark.marker(it));
    let between = lark.rule(&format!("({id} /[a-zA-Z0-9]{{9}}/)? {arguments}"));
    let call = lark.any_call(|lark, callee| {
        Ok(format!(
            "{} {between} {}",
            literal(&callee.name),
            lark.json(callee.schema())?
        ))
    })?;
    Ok(lark.repeated(&call, &opener))
}
