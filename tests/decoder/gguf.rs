//! GGUF files against float32 arithmetic on the values that the `gguf` package unpacks from them.
//! `scripts/make_gguf.py` writes the files and the references.

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Decoder, Request};
use serde::Deserialize;

use crate::harness::{Case, Outcome, cases, scaled};
use crate::references::{Reference, answers_in_both_modes, cases_in, check, encode, matches};
use crate::{load, tiny};

macro_rules! files {
    ($($alone:ident, $in_batches:ident: $name:literal;)*) => {
        pub const CASES: &[Case] = cases![
            Everywhere: $($alone, $in_batches),*;
            OnRequest: gguf_smollm2_in_q4_k_m_has_a_mean_error_within_a_twentieth;
        ];
        $(
            fn $alone(device: &Device) -> Outcome {
                alone(device, concat!("gguf/", $name))
            }

            fn $in_batches(device: &Device) -> Outcome {
                in_batches(device, concat!("gguf/", $name))
            }
        )*
    };
}
files! {
    gguf_llama_matches_alone, gguf_llama_matches_in_batches: "llama";
    gguf_llama3_matches_alone, gguf_llama3_matches_in_batches: "llama3";
    gguf_mistral_matches_alone, gguf_mistral_matches_in_batches: "mistral";
    gguf_mistral_pieces_matches_alone, gguf_mistral_pieces_matches_in_batches: "mistral-pieces";
    gguf_qwen2_matches_alone, gguf_qwen2_matches_in_batches: "qwen2";
    gguf_qwen3_matches_alone, gguf_qwen3_matches_in_batches: "qwen3";
    gguf_mixed_matches_alone, gguf_mixed_matches_in_batches: "mixed";
    gguf_yarn_matches_alone, gguf_yarn_matches_in_batches: "yarn";
    gguf_smollm3_matches_alone, gguf_smollm3_matches_in_batches: "smollm3";
    gguf_granite_matches_alone, gguf_granite_matches_in_batches: "granite";
    gguf_gemma3_matches_alone, gguf_gemma3_matches_in_batches: "gemma3";
    gguf_qwen3moe_matches_alone, gguf_qwen3moe_matches_in_batches: "qwen3moe";
    gguf_granitemoe_matches_alone, gguf_granitemoe_matches_in_batches: "granitemoe";
    gguf_gpt_oss_matches_alone, gguf_gpt_oss_matches_in_batches: "gpt-oss";
    gguf_gemma4_matches_alone, gguf_gemma4_matches_in_batches: "gemma4";
    gguf_gemma4_dense_matches_alone, gguf_gemma4_dense_matches_in_batches: "gemma4-dense";
    gguf_qwen35_matches_alone, gguf_qwen35_matches_in_batches: "qwen35";
    gguf_qwen35_merged_matches_alone, gguf_qwen35_merged_matches_in_batches: "qwen35-merged";
    gguf_qwen35moe_matches_alone, gguf_qwen35moe_matches_in_batches: "qwen35moe";
    gguf_qwen35moe_merged_matches_alone, gguf_qwen35moe_merged_matches_in_batches: "qwen35moe-merged";
    gguf_low_bits_matches_alone, gguf_low_bits_matches_in_batches: "low-bits";
    gguf_low_bits_moe_matches_alone, gguf_low_bits_moe_matches_in_batches: "low-bits-moe";
}

/// Prompts of 5 to 245 tokens, each followed by steps of one row.
fn alone(device: &Device, folder: &str) -> Outcome {
    matches(device, &tiny(folder)?, &format!("{folder}/reference.json"))
}

/// Every row has a prompt of its own.
pub fn in_batches(device: &Device, folder: &str) -> Outcome {
    let references = Reference::all(&format!("{folder}/batch.json"))?;
    // A slow device gets the smallest only.
    for rows in [8, 32, 64].into_iter().take(scaled(3) as usize) {
        let mut decoder = load(device, &tiny(folder)?, |options| {
            (options.max_batch, options.max_context_tokens) = (rows, 32);
        })?;
        let wanted = Vec::from_iter(references[..rows].iter().map(|it| (it, it.tokens.len())));
        let worst = check(&mut decoder, &wanted)?;
        println!("{rows} rows: log-probabilities are within {worst:.4}");
    }
    Ok(())
}

/// A greedy answer of the real model.
#[derive(Deserialize)]
struct Answer {
    kind: String,
    prompt: String,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    /// At each position, the likeliest tokens with their log-probabilities.
    likeliest: Vec<Vec<(u32, f32)>>,
}

impl Answer {
    /// The error in the log-probability of the token that is chosen at each position. After a token
    /// that is not the reference's, decoding starts again from the reference's own.
    fn errors(&self, decoder: &mut Decoder) -> Outcome<Vec<f32>> {
        let mut errors = Vec::new();
        while errors.len() < self.tokens.len() {
            let (done, left) = self.tokens.split_at(errors.len());
            let request = Request::new([&self.prompt_tokens, done].concat(), left.len());
            let tokens = answers_in_both_modes(decoder, &[request])?.remove(0);
            for (token, expected) in tokens.iter().zip(left) {
                let likeliest = &self.likeliest[errors.len()];
                let (_, logprob) = (likeliest.iter().find(|(id, _)| *id == token.id))
                    .ok_or_else(|| format!("{token:?} is not one of {likeliest:?}"))?;
                errors.push((token.logprob - logprob).abs());
                if token.id != *expected {
                    break;
                }
            }
        }
        Ok(errors)
    }
}

/// `scripts/smollm2_gguf.py` writes the file and the reference.
fn gguf_smollm2_in_q4_k_m_has_a_mean_error_within_a_twentieth(device: &Device) -> Outcome {
    let file = std::env::var("HIPGRAPH_TEST_GGUF").map_err(|_| "set HIPGRAPH_TEST_GGUF")?;
    let checkpoint = Checkpoint::open(file)?;
    let (tokenizer, mut decoder) = (checkpoint.tokenizer()?, load(device, &checkpoint, |_| ())?);
    let mut errors = Vec::new();
    for answer in cases_in::<Answer>("gguf/smollm2-135m-instruct.json")? {
        let prompt = encode(&tokenizer, &answer.kind, &answer.prompt)?;
        assert_eq!(prompt, answer.prompt_tokens);
        errors.extend(answer.errors(&mut decoder)?);
    }
    let (count, worst) = (errors.len(), errors.iter().copied().fold(0.0, f32::max));
    let mean = errors.iter().sum::<f32>() / count as f32;
    println!("{count} positions: the mean error is {mean:.4}, and the largest {worst:.4}");
    assert!(mean <= 0.05);
    Ok(())
}
