//! Writes the grammar of a reply, in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back. So free text and the marker that ends it
//! are one lazy terminal, unless the marker is a special token, which no text can match.

use std::fmt::Write;

use serde_json::{Value, json};

use super::layout::Layout;
use super::schema::{Schema, Texts};
use crate::model::text::tool::Tool;

/// A terminal for any text.
pub(super) const ANY: &str = "/(?s:.*)/";
/// The limit of any Lark grammar. It is checked here too, so that no more than this is ever built.
const MAX_BYTES: usize = 1 << 20;

/// Why there is no grammar for a tool's calls.
#[derive(Debug)]
pub(crate) struct Unfit {
    /// The tool's place in the chat's list.
    pub(crate) index: usize,
    pub(crate) cause: &'static str,
}

impl From<&'static str> for Unfit {
    fn from(cause: &'static str) -> Self {
        Self { index: 0, cause }
    }
}

/// A tool that the grammar allows a call to.
pub(crate) struct Callee {
    pub(crate) index: usize,
    pub(super) name: String,
    /// What the arguments are held to.
    pub(crate) parameters: Value,
}

impl Callee {
    /// The arguments fit the tool's schema if `is_enforced`, and are otherwise any object.
    pub(crate) fn new(index: usize, tool: &Tool, is_enforced: bool) -> Self {
        let mut parameters = match &tool.parameters {
            _ if !is_enforced => json!({}),
            Some(schema) => schema.clone(),
            None => json!({"properties": {}}),
        };
        parameters["type"] = "object".into();
        // Small models make up arguments if they may.
        if parameters.get("additionalProperties").is_none()
            && Schema::of(&parameters).properties().is_some()
        {
            parameters["additionalProperties"] = false.into();
        }
        let name = tool.name.clone();
        Self {
            index,
            name,
            parameters,
        }
    }

    pub(super) fn schema(&self) -> Schema<'_> {
        Schema::of(&self.parameters)
    }
}

/// A grammar that is being written. Its methods give expressions, and define what those name.
pub(super) struct Lark<'a> {
    pub(super) layout: &'a Layout,
    callees: &'a [Callee],
    /// Whether one call may follow another.
    is_parallel: bool,
    pub(super) text: String,
    names: usize,
}

impl<'a> Lark<'a> {
    pub(super) fn new(layout: &'a Layout, callees: &'a [Callee], is_parallel: bool) -> Self {
        Self {
            layout,
            callees,
            is_parallel,
            text: String::new(),
            names: 0,
        }
    }

    /// A name that no rule has yet.
    pub(super) fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.text, "{name}: {body}");
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.define(&name, body);
        name
    }

    pub(super) fn marker(&self, marker: &str) -> String {
        match self.layout.token_of(marker) {
            Some(token) => format!("<[{token}]>"),
            None => literal(marker),
        }
    }

    /// `text`, which is a terminal's body, up to and with the first `marker`.
    pub(super) fn through(&mut self, text: &str, marker: &str) -> String {
        if self.layout.token_of(marker).is_some() {
            return format!("{text} {}", self.marker(marker));
        }
        let name = self.name();
        self.define(
            &format!("{name}[lazy]"),
            &format!("{text} {}", literal(marker)),
        );
        name
    }

    /// One of the strings of `texts`, as it is, and then `padding` and `marker`.
    pub(super) fn bare_string(&mut self, texts: &Texts<'_>, padding: &str, marker: &str) -> String {
        let of_length = |range: &(u64, Option<u64>)| format!("/(?s:.{})/", repetition(*range));
        let options = texts.lengths.iter().map(of_length);
        let options = Vec::from_iter(options.chain(texts.listed.iter().map(|it| literal(it))));
        let (options, padding, closer) =
            (options.join(" | "), literal(padding), self.marker(marker));
        if self.layout.token_of(marker).is_some() {
            return format!(
                "{} {closer}",
                self.terminal(&format!("({options}) {padding}"))
            );
        }
        if texts.lengths.contains(&(0, None)) {
            return self.through(ANY, marker);
        }
        // A marker inside the string would end it for the parser, perhaps before it is long enough.
        let text = self.terminal(&format!("({options}) & ~({ANY} {closer} {ANY})"));
        self.terminal(&format!("{text} {padding} {closer}"))
    }

    /// With `$ref`, a small schema can make a huge grammar.
    pub(super) fn check_size(&self) -> Result<(), Unfit> {
        match self.text.len() {
            0..=MAX_BYTES => Ok(()),
            _ => Err("it takes the tools' grammar past the limit of 1 MiB".into()),
        }
    }

    /// A JSON value that fits `schema`.
    pub(super) fn json(&mut self, schema: Schema<'_>) -> Result<String, Unfit> {
        self.check_size()?;
        Ok(self.rule(&format!("%json {}", schema.alone())))
    }

    /// A call to any tool, given the expression for `each`.
    pub(super) fn any_call(
        &mut self,
        mut each: impl FnMut(&mut Self, &Callee) -> Result<String, Unfit>,
    ) -> Result<String, Unfit> {
        let mut options = Vec::new();
        for callee in self.callees {
            let index = callee.index;
            options.push(each(self, callee).map_err(|it| Unfit { index, ..it })?);
        }
        Ok(self.rule(&options.join(" | ")))
    }

    /// `call`, and if the reply may have several, more of them with `between` before each.
    pub(super) fn repeated(&mut self, call: &str, between: &str) -> String {
        let call = self.rule(call);
        match self.is_parallel {
            true => format!("{call} ({between} {call})*"),
            false => call,
        }
    }
}

/// An expression for exactly `text`.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// The operator that repeats what it follows between a least and a most number of times.
pub(super) fn repetition((least, most): (u64, Option<u64>)) -> String {
    format!(
        "{{{least},{}}}",
        most.map(|it| it.to_string()).unwrap_or_default()
    )
}
