//! A draft head is found in each form that it comes in, and no fault of it touches the model.

#[path = "../../../../tests/common/gguf_edit.rs"]
mod gguf_edit;

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use self::gguf_edit::{Edited, Q8_0, number};
use crate::model::checkpoint::Checkpoint;
use crate::model::checkpoint::tests::fixture;
use crate::model::config::Config;
use crate::model::layers::Operation;
use crate::model::quant::blocks::BlockType;
use crate::model::quant::{DType, Format};

const JOIN: &str = "mtp.fc.weight";
const GGUF: &str = "qwen35/qwen35-Q4_0.gguf";
const GGUF_JOIN: &str = "blk.4.nextn.eh_proj.weight";
const USUAL_JOIN: &str = "model.layers.4.fc.weight";

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// A fixture, after a change to its tensors and to its `text_config`.
fn edited(name: &str, edit: impl FnOnce(&mut Tensors, &mut Value)) -> Checkpoint {
    let read = |file| fs::read(fixture(name).join(file)).unwrap();
    let bytes = read("model.safetensors");
    let mut config: Value = serde_json::from_slice(&read("config.json")).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let owned = |it: TensorView| (it.dtype(), it.shape().into(), it.data().into());
    let mut tensors = Tensors::from_iter(views.into_iter().map(|(name, it)| (name, owned(it))));
    edit(&mut tensors, &mut config["text_config"]);

    let dir = tempfile::tempdir().unwrap();
    let views = tensors.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &dir.path().join("model.safetensors")).unwrap();
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::open(dir.path()).unwrap()
}

fn zeros(dtype: Dtype, shape: &[usize]) -> (Dtype, Vec<usize>, Vec<u8>) {
    let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    (dtype, shape.into(), vec![0; bytes])
}

fn has_head(config: &Config) -> bool {
    config.architecture().unwrap().draft_head.is_some()
}

/// Checks that `faulty` is the same model as `plain`, which has no head, and says why.
#[track_caller]
fn assert_dropped(faulty: &Checkpoint, plain: &Checkpoint, says: &str) {
    let fault = faulty.config.draft_head_fault().unwrap();
    assert!(fault.contains(says), "no {says:?} in: {fault}");
    assert!(!has_head(&faulty.config));
    let all = |it: &Checkpoint| format!("{:?}", (it.config.architecture(), it.storage().unwrap()));
    assert_eq!(all(faulty), all(plain));
    assert!(faulty.tensors().eq(plain.tensors()));
}

#[test]
fn each_model_that_has_a_head_offers_it() {
    let names = ["qwen3_5", "qwen3_5_moe", "gguf/qwen35", "gguf/qwen35moe"];
    let stored = names.map(|it| Checkpoint::open(fixture(it)).unwrap().config);
    let random = ["qwen3.8-27b", "qwen3.6-35b-a3b"].map(|it| Config::shape(it).unwrap());
    for config in stored.iter().chain(&random) {
        assert_eq!(config.draft_head_fault(), None);
        let model = config.architecture().unwrap();
        let is_full = |it: &&Vec<_>| Some(*it) == model.draft_head.as_ref();
        let layer = model.layers.iter().find(is_full).unwrap();
        assert!(matches!(layer[0].operation, Operation::Attention(_)));
    }
    for name in ["qwen3_5_text", "gguf/qwen35-merged", "llama"] {
        let config = Checkpoint::open(fixture(name)).unwrap().config;
        assert!(!has_head(&config) && config.draft_head_fault().is_none());
    }
}

#[test]
fn a_faulty_head_in_safetensors_leaves_the_model_as_it_is() {
    let plain = edited("qwen3_5", |_, it| it["mtp_num_hidden_layers"] = json!("no"));
    assert!(!has_head(&plain.config) && plain.config.draft_head_fault().is_none());
    let further = "mtp.layers.1.input_layernorm.weight";
    for (name, tensor, says) in [
        (JOIN, zeros(Dtype::I8, &[64, 128]), "I8"),
        (JOIN, zeros(Dtype::BF16, &[128, 64]), "[128, 64]"),
        (further, zeros(Dtype::BF16, &[64]), "layers.1."),
        ("model.mtp.norm.weight", zeros(Dtype::BF16, &[64]), "second"),
    ] {
        let faulty = edited("qwen3_5", |all, _| drop(all.insert(name.into(), tensor)));
        assert_dropped(&faulty, &plain, says);
    }
    for lacking in [JOIN, "mtp."] {
        let faulty = edited("qwen3_5", |all, _| {
            all.retain(|it, _| !it.starts_with(lacking))
        });
        assert_dropped(&faulty, &plain, "no tensor");
    }
}

