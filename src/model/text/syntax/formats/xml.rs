//! The calls of Qwen3.5 and Qwen3-Coder. A string is written bare, so only the tool's schema tells
//! the string `12` from the number. Other values are JSON.
//!
//! ```text
//! <tool_call>
//! <function=weather>
//! <parameter=city>
//! Oslo
//! </parameter>
//! </function>
//! </tool_call>
//! ```

use serde_json::Value;

use super::{Call, Format};
use crate::model::text::json_type::type_of;
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json::{self, Quoting};
use crate::model::text::syntax::lark::{ANY, Lark, Unfit, literal};
use crate::model::text::syntax::schema::Schema;

const OPENER: &str = "<tool_call>";
const CLOSER: &str = "</tool_call>";
const END: &str = "</parameter>";
const END_LINE: &str = "\n</parameter>";

pub(super) const FORMAT: Format = Format {
    signature: "<tool_call><function=",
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
    cursor.expect("<function=").await?;
    let name = cursor.name().await;
    cursor.expect(">").await?;
    cursor.announce(&name)?;
    let layout = cursor.layout.clone();
    let parameters = layout.tool(&name).and_then(|it| it.parameters.as_ref());
    let schema = Schema::of(parameters.unwrap_or(&Value::Null));

    cursor.add_json("{");
    let mut comma = "";
    while cursor.expect("<parameter=").await.is_some() {
        let key = cursor.letters(is_in_key).await;
        cursor.expect(">").await?;
        cursor.eat("\n").await;
        cursor.add_json(&format!("{comma}\"{}\": ", json::escaped(&key)));
        value(cursor, schema.property(&key)).await?;
        comma = ", ";
    }
    cursor.expect("</function>").await?;
    cursor.add_json("}");
    cursor.end_call(Some(CLOSER)).await
}

fn is_in_key(letter: char) -> bool {
    !"<>\n".contains(letter)
}

/// Reads a value and the tag after it.
async fn value(cursor: &mut Cursor, schema: Schema<'_>) -> Option<()> {
    if let Some(texts) = schema.texts() {
        if texts.has_null
            && cursor
                .eat_any(&["null\n</parameter>", "None\n</parameter>"])
                .await
        {
            cursor.add_json("null");
            return Some(());
        }
        cursor.add_json("\"");
        while !cursor.eat_any(&[END_LINE, END]).await {
            let text = cursor.any().await?;
            cursor.add_json(&json::escaped(&text));
        }
        cursor.add_json("\"");
    } else if !schema.may_be("string") && cursor.sees(&["[", "{"]).await {
        json::stream(cursor).await?;
        cursor.expect(END).await?;
    } else {
        // What it is shows only at its end. A JSON string may spell the tag, but has no line feed.
        let mut text = String::new();
        let mut quoting = Quoting::default();
        while !(cursor.eat(END_LINE).await || !quoting.is_in_string && cursor.eat(END).await) {
            let more = cursor.any().await?;
            more.chars().for_each(|it| quoting.pass(it));
            text += &more;
        }
        cursor.add_json(&typed(&text, schema));
    }
    Some(())
}

/// `text` as JSON: the value that it spells, unless the schema would rather have a string.
fn typed(text: &str, schema: Schema<'_>) -> String {
    // The template prints these as Python does.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    match serde_json::from_str::<Value>(json) {
        Ok(value) if schema.may_be(type_of(&value)) || !schema.may_be("string") => json.into(),
        _ => Value::from(text).to_string(),
    }
}

fn grammar(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let call = lark.any_call(|lark, callee| {
        let head = literal(&format!("<function={}>\n", callee.name));
        Ok(format!("{head} {}", parameters(lark, callee.schema())?))
    })?;
    let (opener, closer) = (lark.marker(OPENER), lark.marker(CLOSER));
    let call = format!(r#""\n" {call} "</function>\n" {closer}"#);
    Ok(lark.repeated(&call, &format!(r#""\n" {opener}"#)))
}

fn parameters(lark: &mut Lark<'_>, schema: Schema<'_>) -> Result<String, Unfit> {
    if schema.is_any_object() {
        let value = lark.through(ANY, END);
        return Ok(format!(r#"(/<parameter=[^<>\n]+>\n/ {value} "\n")*"#));
    }
    let cause = "this model's calls need a schema with plain `properties` at its top, with no `<`, \
                 `>` or line feed in their names";
    let properties = schema.properties();
    let properties = properties.filter(|all| all.iter().all(|it| it.name.chars().all(is_in_key)));
    let mut expression = String::new();
    for property in properties.ok_or(cause)? {
        lark.check_size()?;
        let value = match property.schema.texts() {
            Some(mut texts) => {
                texts.listed.extend(texts.has_null.then_some("null"));
                lark.bare_string(&texts, "\n", END)
            }
            None => format!("{} {}", lark.json(property.schema)?, literal(END_LINE)),
        };
        let head = literal(&format!("<parameter={}>\n", property.name));
        let times = if property.is_required { "" } else { "?" };
        expression += &format!(r#"({head} {value} "\n"){times} "#);
    }
    Ok(expression)
}

fn write(calls: &[Call<'_>]) -> String {
    let each = |(name, arguments): &Call<'_>| {
        let mut text = format!("{OPENER}\n<function={name}>\n");
        for (key, value) in arguments.as_object().into_iter().flatten() {
            let value = value
                .as_str()
                .map_or_else(|| value.to_string(), String::from);
            text += &format!("<parameter={key}>\n{value}{END_LINE}\n");
        }
        text + "</function>\n" + CLOSER
    };
    Vec::from_iter(calls.iter().map(each)).join("\n")
}
