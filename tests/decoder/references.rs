//! Greedy decoding against what transformers gives in float32. `scripts/make_references.py` writes
//! the references.

use std::ops::Range;
use std::path::Path;

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Decoder, Message, Mode, Request, Token, Tokenizer, locate};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::harness::{Case, Outcome, cases, scaled};
use crate::{answers, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        llama_matches_transformers,
        llama3_matches_transformers,
        mistral_matches_transformers,
        qwen2_matches_transformers,
        qwen3_matches_transformers,
        sliding_matches_transformers,
        yarn_matches_transformers,
        smollm3_matches_transformers,
        granite_matches_transformers,
        gemma3_text_matches_transformers,
        gemma3_matches_transformers,
        qwen3_moe_matches_transformers,
        qwen3_moe_stacked_matches_transformers,
        granitemoe_matches_transformers,
        gpt_oss_matches_transformers,
        gpt_oss_bf16_matches_transformers,
        gemma4_text_matches_transformers,
        gemma4_matches_transformers,
        qwen3_5_matches_transformers,
        qwen3_5_text_matches_transformers,
        qwen3_5_moe_matches_transformers,
        qwen3_5_moe_text_matches_transformers;
    Cpu:
        a_near_tie_excuses_only_its_rivals_and_the_check_goes_on;
    OnRequest:
        smollm2_135m_matches_transformers,
        smollm2_360m_matches_transformers,
        real_sparse_granite_matches_transformers,
        a_full_size_checkpoint_matches_transformers_after_a_long_prompt;
];

const LOGPROB_TOLERANCE: f32 = 0.1;
/// Rounding may close so narrow a margin, and the row then has another expert.
const ROUTER_TIE: f32 = 0.03;
const ROUTER_TIE_TOLERANCE: f32 = 0.5;

#[derive(Deserialize)]
pub struct Reference {
    name: String,
    kind: String,
    prompt: String,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    /// At each position, the tokens within 0.1 of the best, with their log-probabilities. Rounding
    /// may choose one of these instead, and no other.
    rivals: Vec<Vec<(u32, f32)>>,
    /// In a mixture, at each position, the least lead of a router's last choice over its runner-up.
    #[serde(default)]
    router_margins: Vec<f32>,
}

/// The cases in a file of references. `path` is absolute, or within the fixtures.
pub fn cases_in<T: DeserializeOwned>(path: &str) -> Outcome<Vec<T>> {
    #[derive(Deserialize)]
    struct File<T> {
        cases: Vec<T>,
    }
    let text = std::fs::read_to_string(Path::new("tests/fixtures").join(path))?;
    Ok(serde_json::from_str::<File<T>>(&text)?.cases)
}

/// The tokens of a case's prompt, whose `kind` is `chat` or `raw`.
pub fn encode(tokenizer: &Tokenizer, kind: &str, prompt: &str) -> Outcome<Vec<u32>> {
    Ok(match kind {
        "chat" => tokenizer.encode_chat(&[Message::user(prompt)])?,
        _ => tokenizer.encode(prompt)?,
    })
}

impl Reference {
    pub fn all(path: &str) -> Outcome<Vec<Self>> {
        cases_in(path)
    }

    /// Asks for the tokens at `positions`, after the reference's own.
    fn request(&self, positions: &Range<usize>) -> Request {
        let prompt = [&self.prompt_tokens, &self.tokens[..positions.start]].concat();
        Request::new(prompt, positions.len())
    }

    /// The error in the log-probability of `token`, if it may stand at `position`. It is `None` if
    /// only a near tie in a router excuses it.
    fn error_of(&self, position: usize, token: &Token) -> Outcome<Option<f32>> {
        let (name, best) = (&self.name, (self.tokens[position], self.logprobs[position]));
        let allowed = [&[best], &self.rivals[position][..]].concat();
        let error = match allowed.iter().find(|(id, _)| *id == token.id) {
            Some((_, logprob)) => (token.logprob - logprob).abs(),
            None => f32::INFINITY,
        };
        if error <= LOGPROB_TOLERANCE {
            return Ok(Some(error));
        }
        let (margin, error) = (
            self.router_margins.get(position),
            error.min((token.logprob - best.1).abs()),
        );
        if let Some(margin) = margin.filter(|it| **it < ROUTER_TIE && error <= ROUTER_TIE_TOLERANCE)
        {
            println!(
                "{name}: position {position} is off by {error}, with a router {margin} from a tie"
            );
            return Ok(None);
        }
        Err(format!("{name}: position {position} has {token:?}, not one of {allowed:?}").into())
    }
}

