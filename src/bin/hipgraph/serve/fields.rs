//! Shapes of field that the APIs share.

use std::fmt;
use std::marker::PhantomData;

use hipgraph::model::Effort;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::failure::Failure;
use super::other_fields::OtherFields;

/// The form that an answer must have.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Format {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub schema: Option<Value>,
    #[serde(flatten)]
    pub others: OtherFields,
}

/// A list, or a string that stands for a list of one text.
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TextOr<T> {
    /// The text, or those that `text_of` finds in the items, joined by line feeds. It is given each
    /// item's path.
    pub fn join(
        self,
        path: &str,
        mut text_of: impl FnMut(T, &str) -> Result<String, Failure>,
    ) -> Result<String, Failure> {
        match self {
            Self::Text(text) => Ok(text),
            Self::List(items) => {
                let texts = with_paths(path, items).map(|(path, item)| text_of(item, &path));
                Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
            }
        }
    }
}

/// With `untagged`, an error inside an item would not name its field.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a list")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::List)
    }
}

/// Each item of the list at `path`, with what comes before the names of its fields: `path[0].`.
pub fn with_paths<T>(
    path: &str,
    items: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (String, T)> {
    (items.into_iter().enumerate()).map(move |(at, item)| (format!("{path}[{at}]."), item))
}

/// The value of the field `key`, of the object at `path`.
pub fn required<T>(value: Option<T>, path: &str, key: &str) -> Result<T, Failure> {
    value.ok_or_else(|| Failure::invalid(&format!("{path}{key}"), "given"))
}

/// An effort of reasoning, by OpenAI's name for it.
pub fn effort(field: &str, name: &str) -> Result<Effort, Failure> {
    let expected = "none, minimal, low, medium, high, xhigh or max";
    name.parse().map_err(|_| Failure::invalid(field, expected))
}

/// Refuses the object at `path`, such as "a tool", for its `type`.
pub fn unsupported_type(path: &str, object: &str, kind: Option<&str>) -> Failure {
    let param = format!("{path}type");
    match kind {
        Some(kind) => Failure::unsupported(&param, &format!("{object} of type `{kind:.40}`")),
        None => Failure::invalid(&param, "given"),
    }
}
