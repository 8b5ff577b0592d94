//! The decoder through its public API, on every back end. Run from the crate's root.

#[path = "../common/gguf_edit.rs"]
mod gguf_edit;
#[path = "../common/harness.rs"]
mod harness;
#[path = "../common/ranks.rs"]
mod ranks;
#[path = "../common/scratch.rs"]
mod scratch;

mod batching;
mod crowds;
mod experts;
mod fp8;
mod gguf;
mod hybrids;
mod overflow;
mod penalties;
mod quantizing;
mod references;
mod requests;
mod sampling;
mod scheduling;
mod speculation;
mod split;
mod split_failures;
mod split_models;
mod split_orders;
mod steering;
mod windows;

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Request, Source, Speculation, Token};

use crate::harness::Outcome;

fn main() -> std::process::ExitCode {
    harness::run(&[
        references::CASES,
        gguf::CASES,
        fp8::CASES,
        experts::CASES,
        hybrids::CASES,
        quantizing::CASES,
        batching::CASES,
        scheduling::CASES,
        crowds::CASES,
        windows::CASES,
        overflow::CASES,
        sampling::CASES,
        penalties::CASES,
        requests::CASES,
        steering::CASES,
        speculation::CASES,
        split::CASES,
        split_failures::CASES,
        split_models::CASES,
        split_orders::CASES,
    ])
}

fn tiny(name: &str) -> Outcome<Checkpoint> {
    Ok(Checkpoint::open(format!("tests/fixtures/{name}"))?)
}

/// It makes no drafts unless told to, so that a test knows which steps it takes.
fn load<'a>(
    device: &Device,
    source: impl Into<Source<'a>>,
    configure: impl FnOnce(&mut DecoderOptions),
) -> Outcome<Decoder> {
    let mut options = DecoderOptions::default();
    options.speculate = Speculation::Off;
    configure(&mut options);
    let decoder = Decoder::new(device, source, &options, |_| ())?;
    // The plain kernels would hide a wrong one.
    assert_eq!(decoder.kernel_fault(), None);
    Ok(decoder)
}

/// The tokens of each request.
fn answers(decoder: &mut Decoder, requests: &[Request]) -> Outcome<Vec<Vec<Token>>> {
    let mut answers = vec![Vec::new(); requests.len()];
    for token in decoder.generate(requests.to_vec())? {
        let token = token?;
        answers[token.request].push(token);
    }
    Ok(answers)
}

fn answer(decoder: &mut Decoder, request: &Request) -> Outcome<Vec<Token>> {
    Ok(answers(decoder, std::slice::from_ref(request))?.remove(0))
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}
