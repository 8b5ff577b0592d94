//! A JSON file of settings, read into serde types, with errors that name the file and the key.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::de::{self, DeserializeOwned, Unexpected};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::model::error::{Error, Result};
use crate::model::formats::files;

/// A JSON object, and where it came from. Its methods take the `keys` that lead to a setting.
pub(crate) struct Settings {
    path: PathBuf,
    root: Value,
    /// If the settings were translated from another format, what the file calls each.
    pub(crate) names: HashMap<String, String>,
    /// What stands before any other key in the file.
    prefix: String,
}

impl Settings {
    pub(crate) fn new(path: &Path, values: Map<String, Value>) -> Self {
        Self::of(path, Value::Object(values))
    }

    pub(crate) fn of(path: &Path, root: Value) -> Self {
        Self {
            path: path.into(),
            root,
            names: HashMap::new(),
            prefix: String::new(),
        }
    }

    /// Gives `None` if nothing is at `path`.
    pub(crate) fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = files::read_text(path, files::MAX_SETTINGS_BYTES)? else {
            return Ok(None);
        };
        match serde_json::from_str(&text) {
            Ok(Value::Object(values)) => Ok(Some(Self::new(path, values))),
            Ok(_) => Err(files::damaged(path, "is not a JSON object")),
            Err(cause) => Err(files::damaged(path, format!("is not valid JSON: {cause}"))),
        }
    }

    /// Reads a file that a checkpoint may do without.
    pub(crate) fn read_or_empty(path: &Path) -> Result<Self> {
        Ok(Self::read(path)?.unwrap_or_else(|| Self::new(path, Map::new())))
    }

    /// The object under `key`, in which these settings' own `outer` keys replace any of that name.
    pub(crate) fn nested(&self, key: &str, outer: &[&str]) -> Result<Self> {
        let mut nested = Self::new(&self.path, self.parse_key(key)?.unwrap_or_default());
        nested.prefix = format!("{key}.");
        for &key in outer.iter().filter(|key| self.has(key)) {
            nested.root[key] = self.root[key].clone();
            nested.names.insert(key.into(), key.into());
        }
        Ok(nested)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the key is written, even as null.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.root.get(key).is_some()
    }

    /// Gives `None` if the key is absent or null.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.root.get(key).filter(|value| !value.is_null())
    }

    /// One setting as a `T`, or `None` if it is absent or null.
    pub(crate) fn parse_key<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.parse_at(&[key])
    }

    pub(crate) fn parse_at<T: DeserializeOwned>(&self, outer: &[&str]) -> Result<Option<T>> {
        let value = outer.iter().fold(&self.root, |value, key| &value[key]);
        serde_path_to_error::deserialize(value).map_err(|error| {
            // A bad item of a list is reported as the list.
            let inner = error.path().iter().map_while(|segment| match segment {
                Segment::Map { key } => Some(key.as_str()),
                _ => None,
            });
            let keys: Vec<&str> = outer.iter().copied().chain(inner).collect();
            let message = error.inner().to_string();
            let in_list = keys.len() < outer.len() + error.path().iter().len();
            let expected = match message.rsplit(", expected ").next().unwrap_or_default() {
                "a boolean" => "true or false",
                "a sequence" => "a list",
                "a map" => "an object",
                item if in_list => &format!("a list in which each item is {item}"),
                expected => expected,
            };
            self.invalid(&keys, expected)
        })
    }

    pub(crate) fn invalid(&self, keys: &[&str], expected: &str) -> Error {
        Error::InvalidSetting {
            origin: self.path.display().to_string(),
            key: self.name(keys),
            value: self.quote(keys),
            expected: expected.into(),
        }
    }

    /// As [`invalid`](Self::invalid), for a size that is `value` whether it is written or not.
    pub(crate) fn impossible(&self, key: &str, value: usize, expected: &str) -> Error {
        let mut error = self.invalid(&[key], expected);
        if let (Error::InvalidSetting { value: shown, .. }, None) = (&mut error, self.get(key)) {
            *shown = format!("absent, which means {value}");
        }
        error
    }

    pub(crate) fn unsupported(&self, keys: &[&str], cure: &'static str) -> Error {
        Error::Unsupported {
            path: self.path.clone(),
            feature: format!("`{}` = {}", self.name(keys), self.quote(keys)),
            cure,
        }
    }

    fn name(&self, keys: &[&str]) -> String {
        let name = keys.join(".");
        (self.names.get(&name).cloned()).unwrap_or(format!("{}{name}", self.prefix))
    }

    /// A value as a message shows it.
    fn quote(&self, keys: &[&str]) -> String {
        const MAX_CHARS: usize = 100;
        let value = keys
            .iter()
            .try_fold(&self.root, |value, key| value.get(key));
        let text = value.map_or("missing".into(), Value::to_string);
        match text.char_indices().nth(MAX_CHARS) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }
}

/// A count. `64.0` does as well as `64`, since some writers of JSON have one number type.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Size(pub(crate) usize);

/// A number above zero, also as an f32.
#[derive(Clone, Copy)]
pub(crate) struct Positive(pub(crate) f64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let is_count = |number: f64| number >= 0.0 && number.fract() == 0.0;
        number(from, is_count, "a positive whole number").map(|number| Self(number as usize))
    }
}

impl<'de> Deserialize<'de> for Positive {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let is_positive = |number: f64| number > 0.0 && (number as f32).is_normal();
        number(from, is_positive, "a positive number").map(Self)
    }
}

pub(crate) fn number<'de, D: Deserializer<'de>>(
    from: D,
    is_valid: fn(f64) -> bool,
    expected: &str,
) -> Result<f64, D::Error> {
    let number = f64::deserialize(from).ok().filter(|&it| is_valid(it));
    number.ok_or_else(|| de::Error::invalid_value(Unexpected::Other("setting"), &expected))
}