#[test]
fn a_faulty_head_in_gguf_leaves_the_model_as_it_is() {
    let open = |file: Edited| Checkpoint::open(file.save()).unwrap();
    let bare = Edited::of(GGUF).change_tensors(|it| it.retain(|it, _| !it.starts_with("blk.4.")));
    let with_counts = |file: Edited, drafts| {
        let file = file.set("qwen35.block_count", number(4 + drafts));
        open(file.set("qwen35.nextn_predict_layers", number(drafts)))
    };
    let plain = with_counts(bare.clone(), 0);
    assert_dropped(&open(bare), &plain, "no tensor");

    let with_join = |change: fn(&mut gguf_edit::Tensor)| {
        open(Edited::of(GGUF).change_tensors(|all| change(all.get_mut(GGUF_JOIN).unwrap())))
    };
    assert_dropped(&with_join(|it| it.type_number = 16), &plain, "IQ2_XXS");
    assert_dropped(&with_join(|it| it.shape.reverse()), &plain, "[128, 64]");

    let further = Edited::of(GGUF).change_tensors(|all| {
        let (shape, type_number, bytes) = (vec![32], Q8_0, vec![0; 34]);
        let tensor = gguf_edit::Tensor {
            shape,
            type_number,
            bytes,
        };
        all.insert("blk.5.attn_norm.weight".into(), tensor);
    });
    assert_dropped(&with_counts(further, 2), &plain, "blk.5.");
}

#[test]
fn a_head_s_types_do_not_change_the_model_s() {
    let wide = zeros(Dtype::F32, &[64, 128]);
    let wide = edited("qwen3_5", |all, _| drop(all.insert(JOIN.into(), wide)));
    let in_fp8 = edited("qwen3_5", |all, config| {
        config["quantization_config"] =
            json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
        all.insert(JOIN.into(), zeros(Dtype::F8_E4M3, &[64, 128]));
        all.insert(format!("{JOIN}_scale_inv"), zeros(Dtype::F32, &[1, 1]));
    });
    for (checkpoint, format) in [
        (wide, Format::Plain(DType::F32)),
        (in_fp8, Format::Blocks(BlockType::FP8)),
    ] {
        assert_eq!(
            checkpoint.rows(USUAL_JOIN, 0).unwrap().tensor.format,
            format
        );
        let storage = checkpoint.storage().unwrap();
        assert_eq!(storage.weight_type, Some(DType::Bf16));
        assert!(storage.blocks.is_empty());
    }
    let quantized = Checkpoint::open(fixture("gguf/qwen35")).unwrap();
    assert_eq!(
        quantized.storage().unwrap().blocks[USUAL_JOIN],
        BlockType::Q4_0
    );
}

#[test]
fn a_head_s_experts_may_be_apart_while_the_model_s_are_fused() {
    let fused = Checkpoint::open(fixture("qwen3_5_moe")).unwrap();
    let apart = edited("qwen3_5_moe", |all, _| {
        let prefix = "mtp.layers.0.mlp.experts";
        for (whole, parts) in [("gate_up", &["gate", "up"][..]), ("down", &["down"])] {
            let (dtype, shape, bytes) = all.remove(&format!("{prefix}.{whole}_proj")).unwrap();
            for (at, bytes) in bytes
                .chunks(bytes.len() / shape[0] / parts.len())
                .enumerate()
            {
                let (expert, part) = (at / parts.len(), parts[at % parts.len()]);
                let tensor = (dtype, vec![shape[1] / parts.len(), shape[2]], bytes.into());
                all.insert(format!("{prefix}.{expert}.{part}_proj.weight"), tensor);
            }
        }
    });
    assert!(has_head(&apart.config));
    let name = "model.layers.4.mlp.experts.up_proj.weight";
    let [fused, apart] = [&fused, &apart].map(|it| it.rows(name, 5).unwrap().row(63, 32, 0..32));
    assert_eq!(fused, apart);
}