/// Decodes the given number of tokens of each reference, all together, and checks every one.
/// Returns the largest error in a log-probability.
///
/// A sequence that takes a rival in a near tie starts again after that position, from the
/// reference's tokens.
pub fn check(decoder: &mut Decoder, wanted: &[(&Reference, usize)]) -> Outcome<f32> {
    let mut unchecked = Vec::from_iter(wanted.iter().map(|&(it, count)| (it, 0..count)));
    let mut errors = Vec::new();
    while !unchecked.is_empty() {
        let requests = Vec::from_iter(
            unchecked
                .iter()
                .map(|(it, positions)| it.request(positions)),
        );
        let answers = answers_in_both_modes(decoder, &requests)?;
        for ((reference, positions), tokens) in unchecked.iter_mut().zip(answers) {
            let last = tokens.iter().position(|token| token.finish.is_some());
            assert_eq!(last, Some(tokens.len() - 1));
            let mut tokens = tokens.iter();
            for position in positions {
                let token = tokens.next().expect("it stopped early");
                errors.push(reference.error_of(position, token)?);
                if token.id != reference.tokens[position] {
                    break;
                }
            }
        }
        unchecked.retain(|(_, positions)| !positions.is_empty());
    }
    let excused = errors.iter().filter(|it| it.is_none()).count();
    assert!(
        excused <= errors.len() / 8,
        "routers' ties excuse {excused} of {} positions",
        errors.len()
    );
    Ok(errors.into_iter().flatten().fold(0.0, f32::max))
}

pub fn answers_in_both_modes(
    decoder: &mut Decoder,
    requests: &[Request],
) -> Outcome<Vec<Vec<Token>>> {
    let before = decoder.stats()?.counters;
    decoder.set_mode(Mode::Eager);
    let eager = answers(decoder, requests)?;
    assert_eq!(decoder.stats()?.counters, before);
    decoder.set_mode(Mode::Graph);
    let graph = answers(decoder, requests)?;
    let after = decoder.stats()?.counters;
    assert_eq!(graph, eager);
    for (tokens, request) in graph.iter().zip(requests) {
        assert!(tokens.len() <= request.max_tokens);
        assert!(after.replays >= before.replays + tokens.len() as u64 && after.eager_runs() == 0);
    }
    Ok(graph)
}

pub fn matches(device: &Device, checkpoint: &Checkpoint, references: &str) -> Outcome {
    check_all(
        &mut load(device, checkpoint, |_| ())?,
        checkpoint,
        references,
    )
}

/// Checks each case in a file of references by itself.
pub fn check_all(decoder: &mut Decoder, checkpoint: &Checkpoint, references: &str) -> Outcome {
    let tokenizer = checkpoint.tokenizer()?;
    assert_eq!(decoder.blas_fault(), None);
    println!("with BLAS {:?}", decoder.blas());
    let mut references = Reference::all(references)?;
    // A slow device gets the shortest only.
    references.sort_by_key(|reference| reference.prompt_tokens.len());
    references.truncate(scaled(references.len() as u32) as usize);
    for reference in references {
        let prompt = encode(&tokenizer, &reference.kind, &reference.prompt)?;
        assert_eq!(prompt, reference.prompt_tokens);
        let (name, count) = (&reference.name, reference.tokens.len());
        let worst = check(decoder, &[(&reference, count)])?;
        println!("{name}: {count} positions agree, with log-probabilities within {worst:.4}");
    }
    Ok(())
}

