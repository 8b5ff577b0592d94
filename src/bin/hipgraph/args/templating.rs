//! The flags that change how a conversation becomes a prompt.

use std::path::PathBuf;

use hipgraph::model::{Checkpoint, Effort, Result, Tokenizer};

#[derive(clap::Args, Clone)]
pub struct Templating {
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// How much a reasoning model thinks: none, minimal, low, medium or high [default: as its template says]
    #[arg(long, value_name = "LEVEL")]
    pub reasoning_effort: Option<Effort>,
}

impl Templating {
    /// The checkpoint's tokenizer, with the template of `--chat-template`.
    pub fn tokenizer(&self, checkpoint: &Checkpoint) -> Result<Tokenizer> {
        let mut tokenizer = checkpoint.tokenizer()?;
        if let Some(file) = &self.chat_template {
            tokenizer.set_chat_template(file)?;
        }
        Ok(tokenizer)
    }
}
