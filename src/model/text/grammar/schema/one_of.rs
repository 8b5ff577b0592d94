//! Proves that the options of a `oneOf` exclude each other, so that it means the same as `anyOf`.
//!
//! Options of one type must list different constants, or be objects with a *tag*: a property whose
//! constants differ between them.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use crate::model::text::json_type::type_of;

/// The most comparisons of constants, for all the `oneOf`s of a schema.
const MAX_COMPARISONS: usize = 200_000;
const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];

/// What a `$ref` points to, if that is in `root`.
pub(super) fn target<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    let pointer = reference.as_str()?.strip_prefix('#')?;
    let decoded = percent_encoding::percent_decode_str(pointer).decode_utf8();
    root.pointer(&decoded.ok()?)
}

/// Why no value fits two options.
pub(super) struct Proof<'a> {
    /// A property that an object must have for that to hold. pydantic leaves a tag out of
    /// `required` if it has a default.
    pub(super) tag: Option<&'a str>,
}

pub(super) struct Prover<'a> {
    root: &'a Value,
    comparisons: usize,
}

impl<'a> Prover<'a> {
    pub(super) fn new(root: &'a Value) -> Self {
        Self {
            root,
            comparisons: 0,
        }
    }

    pub(super) fn prove(&mut self, options: &'a [Value]) -> Option<Proof<'a>> {
        let options = Vec::from_iter(options.iter().map(|it| self.resolved(it)));
        let types = Vec::from_iter(options.iter().map(|it| self.types(it)));
        let mut tag = None;
        for name in TYPES {
            let rivals = (options.iter().zip(&types)).filter(|(_, types)| types.contains(name));
            let rivals = Vec::from_iter(rivals.map(|(option, _)| *option));
            if rivals.len() < 2 || self.have_different_constants(&rivals) {
                continue;
            }
            let properties = rivals[0]["properties"].as_object();
            let mut names = properties.filter(|_| name == "object")?.keys();
            tag = Some(names.find(|&name| self.is_tag(name, &rivals))?.as_str());
        }
        Some(Proof { tag })
    }

    fn resolved(&self, schema: &'a Value) -> &'a Value {
        target(self.root, &schema["$ref"]).unwrap_or(schema)
    }

    /// The types that a value of `schema` may have.
    fn types(&mut self, schema: &'a Value) -> BTreeSet<&'a str> {
        let named = |name: &'a Value| match name.as_str() {
            Some("integer") => Some("number"),
            name => name,
        };
        match &schema["type"] {
            Value::Array(names) if self.spend(names.len()) => {
                names.iter().filter_map(named).collect()
            }
            name @ Value::String(_) => named(name).into_iter().collect(),
            _ => match self.constants(schema) {
                Some(constants) => constants.iter().map(type_of).collect(),
                None => TYPES.into(),
            },
        }
    }

    fn is_tag(&mut self, name: &str, objects: &[&'a Value]) -> bool {
        if !self.spend(objects.len()) {
            return false;
        }
        let tags = (objects.iter()).map(|it| self.resolved(&it["properties"][name]));
        self.have_different_constants(&Vec::from_iter(tags))
    }

    fn have_different_constants(&mut self, schemas: &[&'a Value]) -> bool {
        let mut seen = HashSet::new();
        let mut is_new = |constant: &'a Value| match constant {
            Value::Array(_) | Value::Object(_) => false,
            // 1 and 1.0 are the same value, and so are 0 and -0.
            Value::Number(it) => seen.insert(Err(it.as_f64().map(|it| (it + 0.0).to_bits()))),
            _ => seen.insert(Ok(constant)),
        };
        (schemas.iter()).all(|it| {
            self.constants(it)
                .is_some_and(|it| it.iter().all(&mut is_new))
        })
    }

    /// The only values that `schema` may allow, if it lists them.
    fn constants(&mut self, schema: &'a Value) -> Option<&'a [Value]> {
        let constants = match schema.get("const") {
            Some(constant) => std::slice::from_ref(constant),
            None => schema["enum"].as_array()?,
        };
        self.spend(constants.len()).then_some(constants)
    }

    fn spend(&mut self, comparisons: usize) -> bool {
        self.comparisons += comparisons;
        self.comparisons <= MAX_COMPARISONS
    }
}
