//! A decoder for Llama-family checkpoints, built on the engine's public API. Start at [`Decoder`].

mod chat;
mod checkpoint;
mod config;
mod decoder;
mod error;
mod files;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod kernels;
mod progress;
mod text_stream;
mod tokenizer;

pub use chat::Message;
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decoder::{
    Decoder, DecoderOptions, Finish, Generation, Mode, Quantization, Request, Scheduler, Source,
    Token, Update, Usage,
};
pub use error::{Error, Result};
#[cfg(feature = "hub")]
pub use hub::locate;
pub use progress::Progress;
pub use text_stream::TextStream;
pub use tokenizer::Tokenizer;
