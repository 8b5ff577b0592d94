//! Times the kernels of one rank of Llama-3.1-70B, on one GPU and with collectives that do nothing.
//! It needs a C compiler, and 72 GB on the card.

use std::process::Command;
use std::time::{Duration, Instant};

use hipgraph::benchmark::Samples;
use hipgraph::model::{Config, Decoder, DecoderOptions, Quantization, Request, Source};
use hipgraph::{Communicator, Device};

const PROMPT_TOKENS: usize = 32;
const STEPS: usize = 128;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let library = folder.path().join("silent.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "benches/one_rank/silent.c", "-o"]);
    assert!(compiler.arg(&library).status()?.success());
    // SAFETY: no other thread has started.
    unsafe {
        std::env::set_var("HIPGRAPH_NCCL_LIBRARY", library);
        std::env::set_var("NCCL_COMM_ID", "unused");
    }

    let mut config = Config::shape("llama-3.1-8b")?;
    (config.hidden_size, config.intermediate_size) = (8192, 28_672);
    (config.layers, config.heads) = (80, 64);
    let (device, bf16) = (Device::best()?, Source::Random(&config));
    println!("{}\nweights  ranks  GB a rank  step ms", device.info().name);
    for (name, source) in [
        ("bf16", bf16),
        ("Q4_0", Source::Quantized(&bf16, Quantization::Q4_0)),
    ] {
        for ranks in [2, 4, 8] {
            let communicator = Communicator::join(&device, 0, ranks, Duration::from_secs(60))?;
            let mut options = DecoderOptions::default();
            (options.max_context_tokens, options.blas) = (PROMPT_TOKENS + STEPS + 1, false);
            let mut decoder = Decoder::lead(&communicator, source, &options, |_| ())?;
            let (gigabytes, step) = (
                decoder.step_bytes(0) as f64 / 1e9,
                median_step(&mut decoder)?,
            );
            println!("{name:7}  {ranks:5}  {gigabytes:9.1}  {:7.2}", step * 1e3);
        }
    }
    Ok(())
}

/// In seconds, at batch 1.
fn median_step(decoder: &mut Decoder) -> Result<f64> {
    let request = Request::new(Vec::from_iter(0..PROMPT_TOKENS as u32), STEPS + 1);
    let mut clock = Vec::new();
    for token in decoder.generate([request])? {
        token?;
        clock.push(Instant::now());
    }
    let gaps = clock
        .windows(2)
        .map(|pair| (pair[1] - pair[0]).as_secs_f64());
    Ok(gaps.collect::<Samples>().median())
}
