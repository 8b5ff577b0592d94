//! Rewrites a JSON schema into the part of the language that llguidance enforces exactly.
//!
//! llguidance passes over unknown keywords, and over some known ones in certain company. So it gets
//! only what is listed here. Every value that the rewritten schema allows is valid for the original.

mod expansion;
mod numbers;
mod one_of;
mod strings;

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use self::numbers::{MAX_EXACT, bound};
use self::one_of::Prover;
use super::refusal::{check_bytes, invalid, shown};
use crate::model::error::{Error, Result};

/// The deepest nesting of JSON objects and arrays.
const MAX_DEPTH: usize = 100;
/// The most subschemas and required names together.
const MAX_PARTS: usize = 10_000;

/// Between two parts of JSON: a space, or a new line and its indentation. Since it is bounded, a
/// model cannot write white space for ever.
const WHITE_SPACE: &str = r" |\n[ \t]{0,64}";
/// There is no `\u`, with which an extra property could spell the name of a listed one.
const ESCAPES: &str = r#"nrbtf\""#;

/// Keywords that say nothing about which values are valid. Definitions are read where they are used.
const ANNOTATIONS: &str = "$anchor $comment $defs $id $schema contentEncoding contentMediaType \
    contentSchema default definitions deprecated description discriminator enumDescriptions \
    enumNames example examples id markdownDescription nullable propertyOrdering readOnly title \
    writeOnly";
/// Keywords that intersect a schema with others.
const COMBINERS: [&str; 5] = ["const", "enum", "$ref", "allOf", "anyOf"];

/// The schema to give llguidance for `root`.
pub(super) fn prepare(root: &Value) -> Result<Value> {
    if is_deeper(root, MAX_DEPTH) {
        return Err(invalid(format!(
            "the schema is nested more than {MAX_DEPTH} deep"
        )));
    }
    check_bytes(root.to_string().len())?;
    let mut rewriter = Rewriter {
        root,
        prover: Prover::new(root),
        targets: Vec::new(),
        indices: HashMap::new(),
        parts: 0,
        has_inner_id: false,
        has_ref: false,
    };
    let start = rewriter.define("#".into(), root, None);
    let mut definitions = Vec::new();
    while let Some((path, target, tag)) = rewriter.targets.get(definitions.len()).cloned() {
        definitions.push(rewriter.tagged(target, &path, tag)?);
    }
    if rewriter.has_inner_id && rewriter.has_ref {
        return Err(invalid(
            "`$id` is supported only at the top of a schema that has `$ref`",
        ));
    }
    expansion::check(&definitions)?;
    Ok(json!({
        "x-guidance": {"whitespace_pattern": WHITE_SPACE, "json_allowed_escapes": ESCAPES},
        "$ref": start,
        "$defs": definitions,
    }))
}

struct Rewriter<'a> {
    root: &'a Value,
    prover: Prover<'a>,
    /// The root and all that a `$ref` points to: the path, the schema, and the tag to require of it.
    /// Each becomes `#/$defs/<index>`.
    targets: Vec<(String, &'a Value, Option<&'a str>)>,
    indices: HashMap<(*const Value, Option<&'a str>), usize>,
    parts: usize,
    has_inner_id: bool,
    has_ref: bool,
}

impl<'a> Rewriter<'a> {
    fn schema(&mut self, schema: &'a Value, path: &str) -> Result<Value> {
        self.tagged(schema, path, None)
    }

    /// Rewrites `schema` so that an object must also have the property `tag`.
    fn tagged(&mut self, schema: &'a Value, path: &str, tag: Option<&'a str>) -> Result<Value> {
        let required = schema["required"].as_array().map_or(0, Vec::len);
        self.parts += 1 + required;
        if self.parts > MAX_PARTS {
            return Err(invalid(format!(
                "the schema has more than {MAX_PARTS} subschemas and required names"
            )));
        }
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(keywords) => keywords,
            _ => return Err(wrong("a schema", path, "must be an object or a boolean")),
        };
        self.has_inner_id |= schema["$id"].is_string() && !std::ptr::eq(schema, self.root);

        let mut kept = Map::new();
        // Drafts before 2020 write a tuple as a list of `items`, and its rest as `additionalItems`.
        let is_old_tuple = schema["items"].is_array() && !keywords.contains_key("prefixItems");
        for (key, value) in keywords {
            let wrong = |why: &str| wrong(&format!("`{}`", shown(key)), path, why);
            let path = &format!("{path}/{}", shown(key));
            let (key, value) = match key.as_str() {
                key if key.starts_with("x-") || ANNOTATIONS.split(' ').any(|it| it == key) => {
                    continue;
                }
                key if !has_right_type(key, value) => {
                    return Err(wrong("has the wrong type of value"));
                }
                "items" if is_old_tuple => ("prefixItems", self.list(value, path, None)?),
                "additionalItems" if is_old_tuple => ("items", self.schema(value, path)?),
                "additionalItems" => continue,
                key @ ("items" | "additionalProperties") => (key, self.schema(value, path)?),
                key @ ("prefixItems" | "allOf" | "anyOf") => (key, self.list(value, path, None)?),
                key @ "oneOf" => {
                    let why = "is supported only if its options differ in `type`, in `const` or \
                               `enum`, or in those of one property; use `anyOf`";
                    let proof = value.as_array().and_then(|it| self.prover.prove(it));
                    (
                        key,
                        self.list(value, path, proof.ok_or_else(|| wrong(why))?.tag)?,
                    )
                }
                key @ ("properties" | "patternProperties") => (key, self.map(value, path)?),
                key @ "$ref" => {
                    let why = "must point into this schema, as `#/$defs/name` does";
                    (key, self.reference(value, tag).ok_or_else(|| wrong(why))?)
                }
                "const" | "enum" if !can_be_written(value) => {
                    return Err(wrong(
                        "has a number past 2^53 or a control character, which is not supported",
                    ));
                }
                key @ ("minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum") => {
                    let why = "allows only numbers past 2^53, which is not supported";
                    (key, bound(schema, key).ok_or_else(|| wrong(why))?)
                }
                "multipleOf" if !value.as_f64().is_some_and(|it| it > 0.0) => {
                    return Err(wrong("must be a number above 0"));
                }
                // A grammar cannot keep a name from coming twice, and then it counts only once.
                "minProperties" if value.as_u64().is_some_and(|it| it > distinct(schema) + 1) => {
                    return Err(wrong("may be at most one more than the required names"));
                }
                key @ ("type" | "const" | "enum" | "required" | "multipleOf" | "minLength"
                | "maxLength" | "pattern" | "format" | "minItems" | "maxItems"
                | "minProperties" | "maxProperties") => (key, value.clone()),
                // These forms of unsupported keywords allow everything, or nothing.
                "uniqueItems" if value == false => continue,
                "propertyNames" if is_anything(value) || *value == json!({"type": "string"}) => {
                    continue;
                }
                "not" if is_anything(value) => return Ok(false.into()),
                _ => return Err(wrong("is not supported")),
            };
            kept.insert(key.into(), value);
        }

