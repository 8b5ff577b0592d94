//! Gemma 4's calls. They are like JSON, but a key is bare, and a string stands between two markers
//! with no escapes. Any part may also be plain JSON.
//!
//! ```text
//! <|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
//! ```

use std::collections::HashMap;

use serde_json::Value;

use super::Format;
use crate::model::text::syntax::cursor::Cursor;
use crate::model::text::syntax::json;
use crate::model::text::syntax::lark::{ANY, Lark, Unfit, literal, repetition};
use crate::model::text::syntax::schema::{Property, Schema};

const OPENER: &str = "<|tool_call>";
const CLOSER: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";

pub(super) const FORMAT: Format = Format {
    signature: "<|tool_call>call:probe{",
    openers: &[OPENER],
    closer: Some(CLOSER),
    others: &[QUOTE],
    may_be_bare: false,
    has_parallel_calls: true,
    read: |cursor| Box::pin(read(cursor)),
    grammar,
    write: None,
};

async fn read(cursor: &mut Cursor) -> Option<()> {
    cursor.expect("call:").await?;
    let name = cursor.name().await;
    cursor.expect("{").await?;
    cursor.announce(&name)?;
    cursor.add_json("{");
    // `end_call` checks that the pieces make JSON.
    let mut depth = 1_usize;
    while depth > 0 {
        cursor.space().await;
        if cursor.eat(QUOTE).await {
            cursor.add_json("\"");
            while !cursor.eat(QUOTE).await {
                let text = cursor.any().await?;
                cursor.add_json(&json::escaped(&text));
            }
            cursor.add_json("\"");
        } else if cursor.sees(&["\""]).await {
            json::stream(cursor).await?;
        } else if let Some(sign) = cursor.letter(|it| "{}[],:".contains(it)).await {
            depth = depth + usize::from("{[".contains(sign)) - usize::from("}]".contains(sign));
            cursor.add_json(&sign.to_string());
        } else {
            let word = cursor.letters(is_in_word).await;
            let json = match word.trim_end() {
                "" => return None,
                key if cursor.sees(&[":"]).await => Value::from(key).to_string(),
                // The template prints null as Python does.
                "None" => "null".into(),
                other => other.into(),
            };
            cursor.add_json(&json);
        }
    }
    cursor.end_call(Some(CLOSER)).await
}

/// Whether a bare key, number or constant can have `letter`.
fn is_in_word(letter: char) -> bool {
    !"{}[],:<\"".contains(letter)
}

fn grammar(lark: &mut Lark<'_>) -> Result<String, Unfit> {
    let any_object = any_object(lark);
    let call = lark.any_call(|lark, callee| {
        let mut values = Values {
            any_object: &any_object,
            rules: HashMap::new(),
            left: Vec::new(),
        };
        let arguments = values.rule(lark, callee.schema());
        while let Some((name, schema)) = values.left.pop() {
            lark.check_size()?;
            let body = values.body(lark, schema)?;
            lark.define(&name, &body);
        }
        Ok(format!(
            "{} {arguments}",
            literal(&format!("call:{}", callee.name))
        ))
    })?;
    let (opener, closer) = (lark.marker(OPENER), lark.marker(CLOSER));
    Ok(lark.repeated(&format!("{call} {closer}"), &opener))
}

fn any_object(lark: &mut Lark<'_>) -> String {
    let value = lark.name();
    let member = lark.rule(&format!(r#"/[\w$@.-]+:/ {value}"#));
    let object = lark.rule(&format!(r#""{{" ({member} ("," {member})*)? "}}""#));
    let list = format!(r#""[" ({value} ("," {value})*)? "]""#);
    let string = format!("{} {}", lark.marker(QUOTE), lark.through(ANY, QUOTE));
    let word = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/";
    lark.define(&value, &format!("{object} | {list} | {string} | {word}"));
    object
}

/// Makes one rule for each part of a schema, which may be recursive.
struct Values<'a> {
    any_object: &'a str,
    rules: HashMap<*const Value, String>,
    /// The rules that are named and not yet defined.
    left: Vec<(String, Schema<'a>)>,
}

impl<'a> Values<'a> {
    fn rule(&mut self, lark: &mut Lark<'_>, schema: Schema<'a>) -> String {
        let name = self.rules.entry(schema.node).or_insert_with(|| {
            let name = lark.name();
            self.left.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    fn body(&mut self, lark: &mut Lark<'_>, schema: Schema<'a>) -> Result<String, Unfit> {
        let branches = schema.branches();
        if branches
            .iter()
            .any(|it| !std::ptr::eq(it.node, schema.node))
        {
            return Ok(
                Vec::from_iter(branches.into_iter().map(|it| self.rule(lark, it))).join(" | "),
            );
        }
        if let Some(texts) = schema.texts() {
            let or_null = if texts.has_null { r#" | "null""# } else { "" };
            return Ok(format!(
                "{} {}{or_null}",
                lark.marker(QUOTE),
                lark.bare_string(&texts, "", QUOTE)
            ));
        }
        if let Some((items, (least, most))) = schema.items() {
            let item = self.rule(lark, items);
            let more = repetition((least.saturating_sub(1), most.map(|it| it - 1)));
            let more = if most == Some(1) {
                String::new()
            } else {
                format!(r#"("," {item}){more}"#)
            };
            let times = if least == 0 { "?" } else { "" };
            return Ok(format!(r#""[" ({item} {more}){times} "]""#));
        }
        match schema.properties() {
            Some(properties) => Ok(self.object(lark, properties)),
            None if schema.is_any_object() => Ok(self.any_object.into()),
            None => lark.json(schema),
        }
    }

    fn object(&mut self, lark: &mut Lark<'_>, mut properties: Vec<Property<'a>>) -> String {
        // The model has learnt to write its keys in order.
        properties.sort_by_cached_key(|it| it.name.to_lowercase());
        // The members from some place on: if none came before them, and if one did.
        let (mut first, mut later) = (literal("}"), literal("}"));
        for Property {
            name,
            schema,
            is_required,
        } in properties.into_iter().rev()
        {
            let is_bare = !name.is_empty() && name.trim() == name && name.chars().all(is_in_word);
            let key = if is_bare {
                name.into()
            } else {
                Value::from(name).to_string()
            };
            let member = format!(
                "{} {} {later}",
                literal(&(key + ":")),
                self.rule(lark, schema)
            );
            let or = |rest| {
                if is_required {
                    String::new()
                } else {
                    format!(" | {rest}")
                }
            };
            first = lark.rule(&format!("{member}{}", or(first)));
            later = lark.rule(&format!(r#""," {member}{}"#, or(later)));
        }
        format!(r#""{{" {first}"#)
    }
}
