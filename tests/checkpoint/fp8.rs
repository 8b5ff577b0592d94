//! Block-scaled FP8: what is refused in its settings and its tensors.

use hipgraph::model::{Checkpoint, Quantization, Source};
use safetensors::Dtype;
use serde_json::json;

use crate::fixture::{Scratch, assert_refused, path};

const NAME: &str = "qwen3_fp8";
const WEIGHT: &str = "model.layers.0.self_attn.q_proj.weight";
const SCALES: &str = "model.layers.0.self_attn.q_proj.weight_scale_inv";

#[test]
fn other_forms_of_fp8_are_refused_by_name() {
    for (key, value) in [
        ("fmt", json!("e5m2")),
        ("weight_block_size", json!([1, 128])),
        ("weight_block_size", json!(null)),
        ("activation_scheme", json!("static")),
        ("quant_method", json!("fbgemm_fp8")),
    ] {
        let edit = |json: &mut serde_json::Value| json["quantization_config"][key] = value;
        let model = Scratch::of(NAME).edit("config.json", edit);
        assert_refused(model.open(), &["quantization_config", "128 by 128"]);
    }
    let undeclared = Scratch::of(NAME).unset("config.json", "quantization_config");
    assert_refused(undeclared.open(), &["weight_scale_inv"]);
}

#[test]
fn a_scale_that_is_missing_misshapen_or_unusable_is_refused() {
    let with = |name: &str, dtype, shape: &[usize], bytes: &[u8]| {
        let tensor = (dtype, shape.into(), bytes.into());
        let model = Scratch::of(NAME).edit_tensors(|all| drop(all.insert(name.into(), tensor)));
        model.open()
    };
    let missing = Scratch::of(NAME).edit_tensors(|all| drop(all.remove(SCALES)));
    assert_refused(missing.open(), &[SCALES]);
    assert_refused(
        with(SCALES, Dtype::F32, &[1, 2], &[0; 8]),
        &[SCALES, "[1, 2]", "[2, 1]"],
    );
    assert_refused(with(SCALES, Dtype::U8, &[2, 1], &[0; 2]), &[SCALES, "U8"]);
    for scale in [f32::NAN, f32::NEG_INFINITY, 256.0] {
        let scales = [1.0, scale];
        let model = with(SCALES, Dtype::F32, &[2, 1], bytemuck::cast_slice(&scales));
        assert_refused(model, &[SCALES, &scale.to_string()]);
    }
    assert_refused(
        with(WEIGHT, Dtype::F8_E4M3, &[2, 2], &[0; 4]),
        &[WEIGHT, "[256, 72]"],
    );
    assert_refused(
        with(WEIGHT, Dtype::BF16, &[256, 72], &vec![0; 512 * 72]),
        &[SCALES],
    );
    let norm = "model.norm.weight";
    assert_refused(
        with(norm, Dtype::F8_E4M3, &[72], &[0; 72]),
        &[norm, "F8_E4M3"],
    );
}

#[test]
fn fp8_is_not_quantised_again() {
    let checkpoint = Checkpoint::open(path(NAME)).unwrap();
    let source = Source::Quantized(&Source::Checkpoint(&checkpoint), Quantization::Q4_0);
    assert_refused(source.check_split(1), &["quantised"]);
}
