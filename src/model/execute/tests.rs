//! Looks at drafts on the device, and loads into a given memory. The public API does neither.

use serde::Deserialize;

use super::{Executor, Loader, Source};
use crate::model::kernels::NONE;
use crate::model::layers::Part;
use crate::model::schedule::{Batcher, Round};
use crate::model::{Checkpoint, DecoderOptions, Error, Request, Speculation};
use crate::{Backend, Device};

impl Executor {
    /// Waits for the queued steps. Gives each decoding sequence the drafts that `script` makes of its
    /// seed and the position of the first, in place of n-grams.
    pub fn script_drafts(&mut self, mut script: impl FnMut(u64, usize) -> Vec<u32>) {
        let parts = self.models[0].plan.parts.iter_mut();
        (parts.filter(|it| matches!(it.0, Part::Ngram { .. }))).for_each(|it| it.1.clear());
        let (stream, context) = (self.engine.stream(), self.limits.context);
        let sequences = stream.read(&self.state.sequences).unwrap().wait().unwrap();
        for (slot, sequence) in sequences.iter().enumerate().filter(|it| it.1.position > 0) {
            let first = sequence.position as usize + 1;
            let mut drafts = script(sequence.seed, first);
            drafts.truncate(context - first);
            let (text, at) = (self.state.text.as_ref().unwrap(), slot * context + first);
            (stream.write(&text.view(at..at + drafts.len()).unwrap(), &drafts)).unwrap();
        }
    }
}

#[derive(Deserialize)]
struct Reference {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    /// What the head drafts after each of the tokens.
    rounds: Vec<Drafts>,
}

#[derive(Deserialize)]
struct Drafts {
    drafts: Vec<u32>,
    /// Between the best two logits.
    margins: Vec<f32>,
}

/// Two sequences run side by side, if `batch` allows. Once a round's drafts have been compared, they
/// are replaced so that it accepts none, some or all. Returns how many were compared.
fn compare_drafts(device: &Device, name: &str, batch: usize, step_tokens: usize) -> usize {
    let folder = format!("tests/fixtures/{name}");
    let json = std::fs::read_to_string(format!("{folder}/drafts.json")).unwrap();
    let reference: Reference = serde_json::from_str(&json).unwrap();
    let whole = [&reference.prompt[..], &reference.tokens].concat();
    let options = DecoderOptions {
        speculate: Speculation::Mtp,
        max_batch: batch,
        max_step_tokens: Some(step_tokens),
        ..DecoderOptions::default()
    };
    let loader = Loader {
        device,
        source: Source::Checkpoint(&Checkpoint::open(folder).unwrap()),
        rank: 0,
        ranks: 1,
        options: &options,
        progress: &|_| Ok(()),
    };
    let mut executor = loader.load(1 << 30).unwrap();
    let (stream, context) = (executor.engine.stream().clone(), executor.limits.context);
    let mut batcher = Batcher::new(executor.limits.clone(), Vec::new());
    for _ in 0..2 {
        batcher.submit(Request::new(
            reference.prompt.clone(),
            reference.tokens.len(),
        ));
    }
    let near_tie = if device.info().backend == Backend::Cpu {
        0.01
    } else {
        0.2
    };
    let (mut compared, mut turn) = (0, 0);
    while let Some(batch) = batcher.next_batch() {
        let pending = if let Some(round) = batch.round {
            executor.state.describe(&stream, &batch).unwrap();
            let mut graph = executor.steps().body((&batch).into()).unwrap();
            (executor.launch(graph.drain(..round.drafts).collect())).unwrap();
            let text = stream.read(executor.state.text.as_ref().unwrap()).unwrap();
            let text = text.wait().unwrap();
            let mut lines = text.chunks(context);
            executor.script_drafts(|_, first| {
                let (line, known) = (lines.next().unwrap(), first - reference.prompt.len());
                // A sequence that has ended, or has taken another way at a near tie, is passed over.
                let is_on_track = known < reference.tokens.len() && line[..first] == whole[..first];
                let Some(wanted) = reference.rounds.get(known - 1).filter(|_| is_on_track) else {
                    return Vec::new();
                };
                let sure = wanted
                    .margins
                    .iter()
                    .take_while(|it| **it > near_tie)
                    .count();
                assert_eq!(
                    line[first..][..sure],
                    wanted.drafts[..sure],
                    "{name} after {known}"
                );
                (compared, turn) = (compared + sure, turn + 1);
                let right = whole[first..].iter().take(turn % 5 % 4).copied();
                right.chain([u32::MAX - 1; 3]).collect()
            });
            executor.launch(graph).unwrap();
            executor.finish(&batch, &[]).unwrap()
        } else {
            executor.begin(&batch).unwrap().choices.unwrap()
        };
        let choices = pending.choices.wait().unwrap();
        let each = choices.chunks(Round::width(batch.round));
        for (&id, made) in batch.sampled_requests.iter().zip(each) {
            let made = Vec::from_iter(made.iter().take_while(|it| it.token != NONE));
            batcher.arrive(id, batch.round, made.len());
            made.into_iter()
                .for_each(|it| _ = batcher.accept(id, *it, false));
        }
    }
    compared
}

