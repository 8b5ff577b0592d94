//! Llama 3's calls. A reply is one call or none, and the marker before it is optional.
//!
//! ```text
//! <|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
//! ```

use super::Format;
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json::{self, Intent};
use crate::model::text::syntax::lark::{Lark, Unfit, literal};

pub(super) const FORMAT: Format = Format {
    signature: r#"<|end_header_id|>{"name":"probe","parameters":"#,
    openers: &["<|python_tag|>"],
    closer: None,
    others: &[],
    may_be_bare: true,
    has_parallel_calls: false,
    read: |cursor| Box::pin(read(cursor)),
    grammar,
    write: None,
};

async fn read(cursor: &mut Cursor) -> Option<()> {
    json::call(cursor, Intent::Unmarked).await?;
    cursor.end_call(None).await
}

fn grammar(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let rest = lark.any_call(|lark, callee| {
        let name = literal(&format!("\"{}\"", callee.name));
        let arguments = lark.json(callee.schema())?;
        Ok(format!(
            r#"{name} "," " "? "\"parameters\"" ":" " "? {arguments}"#
        ))
    })?;
    // These terminals end where JSON's do, so that an answer in JSON can start in the same way.
    Ok(format!(r#""{{" "\"name\"" ":" " "? {rest} "}}""#))
}
