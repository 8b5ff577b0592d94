//! Refuses a schema that would be too large for llguidance, once that has multiplied it out.
//!
//! To intersect `anyOf` with the keywords beside it, llguidance copies those into every option, and
//! replaces each `$ref` among them by its target. Nested, that is exponential.

use serde_json::Value;

use super::numbers::divisor_size;
use crate::model::error::Result;
use crate::model::text::grammar::refusal::invalid;

const MAX_NODES: f64 = 200_000.0;
/// The most properties of one object. Compiling takes the square of their number.
const MAX_NAMES: f64 = 1_000.0;
/// The same with `minProperties` or `maxProperties`, with which it takes the cube.
const MAX_COUNTED_NAMES: f64 = 100.0;
/// The most `patternProperties` of one object. Each is compared with every other.
const MAX_PATTERNS: f64 = 32.0;
const MAX_DIVISOR: f64 = 1e8;
/// The longest chain of subschemas and references that is followed.
const MAX_CHAIN: usize = 500;

/// Upper estimates for a schema that is multiplied out. Floats cannot overflow.
#[derive(Clone, Copy, Default)]
struct Size {
    options: f64,
    nodes: f64,
    /// This and the rest are the largest of any subschema.
    names: f64,
    patterns: f64,
    divisor: f64,
    counts_names: bool,
}

impl Size {
    const ONE: Self = Self {
        options: 1.0,
        nodes: 1.0,
        names: 0.0,
        patterns: 0.0,
        divisor: 1.0,
        counts_names: false,
    };

    /// Of the keywords of `schema` itself, without its subschemas.
    fn own(schema: &Value) -> Self {
        let count = |key: &str| schema[key].as_object().map_or(0, |it| it.len()) as f64;
        let required = schema["required"].as_array().into_iter().flatten();
        let listed = &schema["properties"];
        let unlisted = required.filter(|it| it.as_str().and_then(|it| listed.get(it)).is_none());
        Self {
            names: count("properties") + unlisted.count() as f64,
            patterns: count("patternProperties"),
            divisor: schema["multipleOf"].as_f64().map_or(1.0, divisor_size),
            counts_names: !schema["minProperties"].is_null() || !schema["maxProperties"].is_null(),
            ..Self::ONE
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            options: self.options + other.options,
            nodes: self.nodes + other.nodes,
            names: self.names.max(other.names),
            patterns: self.patterns.max(other.patterns),
            divisor: self.divisor.max(other.divisor),
            counts_names: self.counts_names || other.counts_names,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            options: self.options * other.options,
            nodes: self.nodes * other.options + other.nodes * self.options,
            names: self.names + other.names,
            patterns: self.patterns + other.patterns,
            divisor: self.divisor * other.divisor,
            counts_names: self.counts_names || other.counts_names,
        }
    }
}

/// `definitions` are rewritten schemas, whose references end in an index of this list.
pub(super) fn check(definitions: &[Value]) -> Result<()> {
    let mut estimate = Estimate {
        definitions,
        inlined: vec![None; definitions.len()],
    };
    let sizes = definitions.iter().map(|it| estimate.size(it, false, 0));
    let size = sizes.fold(Size::default(), Size::or);
    let excess = if size.nodes > MAX_NODES {
        format!("{MAX_NODES} parts, with its `allOf`, `anyOf`, `enum` and `$ref` multiplied out")
    } else if size.names > MAX_NAMES {
        format!("{MAX_NAMES} properties in one object")
    } else if size.counts_names && size.names > MAX_COUNTED_NAMES {
        format!(
            "{MAX_COUNTED_NAMES} properties in one object, and `minProperties` or `maxProperties`"
        )
    } else if size.patterns > MAX_PATTERNS {
        format!("{MAX_PATTERNS} `patternProperties` in one object")
    } else if size.divisor > MAX_DIVISOR {
        "8 digits in a `multipleOf`".into()
    } else {
        return Ok(());
    };
    Err(invalid(format!("the schema has more than {excess}")))
}

struct Estimate<'a> {
    definitions: &'a [Value],
    /// The size of each definition with its references replaced, once that is known.
    inlined: Vec<Option<Size>>,
}

impl Estimate<'_> {
    fn size(&mut self, schema: &Value, is_intersected: bool, chain: usize) -> Size {
        let Some(keywords) = schema.as_object() else {
            return Size::ONE;
        };
        if chain > MAX_CHAIN {
            return Size {
                nodes: f64::INFINITY,
                ..Size::ONE
            };
        }
        let list = |key: &str| schema[key].as_array().map_or(&[][..], Vec::as_slice);
        let combines = ["$ref", "allOf", "anyOf"].map(|it| keywords.contains_key(it));
        let is_intersected = is_intersected
            || (combines.contains(&true) && keywords.len() > 1)
            || list("allOf").len() > 1
            || keywords.contains_key("patternProperties");
        let mut size = |it| self.size(it, is_intersected, chain + 1);

        let maps = ["properties", "patternProperties"].map(|key| schema[key].as_object());
        let inner = (maps.into_iter().flatten().flat_map(|it| it.values()))
            .chain(list("prefixItems"))
            .chain(
                ["items", "additionalProperties"]
                    .into_iter()
                    .filter_map(|it| schema.get(it)),
            );
        let mut whole = inner.map(&mut size).fold(Size::own(schema), Size::or);
        whole.options = 1.0;
        for part in list("allOf") {
            whole = whole.and(size(part));
        }
        if !list("anyOf").is_empty() {
            whole = whole.and(
                list("anyOf")
                    .iter()
                    .map(size)
                    .fold(Size::default(), Size::or),
            );
        }
        if !list("enum").is_empty() {
            whole = whole.and(
                list("enum")
                    .iter()
                    .fold(Size::default(), |sum, _| sum.or(Size::ONE)),
            );
        }
        let index = (schema["$ref"].as_str()).and_then(|it| it.rsplit('/').next()?.parse().ok());
        match index {
            Some(index) if is_intersected => whole.and(self.inline(index, chain)),
            _ => whole,
        }
    }

    fn inline(&mut self, index: usize, chain: usize) -> Size {
        if let Some(size) = self.inlined[index] {
            return size;
        }
        // A definition is not copied into itself.
        self.inlined[index] = Some(Size::ONE);
        let size = self.size(&self.definitions[index], true, chain + 1);
        *self.inlined[index].insert(size)
    }
}
