//! Typed access to a JSON file of settings, with errors that name the file and the key.
//!
//! A getter gives `None` for a key that is absent or null, and an error for any other type.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::error::{Error, Result};
use super::files;

/// A JSON object, and where it came from.
pub(super) struct Settings {
    path: PathBuf,
    /// The keys that lead to this object, each followed by a dot.
    parents: String,
    values: Map<String, Value>,
}

impl Settings {
    /// Gives `None` if nothing is at `path`.
    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = files::read_text(path, files::MAX_SETTINGS_BYTES)? else {
            return Ok(None);
        };
        match serde_json::from_str(&text) {
            Ok(Value::Object(values)) => Ok(Some(Self {
                values,
                ..Self::empty(path)
            })),
            Ok(_) => Err(files::damaged(path, "is not a JSON object")),
            Err(cause) => Err(files::damaged(path, format!("is not valid JSON: {cause}"))),
        }
    }

    /// Reads a file that a checkpoint may do without.
    pub(super) fn read_or_empty(path: &Path) -> Result<Self> {
        Ok(Self::read(path)?.unwrap_or_else(|| Self::empty(path)))
    }

    fn empty(path: &Path) -> Self {
        Self {
            path: path.into(),
            parents: String::new(),
            values: Map::new(),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Whether the key is written, even as null.
    pub(super) fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn size(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a positive whole number", whole_number)
    }

    pub(super) fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| {
            value
                .as_f64()
                .filter(|&number| number > 0.0 && (number as f32).is_normal())
        })
    }

    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(super) fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    pub(super) fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self
            .typed(key, "an object", Value::as_object)?
            .map(|values| Self {
                path: self.path.clone(),
                parents: format!("{}{key}.", self.parents),
                values: values.clone(),
            }))
    }

    pub(super) fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key)
            .map(|value| convert(value).ok_or_else(|| self.invalid(key, expected)))
            .transpose()
    }

    pub(super) fn invalid(&self, key: &str, expected: &str) -> Error {
        Error::InvalidSetting {
            origin: self.path.display().to_string(),
            key: format!("{}{key}", self.parents),
            value: self.quote(key),
            expected: expected.into(),
        }
    }

    pub(super) fn unsupported(&self, key: &str, cure: &'static str) -> Error {
        Error::Unsupported {
            path: self.path.clone(),
            feature: format!("`{}{key}` = {}", self.parents, self.quote(key)),
            cure,
        }
    }

    /// A value as a message shows it.
    fn quote(&self, key: &str) -> String {
        const MAX_CHARS: usize = 100;
        let text = self
            .values
            .get(key)
            .map_or("missing".into(), Value::to_string);
        match text.char_indices().nth(MAX_CHARS) {
            Some((end, _)) => format!("{}...", &text[..end]),
            None => text,
        }
    }
}

/// Takes `64.0` as well as `64`, since some writers of JSON have one number type.
pub(super) fn whole_number(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
}
