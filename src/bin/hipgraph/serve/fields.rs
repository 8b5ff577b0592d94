//! A JSON object of a request, read one field at a time so that an error can name the field.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::failure::Failure;

/// Fields that would change the answer and are not implemented, with the values that ask for
/// nothing. Null and an empty string, list or object never ask for anything.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // OpenAI's.
    ("tools", &[]),
    ("tool_choice", &["\"none\"", "\"auto\""]),
    ("functions", &[]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("logit_bias", &[]),
    ("echo", &["false"]),
    ("suffix", &[]),
    ("audio", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("reasoning_effort", &[]),
    ("verbosity", &["\"medium\""]),
    ("web_search_options", &[]),
    // Those of other servers.
    ("add_generation_prompt", &["true"]),
    ("add_special_tokens", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &[]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("documents", &[]),
    ("dry_multiplier", &["0"]),
    ("grammar", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("json_schema", &[]),
    ("min_tokens", &["0"]),
    ("mirostat", &["0"]),
    ("prompt_logprobs", &[]),
    ("repeat_penalty", &["1"]),
    ("skip_special_tokens", &["true"]),
    ("stop_token_ids", &[]),
    ("structured_outputs", &[]),
    ("truncate_prompt_tokens", &[]),
    ("typical_p", &["1"]),
    ("use_beam_search", &["false"]),
    ("xtc_probability", &["0"]),
];

pub struct Fields {
    values: Map<String, Value>,
    /// What comes before a key in an error, such as `messages[0].`.
    path: String,
}

impl Fields {
    /// Reads UTF-8, or UTF-16 with a byte-order mark, as an editor may have saved it.
    pub fn of_body(body: &[u8]) -> Result<Self, Failure> {
        let invalid = |problem: String| {
            let message = format!("the body {problem}; send a JSON object in UTF-8");
            Failure::new(StatusCode::BAD_REQUEST, "invalid_body", message)
        };
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(body);
        match serde_json::from_str(&text) {
            _ if is_malformed => Err(invalid("is not Unicode text".into())),
            Ok(Value::Object(values)) => Ok(Self {
                values,
                path: String::new(),
            }),
            Ok(_) => Err(invalid("is not an object".into())),
            Err(cause) => Err(invalid(format!("is not JSON: {cause}"))),
        }
    }

    /// The object `value`, which stands at `path` in the request.
    pub fn nested(value: Value, path: String) -> Result<Self, Failure> {
        match value {
            Value::Object(values) => Ok(Self {
                values,
                path: path + ".",
            }),
            _ => Err(Failure::invalid(&path, "an object")),
        }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.path)
    }

    /// Gives `None` if the field is absent or null.
    pub fn take<T: DeserializeOwned>(
        &mut self,
        key: &str,
        expected: &str,
    ) -> Result<Option<T>, Failure> {
        let value = self.values.remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|_| Failure::invalid(&self.name(key), expected))
    }

    pub fn require<T: DeserializeOwned>(
        &mut self,
        key: &str,
        expected: &str,
    ) -> Result<T, Failure> {
        (self.take(key, expected)?).ok_or_else(|| Failure::invalid(&self.name(key), expected))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool, Failure> {
        Ok(self.take(key, "true or false")?.unwrap_or(false))
    }

    /// `64.0` does as well as `64`, since some writers of JSON have one number type.
    pub fn count(&mut self, key: &str) -> Result<Option<usize>, Failure> {
        let expected = "a whole number that is not negative";
        match self.take::<f64>(key, expected)? {
            Some(number) if number < 0.0 || number.fract() != 0.0 => {
                Err(Failure::invalid(&self.name(key), expected))
            }
            number => Ok(number.map(|it| it as usize)),
        }
    }

    /// Takes the field if it is -1, which other servers read as "off", and says whether it was.
    pub fn take_minus_one(&mut self, key: &str) -> bool {
        let is_off = self.values.get(key).and_then(Value::as_f64) == Some(-1.0);
        is_off && self.values.remove(key).is_some()
    }

    /// Refuses the field, unless it is empty or one of the JSON texts in `harmless`.
    pub fn refuse(&self, key: &str, harmless: &[&str]) -> Result<(), Failure> {
        let is_harmless = |text: String| harmless.contains(&&*text);
        let asks_for_nothing = match self.values.get(key).unwrap_or(&Value::Null) {
            Value::Null => true,
            Value::String(it) if it.is_empty() => true,
            Value::Array(it) if it.is_empty() => true,
            // An empty `web_search_options` is how a search is asked for.
            Value::Object(it) if it.is_empty() => key != "web_search_options",
            Value::Number(it) => it.as_f64().is_some_and(|it| is_harmless(it.to_string())),
            value => is_harmless(value.to_string()),
        };
        let name = || self.name(key);
        match harmless {
            _ if asks_for_nothing => Ok(()),
            [] => Err(Failure::unsupported(&name(), &format!("`{}`", name()))),
            _ => Err(Failure::unsupported(
                &name(),
                &format!("`{}` other than {}", name(), harmless.join(" or ")),
            )),
        }
    }

    pub fn refuse_unsupported(&self) -> Result<(), Failure> {
        (UNSUPPORTED.iter()).try_for_each(|(key, harmless)| self.refuse(key, harmless))
    }
}
