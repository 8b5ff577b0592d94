//! What the ranks of a split model do when one of them fails or is slow.

use std::sync::Once;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Error, Progress, Result};
use hipgraph::{Communicator, Device, EagerReason};

use crate::harness::{Case, Outcome, cases};
use crate::ranks::{OnRanks, SHORT_TIMEOUT};
use crate::references::Reference;
use crate::scheduling::{matches_solo, request};
use crate::split::together;
use crate::{answer, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        split_capture_that_fails_on_one_rank_leaves_all_eager,
        split_step_fails_within_the_timeout_when_a_rank_has_failed,
        split_rank_of_another_version_is_refused;
    Cpu:
        split_load_that_fails_on_one_rank_tells_the_others_why,
        split_slow_load_and_long_pause_are_no_failure;
];

/// What this rank's part comes to, if rank 0 loads the model and then calls `body`.
pub fn outcome(
    communicator: &Communicator,
    checkpoint: &Checkpoint,
    progress: impl Fn(Progress),
    body: impl FnOnce(&mut Decoder) -> Result<()>,
) -> Result<()> {
    let options = DecoderOptions::default();
    match communicator.rank() {
        0 => body(&mut Decoder::lead(
            communicator,
            checkpoint,
            &options,
            progress,
        )?),
        _ => Decoder::follow(communicator, checkpoint, progress).map(drop),
    }
}

pub fn decode(decoder: &mut Decoder) -> Result<()> {
    (decoder.generate([request([5, 6], 3)])?).try_for_each(|token| token.map(drop))
}

#[track_caller]
pub fn assert_ranks_failed(outcome: Result<()>, wanted: &str) {
    let error = outcome.unwrap_err();
    let is_of_ranks = matches!(error, Error::Engine(hipgraph::Error::RanksFailed { .. }));
    assert!(is_of_ranks && error.to_string().contains(wanted), "{error}");
}

fn split_capture_that_fails_on_one_rank_leaves_all_eager(device: &Device) -> Outcome {
    let mut ranks = OnRanks::new("split_capture_that_fails_on_one_rank_leaves_all_eager", 2);
    ranks.failing_capture = Some(1);
    ranks.run(device, |communicator| {
        let checkpoint = tiny("llama")?;
        let prompt = Reference::all("llama/reference.json")?
            .remove(0)
            .prompt_tokens;
        let request = request(prompt.into_iter().take(20), 8);
        let decode_twice = |decoder: &mut Decoder| {
            let tokens = answer(decoder, &request)?;
            assert_eq!(answer(decoder, &request)?, tokens);
            let mut whole = load(communicator.device(), &checkpoint, |_| ())?;
            matches_solo(&mut whole, &request.prompt, &tokens)
        };
        let counters = together(communicator, &checkpoint, |_| (), decode_twice)?;
        // The prompt's graph has failed, and is not tried again. Each token still has a replay.
        let captures = if communicator.rank() == 0 { 3 } else { 2 };
        assert_eq!((counters.captures, counters.replays), (captures, 2 * 8));
        assert_eq!(counters.eager, [(EagerReason::CaptureFailed, 2)].into());
        Ok(())
    })
}

fn split_step_fails_within_the_timeout_when_a_rank_has_failed(device: &Device) -> Outcome {
    let case = "split_step_fails_within_the_timeout_when_a_rank_has_failed";
    OnRanks::new(case, 2)
        .impatient()
        .run(device, |communicator| {
            let checkpoint = tiny("llama")?;
            together(communicator, &checkpoint, |_| (), |it| Ok(decode(it)?))?;
            // Rank 1 gives up once it is well into a long answer.
            let (quitter, start_quitter) = (communicator.clone(), Once::new());
            let quit_soon = |now: Progress| {
                if quitter.rank() == 1 && now.done_kernels == now.total_kernels {
                    let quitter = quitter.clone();
                    start_quitter.call_once(|| {
                        std::thread::spawn(move || {
                            sleep(Duration::from_secs(4));
                            quitter.abort("on purpose");
                        });
                    });
                }
            };
            let start = Instant::now();
            let ended = outcome(communicator, &checkpoint, quit_soon, |decoder| {
                let failure = std::iter::repeat_with(|| decode(decoder)).find(Result::is_err);
                assert_ranks_failed(decoder.scheduler().step().map(drop), "a rank has");
                failure.unwrap()
            });
            assert_ranks_failed(ended, ["a rank has", "on purpose"][communicator.rank()]);
            assert!(start.elapsed() < SHORT_TIMEOUT + Duration::from_secs(15));
            Ok(())
        })
}

/// Rank 1 opens as every version must: with its version, in 512 bytes.
fn split_rank_of_another_version_is_refused(device: &Device) -> Outcome {
    OnRanks::new("split_rank_of_another_version_is_refused", 2).run(device, |communicator| {
        if communicator.rank() == 0 {
            let loaded = outcome(communicator, &tiny("llama")?, |_| (), decode);
            assert_ranks_failed(loaded, "rank 1 has another version of hipgraph (99.0.0)");
            return Ok(());
        }
        let mut version = [0u8; 512];
        version[..6].copy_from_slice(b"99.0.0");
        let all = communicator.exchange(&communicator.device().stream()?, version)?;
        assert!(all[0].starts_with(env!("CARGO_PKG_VERSION").as_bytes()));
        Ok(())
    })
}

fn split_load_that_fails_on_one_rank_tells_the_others_why(device: &Device) -> Outcome {
    let case = "split_load_that_fails_on_one_rank_tells_the_others_why";
    OnRanks::new(case, 2).run(device, |communicator| {
        let fill_the_device = |now: Progress| {
            if communicator.rank() == 1 && now.done_bytes > 0 {
                let memory = device.memory().unwrap();
                let too_little = memory.total_bytes - memory.free_bytes + (64 << 10);
                device.faults().unwrap().set_memory_limit(too_little);
            }
        };
        let loaded = outcome(communicator, &tiny("llama")?, fill_the_device, decode);
        match communicator.rank() {
            0 => assert_ranks_failed(loaded, "rank 1 cannot load: cannot allocate"),
            _ => assert!(
                loaded
                    .unwrap_err()
                    .to_string()
                    .starts_with("cannot allocate")
            ),
        }
        Ok(())
    })
}

fn split_slow_load_and_long_pause_are_no_failure(device: &Device) -> Outcome {
    let case = "split_slow_load_and_long_pause_are_no_failure";
    OnRanks::new(case, 2)
        .impatient()
        .run(device, |communicator| {
            let (once, pause) = (Once::new(), || {
                sleep(SHORT_TIMEOUT + Duration::from_secs(1))
            });
            let dawdle = |_| {
                if communicator.rank() == 1 {
                    once.call_once(pause);
                }
            };
            Ok(outcome(communicator, &tiny("llama")?, dawdle, |decoder| {
                pause();
                decode(decoder)
            })?)
        })
}
