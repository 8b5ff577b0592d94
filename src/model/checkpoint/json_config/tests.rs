//! The parts of a configuration that only the decoder sees.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::read;
use crate::model::checkpoint::tests::fixture;
use crate::model::layers::Operation;
use crate::model::layers::attention::Attention;
use crate::model::{Checkpoint, Config};

fn attentions(config: &Config) -> Vec<Attention> {
    let blocks = config.architecture().unwrap().layers.concat().into_iter();
    let attention = |it| {
        if let Operation::Attention(it) = it {
            Some(it)
        } else {
            None
        }
    };
    blocks.filter_map(|it| attention(it.operation)).collect()
}

/// Those of the first layer that has the widest window.
fn frequencies(config: &Config) -> Vec<f32> {
    let widest = attentions(config)
        .into_iter()
        .min_by_key(|it| it.window.is_some());
    widest.unwrap().rope.frequencies(config.head_size)
}

fn parse(json: Value) -> Config {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("config.json"), json.to_string()).unwrap();
    read(dir.path()).unwrap()
}

fn assert_frequencies_match(config: &Config, reference: &Path) {
    let reference: Value = serde_json::from_slice(&fs::read(reference).unwrap()).unwrap();
    let expected: Vec<f32> = serde_json::from_value(reference["rope_frequencies"].clone()).unwrap();
    let found = frequencies(config);
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        // PyTorch's vectorised `pow` is not always correctly rounded.
        assert!(
            found.to_bits().abs_diff(expected.to_bits()) <= 1,
            "{found} is not {expected}"
        );
    }
}

#[test]
fn rope_frequencies_match_transformers_to_the_last_place() {
    for name in [
        "llama",
        "llama3",
        "mistral",
        "qwen2",
        "qwen3",
        "yarn",
        "gemma3_text",
        "gemma3",
    ] {
        let dir = fixture(name);
        assert_frequencies_match(&read(&dir).unwrap(), &dir.join("reference.json"));
    }
    let smollm2 = Config::shape("smollm2-135m").unwrap();
    assert_frequencies_match(&smollm2, &fixture("smollm2-135m-instruct.json"));
}

#[test]
fn a_gguf_file_has_the_rope_frequencies_of_its_original() {
    // Linear scaling, Llama 3's as a tensor, none, and YaRN.
    for dir in ["gguf/llama", "gguf/llama3", "gguf/qwen2", "gguf/yarn"].map(fixture) {
        let checkpoint = Checkpoint::open(&dir).unwrap();
        assert_frequencies_match(checkpoint.config(), &dir.join("reference.json"));
    }
}

#[test]
fn linear_scaling_divides_every_frequency_in_either_spelling() {
    let old = json!({"model_type": "llama", "head_dim": 4, "rope_theta": 16,
        "rope_scaling": {"type": "linear", "factor": 2}});
    let new = json!({"model_type": "llama", "head_dim": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 16.0}});

    assert_eq!(frequencies(&parse(old)), [0.5, 0.125]);
    assert_eq!(frequencies(&parse(new)), [0.5, 0.125]);
}

#[test]
fn each_family_has_its_own_biases_and_norms() {
    for (name, expected) in [
        ("llama", [true, false, false, false]),
        ("llama3", [false, true, true, false]),
        ("mistral", [false, false, false, false]),
        ("qwen2", [false, true, false, false]),
        ("qwen3", [true, false, false, true]),
    ] {
        let config = read(&fixture(name)).unwrap();
        let it = attentions(&config).remove(0);
        let found = [
            config.tied_head,
            it.biases.qkv,
            it.biases.output,
            it.head_norms,
        ];
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
fn the_last_layer_has_a_window_only_if_the_settings_give_it_one() {
    for (json, window) in [
        (json!({"model_type": "mistral"}), Some(4096)),
        (json!({"model_type": "gemma3"}), Some(4096)),
        (
            json!({"model_type": "gemma3_text", "num_hidden_layers": 12}),
            None,
        ),
        (json!({"model_type": "smollm3", "sliding_window": 9}), None),
        (
            json!({"model_type": "smollm3", "sliding_window": 9, "use_sliding_window": true}),
            Some(9),
        ),
        (
            json!({"model_type": "mistral", "sliding_window": null}),
            None,
        ),
        (json!({"model_type": "qwen2", "sliding_window": 64}), None),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true}),
            Some(4096),
        ),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 32}),
            None,
        ),
        (
            json!({"model_type": "qwen3", "use_sliding_window": true,
                "layer_types": ["full_attention"]}),
            None,
        ),
    ] {
        assert_eq!(
            attentions(&parse(json.clone())).pop().unwrap().window,
            window,
            "{json}"
        );
    }
}

#[test]
fn a_context_past_either_limit_is_refused_by_name() {
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768});
    for (json, limit, key) in [
        (
            json!({"model_type": "mistral"}),
            131_072,
            "max_position_embeddings",
        ),
        (
            json!({"model_type": "qwen2", "rope_scaling": yarn}),
            131_072,
            "max_position_embeddings",
        ),
        (
            json!({"model_type": "llama", "sliding_window": 512}),
            512,
            "sliding_window",
        ),
        (
            json!({"model_type": "granite", "sliding_window": 512}),
            512,
            "sliding_window",
        ),
    ] {
        let config = parse(json);
        assert!(config.check_context(limit - 1).is_ok());
        assert!(
            config
                .check_context(limit)
                .unwrap_err()
                .to_string()
                .contains(key)
        );
    }
}

#[test]
fn a_field_changed_by_the_caller_is_refused_by_its_rust_name() {
    let mut config = Config::shape("llama-3.1-8b").unwrap();
    assert!(config.architecture().is_ok());

    config.kv_heads = 5;

    assert!(
        config
            .architecture()
            .unwrap_err()
            .to_string()
            .contains("`kv_heads`")
    );
}

#[test]
fn yarn_s_magnitude_follows_transformers() {
    for (mut rope, expected) in [
        (json!({}), 1.207_944),
        (json!({"mscale": 0.7}), 1.207_944),
        (json!({"mscale": 0.7, "mscale_all_dim": 1.3}), 0.901_784),
        (
            json!({"mscale": 0.7, "mscale_all_dim": 1.3, "attention_factor": 1.5}),
            1.5,
        ),
    ] {
        (rope["rope_type"], rope["factor"]) = ("yarn".into(), 8.into());
        let config = parse(json!({"model_type": "llama", "rope_parameters": rope}));
        let found = attentions(&config)[0].rope.magnitude();
        assert!((found - expected).abs() < 1e-5, "{rope}: {found}");
    }
}

#[test]
fn gemma_27b_s_scale_is_known_in_gguf_by_its_depth() {
    let family = parse(json!({"model_type": "gemma3"})).family;
    for (layers, scalar) in [(62, 168f32), (48, 128.0)] {
        let mut json =
            json!({"model_type": "gemma3_text", "num_hidden_layers": layers, "head_dim": 128});
        (family.complete_gguf)(&mut json);
        assert!((attentions(&parse(json))[0].scale * scalar.sqrt() - 1.0).abs() < 1e-6);
    }
}
