//! Hermes's calls, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 write too.
//!
//! ```text
//! <tool_call>
//! {"name": "weather", "arguments": {"city": "Oslo"}}
//! </tool_call>
//! ```

use super::{Call, Format};
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json::{self, Intent};
use crate::model::text::syntax::lark::{Lark, Unfit};

const OPENER: &str = "<tool_call>";
const CLOSER: &str = "</tool_call>";

pub(super) const FORMAT: Format = Format {
    signature: r#"<tool_call>{"name":"#,
    openers: &[OPENER],
    closer: Some(CLOSER),
    others: &[],
    may_be_bare: false,
    has_parallel_calls: true,
    read: |cursor| Box::pin(read(cursor)),
    grammar,
    write: Some(write),
};

async fn read(cursor: &mut Cursor) -> Option<()> {
    json::call(cursor, Intent::Marked).await?;
    cursor.end_call(Some(CLOSER)).await
}

fn grammar(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let call = json::call_rule(lark, "")?;
    let (opener, closer) = (lark.marker(OPENER), lark.marker(CLOSER));
    Ok(lark.repeated(
        &format!(r#""\n"? {call} "\n"? {closer}"#),
        &format!(r#""\n" {opener}"#),
    ))
}

fn write(calls: &[Call<'_>]) -> String {
    let each = |(name, arguments): &Call<'_>| {
        format!("{OPENER}\n{}\n{CLOSER}", json::write_call(name, arguments))
    };
    Vec::from_iter(calls.iter().map(each)).join("\n")
}
