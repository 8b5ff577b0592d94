//! The keys and values in a GGUF file's header.
//!
//! Single values become [`Settings`], so they are checked and reported like those of a JSON file.
//! Lists stay as the file's bytes until they are needed, so memory is bounded by the header's size.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::reader::{Problem, Reader};
use crate::model::error::{Error, Result};
use crate::model::formats::json::{Settings, Size};

// The format's numbers for the types that are not plain numbers.
const STRING: u32 = 8;
const LIST: u32 = 9;

pub(crate) struct Metadata {
    /// A list shows here as `["..."]`.
    pub(crate) settings: Settings,
    lists: HashMap<String, List>,
}

struct List {
    item_type: u32,
    len: usize,
    bytes: Vec<u8>,
}

impl Metadata {
    pub(super) fn read(path: &Path, reader: &mut Reader, count: u64) -> Result<Self, Problem> {
        let (mut values, mut lists) = (Map::new(), HashMap::new());
        for _ in 0..count {
            let key = reader.name()?;
            let value = match reader.u32()? {
                STRING => String::from_utf8_lossy(reader.string()?).into(),
                LIST => {
                    lists.insert(key.into(), List::read(reader)?);
                    json!(["..."])
                }
                other => scalar(reader, other)?,
            };
            if values.insert(key.into(), value).is_some() {
                return Err(format!("holds a second `{key}`"));
            }
        }
        let settings = Settings::new(path, values);
        Ok(Self { settings, lists })
    }

    pub(crate) fn path(&self) -> &Path {
        self.settings.path()
    }

    /// The items of a list of strings. Bytes that form no character become U+FFFD.
    pub(crate) fn strings(&self, key: &str) -> Result<impl ExactSizeIterator<Item = Cow<'_, str>>> {
        let list = self.lists.get(key).filter(|list| list.item_type == STRING);
        let list = list.ok_or_else(|| self.settings.invalid(&[key], "a list of strings"))?;
        let mut reader = Reader::new(&list.bytes);
        // `List::read` has seen that every item is there.
        Ok(
            (0..list.len)
                .map(move |_| String::from_utf8_lossy(reader.string().unwrap_or_default())),
        )
    }

    /// A size that is written once, or listed for each of the `layers`.
    pub(crate) fn size_per_layer(&self, key: &str, layers: usize) -> Result<Option<usize>> {
        let Some(list) = self.lists.get(key) else {
            return Ok(self.settings.parse_key(key)?.map(|Size(size)| size));
        };
        let mut reader = Reader::new(&list.bytes);
        let first = scalar(&mut reader, list.item_type).ok();
        let size = first
            .and_then(|it| it.as_u64())
            .filter(|_| list.len == layers);
        let Some(size) = size else {
            let expected = format!("a whole number, or one for each of the {layers} layers");
            return Err(self.settings.invalid(&[key], &expected));
        };
        let first_bytes = reader.since(0);
        if (list.bytes.chunks(first_bytes.len())).any(|item| item != first_bytes) {
            return Err(Error::Unsupported {
                path: self.path().into(),
                feature: format!("layers that differ in `{key}`"),
                cure: "use a model whose layers all have the same sizes",
            });
        }
        Ok(Some(size as usize))
    }

    /// A single value, or up to `most` items of a list of numbers, in which true is 1.
    pub(crate) fn value(&self, key: &str, most: usize) -> Value {
        let Some(list) = self.lists.get(key) else {
            return json!(self.settings.get(key));
        };
        let mut reader = Reader::new(&list.bytes);
        let item = |_| match scalar(&mut reader, list.item_type).unwrap_or_default() {
            Value::Bool(is_true) => u8::from(is_true).into(),
            other => other,
        };
        (0..list.len.min(most)).map(item).collect()
    }

    /// The first `len` items of a list of numbers, which may be infinite.
    pub(crate) fn numbers(&self, key: &str, len: usize) -> Result<Vec<f64>> {
        let list = self.lists.get(key).filter(|list| list.len >= len);
        let numbers = list.and_then(|list| {
            let mut reader = Reader::new(&list.bytes);
            let next = |_| match scalar(&mut reader, list.item_type).ok()? {
                Value::String(not_finite) => not_finite.parse().ok(),
                number => number.as_f64(),
            };
            (0..len).map(next).collect()
        });
        numbers.ok_or_else(|| (self.settings).invalid(&[key], &format!("a list of {len} numbers")))
    }
}

impl List {
    fn read(reader: &mut Reader) -> Result<Self, Problem> {
        let (item_type, len) = (reader.u32()?, reader.u64()?);
        let start = reader.position();
        if item_type == STRING {
            // Each string takes at least its length, so a false count soon meets the end.
            for _ in 0..len {
                reader.string()?;
            }
        } else if len > 0 {
            scalar(reader, item_type)?;
            let item_bytes = reader.since(start).len() as u64;
            reader.bytes(item_bytes.saturating_mul(len - 1))?;
        }
        Ok(Self {
            item_type,
            len: len as usize,
            bytes: reader.since(start).into(),
        })
    }
}

/// A number or a truth value.
fn scalar(reader: &mut Reader, value_type: u32) -> Result<Value, Problem> {
    // JSON has no NaN or infinity. As text they are refused by name, and not taken for absent.
    let float = |number: f64| match number.is_finite() {
        true => json!(number),
        false => json!(number.to_string()),
    };
    Ok(match value_type {
        0 => u8::from_le_bytes(reader.array()?).into(),
        1 => i8::from_le_bytes(reader.array()?).into(),
        2 => u16::from_le_bytes(reader.array()?).into(),
        3 => i16::from_le_bytes(reader.array()?).into(),
        4 => reader.u32()?.into(),
        5 => i32::from_le_bytes(reader.array()?).into(),
        6 => float(f32::from_le_bytes(reader.array()?).into()),
        7 => (reader.array()? != [0]).into(),
        10 => reader.u64()?.into(),
        11 => i64::from_le_bytes(reader.array()?).into(),
        12 => float(f64::from_le_bytes(reader.array()?)),
        LIST => return Err("has a list of lists in its header".into()),
        _ => return Err(format!("has a value of unknown type {value_type}")),
    })
}
