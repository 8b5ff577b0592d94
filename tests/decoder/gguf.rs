//! GGUF files against float32 arithmetic on the values that the `gguf` package unpacks from them.
//! `scripts/make_gguf.py` writes the files and the references.

use hipgraph::Device;

use crate::harness::{Case, Outcome, cases, scaled};
use crate::references::{Reference, check, matches};
use crate::{load, tiny};

macro_rules! files {
    ($($alone:ident, $in_batches:ident: $name:literal;)*) => {
        pub const CASES: &[Case] = cases![Everywhere: $($alone, $in_batches),*];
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
}

/// Prompts of 5 to 245 tokens, each followed by steps of one row.
fn alone(device: &Device, folder: &str) -> Outcome {
    matches(device, &tiny(folder)?, &format!("{folder}/reference.json"))
}

/// Every row has a prompt of its own.
fn in_batches(device: &Device, folder: &str) -> Outcome {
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
