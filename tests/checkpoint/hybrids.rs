//! Qwen3.5: what is refused in its settings, and what is passed over in its files.

use hipgraph::model::{Checkpoint, Config, Source};
use serde_json::json;

use crate::fixture::{Scratch, assert_refused, path};
use crate::gguf::edit::{Edited, list, number};

const WITH_DRAFT: &str = "qwen35/qwen35-Q4_0.gguf";

#[test]
fn impossible_and_unimplemented_settings_are_refused_by_name() {
    let linear = "linear_attention";
    for (key, value, says) in [
        ("linear_key_head_dim", json!(96), "32, 64 or 128"),
        ("linear_value_head_dim", json!(0), "32, 64 or 128"),
        ("linear_num_key_heads", json!(0), "from 1 to"),
        ("linear_num_value_heads", json!(3), "a multiple of the 2"),
        ("linear_num_value_heads", json!(18), "from 1 to 16"),
        ("linear_conv_kernel_dim", json!(5), "Qwen3.5's own"),
        ("attention_bias", json!(true), "Qwen3.5's own"),
        ("output_gate_type", json!("sigmoid"), "Qwen3.5's own"),
        ("hidden_act", json!("gelu_new"), "Qwen3.5's own"),
        ("layer_types", json!([linear]), "one layer at least"),
        (
            "layer_types",
            json!(["sliding_attention"]),
            "linear in the rest",
        ),
        ("num_experts", json!(8), "qwen3_5_moe"),
    ] {
        let edited = Scratch::of("qwen3_5_text").set(key, value);
        assert_refused(edited.open(), &[key, says]);
    }
    for share in [0.001, 0.05, 2.0] {
        let rope = json!({"partial_rotary_factor": share});
        let edited = Scratch::of("qwen3_5_text").set("rope_parameters", rope);
        assert_refused(edited.open(), &["partial_rotary_factor", "whole pairs"]);
    }
}

#[test]
fn a_gguf_file_at_odds_with_its_layers_is_refused() {
    for (key, value, says) in [
        ("qwen35.ssm.time_step_rank", number(0), "ssm."),
        ("qwen35.ssm.inner_size", number(100), "ssm.inner_size"),
        ("qwen35.ssm.group_count", number(1), "attn_qkv"),
        ("qwen35.rope.dimension_count", number(65), "dimension_count"),
        ("qwen35.full_attention_interval", number(0), "interval"),
        (
            "qwen35.attention.recurrent_layers",
            list([1, 0].map(number)),
            "each layer",
        ),
        (
            "qwen35.nextn_predict_layers",
            number(u32::MAX),
            "block_count",
        ),
        ("prism.hadamard.version", number(1), "hadamard"),
    ] {
        let file = Edited::of(WITH_DRAFT).set(key, value).save();
        assert_refused(Checkpoint::open(file), &[says]);
    }
}

#[test]
fn only_the_blocks_that_are_counted_as_a_draft_head_are_passed_over() {
    let checkpoint = Checkpoint::open(path("gguf/qwen35")).unwrap();
    assert_eq!(checkpoint.config().layers, 4);
    let uncounted = Edited::of(WITH_DRAFT).unset("qwen35.nextn_predict_layers");
    let uncounted = uncounted.set("qwen35.block_count", number(4));
    assert_refused(Checkpoint::open(uncounted.save()), &["blk.4."]);
}

#[test]
fn an_absurd_count_of_draft_layers_is_refused() {
    let file = Edited::of(WITH_DRAFT)
        .set("qwen35.block_count", number(u32::MAX))
        .set("qwen35.nextn_predict_layers", number(u32::MAX - 4));
    assert_refused(
        Checkpoint::open(file.save()),
        &["nextn_predict_layers", "from 1 to 1024"],
    );
}

#[test]
fn the_published_shapes_split_over_eight_ranks() {
    for name in ["qwen3.8-27b", "qwen3.6-35b-a3b"] {
        let config = Config::shape(name).unwrap();
        Source::Random(&config).check_split(8).unwrap();
    }
    let six_heads = Checkpoint::open(path("qwen3_5")).unwrap();
    assert_refused(
        Source::from(&six_heads).check_split(4),
        &["linear_num_value_heads"],
    );
}
