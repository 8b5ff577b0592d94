//! Many clients at once under a small KV cache, with random lengths, hang-ups and bad bodies.
//!
//! Every reply must be what the library gives for that prompt alone.

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Decoder, DecoderOptions, Request, Tokenizer, Update};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::server::{self, Server, TEXT, events, eventually, text_of};
use crate::{LLAMA, chunks, error_of, head, send_raw, send_unread, whole};

const CLIENTS: usize = 16;
/// That is 128 pages, where the clients would take about 170.
const KV_CACHE_MIB: &str = "1";

/// The server's back end. The library's answers always come from the CPU.
fn backend() -> String {
    std::env::var("HIPGRAPH_TEST_BACKEND").unwrap_or("cpu".into())
}

/// Two tokens this close in log-probability may come out either way. On a GPU, each of the two may
/// be off by the 0.1 that the decoder's tests allow.
fn near_tie() -> f32 {
    if backend() == "cpu" { 0.1 } else { 0.2 }
}

fn seeded(seed: usize) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat())
}

/// A prompt, and its greedy answer as far as the first near tie.
struct Case {
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

fn cases(checkpoint: &Checkpoint, count: usize, longest: usize) -> Vec<Case> {
    let options = DecoderOptions::default();
    let mut decoder = Decoder::new(&Device::cpu(), checkpoint, &options, |_| ()).unwrap();
    let (mut random, mut cases) = (seeded(0), Vec::<Case>::new());
    while cases.len() < count {
        // Half start as an earlier one does, so that pages are shared.
        let earlier = cases.get(random.random_range(0..=2 * cases.len()));
        let mut prompt = earlier.map_or(Vec::new(), |it| it.prompt.clone());
        prompt.resize_with(random.random_range(1..longest), || {
            random.random_range(3..300)
        });
        prompt.push(random.random_range(3..300));
        let mut request = Request::new(prompt.clone(), 40);
        (request.top_logprobs, request.stop_at_end_token) = (2, false);
        let (mut scheduler, mut answer) = (decoder.scheduler(), Vec::new());
        scheduler.submit(request).unwrap();
        while !scheduler.is_idle() {
            for update in scheduler.step().unwrap() {
                match update {
                    Update::TopLogprobs { tokens, .. }
                        if tokens[0].1 - tokens[1].1 < near_tie() =>
                    {
                        scheduler.cancel(0);
                        break;
                    }
                    Update::Token(token) => answer.push(token.id),
                    _ => {}
                }
            }
        }
        if answer.len() >= 4 {
            cases.push(Case { prompt, answer });
        }
    }
    let openings = HashSet::<_>::from_iter(cases.iter().map(|it| &it.answer[..4]));
    assert!(openings.len() > count * 3 / 4, "a mix-up must show");
    cases
}

#[derive(Default)]
struct Tally {
    sent: AtomicUsize,
    answered: AtomicUsize,
    /// Streams that were left after their headers, which the server has surely accepted.
    left: AtomicUsize,
    /// Requests that were dropped at once, which it may or may not have.
    dropped: AtomicUsize,
}

struct Soak {
    server: Server,
    tokenizer: Tokenizer,
    cases: Vec<Case>,
    tally: Tally,
}

impl Soak {
    fn expected(&self, case: &Case, tokens: usize) -> String {
        let mut stream = self.tokenizer.stream_after(&case.prompt).unwrap();
        let text = String::from_iter(
            case.answer[..tokens]
                .iter()
                .map(|id| stream.push(*id).unwrap()),
        );
        text + &stream.finish().unwrap()
    }

