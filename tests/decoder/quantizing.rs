//! Weights that are quantised as they load.

use hipgraph::Device;
use hipgraph::model::{Config, Decoder, DecoderOptions, Error, Quantization, Request, Source};

use crate::harness::{Case, Outcome, cases};
use crate::references::{Reference, answers_in_both_modes};
use crate::{load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        more_bits_stay_closer_to_the_unquantised_model;
    Cpu:
        a_quantised_shape_takes_its_bits_a_weight,
        nothing_is_quantised_twice;
];

/// The mean error in the first log-probability of a fixture's first so many `prompts`.
pub fn mean_error(
    device: &Device,
    name: &str,
    prompts: usize,
    quantization: Quantization,
) -> Outcome<f32> {
    let (checkpoint, references) = (tiny(name)?, Reference::all(&format!("{name}/batch.json"))?);
    let first_token = |it: &Reference| Request::new(it.prompt_tokens.clone(), 1);
    let requests = Vec::from_iter(references.iter().take(prompts).map(first_token));
    let source = Source::Quantized(&Source::Checkpoint(&checkpoint), quantization);
    let mut decoder = load(device, source, |options| options.max_batch = 8)?;
    let answers = answers_in_both_modes(&mut decoder, &requests)?;
    let errors = (answers.iter().zip(&references))
        .map(|(tokens, it)| (tokens[0].logprob - it.logprobs[0]).abs());
    Ok(errors.sum::<f32>() / requests.len() as f32)
}

/// The model has biases, and sizes that are no whole number of blocks.
fn more_bits_stay_closer_to_the_unquantised_model(device: &Device) -> Outcome {
    let fine = mean_error(device, "qwen2", 32, Quantization::Q8_0)?;
    let coarse = mean_error(device, "qwen2", 32, Quantization::Q4_0)?;
    println!("the mean error is {fine:.4} in Q8_0, and {coarse:.4} in Q4_0");
    // Four bits fewer make each weight's error sixteen times as large.
    assert!(fine <= 0.05 && (4.0 * fine..32.0 * fine).contains(&coarse));
    Ok(())
}

fn a_quantised_shape_takes_its_bits_a_weight(device: &Device) -> Outcome {
    let mut config = Config::shape("llama-3.2-1b")?;
    (config.layers, config.vocab_size) = (2, 128);
    (config.hidden_size, config.intermediate_size) = (128, 256);
    (config.heads, config.kv_heads) = (2, 1);
    let (in_layers, in_head) = (2 * 128 * (256 + 128 + 3 * 256), 128 * 128);
    for (quantization, block_bytes) in [(Quantization::Q8_0, 34), (Quantization::Q4_0, 18)] {
        let source = Source::Quantized(&Source::Random(&config), quantization);
        let mut decoder = load(device, source, |_| ())?;
        assert_eq!(
            decoder.step_bytes(0),
            (in_layers * block_bytes + in_head * 34) / 32
        );
        let tokens = answers_in_both_modes(&mut decoder, &[Request::new(vec![1, 2], 3)])?;
        // Weights of zero would make all 128 tokens as likely.
        assert!(
            tokens[0].iter().all(|token| token.logprob > -4.0),
            "{tokens:?}"
        );
    }
    Ok(())
}

fn nothing_is_quantised_twice(device: &Device) -> Outcome {
    let (plain, quantized) = (tiny("llama")?, tiny("gguf/llama")?);
    let once = Source::Quantized(&Source::Checkpoint(&plain), Quantization::Q4_0);
    for source in [once, Source::Checkpoint(&quantized)] {
        let twice = Source::Quantized(&source, Quantization::Q8_0);
        let refusal = Decoder::new(device, twice, &DecoderOptions::default(), |_| ());
        assert!(matches!(refusal, Err(Error::AlreadyQuantized)));
    }
    Ok(())
}
