//! Calls that are written in JSON, as most formats' are.

use serde_json::Value;

use super::cursor::Cursor;
use super::lark::{Lark, Unfit, literal};

/// Knows which letters of a JSON text are in a string.
#[derive(Default)]
pub(super) struct Quoting {
    pub(super) is_in_string: bool,
    is_escaped: bool,
}

impl Quoting {
    pub(super) fn pass(&mut self, letter: char) {
        self.is_in_string ^= letter == '"' && !self.is_escaped;
        self.is_escaped = self.is_in_string && letter == '\\' && !self.is_escaped;
    }

    /// Whether JSON can go on with `letter`, roughly. It ends a broken value before the next marker.
    fn allows(&self, letter: char) -> bool {
        match self.is_in_string {
            true => letter >= ' ',
            false => letter != '<',
        }
    }
}

/// Reads a string, list or object, and gives each letter to `take`. It only finds the value's end.
async fn scan(cursor: &mut Cursor, mut take: impl FnMut(&mut Cursor, char)) -> Option<()> {
    cursor.space().await;
    cursor.peek().await.filter(|it| "\"[{".contains(*it))?;
    let mut quoting = Quoting::default();
    let mut depth = 0_usize;
    loop {
        let letter = cursor.letter(|it| quoting.allows(it)).await?;
        take(cursor, letter);
        quoting.pass(letter);
        match letter {
            _ if quoting.is_in_string => continue,
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            return Some(());
        }
    }
}

/// Reads a string, list or object as more of the call's arguments.
pub(super) async fn stream(cursor: &mut Cursor) -> Option<()> {
    scan(cursor, |cursor, letter| {
        cursor.add_json(letter.encode_utf8(&mut [0; 4]))
    })
    .await
}

async fn gather(cursor: &mut Cursor) -> Option<String> {
    let mut json = String::new();
    scan(cursor, |_, letter| json.push(letter)).await?;
    Some(json)
}

async fn string(cursor: &mut Cursor) -> Option<String> {
    cursor.space().await;
    cursor.peek().await.filter(|it| *it == '"')?;
    serde_json::from_str(&gather(cursor).await?).ok()
}

/// `text` as it is written inside a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// How sure it is that an object is meant as a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Intent {
    /// A marker has said so.
    Marked,
    /// It is one only if it names a tool and has arguments.
    Unmarked,
}

/// Reads `{"name": …, "arguments": …}`, in either order, and leaves the call to be ended.
pub(super) async fn call(cursor: &mut Cursor, intent: Intent) -> Option<()> {
    let mut name: Option<String> = None;
    // Arguments that could not be given out as they came.
    let mut held = None;
    cursor.expect("{").await?;
    loop {
        let key = string(cursor).await?;
        cursor.expect(":").await?;
        cursor.space().await;
        match &*key {
            "name" if name.is_none() => {
                let read = string(cursor).await?;
                let is_tool = intent == Intent::Marked || cursor.layout.tool(&read).is_some();
                name = Some(is_tool.then_some(read)?);
            }
            "arguments" | "parameters" if held.is_none() && !cursor.is_in_call() => {
                match (cursor.peek().await?, &name) {
                    ('{', Some(name)) => {
                        cursor.announce(name)?;
                        stream(cursor).await?;
                    }
                    ('{', None) => held = Some(gather(cursor).await?),
                    _ => held = Some(string(cursor).await?),
                }
            }
            "id" | "type" => drop(string(cursor).await?),
            _ => return None,
        }
        if cursor.expect(",").await.is_none() {
            break;
        }
    }
    cursor.expect("}").await?;
    if !cursor.is_in_call() {
        let arguments = held.or((intent == Intent::Marked).then(|| "{}".into()))?;
        cursor.announce(&name?)?;
        cursor.add_json(arguments.trim());
    }
    Some(())
}

/// Reads a list of calls.
pub(super) async fn list(cursor: &mut Cursor) -> Option<()> {
    cursor.expect("[").await?;
    loop {
        call(cursor, Intent::Marked).await?;
        cursor.end_call(None).await?;
        if cursor.expect(",").await.is_none() {
            return cursor.expect_or_end("]").await;
        }
    }
}

/// The grammar of what [`call`] reads. `more` follows the arguments.
pub(super) fn call_rule(lark: &mut Lark<'_>, more: &str) -> Result<String, Unfit> {
    lark.any_call(|lark, callee| {
        let head = literal(&format!(r#"{{"name": "{}", "arguments": "#, callee.name));
        Ok(format!(
            r#"{head} {} {more} "}}""#,
            lark.json(callee.schema())?
        ))
    })
}

/// The grammar of what [`list`] reads.
pub(super) fn list_rule(lark: &mut Lark<'_>, more: &str) -> Result<String, Unfit> {
    let call = call_rule(lark, more)?;
    Ok(format!(
        r#"" "? "[" {} "]""#,
        lark.repeated(&call, r#"", ""#)
    ))
}

/// What [`call`] reads, with the spaces that Python writes.
pub(super) fn write_call(name: &str, arguments: &Value) -> String {
    format!(
        r#"{{"name": {}, "arguments": {}}}"#,
        Value::from(name),
        spaced(arguments)
    )
}

fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(members) => {
            let members = (members.iter())
                .map(|(key, it)| format!("{}: {}", Value::from(&**key), spaced(it)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        _ => value.to_string(),
    }
}