fn draft_heads_match(device: &Device, least_compared: usize) {
    for name in ["qwen3_5", "qwen3_5_moe", "gguf/qwen35"] {
        for (batch, step_tokens) in [(1, 128), (2, 17)] {
            let compared = compare_drafts(device, name, batch, step_tokens);
            assert!(compared >= least_compared, "{name}: {compared}");
        }
    }
}

#[test]
fn a_draft_head_s_drafts_match_the_reference() {
    draft_heads_match(&Device::cpu(), 50);
}

#[test]
#[ignore = "needs a GPU"]
fn a_draft_head_s_drafts_match_the_reference_on_a_gpu() {
    draft_heads_match(&crate::model::kernels::gpu().0, 10);
}

#[test]
fn auto_gives_up_drafters_until_the_model_fits() {
    let checkpoint = Checkpoint::open("tests/fixtures/qwen3_5").unwrap();
    let load = |speculate, free_bytes| {
        let options = DecoderOptions {
            speculate,
            max_batch: 2,
            max_context_tokens: 64,
            max_step_tokens: Some(64),
            ..DecoderOptions::default()
        };
        let loader = Loader {
            device: &Device::cpu(),
            source: Source::Checkpoint(&checkpoint),
            rank: 0,
            ranks: 1,
            options: &options,
            progress: &|_| Ok(()),
        };
        loader.load(free_bytes)
    };
    // The least memory for a method, as its refusals give it.
    let least = |speculate| {
        let mut bytes = 0;
        for _ in 0..2 {
            let Err(Error::TooLarge {
                weight_bytes,
                cache_bytes,
                scratch_bytes,
                ..
            }) = load(speculate, bytes)
            else {
                panic!("{speculate:?} was not refused in {bytes} bytes");
            };
            bytes = weight_bytes + cache_bytes + scratch_bytes;
        }
        bytes
    };
    let [off, ngram, mtp] = [Speculation::Off, Speculation::Ngram, Speculation::Mtp].map(least);
    assert!(off < ngram && ngram < mtp, "{off}, {ngram}, {mtp}");

    for (bytes, drafters, fault) in [
        (2 * mtp, 2, ""),
        (ngram, 1, "without its MTP head"),
        (ngram - 1, 0, "without drafts"),
        (off, 0, "without drafts"),
    ] {
        let executor = load(Speculation::Auto, bytes).unwrap();
        assert_eq!(executor.limits.drafting.longest.len(), drafters);
        let found = executor.speculation_fault.unwrap_or_default();
        assert!(
            found.ends_with(fault) && found.is_empty() == fault.is_empty(),
            "{found}"
        );
    }
    let refusal = load(Speculation::Auto, off - 1).err().unwrap().to_string();
    assert!(refusal.contains("for scratch"), "{refusal}");
}
