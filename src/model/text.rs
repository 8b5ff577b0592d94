//! From text to tokens and back.

pub(crate) mod chat;
pub(crate) mod grammar;
mod json_type;
pub(crate) mod prompt;
pub(crate) mod reply;
pub(crate) mod stream;
pub(crate) mod syntax;
pub(crate) mod tokenizer;
pub(crate) mod tool;
