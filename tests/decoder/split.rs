//! Models that are split over ranks, against their references and against the whole model.

use std::cell::Cell;
use std::collections::BTreeMap;

use hipgraph::model::{Checkpoint, Config, Decoder, DecoderOptions, Quantization, Request, Source};
use hipgraph::{Communicator, Counters, Device};

use crate::gguf_edit::{Edited, QWEN2, number};
use crate::harness::{Case, Outcome, cases};
use crate::ranks::OnRanks;
use crate::references::{Reference, answers_in_both_modes, check, check_all};
use crate::scheduling::{drain, matches_solo, page_bytes, request, step};
use crate::scratch::Scratch;
use crate::{answer, ids, load, tiny};

macro_rules! checkpoints {
    ($($case:ident: $name:literal, $ranks:literal;)*) => {
        pub const CASES: &[Case] = cases![
            Everywhere:
                $($case,)*
                split_qwen2_matches_on_2_ranks,
                split_batches_match_their_references,
                split_k_quants_and_weights_quantised_at_load_match_the_whole_model,
                split_requests_join_leave_and_sample_as_on_one_device,
                split_ranks_each_hold_their_share_of_the_weights;
        ];
        $(fn $case(device: &Device) -> Outcome {
            OnRanks::new(stringify!($case), $ranks).run(device, |communicator| {
                matches(communicator, &tiny($name)?, $name)
            })
        })*
    };
}
checkpoints! {
    split_llama_matches_on_2_ranks: "llama", 2;
    split_llama_matches_on_4_ranks_with_2_kv_heads: "llama", 4;
    split_llama3_matches_on_2_ranks: "llama3", 2;
    split_mistral_matches_on_2_ranks: "mistral", 2;
    split_qwen3_matches_on_2_ranks: "qwen3", 2;
    split_granite_matches_on_2_ranks: "granite", 2;
    split_gemma3_matches_on_2_ranks: "gemma3", 2;
    split_qwen3_moe_matches_on_2_ranks: "qwen3_moe", 2;
    split_gpt_oss_matches_on_2_ranks: "gpt_oss", 2;
    split_gemma4_matches_on_2_ranks: "gemma4", 2;
    split_qwen3_5_matches_on_2_ranks: "qwen3_5", 2;
    split_qwen3_5_moe_matches_on_2_ranks: "qwen3_5_moe", 2;
    split_gguf_qwen35_matches_on_2_ranks: "gguf/qwen35", 2;
    split_fp8_matches_on_2_ranks: "qwen3_fp8", 2;
    split_gguf_matches_on_2_ranks: "gguf/mixed", 2;
}

/// Calls `body` on rank 0 while the others follow. Every rank must end with the same counts of
/// captures, replays and evictions, which are returned.
pub fn together<'a>(
    communicator: &Communicator,
    source: impl Into<Source<'a>>,
    configure: impl FnOnce(&mut DecoderOptions),
    body: impl FnOnce(&mut Decoder) -> Outcome,
) -> Outcome<Counters> {
    let stats = if communicator.rank() == 0 {
        let mut options = DecoderOptions::default();
        configure(&mut options);
        let mut decoder = Decoder::lead(communicator, source, &options, |_| ())?;
        body(&mut decoder)?;
        decoder.stats()?
    } else {
        Decoder::follow(communicator, source, |_| ())?
    };
    let counts = [
        stats.entries as u64,
        stats.counters.replays,
        stats.counters.evictions,
    ];
    let all = communicator.exchange(&communicator.device().stream()?, counts)?;
    assert_eq!(all, vec![counts; communicator.ranks()]);
    Ok(stats.counters)
}

fn matches(communicator: &Communicator, checkpoint: &Checkpoint, name: &str) -> Outcome {
    let references = format!("{name}/reference.json");
    let check = |decoder: &mut Decoder| check_all(decoder, checkpoint, &references);
    together(communicator, checkpoint, |_| (), check).map(drop)
}

/// The tiny Qwen2 has seven heads. This has an eighth, whose output counts for nothing.
fn qwen2_with_8_heads() -> Scratch {
    let model = Scratch::of("qwen2")
        .set("num_attention_heads", 8.into())
        .set("head_dim", 8.into());
    model.edit_tensors(|tensors| {
        for (name, (_, shape, bytes)) in tensors {
            if let Some(axis) = ["q_proj", "o_proj"].iter().position(|it| name.contains(it)) {
                let line = bytes.len() / shape[..axis].iter().product::<usize>();
                let longer = |line: &[u8]| [line, &vec![0; line.len() / 7]].concat();
                *bytes = bytes.chunks(line).flat_map(longer).collect();
                shape[axis] += 8;
            }
        }
    })
}

fn split_qwen2_matches_on_2_ranks(device: &Device) -> Outcome {
    OnRanks::new("split_qwen2_matches_on_2_ranks", 2).run(device, |communicator| {
        let folder = qwen2_with_8_heads();
        matches(communicator, &folder.open()?, "qwen2")
    })
}

