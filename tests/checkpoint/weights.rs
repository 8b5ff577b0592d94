//! Weights files and shards: what opens, and what is refused before anything is loaded.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::fixture::{self, Scratch, a_shard, assert_refused};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn with_extra_tensor(name: &str) -> Scratch {
    Scratch::of("llama").edit_tensors(|tensors| {
        tensors.insert(name.into(), (Dtype::F32, vec![64], vec![0; 256]));
    })
}

#[test]
fn missing_weights_are_named() {
    assert_refused(
        Scratch::of("llama").remove(WEIGHTS).open(),
        &["model.safetensors is missing"],
    );
    assert_refused(
        Scratch::of("llama3").remove(&a_shard()).open(),
        &[&a_shard(), "is missing"],
    );
    assert_refused(
        Scratch::of("llama3").remove(INDEX).open(),
        &["index.json is missing"],
    );
}

#[test]
fn weights_in_another_format_are_named_with_the_way_out() {
    for file in ["pytorch_model.bin", "consolidated.00.pth"] {
        let scratch = Scratch::of("llama").remove(WEIGHTS).write(file, "weights");
        assert_refused(scratch.open(), &[file, "safetensors"]);
    }
}

#[test]
fn weights_cut_off_anywhere_are_refused() {
    let whole = fs::read(fixture::path("llama").join(WEIGHTS)).unwrap();
    for length in [0, 7, 8, 100, whole.len() / 2, whole.len() - 1] {
        let scratch = Scratch::of("llama").write(WEIGHTS, &whole[..length]);
        assert_refused(scratch.open(), &[WEIGHTS, "cut off", "download it again"]);
    }
}

#[test]
fn a_git_lfs_pointer_is_told_from_a_damaged_file() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n";
    for file in [WEIGHTS, "tokenizer.json"] {
        assert_refused(
            Scratch::of("llama").write(file, pointer).tokenizer(),
            &[file, "git lfs pull"],
        );
    }
}

#[test]
fn a_header_that_lies_is_refused() {
    let page = Scratch::of("llama").write(WEIGHTS, "<html>Sign in</html>");
    assert_refused(page.open(), &["not a safetensors file"]);

    for (shape, end) in [(1_u64 << 40, 1_u64 << 42), (u64::MAX, 4), (2, 4)] {
        let header =
            json!({"a": {"dtype": "F32", "shape": [shape], "data_offsets": [0, end]}}).to_string();
        let file = [
            &(header.len() as u64).to_le_bytes(),
            header.as_bytes(),
            &[0; 4],
        ]
        .concat();
        assert_refused(
            Scratch::of("llama").write(WEIGHTS, file).open(),
            &[WEIGHTS, "header"],
        );
    }
}

#[test]
fn a_shard_path_may_not_leave_the_folder() {
    let outside = fixture::path("llama3").join(a_shard());
    for shard in [
        "../model.safetensors",
        "a/../../b",
        "..\\b",
        "",
        outside.to_str().unwrap(),
    ] {
        let scratch = Scratch::of("llama3").edit(INDEX, |index| {
            index["weight_map"]["lm_head.weight"] = shard.into()
        });
        assert_refused(
            scratch.open(),
            &[INDEX, "lm_head.weight", "inside the model's folder"],
        );
    }
}

#[cfg(unix)]
#[test]
fn a_shard_may_be_a_link_as_in_the_hub_cache() {
    let shard = a_shard();
    let scratch = Scratch::of("llama3").remove(&shard);
    std::os::unix::fs::symlink(fixture::path("llama3").join(&shard), scratch.file(&shard)).unwrap();

    assert_eq!(scratch.open().unwrap().config().vocab_size, 331);
}

#[test]
fn a_missing_tensor_is_named() {
    for (family, name) in [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("mistral", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.1.self_attn.q_norm.weight"),
    ] {
        let scratch = Scratch::of(family).edit_tensors(|tensors| drop(tensors.remove(name)));
        assert_refused(scratch.open(), &["no tensor", name]);
    }
}

#[test]
fn weights_that_disagree_with_the_config_are_refused() {
    let wider = Scratch::of("llama").set("intermediate_size", json!(129));
    assert_refused(wider.open(), &["down_proj", "[64, 128]", "[64, 129]"]);

    let shallower = Scratch::of("llama").set("num_hidden_layers", json!(1));
    assert_refused(shallower.open(), &["model.layers.1."]);
}

#[test]
fn an_integer_tensor_is_refused_with_its_type() {
    let scratch = Scratch::of("llama")
        .edit_tensors(|tensors| tensors.get_mut("model.norm.weight").unwrap().0 = Dtype::I16);

    assert_refused(scratch.open(), &["model.norm.weight", "I16"]);
}

#[test]
fn a_tensor_that_would_be_left_out_is_refused() {
    for name in [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.mlp.up_proj.weight_scale",
        "lm_head.bias",
    ] {
        assert_refused(with_extra_tensor(name).open(), &[name, "change the result"]);
    }
}

#[test]
fn a_tensor_with_no_bearing_on_the_logits_is_ignored() {
    for name in [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "v_head.summary.weight",
    ] {
        assert_eq!(with_extra_tensor(name).open().unwrap().config().layers, 2);
    }
}

#[test]
fn names_may_lack_the_model_prefix() {
    let scratch = Scratch::of("llama")
        .set("architectures", json!(["LlamaModel"]))
        .edit_tensors(|tensors| {
            let named = std::mem::take(tensors).into_iter();
            tensors.extend(named.map(|(name, tensor)| (name.replace("model.", ""), tensor)));
        });

    assert_eq!(scratch.open().unwrap().config().layers, 2);
}

#[test]
fn a_tied_model_may_store_only_its_head() {
    let scratch = Scratch::of("llama").edit_tensors(|tensors| {
        let embedding = tensors.remove("model.embed_tokens.weight").unwrap();
        tensors.insert("lm_head.weight".into(), embedding);
    });

    assert_eq!(scratch.open().unwrap().config().vocab_size, 320);
}
