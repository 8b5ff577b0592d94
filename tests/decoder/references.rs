//! Greedy decoding against what transformers gives in float32. `scripts/make_references.py` writes
//! the references.

use hipgraph::Device;
use hipgraph::model::{Checkpoint, Message, Mode, Request, Token, locate};
use serde::Deserialize;

use crate::harness::{Case, Outcome, cases, scaled};
use crate::{answer, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        llama_matches_transformers,
        llama3_matches_transformers,
        mistral_matches_transformers,
        qwen2_matches_transformers,
        qwen3_matches_transformers;
    OnRequest:
        smollm2_135m_matches_transformers,
        smollm2_360m_matches_transformers;
];

const LOGPROB_TOLERANCE: f32 = 0.1;
/// When the two best logits are closer than this, rounding may choose either.
const NEAR_TIE: f32 = 0.1;

#[derive(Deserialize)]
pub struct Reference {
    name: String,
    kind: String,
    prompt: String,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    logprobs: Vec<f32>,
    margins: Vec<f32>,
}

impl Reference {
    pub fn all(path: &str) -> Outcome<Vec<Self>> {
        #[derive(Deserialize)]
        struct File {
            cases: Vec<Reference>,
        }
        let text = std::fs::read_to_string(format!("tests/fixtures/{path}"))?;
        Ok(serde_json::from_str::<File>(&text)?.cases)
    }

    /// Checks `tokens` until they part from the reference, which only a near tie excuses. Returns
    /// how many agree, and the largest error in their log-probabilities.
    pub fn check(&self, tokens: &[Token]) -> (usize, f32) {
        let (name, mut worst) = (&self.name, 0f32);
        for (at, token) in tokens.iter().enumerate() {
            if token.id != self.tokens[at] {
                let (expected, margin) = (self.tokens[at], self.margins[at]);
                assert!(
                    margin < NEAR_TIE,
                    "{name}: token {at} is {}, not {expected} (margin {margin})",
                    token.id
                );
                return (at, worst);
            }
            let error = (token.logprob - self.logprobs[at]).abs();
            assert!(
                error <= LOGPROB_TOLERANCE,
                "{name}: the log-probability of token {at} is off by {error}"
            );
            worst = worst.max(error);
        }
        (tokens.len(), worst)
    }
}

fn matches(device: &Device, checkpoint: &Checkpoint, references: &str) -> Outcome {
    let (tokenizer, mut decoder) = (checkpoint.tokenizer()?, load(device, checkpoint, |_| ())?);
    let mut references = Reference::all(references)?;
    // A slow device gets the shortest only.
    references.sort_by_key(|reference| reference.prompt_tokens.len());
    references.truncate(scaled(references.len() as u32) as usize);
    for reference in references {
        let prompt = match reference.kind.as_str() {
            "chat" => tokenizer.encode_chat(&[Message::user(&reference.prompt)])?,
            _ => tokenizer.encode(&reference.prompt)?,
        };
        assert_eq!(prompt, reference.prompt_tokens);
        let request = Request::new(prompt, reference.tokens.len());

        let before = decoder.stats()?.counters;
        decoder.set_mode(Mode::Eager);
        let eager = answer(&mut decoder, &request)?;
        assert_eq!(decoder.stats()?.counters, before);
        decoder.set_mode(Mode::Graph);
        let graph = answer(&mut decoder, &request)?;
        let after = decoder.stats()?.counters;
        assert!(after.replays >= before.replays + graph.len() as u64 && after.eager_runs() == 0);
        assert_eq!(graph, eager);

        let (agreed, worst) = reference.check(&graph);
        let (name, all) = (&reference.name, reference.tokens.len());
        assert!(
            agreed < graph.len() || agreed == all,
            "{name}: it stopped early"
        );
        println!(
            "{name}: {agreed} of {all} tokens agree, with log-probabilities within {worst:.4}"
        );
    }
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
    qwen3_matches_transformers: "qwen3"
);

fn smollm2(device: &Device, name: &str) -> Outcome {
    let checkpoint = Checkpoint::open(locate(&format!("HuggingFaceTB/{name}"), |_| ())?)?;
    matches(
        device,
        &checkpoint,
        &format!("{}.json", name.to_lowercase()),
    )
}

fn smollm2_135m_matches_transformers(device: &Device) -> Outcome {
    smollm2(device, "SmolLM2-135M-Instruct")
}

fn smollm2_360m_matches_transformers(device: &Device) -> Outcome {
    smollm2(device, "SmolLM2-360M-Instruct")
}
