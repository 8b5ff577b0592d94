//! The four fields that constrain an answer, as a [`Constraint`].

use hipgraph::model::Constraint;
use serde_json::{Value, json};

use super::body::{Body, ResponseFormat, StructuredOutputs};
use crate::serve::failure::Failure;
use crate::serve::other_fields::{IN_FORMAT, NONE};

const MAX_CHOICES: usize = 1024;

/// Takes the constraint out of `body`, and gives it with the name of its field.
pub fn take(body: &mut Body) -> Result<(&'static str, Option<Constraint>), Failure> {
    let mut given = Vec::new();
    if let Some(format) = body.response_format.take() {
        given.extend(response_format(format)?.map(|it| ("response_format", it)));
    }
    if let Some(value) = body.json_schema.take() {
        given.push(("json_schema", schema("json_schema", value)?));
    }
    if let Some(text) = body.grammar.take().filter(|it| !it.is_empty()) {
        given.push(("grammar", grammar(text)));
    }
    if let Some(outputs) = body.structured_outputs.take() {
        given.extend(structured_outputs(outputs)?);
    }
    if let [(first, _), (second, _), ..] = given[..] {
        let expected = format!("left out, since `{first}` constrains the answer too");
        return Err(Failure::invalid(second, &expected));
    }
    let (field, constraint) = given.pop().unzip();
    Ok((field.unwrap_or("response_format"), constraint))
}

fn response_format(format: ResponseFormat) -> Result<Option<Constraint>, Failure> {
    IN_FORMAT.check("response_format.", &format.others)?;
    let (field, given) = match format.json_schema {
        Some(named) => {
            IN_FORMAT.check("response_format.json_schema.", &named.others)?;
            ("response_format.json_schema.schema", named.schema)
        }
        None => ("response_format.schema", format.schema),
    };
    match (format.kind.as_deref(), given) {
        (None | Some("text"), None) => Ok(None),
        (Some("json_object"), None) => Ok(Some(any_object())),
        (Some("json_object"), Some(given)) if given == json!({}) => Ok(Some(any_object())),
        (Some("json_object" | "json_schema"), Some(given)) => schema(field, given).map(Some),
        (Some("json_schema"), None) => {
            let field = "response_format.json_schema.schema";
            Err(Failure::invalid(field, "a JSON schema"))
        }
        _ => {
            let expected = "json_object, json_schema, or text with no schema";
            Err(Failure::invalid("response_format.type", expected))
        }
    }
}

fn structured_outputs(
    given: StructuredOutputs,
) -> Result<Vec<(&'static str, Constraint)>, Failure> {
    NONE.check("structured_outputs.", &given.others)?;
    let json = |value| match value {
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        value => value,
    };
    let json = (given.json.map(json)).map(|it| schema("structured_outputs.json", it));
    let all = [
        ("structured_outputs.json", json.transpose()?),
        (
            "structured_outputs.json_object",
            given.json_object.filter(|it| *it).map(|_| any_object()),
        ),
        (
            "structured_outputs.regex",
            given.regex.map(Constraint::Regex),
        ),
        (
            "structured_outputs.choice",
            given.choice.map(choice).transpose()?,
        ),
        ("structured_outputs.grammar", given.grammar.map(grammar)),
    ];
    Ok(all
        .into_iter()
        .filter_map(|(field, it)| Some((field, it?)))
        .collect())
}

fn any_object() -> Constraint {
    Constraint::JsonSchema(json!({"type": "object"}))
}

fn schema(field: &str, value: Value) -> Result<Constraint, Failure> {
    match value.is_object() {
        true => Ok(Constraint::JsonSchema(value)),
        false => Err(Failure::invalid(field, "a JSON schema, which is an object")),
    }
}

/// GBNF defines a rule with `name ::=`, and Lark with `name:`.
fn grammar(text: String) -> Constraint {
    let is_in_name = |it: char| it.is_alphanumeric() || it.is_whitespace() || "-_".contains(it);
    let is_gbnf_rule = |line: &str| line.trim_start_matches(is_in_name).starts_with("::=");
    match text.lines().any(is_gbnf_rule) {
        true => Constraint::Gbnf(text),
        false => Constraint::Lark(text),
    }
}

fn choice(texts: Vec<String>) -> Result<Constraint, Failure> {
    if !(1..=MAX_CHOICES).contains(&texts.len()) {
        let expected = format!("from 1 to {MAX_CHOICES} strings");
        return Err(Failure::invalid("structured_outputs.choice", &expected));
    }
    let escaped = |it: char| match it.is_alphanumeric() {
        true => it.to_string(),
        false => it.escape_unicode().to_string(),
    };
    let literals = texts
        .iter()
        .map(|text| String::from_iter(text.chars().map(escaped)));
    Ok(Constraint::Regex(Vec::from_iter(literals).join("|")))
}