/// Fused and tiled products, and BLAS, with a bias that must count once; then quantised ones.
fn split_batches_match_their_references(device: &Device) -> Outcome {
    OnRanks::new("split_batches_match_their_references", 2).run(device, |communicator| {
        for (name, file, batches) in [
            ("llama3", "reference", [5, 70]),
            ("gguf/mixed", "batch", [20, 64]),
            ("gpt_oss", "batch", [5, 70]),
            ("gemma4", "batch", [5, 70]),
            ("qwen3_5_moe_text", "batch", [5, 70]),
        ] {
            let mut references = Reference::all(&format!("{name}/{file}.json"))?;
            references.retain(|it| it.prompt_tokens.len() < 40);
            let check_batches = |decoder: &mut Decoder| {
                batches.into_iter().try_for_each(|rows| {
                    let each = references.iter().cycle().take(rows);
                    let wanted = Vec::from_iter(each.map(|it| (it, it.tokens.len().min(3))));
                    check(decoder, &wanted).map(drop)
                })
            };
            let configure = |options: &mut DecoderOptions| {
                (options.max_batch, options.max_context_tokens) = (batches[1], 64);
            };
            together(communicator, &tiny(name)?, configure, check_batches)?;
        }
        Ok(())
    })
}

/// The tiny Qwen2 in Q4_K_M, with two blocks in each row of `ffn_down`, cut from three heads to two.
pub fn k_quants_with_2_heads() -> Edited {
    let mut file = Edited::of(QWEN2).set("qwen2.attention.head_count", number(2));
    for key in ["key_length", "value_length"] {
        file = file.set(&format!("qwen2.attention.{key}"), number(32));
    }
    for layer in 0..2 {
        // A tensor's name is followed by the count of its sizes, and those from the columns on.
        for (name, skip) in [("q.weight", 12), ("q.bias", 4), ("output.weight", 4)] {
            file = file.write_after(
                &format!("blk.{layer}.attn_{name}"),
                skip,
                &64u64.to_le_bytes(),
            );
        }
    }
    file
}

fn split_k_quants_and_weights_quantised_at_load_match_the_whole_model(device: &Device) -> Outcome {
    let case = "split_k_quants_and_weights_quantised_at_load_match_the_whole_model";
    OnRanks::new(case, 2).run(device, |communicator| {
        let file = k_quants_with_2_heads().save();
        let (k_quants, plain) = (Checkpoint::open(&file)?, tiny("llama")?);
        let plain = Source::Checkpoint(&plain);
        for source in [
            (&k_quants).into(),
            Source::Quantized(&plain, Quantization::Q4_0),
        ] {
            let compare = |decoder: &mut Decoder| {
                let request = request((5..310).step_by(15), 12);
                let tokens = answers_in_both_modes(decoder, std::slice::from_ref(&request))?;
                let mut whole = load(communicator.device(), source, |_| ())?;
                matches_solo(&mut whole, &request.prompt, &tokens[0])
            };
            together(communicator, source, |_| (), compare)?;
        }
        Ok(())
    })
}

/// With too few pages for the batch, and too few places for its graphs.
fn split_requests_join_leave_and_sample_as_on_one_device(device: &Device) -> Outcome {
    let case = "split_requests_join_leave_and_sample_as_on_one_device";
    OnRanks::new(case, 2).run(device, |communicator| {
        let checkpoint = tiny("llama")?;
        let configure = |options: &mut DecoderOptions| {
            (options.max_batch, options.max_graphs) = (4, 2);
            options.kv_cache_bytes = Some(5 * page_bytes(checkpoint.config()) / 2);
        };
        let serve = |decoder: &mut Decoder| {
            let mut whole = load(communicator.device(), &checkpoint, |_| ())?;
            let requests = Vec::from_iter((0..5).map(|at| request(9 * at..9 * at + 20, 24)));
            let (mut scheduler, mut answers) = (decoder.scheduler(), BTreeMap::new());
            for request in &requests {
                scheduler.submit(request.clone())?;
                step(&mut scheduler, &mut answers)?;
            }
            assert!(scheduler.cancel(1));
            drain(&mut scheduler, &mut answers)?;
            assert!(scheduler.usage().preemptions > 0);
            for (number, request) in requests.iter().enumerate() {
                assert_eq!(answers[&number].len() == 24, number != 1);
                matches_solo(&mut whole, &request.prompt, &answers[&number])?;
            }

            // If a rank drew another token, its part of every later sum would be wrong.
            let mut sampled = Request::new([5, 6, 7], 12);
            (sampled.temperature, sampled.top_k, sampled.seed) = (1.5, 30, 7);
            (sampled.repetition_penalty, sampled.top_logprobs) = (1.3, 2);
            let tokens = ids(&answer(decoder, &sampled)?);
            assert_eq!(tokens, ids(&answer(&mut whole, &sampled)?));
            Ok(())
        };
        assert!(together(communicator, &checkpoint, configure, serve)?.evictions > 0);
        Ok(())
    })
}

fn split_ranks_each_hold_their_share_of_the_weights(device: &Device) -> Outcome {
    let case = "split_ranks_each_hold_their_share_of_the_weights";
    OnRanks::new(case, 4).run(device, |communicator| {
        let mut config = Config::shape("llama-3.1-8b")?;
        (config.hidden_size, config.intermediate_size) = (256, 512);
        (config.heads, config.kv_heads, config.head_size) = (8, 4, 64);
        (config.layers, config.vocab_size) = (2, 1024);
        let (random, options) = (Source::Random(&config), DecoderOptions::default());
        for source in [random, Source::Quantized(&random, Quantization::Q4_0)] {
            let (share, whole) = (Cell::new(0), Cell::new(0));
            let note = |now: hipgraph::model::Progress| share.set(now.total_bytes);
            match communicator.rank() {
                0 => drop(Decoder::lead(communicator, source, &options, note)?),
                _ => drop(Decoder::follow(communicator, source, note)?),
            }
            Decoder::new(communicator.device(), source, &options, |now| {
                whole.set(now.total_bytes);
            })?;
            assert!(share.get() > 0);
            assert_eq!(4 * share.get(), whole.get());
        }
        Ok(())
    })
}