    fn send_one(&self, random: &mut TestRng) {
        let (server, case) = (
            &self.server,
            &self.cases[random.random_range(0..self.cases.len())],
        );
        let tokens = random.random_range(1..=case.answer.len());
        let mut body = json!({"prompt": case.prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": true});
        let counter = match random.random_range(0..20) {
            0..6 => {
                assert_eq!(
                    text_of(&whole(server, TEXT, &body)),
                    self.expected(case, tokens)
                );
                &self.tally.answered
            }
            6..12 => {
                body["logprobs"] = [Value::Null, 3.into()][tokens % 2].clone();
                let text = String::from_iter(chunks(server, TEXT, &body).iter().map(text_of));
                assert_eq!(text, self.expected(case, tokens));
                &self.tally.answered
            }
            12..15 => {
                (body["stream"], body["max_tokens"]) = (true.into(), (-1).into());
                // Its slot's next request must not inherit these.
                if tokens % 2 == 0 {
                    (
                        body["temperature"],
                        body["top_k"],
                        body["frequency_penalty"],
                    ) = (2.into(), 9.into(), 1.into());
                }
                // Long reads grow into the pages of others, which are then preempted.
                let longest_read = case.prompt.len() / 2;
                let read =
                    events(server.post(TEXT, &body)).take(random.random_range(0..=longest_read));
                read.for_each(|chunk| assert!(chunk["error"].is_null(), "{chunk}"));
                &self.tally.left
            }
            15 => {
                body["max_tokens"] = (-1).into();
                drop(send_unread(server, &body));
                &self.tally.dropped
            }
            16 => return drop(send_raw(server, &(head(500) + "{\"prompt\": "))),
            17 => {
                let text = body.to_string();
                let cut = &text.as_bytes()[..random.random_range(0..text.len())];
                return drop(error_of(server.post_bytes(TEXT, cut), 400));
            }
            _ => {
                let faults = [
                    ("n", json!(129)),
                    ("top_p", json!(9)),
                    ("prompt", json!(vec![5; 2000])),
                ];
                let (key, value) = &faults[tokens % faults.len()];
                body[key] = value.clone();
                return drop(error_of(server.post(TEXT, &body), 400));
            }
        };
        counter.fetch_add(1, Relaxed);
    }

    /// Sends requests until there have been `total`, and waits until the server is idle.
    fn run_until(&self, total: usize) {
        let next = |sent| (sent < total).then_some(sent + 1);
        thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| {
                    while let Ok(number) = self.tally.sent.fetch_update(Relaxed, Relaxed, next) {
                        self.send_one(&mut seeded(number + 1));
                    }
                });
            }
        });
        for gauge in ["waiting_requests", "running_requests", "kv_held_pages"] {
            self.server.wait_for_metric(gauge, 0.0);
        }
    }

    fn resident_kibibytes(&self) -> usize {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.server.child.id())).unwrap();
        let line = status
            .lines()
            .find(|line| line.starts_with("VmRSS:"))
            .unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.server.child.id()))
            .unwrap()
            .count()
    }
}

fn soak(requests: usize, prompts: usize, longest_prompt: usize) {
    let checkpoint = Checkpoint::open(LLAMA).unwrap();
    let soak = Soak {
        tokenizer: checkpoint.tokenizer().unwrap(),
        cases: cases(&checkpoint, prompts, longest_prompt),
        server: Server::start(server::command(
            LLAMA,
            &[
                "--backend",
                &backend(),
                "--kv-cache",
                KV_CACHE_MIB,
                "--batch",
                "16",
            ],
        )),
        tally: Tally::default(),
    };
    let (server, tally) = (&soak.server, &soak.tally);
    let (captures, files) = (server.metric("graph_captures_total"), soak.open_files());
    // Threads, buffers and the cache's pages are first touched in this part.
    soak.run_until(requests / 5);
    let before = soak.resident_kibibytes();
    // Other tests would disturb a GPU's free memory, so only the long soak looks at it.
    let gpu = (backend() != "cpu" && requests >= 1000).then(|| Device::best().unwrap());
    let free_bytes = || gpu.as_ref().map(|it| it.memory().unwrap().free_bytes);
    let free_before = free_bytes();

    soak.run_until(requests);

    let after = soak.resident_kibibytes();
    let ended =
        |outcome| server.metric(&format!("requests_total{{outcome=\"{outcome}\"}}")) as usize;
    let [answered, left, dropped] =
        [&tally.answered, &tally.left, &tally.dropped].map(|it| it.load(Relaxed));
    let total = eventually(|| {
        Some(ended("answered") + ended("cancelled")).filter(|it| *it >= answered + left)
    });
    let preemptions = server.metric("preemptions_total");
    println!(
        "{}: {answered} answered, {} cancelled, {preemptions} preemptions; {before} KiB, then {after}",
        backend(),
        ended("cancelled")
    );
    assert!(total <= answered + left + dropped && ended("answered") >= answered);
    assert!(ended("cancelled") > 0 && ended("failed") == 0);
    assert!(server.metric("cached_tokens_total") > 0.0);
    assert!(preemptions > 0.0 || requests < 1000);
    assert_eq!(server.metric("graph_captures_total"), captures);
    assert!(after < before + 4096, "{before} KiB, then {after}");
    assert_eq!(free_bytes(), free_before);
    // The client keeps up to three connections for later.
    eventually(|| (soak.open_files() <= files + 3).then_some(()));
}

#[test]
fn two_hundred_mixed_requests_leave_nothing_behind() {
    soak(200, 12, 48);
}

#[test]
#[ignore = "slow unless it is optimised"]
fn ten_thousand_mixed_requests_leave_nothing_behind() {
    soak(10_000, 300, 600);
}