/// Tests [`check`] itself, on a reference that took the other side of a tie at position 0.
fn a_near_tie_excuses_only_its_rivals_and_the_check_goes_on(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("mistral")?, |_| ())?;
    let mut reference = Reference::all("mistral/reference.json")?.remove(0);
    let ours = (reference.tokens[0], reference.logprobs[0]);
    (reference.tokens[0], reference.logprobs[0]) = reference.rivals[0][0];
    let refusal = check(&mut decoder, &[(&reference, 1)]).unwrap_err();
    assert!(refusal.to_string().contains("position 0"), "{refusal}");

    reference.rivals[0] = vec![ours];
    check(&mut decoder, &[(&reference, 1)])?;
    // Its later tokens do not follow from the first that it now has.
    let refusal = check(&mut decoder, &[(&reference, 2)]).unwrap_err();
    assert!(refusal.to_string().contains("position 1"), "{refusal}");
    Ok(())
}

macro_rules! families {
    ($($case:ident: $name:literal),*) => {$(
        fn $case(device: &Device) -> Outcome {
            matches(device, &tiny($name)?, concat!($name, "/reference.json"))
        }
    )*};
}
families!(
    llama_matches_transformers: "llama",
    llama3_matches_transformers: "llama3",
    mistral_matches_transformers: "mistral",
    qwen2_matches_transformers: "qwen2",
    qwen3_matches_transformers: "qwen3",
    sliding_matches_transformers: "sliding",
    yarn_matches_transformers: "yarn",
    smollm3_matches_transformers: "smollm3",
    granite_matches_transformers: "granite",
    gemma3_text_matches_transformers: "gemma3_text",
    gemma3_matches_transformers: "gemma3",
    qwen3_moe_matches_transformers: "qwen3_moe",
    qwen3_moe_stacked_matches_transformers: "qwen3_moe_stacked",
    granitemoe_matches_transformers: "granitemoe",
    gpt_oss_matches_transformers: "gpt_oss",
    gpt_oss_bf16_matches_transformers: "gpt_oss_bf16",
    gemma4_text_matches_transformers: "gemma4_text",
    gemma4_matches_transformers: "gemma4",
    qwen3_5_matches_transformers: "qwen3_5",
    qwen3_5_text_matches_transformers: "qwen3_5_text",
    qwen3_5_moe_matches_transformers: "qwen3_5_moe",
    qwen3_5_moe_text_matches_transformers: "qwen3_5_moe_text"
);

fn published(device: &Device, owner: &str, name: &str) -> Outcome {
    let checkpoint = Checkpoint::open(locate(&format!("{owner}/{name}"), |_| ())?)?;
    matches(
        device,
        &checkpoint,
        &format!("{}.json", name.to_lowercase()),
    )
}

fn smollm2_135m_matches_transformers(device: &Device) -> Outcome {
    published(device, "HuggingFaceTB", "SmolLM2-135M-Instruct")
}

fn smollm2_360m_matches_transformers(device: &Device) -> Outcome {
    published(device, "HuggingFaceTB", "SmolLM2-360M-Instruct")
}

fn real_sparse_granite_matches_transformers(device: &Device) -> Outcome {
    published(device, "ibm-granite", "granite-3.1-1b-a400m-instruct")
}

/// `scripts/long_reference.py` writes the folder.
fn a_full_size_checkpoint_matches_transformers_after_a_long_prompt(device: &Device) -> Outcome {
    let folder = std::env::var("HIPGRAPH_TEST_CHECKPOINT");
    let folder = Path::new(&folder.map_err(|_| "set HIPGRAPH_TEST_CHECKPOINT")?).canonicalize()?;
    let reference = Reference::all(&format!("{}/reference.json", folder.display()))?.remove(0);
    let context = reference.prompt_tokens.len() + reference.tokens.len();
    // Alone, and in a batch that takes the tiled products and flash attention to decode.
    for (blas, batch) in [(true, 1), (false, 1), (true, 40)] {
        let mut decoder = load(device, &Checkpoint::open(&folder)?, |options| {
            (options.blas, options.max_batch, options.max_context_tokens) = (blas, batch, context);
        })?;
        let worst = check(
            &mut decoder,
            &vec![(&reference, reference.tokens.len()); batch],
        )?;
        println!(
            "batch {batch} with BLAS {:?}: within {worst:.4}",
            decoder.blas()
        );
    }
    Ok(())
}
