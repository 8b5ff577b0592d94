//! Granite 3's calls.
//!
//! ```text
//! <|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
//! ```

use super::{Call, Format};
use crate::model::text::syntax::json;

const OPENER: &str = "<|tool_call|>";

pub(super) const FORMAT: Format = Format {
    signature: OPENER,
    // Granite 3.1 writes the second, whatever its template says.
    openers: &[OPENER, "<tool_call>"],
    closer: None,
    others: &[],
    may_be_bare: false,
    has_parallel_calls: true,
    read: |cursor| Box::pin(json::list(cursor)),
    grammar: |lark| json::list_rule(lark, ""),
    write: Some(write),
};

fn write(calls: &[Call<'_>]) -> String {
    let calls = (calls.iter()).map(|(name, arguments)| json::write_call(name, arguments));
    format!("{OPENER}[{}]", Vec::from_iter(calls).join(", "))
}
