//! Refuses a schema that would grow too large when llguidance multiplies it out.
//!
//! To intersect `anyOf` with the keywords beside it, llguidance copies those into every option, and
//! replaces each `$ref` among them by its target. Nested, that is exponential.

use serde_json::Value;

use crate::model::error::Result;
use crate::model::text::grammar::refusal::invalid;

const MAX_NODES: f64 = 200_000.0;
/// The longest chain of subschemas and references that is followed.
const MAX_CHAIN: usize = 500;

/// An upper estimate for a schema that is multiplied out. Floats cannot overflow.
#[derive(Clone, Copy)]
struct Size {
    options: f64,
    nodes: f64,
}

impl Size {
    const ONE: Self = Self::plain(1.0);
    const NONE: Self = Self {
        options: 0.0,
        nodes: 0.0,
    };

    const fn plain(nodes: f64) -> Self {
        Self {
            options: 1.0,
            nodes,
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            options: self.options + other.options,
            nodes: self.nodes + other.nodes,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            options: self.options * other.options,
            nodes: self.nodes * other.options + other.nodes * self.options,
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
    if sizes.map(|it| it.nodes).sum::<f64>() <= MAX_NODES {
        return Ok(());
    }
    Err(invalid(format!(
        "the schema would have more than {MAX_NODES} parts with its `allOf`, `anyOf`, `enum` and \
         `$ref` multiplied out"
    )))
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
            return Size::plain(f64::INFINITY);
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
        let mut whole = Size::plain(1.0 + inner.map(|it| size(it).nodes).sum::<f64>());
        for part in list("allOf") {
            whole = whole.and(size(part));
        }
        if !list("anyOf").is_empty() {
            whole = whole.and(list("anyOf").iter().map(size).fold(Size::NONE, Size::or));
        }
        if !list("enum").is_empty() {
            whole = whole.and(
                list("enum")
                    .iter()
                    .fold(Size::NONE, |sum, _| sum.or(Size::ONE)),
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
