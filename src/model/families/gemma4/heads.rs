//! The heads of each layer of Gemma 4, which published files, transformers 5 and GGUF each state in
//! their own way.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::config::{Config, MOST_HEAD_SIZE};
use crate::model::error::Result;
use crate::model::formats::json::Size;

const PER_LAYER: &str = "per_layer_config";
const SIZE: &str = "global_head_dim";
const KV_HEADS: &str = "num_global_key_value_heads";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Changes {
    head_dim: Option<Size>,
    num_key_value_heads: Option<Size>,
}

/// Each layer's head size and KV heads.
pub(super) fn of_layers(config: &Config, windows: &[Option<usize>]) -> Result<Vec<(usize, usize)>> {
    let json = config.settings();
    let listed: BTreeMap<String, Changes> = json.parse_key(PER_LAYER)?.unwrap_or_default();
    let numbered = listed
        .into_iter()
        .map(|(layer, it)| Some((layer.parse().ok()?, it)));
    let mut changes: BTreeMap<usize, Changes> = (numbered.collect::<Option<_>>())
        .ok_or_else(|| json.invalid(&[PER_LAYER], "an object whose keys are numbers of layers"))?;
    let mut keys = [PER_LAYER; 2];
    if !json.has(PER_LAYER) {
        keys = [SIZE, KV_HEADS];
        let has_own_count = config.optional("attention_k_eq_v")? == Some(true);
        for layer in (0..config.layers).filter(|it| windows[*it].is_none()) {
            let full = Changes {
                head_dim: Some(config.required(SIZE)?),
                num_key_value_heads: config.optional(KV_HEADS)?.filter(|_| has_own_count),
            };
            changes.insert(layer, full);
        }
    }
    let layer = |layer: usize| {
        let changes = changes.get(&layer);
        let size = changes
            .and_then(|it| it.head_dim)
            .map_or(config.head_size, |it| it.0);
        let kv_heads =
            (changes.and_then(|it| it.num_key_value_heads)).map_or(config.kv_heads, |it| it.0);
        if !(1..=MOST_HEAD_SIZE).contains(&size) || size % 2 == 1 {
            let expected = format!("an even head size of up to {MOST_HEAD_SIZE}");
            return Err(json.invalid(&keys[..1], &expected));
        }
        if !config.heads.is_multiple_of(kv_heads) {
            let expected = format!("a number of KV heads that divides {}", config.heads);
            return Err(json.invalid(&keys[1..], &expected));
        }
        Ok((size, kv_heads))
    };
    (0..config.layers).map(layer).collect()
}

/// GGUF lists each layer's KV heads, if they differ.
pub(super) fn complete_gguf(settings: &mut Value) {
    let Some(counts) = settings["num_key_value_heads"].as_array().cloned() else {
        return;
    };
    let changes = counts.iter().enumerate().map(|(layer, count)| {
        let slides = settings["layer_types"][layer] == "sliding_attention";
        let size = &settings[if slides { "head_dim" } else { SIZE }];
        (
            layer.to_string(),
            json!({"head_dim": size, "num_key_value_heads": count}),
        )
    });
    settings[PER_LAYER] = Value::Object(changes.collect());
    settings["num_key_value_heads"] = json!(counts.first());
}
