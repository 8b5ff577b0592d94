//! Mixtures of experts: in batches, quantised as they load, and with routers that misbehave.
//! `references.rs`, `gguf.rs` and `split.rs` have them too.

use half::bf16;
use hipgraph::Device;
use hipgraph::model::{Checkpoint, Config, Error, Quantization, Source};
use serde_json::json;

use crate::gguf::in_batches;
use crate::harness::{Case, Outcome, cases};
use crate::quantizing::mean_error;
use crate::references::answers_in_both_modes;
use crate::scheduling::request;
use crate::scratch::Scratch;
use crate::{answers, load};

pub const CASES: &[Case] = cases![
    Everywhere:
        sparse_qwen3_matches_in_batches,
        sparse_granite_matches_in_batches,
        sparse_gpt_oss_matches_in_batches,
        sparse_gemma4_matches_in_batches,
        dense_gemma4_matches_in_batches,
        experts_quantised_at_load_stay_close,
        every_row_may_choose_one_expert_and_the_others_are_not_read,
        a_nan_in_a_router_is_an_error,
        random_weights_spread_a_batch_over_the_experts;
    Cpu:
        a_mixture_that_does_not_fit_is_refused_with_all_its_experts_counted;
];

fn sparse_qwen3_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "qwen3_moe")
}

fn sparse_granite_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "granitemoe")
}

fn sparse_gpt_oss_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "gpt_oss")
}

fn sparse_gemma4_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "gemma4")
}

fn dense_gemma4_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "gemma4_text")
}

/// gpt-oss keeps its MXFP4.
fn experts_quantised_at_load_stay_close(device: &Device) -> Outcome {
    for name in ["qwen3_moe", "gemma4", "gpt_oss"] {
        let mean = mean_error(device, name, 16, Quantization::Q8_0)?;
        assert!(mean <= 0.05, "{name}: {mean}");
    }
    Ok(())
}

fn fill(bytes: &mut [u8], value: f32) {
    bytes
        .as_chunks_mut()
        .0
        .fill(bf16::from_f32(value).to_le_bytes());
}

/// Expert 5 of 8 wins every row, and the others are NaN. That is the same as having no other.
fn every_row_may_choose_one_expert_and_the_others_are_not_read(device: &Device) -> Outcome {
    let of_one = || Scratch::of("gpt_oss_bf16").set("num_experts_per_tok", json!(1));
    let is_routed = |name: &str| name.contains(".experts.") || name.contains(".router.");
    let skewed = of_one().edit_tensors(|tensors| {
        for (name, (_, shape, bytes)) in tensors.iter_mut().filter(|it| is_routed(it.0)) {
            let len = bytes.len() / shape[0];
            for (expert, part) in bytes.chunks_mut(len).enumerate() {
                match expert {
                    5 if name.ends_with("router.bias") => fill(part, 1000.0),
                    _ if expert != 5 && name.contains(".experts.") => fill(part, f32::NAN),
                    _ => {}
                }
            }
        }
    });
    let alone = of_one()
        .set("num_local_experts", json!(1))
        .edit_tensors(|tensors| {
            for (_, (_, shape, bytes)) in tensors.iter_mut().filter(|it| is_routed(it.0)) {
                let len = bytes.len() / std::mem::replace(&mut shape[0], 1);
                *bytes = bytes[5 * len..][..len].to_vec();
            }
        });
    // Several tiles of a prompt, and of a batch; then one row.
    let requests =
        Vec::from_iter((0..20).map(|row| request(row..2 * row + 9, 3 + 3 * usize::from(row == 0))));
    let run = |checkpoint: Checkpoint| -> Outcome<_> {
        let mut decoder = load(device, &checkpoint, |options| options.max_batch = 20)?;
        let tokens = answers_in_both_modes(&mut decoder, &requests)?.concat();
        let used = decoder.expert_use()?;
        assert!(used.layers > 0 && used.experts == used.layers, "{used:?}");
        Ok(tokens)
    };
    let (ours, expected) = (run(skewed.open()?)?, run(alone.open()?)?);
    assert_eq!(ours.len(), expected.len());
    for (a, b) in ours.iter().zip(&expected) {
        assert!(
            a.id == b.id && (a.logprob - b.logprob).abs() < 0.01,
            "{a:?}, not {b:?}"
        );
    }
    Ok(())
}

/// In the last layer, where one row and a batch route in their own ways.
fn a_nan_in_a_router_is_an_error(device: &Device) -> Outcome {
    for nan in [f32::NAN, -f32::NAN] {
        let model = Scratch::of("granitemoe").edit_tensors(|tensors| {
            let (_, (.., router)) = tensors
                .iter_mut()
                .rfind(|it| it.0.contains("router"))
                .unwrap();
            fill(router.last_chunk_mut::<2>().unwrap(), nan);
        });
        for batch in [1, 5] {
            let mut decoder = load(device, &model.open()?, |options| options.max_batch = batch)?;
            let error = answers(&mut decoder, &vec![request(3..9, 2); batch]).unwrap_err();
            assert!(
                matches!(error.downcast_ref(), Some(Error::NotFinite)),
                "{error}"
            );
        }
    }
    Ok(())
}

fn random_weights_spread_a_batch_over_the_experts(device: &Device) -> Outcome {
    let mut config = Config::shape("gpt-oss-20b")?;
    (config.layers, config.vocab_size) = (2, 256);
    (config.hidden_size, config.intermediate_size) = (128, 128);
    (config.heads, config.kv_heads) = (2, 1);
    let mut decoder = load(device, Source::Random(&config), |options| {
        options.max_batch = 32
    })?;
    let requests = Vec::from_iter((0..32).map(|row| request(2 * row..2 * row + 2, 3)));
    answers(&mut decoder, &requests)?;
    let used = decoder.expert_use()?;
    // Uniform choices of 4 would touch 31.6 of the 32. An expert has three matrices of 4.25 bits.
    assert!(
        used.experts >= 29 * used.layers && used.layers > 0,
        "{used:?}"
    );
    assert_eq!(used.bytes_each, config.layers * 3 * 128 * 128 * 17 / 32);
    Ok(())
}

fn a_mixture_that_does_not_fit_is_refused_with_all_its_experts_counted(device: &Device) -> Outcome {
    let mut config = Config::shape("qwen3-30b-a3b")?;
    config.layers = 1024;
    let error = load(device, Source::Random(&config), |_| ()).unwrap_err();
    let Some(&Error::TooLarge {
        weight_bytes,
        free_bytes,
        ..
    }) = error.downcast_ref()
    else {
        return Err(error);
    };
    let experts = 1024 * 128 * 3 * 2048 * 768 * 2;
    assert!((experts..experts / 20 * 21).contains(&weight_bytes) && free_bytes < weight_bytes);
    Ok(())
}
