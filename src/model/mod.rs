//! A decoder for language models, built on the engine's public API. Start at [`Decoder`].

mod checkpoint;
mod config;
mod decoder;
mod error;
mod execute;
mod families;
mod formats;
#[cfg(feature = "hub")]
mod hub;
mod kernels;
mod layers;
mod progress;
mod quant;
mod request;
mod schedule;
mod text;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decoder::{Decoder, ExpertUse, Generation, Scheduler};
pub use error::{Error, Result};
pub use execute::{Mode, Quantization, Source};
#[cfg(feature = "hub")]
pub use hub::locate;
pub use kernels::checks::KernelCheck;
pub use progress::Progress;
pub use request::{Finish, Request, Setting, Token, Update};
pub use schedule::{DecoderOptions, Speculation, Usage};
pub use text::chat::{Message, ToolCall};
pub use text::grammar::{Constraint, Grammar};
pub use text::prompt::{Chat, ChatPrompt, Effort};
pub use text::reply::ReplyParser;
pub use text::stream::TextStream;
pub use text::syntax::Part;
pub use text::tokenizer::Tokenizer;
pub use text::tool::{Tool, ToolChoice};
