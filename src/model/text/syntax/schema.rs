//! What formats that are not JSON need to know of a tool's schema.
//!
//! Only plain shapes are known here. Any other part of a schema is written as JSON, whose grammar
//! llguidance makes.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::model::text::json_type::type_of;

/// Keywords that allow every value.
const ANNOTATIONS: &str = "$comment $defs $id $schema default definitions deprecated description \
    examples nullable readOnly title writeOnly";
/// Bounds the search through `$ref` and `anyOf`, which may loop.
const MAX_VISITS: usize = 256;

/// One part of a schema.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    root: &'a Value,
    pub(super) node: &'a Value,
}

pub(super) struct Property<'a> {
    pub(super) name: &'a str,
    pub(super) schema: Schema<'a>,
    pub(super) is_required: bool,
}

/// The values of a schema that allows only strings, and perhaps null.
#[derive(Default)]
pub(super) struct Texts<'a> {
    pub(super) listed: Vec<&'a str>,
    /// Any string whose length in characters is in one of these ranges is allowed too.
    pub(super) lengths: Vec<(u64, Option<u64>)>,
    pub(super) has_null: bool,
}

impl<'a> Schema<'a> {
    pub(super) fn of(root: &'a Value) -> Self {
        Self { root, node: root }
    }

    fn at(self, node: &'a Value) -> Self {
        Self { node, ..self }
    }

    /// Whether it is an object with no keywords but `keywords` and annotations.
    fn has_only(self, keywords: &[&str]) -> bool {
        let is_known =
            |key: &String| keywords.contains(&&**key) || ANNOTATIONS.split(' ').any(|it| it == key);
        self.node
            .as_object()
            .is_some_and(|it| it.keys().all(is_known))
    }

    fn target(self) -> Option<Self> {
        let pointer = self.node["$ref"].as_str()?.strip_prefix('#')?;
        Some(self.at(self.root.pointer(pointer)?))
    }

    /// The schemas of which it is the union.
    pub(super) fn branches(self) -> Vec<Self> {
        let mut found: Vec<Self> = Vec::new();
        let mut left = vec![self];
        for _ in 0..MAX_VISITS {
            let Some(schema) = left.pop() else {
                return found;
            };
            match (schema.target(), schema.node["anyOf"].as_array()) {
                (Some(target), _) if schema.has_only(&["$ref"]) => left.push(target),
                (_, Some(options)) if schema.has_only(&["anyOf"]) && options.len() < MAX_VISITS => {
                    left.extend(options.iter().map(|it| self.at(it)));
                }
                _ if found.iter().any(|it| std::ptr::eq(it.node, schema.node)) => {}
                _ => found.push(schema),
            }
        }
        vec![self]
    }

    /// Whether it may allow a value of the JSON type `kind`. An integer is a `number`.
    pub(super) fn may_be(self, kind: &str) -> bool {
        let mut left = vec![self];
        for _ in 0..MAX_VISITS {
            let Some(schema) = left.pop() else {
                return false;
            };
            let mut combined = ["anyOf", "oneOf", "allOf"]
                .iter()
                .filter_map(|it| schema.node[it].as_array());
            let is_possible = if !schema.node["type"].is_null() {
                schema.has_type(kind) || kind == "number" && schema.has_type("integer")
            } else if let Some(values) = schema.listed() {
                values.iter().any(|it| type_of(it) == kind)
            } else if let Some(options) = combined.next() {
                left.extend(options.iter().take(MAX_VISITS).map(|it| self.at(it)));
                false
            } else {
                schema.target().map(|it| left.push(it)).is_none()
            };
            if is_possible {
                return true;
            }
        }
        true
    }

    fn has_type(self, kind: &str) -> bool {
        match &self.node["type"] {
            Value::Array(kinds) => kinds.iter().any(|it| it == kind),
            one => one == kind,
        }
    }

