//! Models with recurrent state: in batches, quantised as they load, and going on from snapshots.
//! `references.rs`, `gguf.rs` and `split.rs` have them too.

use std::collections::BTreeMap;

use hipgraph::Device;
use hipgraph::model::{Message, Quantization};
use safetensors::Dtype;
use serde_json::json;

use crate::crowds::Crowd;
use crate::gguf::in_batches;
use crate::harness::{Case, Outcome, cases};
use crate::quantizing::mean_error;
use crate::references::{Reference, check};
use crate::scheduling::{drain, matches_solo, request, step};
use crate::scratch::Scratch;
use crate::{answer, ids, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        hybrid_dense_matches_in_batches,
        hybrid_mixtures_match_in_batches,
        hybrids_quantised_at_load_stay_close,
        hybrid_in_fp8_matches_the_same_values_in_bf16,
        hybrid_state_survives_chunks_of_any_length,
        hybrid_requests_that_come_and_go_match_their_solo_runs,
        hybrid_second_turn_goes_on_from_a_snapshot,
        hybrid_slot_starts_at_zero_after_a_nan;
];

fn hybrid_dense_matches_in_batches(device: &Device) -> Outcome {
    in_batches(device, "qwen3_5")
}

fn hybrid_mixtures_match_in_batches(device: &Device) -> Outcome {
    in_batches(device, "qwen3_5_moe")?;
    in_batches(device, "qwen3_5_moe_text")
}

fn hybrids_quantised_at_load_stay_close(device: &Device) -> Outcome {
    for name in ["qwen3_5", "qwen3_5_moe"] {
        let mean = mean_error(device, name, 16, Quantization::Q8_0)?;
        assert!(mean <= 0.05, "{name}: {mean}");
    }
    Ok(())
}

/// As Qwen publishes it: the settings are outside `text_config`, and a delta-net's gates stay bf16.
fn hybrid_in_fp8_matches_the_same_values_in_bf16(device: &Device) -> Outcome {
    let is_quantized = |name: &str| {
        let is_projection = ["_proj.weight", "_qkv.weight", "_z.weight"]
            .iter()
            .any(|it| name.ends_with(it));
        is_projection && name.contains("language_model")
    };
    // At a scale of 2^-6, a code has a bf16's sign, 114 less than its exponent, and three more bits.
    let code = |it: &[u8; 2]| match (u16::from_le_bytes(*it) >> 4 & 0x7ff).checked_sub(114 << 3) {
        Some(size @ 8..=126) => it[1] & 0x80 | size as u8,
        _ => 0,
    };
    let plain = Scratch::of("qwen3_5").edit_tensors(|tensors| {
        for (_, (.., bytes)) in tensors.iter_mut().filter(|it| is_quantized(it.0)) {
            for it in bytes.as_chunks_mut().0 {
                *it = if code(it) == 0 {
                    [0; 2]
                } else {
                    [it[0] & 0xf0, it[1]]
                };
            }
        }
    });
    let settings = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let fp8 = Scratch::of("qwen3_5")
        .set("quantization_config", settings)
        .edit_tensors(|tensors| {
            for (name, (_, shape, bytes)) in
                tensors.clone().into_iter().filter(|it| is_quantized(&it.0))
            {
                let squares = Vec::from_iter(shape.iter().map(|it| it.div_ceil(128)));
                let scales = (1f32 / 64.0).to_le_bytes().repeat(squares.iter().product());
                tensors.insert(format!("{name}_scale_inv"), (Dtype::F32, squares, scales));
                let codes = bytes.as_chunks().0.iter().map(code).collect();
                tensors.insert(name, (Dtype::F8_E4M3, shape, codes));
            }
        });
    let asked = request(10..80, 12);
    let tokens = answer(&mut load(device, &fp8.open()?, |_| ())?, &asked)?;
    matches_solo(
        &mut load(device, &plain.open()?, |_| ())?,
        &asked.prompt,
        &tokens,
    )
}