        let format = strings::rewrite(&mut kept).map_err(|format| {
            let format = format!("the `format` `{}`", shown(&format));
            wrong(&format, path, "is not supported; use `pattern`")
        })?;
        if let Some(format) = format {
            push(&mut kept, "allOf", format);
        }
        if let Some(options) = kept.shift_remove("oneOf") {
            push(&mut kept, "allOf", json!({"anyOf": options}));
        }
        if let Some(tag) = tag.filter(|_| !kept.contains_key("$ref")) {
            push(&mut kept, "required", tag.into());
        }
        // llguidance reads the keywords before and after a combiner as two unrelated schemas.
        for key in COMBINERS {
            if let Some(value) = kept.shift_remove(key) {
                kept.insert(key.into(), value);
            }
        }
        Ok(kept.into())
    }

    fn list(&mut self, schemas: &'a Value, path: &str, tag: Option<&'a str>) -> Result<Value> {
        let schemas = schemas.as_array();
        let schemas = schemas.ok_or_else(|| wrong("the value", path, "must be a list"))?;
        (schemas.iter().enumerate())
            .map(|(index, schema)| self.tagged(schema, &format!("{path}/{index}"), tag))
            .collect()
    }

    fn map(&mut self, schemas: &'a Value, path: &str) -> Result<Value> {
        let schemas = schemas.as_object();
        let schemas = schemas.ok_or_else(|| wrong("the value", path, "must be an object"))?;
        (schemas.iter())
            .map(|(name, it)| Ok((name, self.schema(it, &format!("{path}/{}", shown(name)))?)))
            .collect()
    }

    fn reference(&mut self, reference: &Value, tag: Option<&'a str>) -> Option<Value> {
        let target = one_of::target(self.root, reference)?;
        self.has_ref = true;
        Some(self.define(shown(reference.as_str()?), target, tag))
    }

    /// The reference to `target` in the rewritten schema.
    fn define(&mut self, path: String, target: &'a Value, tag: Option<&'a str>) -> Value {
        let index = *self.indices.entry((target, tag)).or_insert_with(|| {
            self.targets.push((path, target, tag));
            self.targets.len() - 1
        });
        format!("#/$defs/{index}").into()
    }
}

/// Adds `item` to the list under `key`.
fn push(schema: &mut Map<String, Value>, key: &str, item: Value) {
    if let Value::Array(items) = schema.entry(key).or_insert(json!([])) {
        items.push(item);
    }
}

/// Whether `value` is of the type that the plain keyword `key` takes.
fn has_right_type(key: &str, value: &Value) -> bool {
    match key {
        "minimum" | "maximum" => value.is_number(),
        "exclusiveMinimum" | "exclusiveMaximum" => value.is_number() || value.is_boolean(),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.is_u64()
        }
        "pattern" | "format" => value.is_string(),
        "required" => (value.as_array()).is_some_and(|it| it.iter().all(Value::is_string)),
        _ => true,
    }
}

/// Whether a reply can hold exactly this constant, with the [`ESCAPES`] that it has.
fn can_be_written(constant: &Value) -> bool {
    let needs_code = |it: char| it.is_ascii_control() && !"\n\r\x08\t\x0c".contains(it);
    match constant {
        Value::Number(number) => number.as_f64().is_some_and(|it| it.abs() <= MAX_EXACT),
        Value::String(text) => !text.contains(needs_code),
        Value::Array(items) => items.iter().all(can_be_written),
        Value::Object(members) => members.values().all(can_be_written),
        _ => true,
    }
}

/// How many different names `schema` requires.
fn distinct(schema: &Value) -> u64 {
    let names = schema["required"].as_array().into_iter().flatten();
    HashSet::<&Value>::from_iter(names).len() as u64
}

fn is_anything(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Map::is_empty)
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    let is_too_deep = |inner| levels == 0 || is_deeper(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().any(is_too_deep),
        Value::Object(members) => members.values().any(is_too_deep),
        _ => false,
    }
}

fn wrong(what: &str, path: &str, why: &str) -> Error {
    invalid(format!("{what} at {path} {why}"))
}