    /// The values of its `const` or `enum`.
    fn listed(self) -> Option<&'a [Value]> {
        let only = self.node.get("const").map(std::slice::from_ref);
        only.or_else(|| Some(self.node["enum"].as_array()?))
    }

    /// Its values, if they are strings of a plain kind, and perhaps null.
    pub(super) fn texts(self) -> Option<Texts<'a>> {
        let mut texts = Texts::default();
        for branch in self.branches() {
            let node = branch.node;
            if branch.has_only(&["type", "enum"]) && node["enum"].is_array()
                || branch.has_only(&["type", "const"]) && node.get("const").is_some()
            {
                let has_type = |it: &&Value| node["type"].is_null() || branch.has_type(type_of(it));
                for value in branch.listed()? {
                    match value {
                        Value::String(text) => {
                            texts.listed.extend(has_type(&value).then_some(&**text))
                        }
                        Value::Null => texts.has_null |= has_type(&value),
                        _ => return None,
                    }
                }
                continue;
            }
            let others = ["number", "boolean", "array", "object"];
            if !branch.has_only(&["type", "minLength", "maxLength"])
                || others.iter().any(|it| branch.may_be(it))
            {
                return None;
            }
            let lengths = branch.range("minLength", "maxLength")?;
            texts
                .lengths
                .extend(branch.has_type("string").then_some(lengths));
            texts.has_null |= branch.has_type("null");
        }
        (!texts.listed.is_empty() || !texts.lengths.is_empty()).then_some(texts)
    }

    /// The least and the most that two keywords allow, if they make sense.
    fn range(self, least: &str, most: &str) -> Option<(u64, Option<u64>)> {
        let bound = |key| match self.node.get(key) {
            Some(value) => value.as_u64().filter(|it| *it < 1 << 30).map(Some),
            None => Some(None),
        };
        let (least, most) = (bound(least)?.unwrap_or(0), bound(most)?);
        most.is_none_or(|it| it >= least.max(1))
            .then_some((least, most))
    }

    /// Whether it allows any object at all, and nothing else.
    pub(super) fn is_any_object(self) -> bool {
        let others = self.node.get("additionalProperties");
        self.node["type"] == "object"
            && self.has_only(&["type", "additionalProperties"])
            && others.is_none_or(|it| it == true || *it == json!({}))
    }

    /// Its properties, if an object fits that has all the required ones, and any of the others.
    pub(super) fn properties(self) -> Option<Vec<Property<'a>>> {
        let keywords = ["type", "properties", "required", "additionalProperties"];
        if self.node["type"] != "object" || !self.has_only(&keywords) {
            return None;
        }
        let required = match self.node.get("required") {
            Some(names) => names
                .as_array()?
                .iter()
                .map(Value::as_str)
                .collect::<Option<_>>()?,
            None => HashSet::new(),
        };
        let listed = match self.node.get("properties") {
            None if self.node["additionalProperties"] == false => None,
            listed => Some(listed?.as_object()?),
        };
        let properties =
            Vec::from_iter(listed.into_iter().flatten().map(|(name, node)| Property {
                name,
                schema: self.at(node),
                is_required: required.contains(&**name),
            }));
        let found = properties.iter().filter(|it| it.is_required).count();
        (found == required.len()).then_some(properties)
    }

    /// The schema that it gives the property `name`, or one that allows anything.
    pub(super) fn property(self, name: &str) -> Self {
        let mut branches = self.branches().into_iter();
        let found = branches.find_map(|it| it.node["properties"].get(name));
        self.at(found.unwrap_or(&Value::Bool(true)))
    }

    /// If it is a plain list: the schema of the items, and the least and the most of them.
    pub(super) fn items(self) -> Option<(Self, (u64, Option<u64>))> {
        let is_plain = self.node["type"] == "array"
            && self.has_only(&["type", "items", "minItems", "maxItems"]);
        let items = self
            .node
            .get("items")
            .filter(|it| is_plain && it.is_object())?;
        Some((self.at(items), self.range("minItems", "maxItems")?))
    }

    /// A schema of its own, which takes the root along if it refers to that.
    pub(super) fn alone(self) -> Value {
        let mut alone = self.node.clone();
        if !std::ptr::eq(self.node, self.root) && move_references(&mut alone) {
            let mut root = self.root.clone();
            move_references(&mut root);
            alone["$defs"] = json!({"root": root});
        }
        alone
    }
}

/// Points each `$ref` at the root's new place, and says whether there was one.
fn move_references(schema: &mut Value) -> bool {
    let mut has_any = false;
    match schema {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|it| has_any |= move_references(it)),
        Value::Object(members) => {
            for (key, value) in members {
                match value {
                    Value::String(pointer) if key == "$ref" && pointer.starts_with('#') => {
                        pointer.insert_str(1, "/$defs/root");
                        has_any = true;
                    }
                    _ => has_any |= move_references(value),
                }
            }
            // Below the top, an `$id` would change what the pointers mean.
            if schema["$id"].is_string() {
                schema.as_object_mut().map(|it| it.remove("$id"));
            }
        }
        _ => {}
    }
    has_any
}