/// The first is shorter than the convolution, and the second cuts pages at every offset.
fn hybrid_state_survives_chunks_of_any_length(device: &Device) -> Outcome {
    let mut references = Reference::all("qwen3_5/reference.json")?;
    references.sort_by_key(|it| it.prompt_tokens.len());
    for (tokens, reference) in [(2, &references[3]), (37, &references[5])] {
        let mut decoder = load(device, &tiny("qwen3_5")?, |it| {
            it.max_step_tokens = Some(tokens)
        })?;
        check(&mut decoder, &[(reference, 8)])?;
    }
    Ok(())
}

/// A slot of this model is as large as six pages. The budget has room for three sequences, as many
/// snapshots, and fewer pages than those sequences come to need.
fn hybrid_requests_that_come_and_go_match_their_solo_runs(device: &Device) -> Outcome {
    let crowd = Crowd {
        batch: 3,
        cache_bytes: 70 << 14,
        requests: 10,
        stretch: 5,
    };
    crowd.comes_and_goes(device, &tiny("qwen3_5")?)
}

fn hybrid_second_turn_goes_on_from_a_snapshot(device: &Device) -> Outcome {
    let checkpoint = tiny("qwen3_5")?;
    let (tokenizer, mut decoder) = (checkpoint.tokenizer()?, load(device, &checkpoint, |_| ())?);
    let mut messages = vec![Message::user(
        "The river runs past the old mill. ".repeat(16),
    )];
    let first = tokenizer.encode_chat(&messages)?;
    let mut scheduler = decoder.scheduler();
    let mut reply_to = |prompt: &[u32], tokens| -> Outcome<_> {
        let (id, mut answers) = (
            scheduler.submit(request(prompt.to_vec(), tokens))?,
            BTreeMap::new(),
        );
        drain(&mut scheduler, &mut answers)?;
        Ok(answers[&id].clone())
    };
    let reply = ids(&reply_to(&first, 80)?);

    // The template drops the reasoning, and with it the end of the first prompt.
    messages.extend([Message::assistant("Yes."), Message::user("Why?")]);
    let rewritten = tokenizer.encode_chat(&messages)?;
    assert!(first.len() > 200 && !rewritten.starts_with(&first));
    let kept = [&first[..], &reply, &[5, 6, 7]].concat();
    // No snapshot is this early, though the pages are all there.
    let branch = [&first[..100], &[5, 6, 7]].concat();
    for (prompt, reusable) in [
        (kept, first.len() + 48..=first.len() + 80),
        (rewritten, first.len() - 48..=first.len()),
        (branch, 0..=0),
    ] {
        let tokens = reply_to(&prompt, 8)?;
        assert!(
            reusable.contains(&tokens[0].reused_tokens),
            "{:?}",
            tokens[0]
        );
        matches_solo(&mut load(device, &checkpoint, |_| ())?, &prompt, &tokens)?;
    }
    Ok(())
}

fn hybrid_slot_starts_at_zero_after_a_nan(device: &Device) -> Outcome {
    let damaged = Scratch::of("qwen3_5").edit_tensors(|tensors| {
        let (_, shape, bytes) = tensors
            .get_mut("model.language_model.embed_tokens.weight")
            .unwrap();
        bytes[7 * shape[1] * size_of::<u16>()..][..2].fill(0xff);
    });
    let mut decoder = load(device, &damaged.open()?, |it| it.max_batch = 2)?;
    let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
    let prompts = [(5..60), (20..50), (30..70)].map(Vec::from_iter);
    for prompt in &prompts {
        scheduler.submit(request(prompt.clone(), 6))?;
    }
    assert_eq!(step(&mut scheduler, &mut answers)?, [0]);
    drain(&mut scheduler, &mut answers)?;
    let mut solo = load(device, &tiny("qwen3_5")?, |_| ())?;
    assert_eq!(Vec::from_iter(answers.keys().copied()), [1, 2]);
    (answers.iter()).try_for_each(|(id, tokens)| matches_solo(&mut solo, &prompts[*id], tokens))
}
