//! Mixtures and Gemma 4: what is refused in their settings and their tensors.

use hipgraph::model::{Checkpoint, Source};
use safetensors::Dtype;
use serde_json::json;

use crate::fixture::{Scratch, assert_refused, path};
use crate::gguf::edit::{Edited, list, number};

#[test]
fn impossible_and_unimplemented_settings_are_refused_by_name() {
    for (name, key, value, says) in [
        ("qwen3_moe", "num_experts", json!(0), "from 1 to 1024"),
        ("qwen3_moe", "num_experts", json!(1e12), "from 1 to 1024"),
        ("qwen3_moe", "num_experts_per_tok", json!(13), "from 1 to"),
        ("qwen3_moe", "moe_intermediate_size", json!(0), "from 1 to"),
        ("qwen3_moe", "mlp_only_layers", json!("all"), "a list"),
        (
            "qwen3_moe",
            "quantization_config",
            json!({"quant_method": "fp8"}),
            "unquantised",
        ),
        ("granitemoe", "num_experts_per_tok", json!(0), "from 1 to"),
        ("granite", "num_local_experts", json!(8), "granitemoe"),
        (
            "gpt_oss",
            "quantization_config",
            json!({"quant_method": "bitsandbytes"}),
            "MXFP4",
        ),
        ("gpt_oss", "swiglu_limit", json!(-7), "a positive number"),
        (
            "gemma4_text",
            "hidden_size_per_layer_input",
            json!(256),
            "E2B and E4B",
        ),
        (
            "gemma4_text",
            "num_kv_shared_layers",
            json!(1),
            "E2B and E4B",
        ),
        (
            "gemma4_text",
            "use_bidirectional_attention",
            json!("all"),
            "causal",
        ),
        (
            "gemma4_text",
            "per_layer_config",
            json!({"1": {"head_dim": 514}}),
            "up to 512",
        ),
        (
            "gemma4_text",
            "per_layer_config",
            json!({"1": {"num_key_value_heads": 0}}),
            "divides 4",
        ),
        (
            "gemma4_text",
            "per_layer_config",
            json!({"1": {"sliding_window": 8}}),
            "sliding_window",
        ),
        (
            "gemma4_text",
            "per_layer_config",
            json!({"last": {}}),
            "numbers of layers",
        ),
    ] {
        assert_refused(Scratch::of(name).set(key, value).open(), &[key, says]);
    }
    let sparse = Scratch::of("gemma4_text").set("enable_moe_block", json!(true));
    let sparse = sparse.set("moe_intermediate_size", json!(32));
    assert_refused(sparse.open(), &["num_experts", "from 1 to"]);
}

#[test]
fn an_expert_that_is_missing_or_misshapen_is_named() {
    for expert in [0, 3] {
        let name = format!("model.layers.0.mlp.experts.{expert}.up_proj.weight");
        let lacking = Scratch::of("qwen3_moe").edit_tensors(|it| drop(it.remove(&name).unwrap()));
        assert_refused(lacking.open(), &[&name]);
        let turned =
            Scratch::of("qwen3_moe").edit_tensors(|it| it.get_mut(&name).unwrap().1.reverse());
        assert_refused(turned.open(), &[&name, "shape"]);
    }
    let fewer = Scratch::of("granitemoe").set("num_local_experts", json!(7));
    assert_refused(fewer.open(), &["input_linear", "shape"]);
}

#[test]
fn mxfp4_needs_its_scales_and_its_bytes() {
    let name = "model.layers.1.mlp.experts.down_proj_scales";
    let lacking = Scratch::of("gpt_oss").edit_tensors(|it| drop(it.remove(name).unwrap()));
    assert_refused(
        lacking.open(),
        &["layers.1.mlp.experts.down_proj", "scales"],
    );
    let signed = Scratch::of("gpt_oss").edit_tensors(|it| it.get_mut(name).unwrap().0 = Dtype::I8);
    assert_refused(signed.open(), &["down_proj", "U8"]);
    let short = Scratch::of("gpt_oss").edit_tensors(|it| {
        let (_, shape, bytes) = it.get_mut(name).unwrap();
        shape[0] /= 2;
        bytes.truncate(bytes.len() / 2);
    });
    assert_refused(short.open(), &["down_proj", "shape"]);
}

#[test]
fn a_gguf_file_at_odds_with_its_experts_is_refused() {
    let (gpt_oss, gemma) = ("gpt-oss/gpt-oss-MXFP4.gguf", "gemma4/gemma4-Q4_0.gguf");
    for (file, key, value, says) in [
        (
            gpt_oss,
            "gpt-oss.expert_count",
            number(7),
            "but its metadata calls for",
        ),
        (
            gpt_oss,
            "gpt-oss.expert_used_count",
            number(99),
            "expert_used_count",
        ),
        (
            gpt_oss,
            "gpt-oss.expert_feed_forward_length",
            number(32),
            "_exps",
        ),
        (
            gemma,
            "gemma4.attention.shared_kv_layers",
            number(1),
            "shared_kv_layers",
        ),
        (
            gemma,
            "gemma4.attention.head_count_kv",
            list([number(2), number(0)]),
            "KV heads",
        ),
        (
            gemma,
            "gemma4.attention.value_length_swa",
            number(2),
            "value_length_swa",
        ),
    ] {
        assert_refused(
            Checkpoint::open(Edited::of(file).set(key, value).save()),
            &[says],
        );
    }
    let lacking = Edited::of(gpt_oss).rename("blk.1.ffn_up_exps.bias", "blk.1.ffn_up_exps.none");
    assert_refused(
        Checkpoint::open(lacking.save()),
        &["no tensor `blk.1.ffn_up_exps.bias`"],
    );
}

#[test]
fn ranks_cannot_share_one_quantised_block_of_an_expert() {
    let checkpoint = Checkpoint::open(path("gguf/qwen3moe")).unwrap();
    assert_refused(
        Source::Checkpoint(&checkpoint).check_split(2),
        &["blocks of 256"],
    );
}

#[test]
fn an_early_gpt_oss_file_gets_the_published_yarn() {
    let file = Edited::of("gpt-oss/gpt-oss-MXFP4.gguf");
    let early = file.clone().unset("gpt-oss.rope.scaling.yarn_truncate");
    let [ours, whole] =
        [early, file].map(|it| format!("{:?}", Checkpoint::open(it.save()).unwrap().config()));
    assert!(ours == whole && ours.contains("truncate: false"), "{ours}");
}
