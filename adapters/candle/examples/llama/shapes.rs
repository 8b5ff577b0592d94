//! The sizes of well-known models, under the names that `hipgraph bench --shape` uses.

use candle_transformers::models::llama::{Config, Llama3RopeConfig, Llama3RopeType};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shape {
    #[value(name = "smollm2-135m")]
    SmolLm2,
    #[value(name = "llama-3.2-1b")]
    Llama1B,
    #[value(name = "llama-3.1-8b")]
    Llama8B,
}

impl Shape {
    pub fn config(self) -> Config {
        let llama3_rope = |factor| Llama3RopeConfig {
            factor,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_max_position_embeddings: 8192,
            rope_type: Llama3RopeType::Llama3,
        };
        let llama_1b = Config {
            vocab_size: 128_256,
            hidden_size: 2048,
            intermediate_size: 8192,
            num_hidden_layers: 16,
            num_attention_heads: 32,
            num_key_value_heads: 8,
            max_position_embeddings: 131_072,
            rms_norm_eps: 1e-5,
            rope_theta: 500_000.0,
            rope_scaling: Some(llama3_rope(32.0)),
            tie_word_embeddings: true,
            bos_token_id: None,
            eos_token_id: None,
            use_flash_attn: false,
        };
        match self {
            Self::SmolLm2 => Config {
                vocab_size: 49_152,
                hidden_size: 576,
                intermediate_size: 1536,
                num_hidden_layers: 30,
                num_attention_heads: 9,
                num_key_value_heads: 3,
                max_position_embeddings: 8192,
                rope_theta: 100_000.0,
                rope_scaling: None,
                ..llama_1b
            },
            Self::Llama1B => llama_1b,
            Self::Llama8B => Config {
                hidden_size: 4096,
                intermediate_size: 14_336,
                num_hidden_layers: 32,
                rope_scaling: Some(llama3_rope(8.0)),
                tie_word_embeddings: false,
                ..llama_1b
            },
        }
    }
}
