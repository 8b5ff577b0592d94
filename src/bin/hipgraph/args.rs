//! The command line's grammar and help.

mod drafting;
mod interactive;
mod ranks;
mod sampling;
mod templating;

use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, RangedU64ValueParser};
use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use hipgraph::Backend;
use hipgraph::model::{Config, Decoder};
use serde::Serialize;

pub use self::drafting::{Drafting, Method};
pub use self::interactive::{Chat, ResidentModel, Serve};
use self::ranks::MOST_RANKS;
pub use self::ranks::{Split, TensorParallel};
pub use self::sampling::Sampling;
pub use self::templating::Templating;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// The longest context that any model may declare.
const MOST_TOKENS: usize = 1 << 24;
const DAY_SECONDS: usize = 24 * 60 * 60;

/// Decodes language models by replaying GPU graphs, on AMD, on NVIDIA or on the CPU.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  hipgraph generate \"Why is the sky blue?\"
  hipgraph chat
  hipgraph serve --port 8080
  hipgraph bench --shape llama-3.2-1b --batch 1,8,32
  hipgraph doctor
  hipgraph compile --arch gfx942"
)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Continue a prompt, or many at once
    Generate(Generate),
    /// Talk with a model in the terminal
    Chat(Chat),
    /// Serve a model through OpenAI's and Anthropic's APIs
    Serve(Serve),
    /// Time graph replay against eager launches of the same kernels
    Bench(Bench),
    /// Report the libraries and devices found, and test a device
    Doctor(Doctor),
    /// Compile a model's kernels into the disk cache, with no GPU
    Compile(Compile),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("input").required(true)), after_help = "\
Examples:
  hipgraph generate \"Why is the sky blue?\"
  hipgraph generate --model ./my-model --raw \"Once upon a time\" --temperature 0.8 --top-p 0.9
  hipgraph generate --model ./my-model-Q4_K_M.gguf \"Why is the sky blue?\"
  hipgraph generate --model ./my-8B --draft-model ./my-1B \"Why is the sky blue?\"
  cat report.txt | hipgraph generate -
  hipgraph generate --prompts questions.txt --json")]
pub struct Generate {
    /// The text, or - for standard input; it goes through the model's chat template
    #[arg(group = "input")]
    pub prompt: Option<String>,
    /// Token ids in place of a text; needs no tokenizer
    #[arg(
        long,
        group = "input",
        value_name = "1,2,3",
        value_delimiter = ',',
        conflicts_with = "Templating"
    )]
    pub prompt_tokens: Option<Vec<u32>>,
    /// A file with one prompt a line, or - for standard input; empty lines are skipped
    #[arg(long, group = "input", value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    #[command(flatten)]
    pub weights: Weights,
    /// Skip the chat template
    #[arg(long, conflicts_with = "Templating")]
    pub raw: bool,
    /// Instructions that come before each prompt, as the chat's system message
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "prompt_tokens"])]
    pub system: Option<String>,
    /// The most tokens to add to each prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count(1, usize::MAX))]
    pub max_tokens: usize,
    /// End an answer just before this text; may be given several times
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// A file with a JSON schema that each answer must fit
    #[arg(long, value_name = "FILE")]
    pub json_schema: Option<PathBuf>,
    /// The most prompts to decode together
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1, Decoder::MAX_BATCH))]
    pub batch: usize,
    /// How steps are launched; both give the same tokens
    #[arg(long, value_enum, default_value_t = Mode::Graph)]
    pub mode: Mode,
    /// Give each token's log-probability
    #[arg(long)]
    pub logprobs: bool,
    /// Print one JSON object for each prompt, as it is finished
    #[arg(long)]
    pub json: bool,
    /// The size of the KV cache, on each rank; with too little for the batch, prompts take turns [default: enough]
    #[arg(long, value_name = "MIB", value_parser = count(1, 1 << 30))]
    pub kv_cache: Option<usize>,
    /// Use hipgraph's own kernel for large products, even if rocBLAS or cuBLAS is installed
    #[arg(long)]
    pub no_blas: bool,
    #[command(flatten)]
    pub templating: Templating,
    #[command(flatten)]
    pub drafting: Drafting,
    #[command(flatten)]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub ranks: TensorParallel,
    #[command(
        flatten,
        next_help_heading = "Sampling (by default greedy, with no penalty)"
    )]
    pub sampling: Sampling,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hipgraph bench
  hipgraph bench --shape llama-3.2-1b --batch 1,8,32
  hipgraph bench --shape llama-3.1-8b --quantize q4_0
  hipgraph bench --shape llama-3.1-8b --speculate ngram --draft-tokens 3 --accept 2.5
  hipgraph bench --shape llama-3.2-1b --context 4096 --json")]
