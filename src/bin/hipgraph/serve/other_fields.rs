//! The fields of a request that hipgraph does not implement.
//!
//! To pass one over could change the answer in silence. So each is a 400, unless it is known to be
//! harmless or its value asks for nothing.

use serde_json::{Map, Value};

use super::failure::Failure;

pub type OtherFields = Map<String, Value>;

/// The fields that one object of a request may have and that are passed over.
pub struct Harmless {
    /// They cannot change the answer, whatever their value.
    pub always: &'static [&'static str],
    /// Each with the JSON values that ask for what happens anyway.
    pub when: &'static [(&'static str, &'static [&'static str])],
}

pub const IN_BODY: Harmless = Harmless {
    always: &[
        // Any name gets the one model.
        "model",
        // Records, routing and hints for speed.
        "cache_prompt",
        "id_slot",
        "keep_alive",
        "metadata",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "service_tier",
        "session_id",
        "store",
        // These tune something that is refused when it is turned on.
        "dry_allowed_length",
        "dry_base",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
        "dynatemp_exponent",
        "mirostat_eta",
        "mirostat_tau",
        "xtc_threshold",
    ],
    when: &[
        // OpenAI's.
        ("best_of", &["1"]),
        ("function_call", &["\"none\"", "\"auto\""]),
        ("modalities", &[r#"["text"]"#]),
        ("verbosity", &["\"medium\""]),
        // Those of other servers.
        ("dry_multiplier", &["0"]),
        ("dynatemp_range", &["0"]),
        ("include_stop_str_in_output", &["false"]),
        ("length_penalty", &["1"]),
        ("min_keep", &["0", "1"]),
        ("min_tokens", &["0"]),
        ("mirostat", &["0"]),
        ("n_probs", &["0"]),
        ("reasoning_format", &["\"auto\"", "\"deepseek\""]),
        ("repeat_last_n", &["-1"]),
        ("return_progress", &["false"]),
        ("return_token_ids", &["false"]),
        ("skip_special_tokens", &["true"]),
        ("spaces_between_special_tokens", &["true"]),
        ("tfs_z", &["1"]),
        ("top_a", &["0"]),
        ("top_n_sigma", &["-1", "0"]),
        ("typical_p", &["1"]),
        ("use_beam_search", &["false"]),
        ("xtc_probability", &["0"]),
    ],
};

pub const IN_STREAM_OPTIONS: Harmless = Harmless {
    always: &["include_obfuscation"],
    when: &[("continuous_usage_stats", &["false"])],
};

/// Clients send back what they were given, with marks of their own.
pub const IN_MESSAGE: Harmless = Harmless {
    always: &[
        "annotations",
        "cache_control",
        "id",
        "index",
        "parsed",
        "parsed_arguments",
        "provider_specific_fields",
    ],
    when: &[],
};

pub const IN_TOOL: Harmless = Harmless {
    always: &["cache_control"],
    when: &[("defer_loading", &["false"])],
};

/// A reply always fits its schema, and the model sees neither the schema nor what it is called.
pub const IN_FORMAT: Harmless = Harmless {
    always: &["description", "name", "strict"],
    when: &[],
};

pub const NONE: Harmless = Harmless {
    always: &[],
    when: &[],
};

impl Harmless {
    /// Refuses the first of `fields` that is not harmless. `path` comes before its name.
    pub fn check(&self, path: &str, fields: &OtherFields) -> Result<(), Failure> {
        for (key, value) in fields {
            let neutral = self.when.iter().find(|(name, _)| name == key);
            let neutral = neutral.map_or(&[][..], |(_, values)| values);
            let is_neutral = |text: String| neutral.contains(&&*text);
            let asks_for_nothing = match value {
                Value::Null => true,
                Value::String(it) if it.is_empty() => true,
                Value::Array(it) if it.is_empty() => true,
                // An empty `web_search_options` is how a search is asked for.
                Value::Object(it) if it.is_empty() => key != "web_search_options",
                Value::Number(it) => it.as_f64().is_some_and(|it| is_neutral(it.to_string())),
                value => is_neutral(value.to_string()),
            };
            if !asks_for_nothing && !self.always.contains(&&**key) {
                let name = format!("{path}{key:.64}");
                let what = match neutral {
                    [] => format!("`{name}`"),
                    _ => format!("`{name}` other than {}", neutral.join(" or ")),
                };
                return Err(Failure::unsupported(&name, &what));
            }
        }
        Ok(())
    }
}