pub struct Bench {
    #[command(flatten)]
    pub model: ModelChoice,
    /// How many sequences decode together
    #[arg(long, value_name = "1,8,32", default_value = "1", value_delimiter = ',', value_parser = count(1, Decoder::MAX_BATCH))]
    pub batch: Vec<usize>,
    /// The tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1, MOST_TOKENS))]
    pub context: usize,
    /// The tokens to generate for each
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(2, MOST_TOKENS))]
    pub tokens: usize,
    /// How many timed runs to take the median of
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1, 1000))]
    pub runs: usize,
    /// Use hipgraph's own kernel for large products, even if rocBLAS or cuBLAS is installed
    #[arg(long)]
    pub no_blas: bool,
    #[command(flatten)]
    drafting: Drafting,
    /// Make rounds yield this many tokens on average, whatever was drafted, to time them on random weights
    #[arg(long, value_name = "L", value_parser = drafting::acceptance, allow_negative_numbers = true)]
    accept: Option<f32>,
    /// Print one JSON object for each batch size and mode
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub ranks: TensorParallel,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hipgraph doctor
  hipgraph doctor --report report.md
  hipgraph doctor --backend hip --device 1 --json")]
pub struct Doctor {
    /// Also check every kernel and time eager against replay, and write it all to a Markdown file to attach to a bug report
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    pub report: Option<PathBuf>,
    /// Print the findings as one JSON object
    #[arg(long)]
    pub json: bool,
    /// How --report runs its checks
    #[arg(long, hide = true)]
    pub worker: bool,
    #[command(flatten)]
    pub device: DeviceChoice,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hipgraph compile --arch gfx942
  hipgraph compile --arch gfx1100,gfx1201 --shape llama-3.1-8b --json")]
pub struct Compile {
    /// The architectures, such as gfx942, gfx1100 or sm_90
    #[arg(long, required = true, value_delimiter = ',')]
    pub arch: Vec<String>,
    #[command(flatten)]
    pub model: ModelChoice,
    /// Also compile for this draft model, given as --model is; beside --shape, it may be a shape
    #[arg(long, value_name = "ID|PATH", value_parser = NonEmptyStringValueParser::new())]
    pub draft_model: Option<String>,
    /// Compile for a model that is split over this many GPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, MOST_RANKS))]
    pub tensor_parallel: usize,
    /// Print one JSON object for each kernel
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct ModelChoice {
    #[command(flatten)]
    pub weights: Weights,
    /// Random weights of this shape, in place of a model
    #[arg(long, conflicts_with = "model", value_parser = PossibleValuesParser::new(Config::SHAPES))]
    pub shape: Option<String>,
}

#[derive(clap::Args, Clone)]
pub struct Weights {
    /// A folder, a GGUF file, or a Hugging Face id: owner/name, or owner/name:Q4_K_M for GGUF
    #[arg(long, value_name = "ID|PATH", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Quantise the weights as they load
    #[arg(long, value_enum, value_name = "TYPE")]
    pub quantize: Option<Quantize>,
}

#[derive(clap::Args, Clone)]
pub struct DeviceChoice {
    /// auto takes the strongest device's; any other is an error if it is missing
    #[arg(long, value_enum, default_value_t = BackendChoice::Auto)]
    pub backend: BackendChoice,
    /// The device's number within its back end; the ranks that this command starts all share it [default: the strongest, or one for each rank]
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BackendChoice {
    Auto,
    Hip,
    Cuda,
    Cpu,
}

impl BackendChoice {
    /// `None` for `auto`.
    pub fn named(self) -> Option<Backend> {
        match self {
            Self::Auto => None,
            Self::Hip => Some(Backend::Hip),
            Self::Cuda => Some(Backend::Cuda),
            Self::Cpu => Some(Backend::Cpu),
        }
    }
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantize {
    #[value(name = "q8_0", alias = "Q8_0")]
    Q8_0,
    #[value(name = "q4_0", alias = "Q4_0")]
    Q4_0,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Graph,
    Eager,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Graph => "graph",
            Self::Eager => "eager",
        }
    }
}

impl From<Mode> for hipgraph::model::Mode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Graph => Self::Graph,
            Mode::Eager => Self::Eager,
        }
    }
}

fn count(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}
